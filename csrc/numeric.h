// Storage types, rounding and random bits, shared by the CPU and CUDA kernels.
#pragma once

#include "lanes.h"

// Declares the fields of a record that Python shares, and keeps their text for it to check.
#define FIELDS(...) \
  __VA_ARGS__       \
  static constexpr const char* kFields = #__VA_ARGS__;

namespace fused {

// In memory, Bits is uint16_t. In a CPU's registers it is a vector of uint32_t.
template <class Bits>
struct BFloat16Of {
  Bits bits;
};
template <class Bits>
struct HalfOf {
  Bits bits;
};
using BFloat16 = BFloat16Of<uint16_t>;
using Half = HalfOf<uint16_t>;

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class V>
constexpr Wide<Scalar<V>> kLargest =
    std::is_same_v<Scalar<V>, double> ? 0x1.fffffffffffffp1023 : 0x1.fffffep127;
template <class Bits>
constexpr float kLargest<BFloat16Of<Bits>> = 0x1.fep127f;
template <class Bits>
constexpr float kLargest<HalfOf<Bits>> = 65504.f;

template <class V>
KERNEL_FN V saturate(V value, Scalar<V> limit) {
  return larger(smaller(value, limit), -limit);
}
// The same in one instruction, where nothing depends on what becomes of a NaN.
template <class V>
KERNEL_FN V confine(V value, Scalar<V> limit) {
#if defined(__CUDACC__)
  return fmax(fmin(value, limit), -limit);
#else
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float, 16>>)
    return _mm512_range_ps(value, spread<V>(limit), 2);
#endif
  return saturate(value, limit);
#endif
}
template <class V>
KERNEL_FN auto is_finite(V value) {
  return magnitude(value) <= kLargest<V>;
}
// The host refuses a hyperparameter outside its range, unless it is a tensor on the device.
KERNEL_FN bool in_range(double value, double most = 1e18) { return value >= 0 && value <= most; }
template <class V>
KERNEL_FN V finite_or_zero(V value) {
  return is_finite(value) ? value : V{};
}

// Half is converted by hand, in arithmetic that every processor has. Its subnormals are moved into
// the first normal binade by adding 2^-14, which keeps their spacing.
constexpr float kHalfMinNormal = 0x1p-14f;
constexpr uint32_t kHalfBias = 112u << 23, kOneBinade = 1u << 23;

template <class V>
KERNEL_FN V widen(V value) {
  return value;
}
template <class Bits>
KERNEL_FN Like<Bits, float> widen(BFloat16Of<Bits> value) {
  return bit_cast<float>(convert<uint32_t>(value.bits) << 16);
}
template <class Bits>
KERNEL_FN Like<Bits, float> widen(HalfOf<Bits> value) {
  const auto bits = convert<uint32_t>(value.bits), body = (bits & 0x7fff) << 13;
  const auto normal = bit_cast<float>(body >= 31u << 23 ? body + 2 * kHalfBias : body + kHalfBias);
  const auto subnormal = bit_cast<float>(body + kHalfBias + kOneBinade) - kHalfMinNormal;
  const auto size = body < kOneBinade ? subnormal : normal;
  return bit_cast<float>(bit_cast<uint32_t>(size) | (bits & 0x8000) << 16);
}

// Sets `out` to `value`. A 16-bit type rounds away from zero with a probability equal to the part
// that is cut off; `noise` holds 16 random bits.
template <class V, class U>
KERNEL_FN void round_to(V& out, V value, U) {
  out = value;
}
template <class Bits, class V, class U>
KERNEL_FN void round_to(BFloat16Of<Bits>& out, V value, U noise) {
  out.bits = (bit_cast<uint32_t>(value) + noise) >> 16;
}
template <class Bits, class V, class U>
KERNEL_FN void round_to(HalfOf<Bits>& out, V value, U noise) {
  const V size = magnitude(value);
  const U body = size < kHalfMinNormal ? bit_cast<uint32_t>(size + kHalfMinNormal) - kOneBinade
                                       : bit_cast<uint32_t>(size);
  const U rounded = smaller((body - kHalfBias + (noise >> 3)) >> 13, 0x7fffu);
  out.bits = rounded | (bit_cast<uint32_t>(value) >> 16 & 0x8000);
}

// A counter-based generator: MurmurHash3's finalizer over a Weyl sequence. Feeding the result back
// as the key derives the key of a sub-stream.
template <class I>
KERNEL_FN Like<I, uint32_t> random_bits(uint32_t key, I counter) {
  auto h = key + (convert<uint32_t>(counter) + 1) * 0x9e3779b9u;
  h = (h ^ h >> 16) * 0x85ebca6bu;
  h = (h ^ h >> 13) * 0xc2b2ae35u;
  return h ^ h >> 16;
}

// What a pass reduces: kSums sums, followed by kMinima minima.
template <class V, int kSums, int kMinima = 0>
struct Tally {
  using Value = V;
  template <class T>
  using Of = Tally<T, kSums, kMinima>;
  static constexpr int kSize = kSums + kMinima;
  V at[kSize ? kSize : 1];

  template <class T>
  static KERNEL_FN T combine(int k, T a, T b) {
    return k < kSums ? a + b : smaller(a, b);
  }

  KERNEL_FN Tally() {
    UNROLL for (int k = 0; k < kSize; ++k) at[k] = k < kSums ? V{} : spread<V>(INFINITY);
  }
  KERNEL_FN void add(int k, V value) { at[k] = combine(k, at[k], value); }
  template <class T>
  KERNEL_FN void merge(const T* other) {
    UNROLL for (int k = 0; k < kSize; ++k) add(k, other[k]);
  }
  KERNEL_FN void write(double* out) const { UNROLL for (int k = 0; k < kSize; ++k) out[k] = at[k]; }
};
using NoTally = Tally<float, 0>;

}  // namespace fused
