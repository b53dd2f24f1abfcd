// Runs a pass with OpenMP over its blocks. The build compiles this file once per instruction set,
// each time with `fused` defined as another name, so that the linker cannot mix the copies.
#include "../dispatch.h"
#include "adacn_update.h"

namespace fused::cpu {
namespace {

constexpr int64_t kShortestRun = 8;  // fewer blocks are not worth waking a thread for
constexpr int64_t kLongestRun = 64;

template <class Pass, class Args>
[[gnu::flatten, gnu::noinline]] void run_blocks(const Args& args, int64_t first, int64_t end) {
  for (Block block{first}; block.index < end; ++block.index) Pass::run(block, args);
}

}  // namespace

void launch(const api::Launch& launch, int threads) {
  const int64_t blocks = launch.blocks;
  dispatch(launch, [&](auto pass, const auto& args) {
    using Pass = decltype(pass);
    if (threads == 1 || blocks < 2 * kShortestRun) return run_blocks<Pass>(args, 0, blocks);
    // Runs of neighbouring tiles keep the prefetchers going. Tiles differ in size, hence dynamic.
    const int64_t run = smaller(larger(blocks / (4 * threads), kShortestRun), kLongestRun);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t first = 0; first < blocks; first += run) {
      run_blocks<Pass>(args, first, smaller(first + run, blocks));
    }
  });
}

}  // namespace fused::cpu
