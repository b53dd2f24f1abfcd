// The types that numbers are stored in. Element math sees only float and double: it rounds a value
// to its format, and a Block then encodes it exactly.
#pragma once

#include "lanes.h"

namespace fused {

// Below kFloor, a format's spacing stays as it is there. Without one, values must not go so low.
struct BFloat16 {
  static constexpr auto kName = "bfloat16";
  static constexpr float kLargest = 0x1.fep127f, kFloor = 0;
  static constexpr int kMantissa = 7;
  uint16_t bits;
};
struct Half {
  static constexpr auto kName = "float16";
  static constexpr float kLargest = 65504, kFloor = 0x1p-14f;
  static constexpr int kMantissa = 10;
  uint16_t bits;
};
// A Half with one bit less of exponent, so its bits stand for 2^8 times as much.
struct E4M3 {
  static constexpr auto kName = "float8_e4m3fn";
  static constexpr float kLargest = 448, kFloor = 0x1p-6f;
  static constexpr int kMantissa = 3;
  uint8_t bits;
};
// The upper byte of a Half.
struct E5M2 {
  static constexpr float kLargest = 57344, kFloor = 0;
  static constexpr int kMantissa = 2;
  uint8_t bits;
};

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_class_v<T>, float, std::remove_const_t<T>>;

template <class T>
inline constexpr Wide<T> kLargest = T::kLargest;
template <>
inline constexpr float kLargest<float> = 0x1.fffffep127f;
template <>
inline constexpr double kLargest<double> = 0x1.fffffffffffffp1023;

// One of the two nearest numbers of type T: the one further from zero with a probability equal to
// the part that is cut off. `noise` is a random fraction of 2^32.
template <class T, class V, class U>
KERNEL_FN V round_to(V value, U noise) {
  if constexpr (std::is_class_v<T>) {
    constexpr int kCut = 23 - T::kMantissa;
    const auto cut = [&](V whole) {
      return bit_cast<float>((bit_cast<uint32_t>(whole) + (noise >> (32 - kCut))) & ~0u << kCut);
    };
    if constexpr (T::kFloor == 0) return cut(value);
    // A small value is lifted into the lowest binade, whose spacing is the same.
    const V lift = away_from_zero(value, T::kFloor);
    const auto small = lift != value;
    const V rounded = cut(choose(small, value + lift, value));
    return choose(small, rounded - lift, rounded);
  }
  return value;
}

// Halves in arithmetic that every processor has, for those with no instruction for them.
constexpr uint32_t kHalfBias = 112u << 23, kOneBinade = 1u << 23;

template <class U>
KERNEL_FN Like<U, float> from_half(U bits) {
  const U body = (bits & 0x7fff) << 13;
  const auto normal = bit_cast<float>(body >= 31u << 23 ? body + 2 * kHalfBias : body + kHalfBias);
  const auto subnormal = bit_cast<float>(body + kHalfBias + kOneBinade) - Half::kFloor;
  const auto size = body < kOneBinade ? subnormal : normal;
  return bit_cast<float>(bit_cast<uint32_t>(size) | (bits & 0x8000) << 16);
}
template <class V>
KERNEL_FN Like<V, uint32_t> to_half(V value) {
  const V size = magnitude(value);
  const auto body = size < Half::kFloor ? bit_cast<uint32_t>(size + Half::kFloor) - kOneBinade
                                        : bit_cast<uint32_t>(size);
  const auto bits = (body - kHalfBias) >> 13, infinite = bit_cast<uint32_t>(size) >> 13 & 0x7fff;
  return (size <= Half::kLargest ? bits : infinite) | (bit_cast<uint32_t>(value) >> 16 & 0x8000);
}

// The bits of the Half that a byte stands for, which kHalves<T> then multiplies. U is 16 bits wide
// or more, and the way back leaves other bits above the byte.
template <class T>
constexpr float kHalves = std::is_same_v<T, E4M3> ? 256 : 1;
template <class T, class U>
KERNEL_FN U as_half(U bits) {
  if constexpr (std::is_same_v<T, E4M3>) return (bits + (bits & 0x80)) << 7;
  if constexpr (std::is_same_v<T, E5M2>) return bits << 8;
  return bits;
}
template <class T, class U>
KERNEL_FN U half_as(U half) {
  if constexpr (std::is_same_v<T, E4M3>) return half >> 7 | (half >> 8 & 0x80);
  if constexpr (std::is_same_v<T, E5M2>) return half >> 8;
  return half;
}

}  // namespace fused
