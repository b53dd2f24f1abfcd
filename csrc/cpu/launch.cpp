// Runs a pass on the CPU: OpenMP over blocks, with one copy of the code per instruction set.
#include "../dispatch.h"
#include "adacn_update.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define PER_ISA \
  __attribute__((flatten, target_clones("default", "arch=x86-64-v3", "arch=x86-64-v4")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define PER_ISA __attribute__((flatten, target_clones("default", "avx2")))
#else
#define PER_ISA __attribute__((flatten))
#endif

namespace cubic::cpu {
namespace {

constexpr int64_t kBlocksPerThread = 8;  // fewer are not worth waking a thread for
constexpr int64_t kLongestRun = 64;

template <class Pass, class Args>
PER_ISA void run_blocks(const Args& args, int64_t first, int64_t end) {
  for (Block block{first}; block.index < end; ++block.index) Pass::run(block, args);
}

}  // namespace

void launch(const Launch& launch, int threads) {
  const int64_t blocks = launch.blocks;
  dispatch(launch, [&](auto pass, const auto& args) {
    using Pass = decltype(pass);
    if (threads == 1 || blocks < 2 * kBlocksPerThread) return run_blocks<Pass>(args, 0, blocks);
    // Runs of neighbouring tiles keep the prefetchers going. Tiles differ in size, hence dynamic.
    const int64_t run = smaller(larger(blocks / (4 * threads), kBlocksPerThread), kLongestRun);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t first = 0; first < blocks; first += run) {
      run_blocks<Pass>(args, first, smaller(first + run, blocks));
    }
  });
}

}  // namespace cubic::cpu
