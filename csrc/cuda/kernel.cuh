// The entry point of every pass.
#pragma once

#include "../dispatch.h"
#include "adacn_update.cuh"

namespace fused::cuda {

// Two blocks per multiprocessor leave each thread 128 registers, and let one block compute while
// the other waits for memory.
constexpr int kBlocks = 2;

template <class Pass, class Args>
__global__ void __launch_bounds__(kThreads, kBlocks) kernel(const __grid_constant__ Args args) {
  Block block{blockIdx.x};
  Pass::run(block, args);
}

}  // namespace fused::cuda
