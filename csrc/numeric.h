// Storage types, rounding and random bits, shared by the CPU and CUDA kernels.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define KERNEL_FN __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#else
#define KERNEL_FN inline
#endif
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace cubic {

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr Wide<T> kLargest = 0x1.fffffep127f;
template <>
inline constexpr double kLargest<double> = 0x1.fffffffffffffp1023;
template <>
inline constexpr float kLargest<BFloat16> = 0x1.fep127f;
template <>
inline constexpr float kLargest<Half> = 65504.f;

template <class To, class From>
KERNEL_FN To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Plain selects vectorize where fmin and fmax do not. A NaN in `a` comes through.
template <class T>
KERNEL_FN T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
KERNEL_FN T larger(T a, T b) {
  return b > a ? b : a;
}
template <class T>
KERNEL_FN T saturate(T value, T limit) {
  return larger(smaller(value, limit), -limit);
}
template <class T>
KERNEL_FN bool is_finite(T value) {
  return std::fabs(value) <= kLargest<T>;
}
template <class T>
KERNEL_FN T finite_or_zero(T value) {
  return is_finite(value) ? value : T(0);
}

template <class T>
KERNEL_FN T inverse_sqrt(T value) {
#ifdef __CUDACC__
  return rsqrt(value);
#else
  return T(1) / std::sqrt(value);
#endif
}

// A quotient good to 2 ulp, for sums that only steer a search.
template <class T>
KERNEL_FN T rough_quotient(T a, T b) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<T, float>) return __fdividef(a, b);
#endif
  return a / b;
}

// Half is converted by hand because compilers do not vectorize their own conversion on AVX2.
// Its subnormals are moved into the first normal binade by adding 2^-14, which keeps their spacing.
constexpr float kHalfMinNormal = 0x1p-14f;
constexpr uint32_t kHalfBias = 112u << 23, kOneBinade = 1u << 23;

KERNEL_FN float widen(float value) { return value; }
KERNEL_FN double widen(double value) { return value; }
KERNEL_FN float widen(BFloat16 value) { return bit_cast<float>(uint32_t(value.bits) << 16); }
KERNEL_FN float widen(Half value) {
  const uint32_t bits = value.bits, body = (bits & 0x7fff) << 13;
  const float normal = bit_cast<float>(body + (body >= 31u << 23 ? 2 * kHalfBias : kHalfBias));
  const float subnormal = bit_cast<float>(body + kHalfBias + kOneBinade) - kHalfMinNormal;
  const float magnitude = body < kOneBinade ? subnormal : normal;
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | (bits & 0x8000) << 16);
}

// Rounds away from zero with a probability equal to the part that is cut off.
// `noise` holds 16 random bits.
template <class T>
KERNEL_FN T narrow(Wide<T> value, uint32_t noise) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {uint16_t((bit_cast<uint32_t>(value) + noise) >> 16)};
  } else if constexpr (std::is_same_v<T, Half>) {
    const float magnitude = std::fabs(value);
    const uint32_t body = magnitude < kHalfMinNormal
                              ? bit_cast<uint32_t>(magnitude + kHalfMinNormal) - kOneBinade
                              : bit_cast<uint32_t>(magnitude);
    const uint32_t rounded = smaller((body - kHalfBias + (noise >> 3)) >> 13, 0x7fffu);
    return {uint16_t(rounded | (bit_cast<uint32_t>(value) >> 16 & 0x8000))};
  } else {
    return value;
  }
}

// A counter-based generator: MurmurHash3's finalizer over a Weyl sequence. Feeding the result back
// as the key derives the key of a sub-stream.
KERNEL_FN uint32_t random_bits(uint32_t key, uint32_t counter) {
  uint32_t h = key + (counter + 1) * 0x9e3779b9u;
  h = (h ^ h >> 16) * 0x85ebca6bu;
  h = (h ^ h >> 13) * 0xc2b2ae35u;
  return h ^ h >> 16;
}

// What a pass reduces: kSums sums, followed by kMinima minima.
template <class T, int kSums, int kMinima = 0>
struct Tally {
  using Value = T;
  static constexpr int kSize = kSums + kMinima;
  T at[kSize ? kSize : 1];

  static KERNEL_FN T identity(int k) { return k < kSums ? T(0) : T(INFINITY); }
  static KERNEL_FN T combine(int k, T a, T b) { return k < kSums ? a + b : smaller(a, b); }

  KERNEL_FN Tally() { UNROLL for (int k = 0; k < kSize; ++k) at[k] = identity(k); }
  KERNEL_FN void add(int k, T value) { at[k] = combine(k, at[k], value); }
  template <class U>
  KERNEL_FN void merge(const U* other) {
    UNROLL for (int k = 0; k < kSize; ++k) add(k, T(other[k]));
  }
  KERNEL_FN void write(double* out) const { UNROLL for (int k = 0; k < kSize; ++k) out[k] = at[k]; }
};
using NoTally = Tally<float, 0>;

}  // namespace cubic
