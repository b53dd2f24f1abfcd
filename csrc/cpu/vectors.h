// Moves SIMD vectors of any storage type between memory and registers.
#pragma once

#include "../numeric.h"

namespace fused::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

// The first `count` elements. The other lanes read as zeros, and are not written.
template <int kCount, class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
inline auto load(const T* data, int count) {
  Vector<T, kCount> result{};
#ifdef __AVX512F__
  const uint64_t bytes = _bzhi_u64(~0ull, count * sizeof(T));
  if (count < kCount) {
    if constexpr (sizeof result == 64)
      return decltype(result)(_mm512_maskz_loadu_epi8(bytes, data));
    if constexpr (sizeof result == 32)
      return decltype(result)(_mm256_maskz_loadu_epi8(bytes, data));
    if constexpr (sizeof result == 16) return decltype(result)(_mm_maskz_loadu_epi8(bytes, data));
  }
#endif
  memcpy(&result, data, count * sizeof(T));
  return result;
}

template <class V>
inline void store(Scalar<V>* data, V value, int count) {
#ifdef __AVX512F__
  const uint64_t bytes = _bzhi_u64(~0ull, count * sizeof *data);
  if (count < Lanes<V>::kCount) {
    if constexpr (sizeof value == 64) return _mm512_mask_storeu_epi8(data, bytes, __m512i(value));
    if constexpr (sizeof value == 32) return _mm256_mask_storeu_epi8(data, bytes, __m256i(value));
  }
#endif
  memcpy(data, &value, count * sizeof *data);
}

template <int kCount, template <class> class Format>
inline Format<Vector<uint32_t, kCount>> load(const Format<uint16_t>* data, int count) {
  const auto bits = load<kCount>(&data->bits, count);
#if defined(__AVX512F__)  // GCC would widen each half on its own
  if constexpr (kCount == 16) return {Vector<uint32_t, 16>(_mm512_cvtepu16_epi32(__m256i(bits)))};
#endif
  return {convert<uint32_t>(bits)};
}

template <template <class> class Format, class Bits>
inline void store(Format<uint16_t>* data, Format<Bits> value, int count) {
  store(&data->bits, convert<uint16_t>(value.bits), count);
}

template <int... kIndex>
constexpr Vector<int, sizeof...(kIndex)> iota(std::integer_sequence<int, kIndex...>) {
  return Vector<int, sizeof...(kIndex)>{kIndex...};
}

// Combines all lanes, halving the vector each time.
template <class V, class Combine>
inline Scalar<V> fold(V value, Combine combine) {
  if constexpr (Lanes<V>::kCount == 2) {
    return combine(value[0], value[1]);
  } else {
    Vector<Scalar<V>, Lanes<V>::kCount / 2> halves[2];
    memcpy(halves, &value, sizeof value);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

}  // namespace fused::cpu
