// The CPU's Block: one thread, whose SIMD lanes stand in for a CUDA block's threads.
#pragma once

#include "../tiles.h"

namespace cubic::cpu {

// Each lane keeps its own sums, so the compiler vectorizes without reordering any arithmetic.
constexpr int kLanes = 64;

template <class T>
inline T kZeros[kLongRow] = {};

template <class T>
inline T* operand(T* data, int64_t start) {
  if constexpr (std::is_const_v<T>) {
    if (!data) return kZeros<std::remove_const_t<T>>;
  }
  return data + start;
}
template <class T>
inline T* operand(Out<T> out, int64_t start) {
  return out.data + start;
}

struct Block {
  int64_t index;

  bool leads() const { return true; }

  template <class Result>
  Result reduce(const Result& result) const {
    return result;
  }

  template <class F>
  void each(int64_t count, F visit) const {
    for (int64_t i = 0; i < count; ++i) visit(i);
  }

  // Visits this block's share of `count` items.
  template <class F>
  void each_own(int64_t count, F visit) const {
    for (int64_t i = index * kThreads; i < smaller(count, (index + 1) * kThreads); ++i) visit(i);
  }

  // Calls visit(i, tally, operand[slice.start + i]...) for every i in the slice.
  template <class Result, class F, class... Operands>
  Result map(Slice slice, F visit, Operands... operands) const {
    return loop<Result>(slice.count, visit, operand(operands, slice.start)...);
  }

 private:
  template <class Result, class F, class... T>
  static Result loop(int count, F visit, T*... data) {
    constexpr int kSize = Result::kSize;
    alignas(64) typename Result::Value lanes[kSize + 1][kLanes];
    UNROLL for (int k = 0; k < kSize; ++k) {
      for (int j = 0; j < kLanes; ++j) lanes[k][j] = Result::identity(k);
    }
    for (int first = 0; first < count; first += kLanes) {
      const int width = smaller(kLanes, count - first);
#pragma GCC ivdep
      for (int j = 0; j < width; ++j) {
        Result lane;
        UNROLL for (int k = 0; k < kSize; ++k) lane.at[k] = lanes[k][j];
        visit(first + j, lane, data[first + j]...);
        UNROLL for (int k = 0; k < kSize; ++k) lanes[k][j] = lane.at[k];
      }
    }
    Result result;
    UNROLL for (int k = 0; k < kSize; ++k) result.at[k] = fold<Result, kLanes / 2>(k, lanes[k]);
    return result;
  }

  template <class Result, int kHalf, class T>
  static T fold(int k, T* lanes) {
#pragma GCC unroll 1
    for (int j = 0; j < kHalf; ++j) lanes[j] = Result::combine(k, lanes[j], lanes[j + kHalf]);
    if constexpr (kHalf > 1) return fold<Result, kHalf / 2>(k, lanes);
    return lanes[0];
  }
};

}  // namespace cubic::cpu
