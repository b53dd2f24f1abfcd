// Picks the copy of kernels.cpp that this processor can run. setup.py has their flags.
#include "threads.h"

#define DECLARE(isa)                           \
  namespace isa::cpu {                         \
  api::Kernel find_kernel(const api::Launch&); \
  }
DECLARE(baseline)
DECLARE(avx2)
DECLARE(avx512)

namespace api {

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> found{"baseline"};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back("avx2");
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back("avx512");
  }
#endif
  return found;
}

void launch_cpu(const std::vector<Launch>& launches, [[maybe_unused]] std::string_view isa,
                int threads) {
  auto find_kernel = baseline::cpu::find_kernel;
#ifdef __x86_64__
  if (isa == "avx2") find_kernel = avx2::cpu::find_kernel;
  if (isa == "avx512") find_kernel = avx512::cpu::find_kernel;
#endif
  std::vector<fused::cpu::Pass> passes;
  for (const Launch& launch : launches) passes.push_back({launch, find_kernel(launch)});
  fused::cpu::run_all(passes, threads);
}

}  // namespace api
