// Picks the copy of kernels.cpp that this processor can run. setup.py has their flags.
#include "../launch.h"

#define DECLARE(isa)                    \
  namespace isa::cpu {                  \
  void launch(const api::Launch&, int); \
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

void launch_cpu(const Launch& launch, [[maybe_unused]] std::string_view isa, int threads) {
#ifdef __x86_64__
  if (isa == "avx512") return avx512::cpu::launch(launch, threads);
  if (isa == "avx2") return avx2::cpu::launch(launch, threads);
#endif
  baseline::cpu::launch(launch, threads);
}

}  // namespace api
