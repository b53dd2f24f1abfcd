// The GPU's Block: loops and reductions over the threads of one CUDA block.
#pragma once

#include "fragment.cuh"

namespace fused::cuda {

constexpr int kWarp = 32;

// An operand of Block::map, loaded on construction.
template <class T, class Span>
struct Held : Fragment<T, Span> {
  T* data;
  KERNEL_FN Held(T* from, const Span& span) : data(from) { this->load(from, span); }
  KERNEL_FN Held(Out<T> to, const Span&) : data(to.data) {}
};

struct Block {
  int64_t index;

  KERNEL_FN bool leads() const { return threadIdx.x == 0; }

  // Gives every thread the total of its team of `lanes` neighbours. All threads must call it.
  template <class Result>
  KERNEL_FN Result reduce(Result result, int lanes = kThreads) const {
    for (int distance = smaller(lanes, kWarp) / 2; distance; distance /= 2) {
      UNROLL for (int k = 0; k < Result::kSize; ++k) {
        result.add(k, __shfl_xor_sync(0xffffffffu, result.at[k], distance));
      }
    }
    if (lanes <= kWarp) return result;

    __shared__ typename Result::Value warps[kThreads / kWarp][Result::kSize];
    if (threadIdx.x % kWarp == 0) {
      UNROLL for (int k = 0; k < Result::kSize; ++k) warps[threadIdx.x / kWarp][k] = result.at[k];
    }
    __syncthreads();  // every warp has written
    Result total;
    const int first = (threadIdx.x & -lanes) / kWarp;
#pragma unroll 1
    for (int warp = first; warp < first + lanes / kWarp; ++warp) total.merge(warps[warp]);
    __syncthreads();  // every warp has read, so the next reduction may write
    return total;
  }

  template <class F>
  KERNEL_FN void each(int64_t count, F visit) const {
#pragma unroll 2
    for (int64_t i = threadIdx.x; i < count; i += kThreads) visit(i);
  }

  // Visits this block's share of `count` items.
  template <class F>
  KERNEL_FN void each_own(int64_t count, F visit) const {
    if (index * kThreads + threadIdx.x < count) visit(index * kThreads + threadIdx.x);
  }

  // Calls visit(i, tally, operand[slice.start + i]...) for every i in the slice, and returns this
  // thread's tally. All loads are issued before the first use, to keep many bytes in flight.
  template <class Result, class F, class... Operands>
  KERNEL_FN Result map(Slice slice, F visit, Operands... operands) const {
    using Share = Span<kWidest<Element<Operands>...>>;
    Result result;
#pragma unroll 1
    for (Share span(slice, threadIdx.x, kThreads); !span.done(); span.advance()) {
      apply(span, visit, result, Held<Element<Operands>, Share>(operands, span)...);
    }
    return result;
  }

 private:
  template <class Share, class F, class Result, class... H>
  static KERNEL_FN void apply(const Share& span, F& visit, Result& result, H&&... held) {
    UNROLL for (int e = 0; e < Share::kHeld; ++e) {
      if (span.holds(e)) visit(span.index(e), result, held[e]...);
    }
    (held.store(held.data, span), ...);
  }
};

}  // namespace fused::cuda
