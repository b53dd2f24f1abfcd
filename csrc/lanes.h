// What lets one piece of element math serve a CUDA thread's scalars and a CPU's SIMD vectors.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 warns about its own header
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#ifdef __CUDACC__
#define KERNEL_FN __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#else
#define KERNEL_FN inline
#endif
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace fused {

template <class V, class = void>
struct Lanes {
  using Scalar = V;
  template <class T>
  using Like = T;
};

#ifndef __CUDACC__
template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount>
using Vector = typename VectorOf<T, kCount>::Type;

template <class V>
struct Lanes<V, std::void_t<decltype(std::declval<V>()[0])>> {
  using Scalar = std::decay_t<decltype(std::declval<V>()[0])>;
  static constexpr int kCount = sizeof(V) / sizeof(Scalar);
  template <class T>
  using Like = Vector<T, kCount>;
};
#endif

template <class V>
using Scalar = typename Lanes<V>::Scalar;
// As many lanes as V has, of type T.
template <class V, class T>
using Like = typename Lanes<V>::template Like<T>;
template <class V>
constexpr bool kIsVector = !std::is_same_v<V, Scalar<V>>;

template <class T, class V>
KERNEL_FN Like<V, T> convert(V value) {
#ifndef __CUDACC__
  if constexpr (kIsVector<V>) {
    return __builtin_convertvector(value, Like<V, T>);
  } else
#endif
    return T(value);
}

// The same bits, lane by lane.
template <class T, class V>
KERNEL_FN Like<V, T> bit_cast(V from) {
  Like<V, T> to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// `value` in every lane, unless it is a vector already.
template <class V, class T>
KERNEL_FN V spread(T value) {
  if constexpr (kIsVector<V> && !kIsVector<T>) {
    return Scalar<V>(value) - V{};
  } else {
    return value;
  }
}

// The operator ?:, which cannot be overloaded.
template <class Mask, class V>
KERNEL_FN V choose(Mask mask, V yes, V no) {
  return mask ? yes : no;
}

// A NaN in `a` comes through.
template <class V, class T>
KERNEL_FN V smaller(V a, T other) {
  const V b = spread<V>(other);
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float, 16>>) return _mm512_min_ps(b, a);
#endif
  return b < a ? b : a;
}
template <class V, class T>
KERNEL_FN V larger(V a, T other) {
  const V b = spread<V>(other);
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float, 16>>) return _mm512_max_ps(b, a);
#endif
  return b > a ? b : a;
}

template <class V>
KERNEL_FN V magnitude(V value) {
  if constexpr (kIsVector<V>) {
    using Bits = std::conditional_t<sizeof(Scalar<V>) == 8, uint64_t, uint32_t>;
    return bit_cast<Scalar<V>>(bit_cast<Bits>(value) & (~Bits(0) >> 1));
  } else {
    return std::fabs(value);
  }
}

template <class V>
KERNEL_FN V square_root(V value) {
  if constexpr (kIsVector<V>) {
    for (int j = 0; j < Lanes<V>::kCount; ++j) value[j] = std::sqrt(value[j]);
    return value;
  } else {
    return std::sqrt(value);
  }
}

// `smaller` and `larger` in one instruction on a GPU, where nothing depends on what a NaN becomes.
template <class V>
KERNEL_FN V at_most(V value, Scalar<V> limit) {
#ifdef __CUDACC__
  return fmin(value, limit);
#else
  return smaller(value, limit);
#endif
}
template <class V>
KERNEL_FN V at_least(V value, Scalar<V> limit) {
#ifdef __CUDACC__
  return fmax(value, limit);
#else
  return larger(value, limit);
#endif
}

// The magnitude of `value`, or `least` if that is more.
template <class V, class T>
KERNEL_FN V magnitude_from(V value, T least) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float, 16>>)
    return _mm512_range_ps(value, spread<V>(least), 11);
#endif
  return at_least(magnitude(value), least);
}
// The same with the sign of `value`, which is a float.
template <class V, class T>
KERNEL_FN V away_from_zero(V value, T least) {
#if __CUDA_ARCH__ >= 860
  asm("max.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(least));
  return value;
#elif defined(__AVX512F__)
  if constexpr (sizeof value == 64) return _mm512_range_ps(value, spread<V>(least), 3);
#endif
  return bit_cast<float>(bit_cast<uint32_t>(magnitude_from(value, least)) |
                         (bit_cast<uint32_t>(value) & 1u << 31));
}

// `factor` over the root of a normal number, good to 3 ulp.
template <class V, class T>
KERNEL_FN V over_root(T factor, V value) {
#if defined(__CUDACC__)
  if constexpr (std::is_same_v<V, float>) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
    return factor * value;
  } else {
    return factor * rsqrt(value);
  }
#else
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float, 16>>) {
    const V guess = _mm512_rsqrt14_ps(value);
    return (0.5f * factor * guess) * (3 - guess * (guess * value));  // Newton's method
  }
#endif
  return factor / square_root(value);
#endif
}

template <class V>
constexpr Scalar<V> kLeastNormal = sizeof(Scalar<V>) == 8 ? 0x1p-1022 : 0x1p-126;

// Anything below the least normal number counts as that, so the result is finite.
template <class V>
KERNEL_FN V inverse_sqrt(V value) {
  return over_root(Scalar<V>(1), at_least(value, kLeastNormal<V>));
}

// A quotient good to 2 ulp, for sums that only steer a search.
template <class V>
KERNEL_FN V rough_quotient(V a, V b) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<V, float>) return __fdividef(a, b);
#endif
  return a / b;
}

}  // namespace fused
