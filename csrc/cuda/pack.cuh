// Neighbouring elements as the raw words that one access moves. Decoding them is left until they
// are used, so that no load has to be waited for before the next is issued.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

#include "../formats.h"

namespace fused::cuda {

struct Pair {
  float at[2];
};

// Two elements, from the low bits of a word.
template <class T>
KERNEL_FN Pair decode(uint32_t bits) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {bit_cast<float>(bits << 16), bit_cast<float>(bits & 0xffff0000)};
  } else {
    if constexpr (sizeof(T) == 1) {
#if __CUDA_ARCH__ >= 890
      const auto format = std::is_same_v<T, E4M3> ? __NV_E4M3 : __NV_E5M2;
      const float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(uint16_t(bits), format));
      return {both.x, both.y};
#endif
      bits = as_half<T>(bits & 0xff) | as_half<T>(bits >> 8 & 0xff) << 16;
    }
#ifdef __CUDACC__
    const float2 both = __half22float2(__half2_raw{uint16_t(bits), uint16_t(bits >> 16)});
    return {both.x * kHalves<T>, both.y * kHalves<T>};
#else
    return {from_half(bits & 0xffff) * kHalves<T>, from_half(bits >> 16) * kHalves<T>};
#endif
  }
}

// The reverse, for values that T holds exactly.
template <class T>
KERNEL_FN uint32_t encode(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#ifdef __CUDACC__
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
#else
    return bit_cast<uint32_t>(low) >> 16 | bit_cast<uint32_t>(high);
#endif
  } else {
#if __CUDA_ARCH__ >= 890
    if constexpr (sizeof(T) == 1) {
      const auto format = std::is_same_v<T, E4M3> ? __NV_E4M3 : __NV_E5M2;
      return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, format);
    }
#endif
    low *= 1 / kHalves<T>, high *= 1 / kHalves<T>;
#ifdef __CUDACC__
    const __half2_raw both = __floats2half2_rn(low, high);
    const uint32_t first = both.x, second = both.y;
#else
    const uint32_t first = to_half(low), second = to_half(high);
#endif
    if constexpr (sizeof(T) == 2) return first | second << 16;
    return (half_as<T>(first) & 0xff) | (half_as<T>(second) & 0xff) << 8;
  }
}

template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Pack {
  using Word = std::conditional_t<std::is_class_v<T>, uint32_t, T>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T), kBits = 8 * sizeof(T);
  Word words[kCount / kPerWord];

  KERNEL_FN Wide<T> operator[](int j) const {
    if constexpr (kPerWord == 1) {
      return words[j];
    } else {
      return decode<T>(words[j / kPerWord] >> j % kPerWord / 2 * 16).at[j % 2];
    }
  }

  KERNEL_FN void set(const Wide<T> (&values)[kCount]) {
    UNROLL for (int j = 0; j < kCount; j += kPerWord) {
      Word& word = words[j / kPerWord];
      if constexpr (kPerWord == 1) word = values[j];
      if constexpr (kPerWord >= 2) word = encode<T>(values[j], values[j + 1]);
      if constexpr (kPerWord == 4) word |= encode<T>(values[j + 2], values[j + 3]) << 16;
    }
  }

  // An element as it lies in memory. `place` needs that part of the pack to be zeros.
  KERNEL_FN T raw(int j) const {
    if constexpr (kPerWord == 1) {
      return words[j];
    } else {
      return {decltype(T::bits)(words[j / kPerWord] >> j % kPerWord * kBits)};
    }
  }
  KERNEL_FN void place(int j, T element) {
    if constexpr (kPerWord == 1) {
      words[j] = element;
    } else {
      words[j / kPerWord] |= uint32_t(element.bits) << j % kPerWord * kBits;
    }
  }
};

}  // namespace fused::cuda
