// Just enough of CUDA to run the kernels' source on a CPU, with one fiber per thread.
//
// Warps run one at a time, in random order, each as far as the next __syncthreads(). That is the
// largest skew that CUDA allows, so a missing barrier shows as a wrong result. Blocks run in random
// order too. Nothing here says anything about memory ordering, streams or speed.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx;

namespace fibers {

constexpr int kWarp = 32, kMostThreads = 256, kStack = 256 << 10;
enum Wait { kNothing, kShuffle, kBarrier, kFinished };

struct Fiber {
  void* resume[5];
  Wait wait;
  int shuffles;
  uint64_t offered[2];  // by turns, since a lane may reach its next shuffle before others read
};

inline Fiber threads[kMostThreads];
inline void* scheduler[5];
inline std::function<void()> kernel;
inline std::mt19937 shuffler;

[[gnu::noinline]] inline void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] inline void swap(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

inline void wait_for(Wait reason) {
  threads[threadIdx.x].wait = reason;
  swap(threads[threadIdx.x].resume, scheduler);
}

inline void serve() {
  for (;; kernel()) wait_for(kFinished);
}

// ucontext only gives each fiber its stack: its own switch makes a system call.
[[gnu::noinline]] inline void create(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[kStack], 0, kStack};
  makecontext(&context, serve, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

inline std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

inline Wait agreed(const Fiber* first, int count) {
  if (std::any_of(first, first + count, [&](const Fiber& f) { return f.wait != first->wait; })) {
    throw std::logic_error("threads diverged at a shuffle or barrier");
  }
  return first->wait;
}

inline void launch(unsigned blocks, unsigned size, std::function<void()> body) {
  for (static unsigned created = 0; created < size; ++created) create(created);
  kernel = body;
  for (const unsigned block : shuffled(blocks)) {
    blockIdx.x = block;
    for (Fiber& thread : threads) thread.shuffles = 0;
    const auto lanes = shuffled(kWarp);
    do {
      for (const unsigned warp : shuffled(size / kWarp)) {
        do {
          for (const unsigned lane : lanes) {
            threadIdx.x = warp * kWarp + lane;
            swap(scheduler, threads[threadIdx.x].resume);
          }
        } while (agreed(threads + warp * kWarp, kWarp) == kShuffle);
      }
    } while (agreed(threads, size) == kBarrier);
  }
}

}  // namespace fibers

inline void __syncthreads() { fibers::wait_for(fibers::kBarrier); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  fibers::Fiber& self = fibers::threads[threadIdx.x];
  const int turn = self.shuffles++ % 2;
  memcpy(&self.offered[turn], &value, sizeof value);
  fibers::wait_for(fibers::kShuffle);
  memcpy(&value, &fibers::threads[threadIdx.x / 32 * 32 + lane].offered[turn], sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}
