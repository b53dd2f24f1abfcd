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
  if (count >= kCount) return memcpy(&result, data, sizeof result), result;
#ifdef __AVX512F__
  const uint64_t bytes = _bzhi_u64(~0ull, count * sizeof(T));
  if constexpr (sizeof result == 64) return decltype(result)(_mm512_maskz_loadu_epi8(bytes, data));
  if constexpr (sizeof result == 32) return decltype(result)(_mm256_maskz_loadu_epi8(bytes, data));
  if constexpr (sizeof result == 16) return decltype(result)(_mm_maskz_loadu_epi8(bytes, data));
#endif
  memcpy(&result, data, count * sizeof(T));
  return result;
}

template <class V>
inline void store(Scalar<V>* data, V value, int count) {
  if (count >= Lanes<V>::kCount) return void(memcpy(data, &value, sizeof value));
#ifdef __AVX512F__
  const uint64_t bytes = _bzhi_u64(~0ull, count * sizeof *data);
  if constexpr (sizeof value == 64) return _mm512_mask_storeu_epi8(data, bytes, __m512i(value));
  if constexpr (sizeof value == 32) return _mm256_mask_storeu_epi8(data, bytes, __m256i(value));
  if constexpr (sizeof value == 16) return _mm_mask_storeu_epi8(data, bytes, __m128i(value));
#endif
  memcpy(data, &value, count * sizeof *data);
}

// To integers twice as wide. GCC would widen each half on its own.
template <class T, class V>
inline Like<V, T> extend(V narrow) {
  using Result [[maybe_unused]] = Like<V, T>;
#ifdef __AVX512F__
  if constexpr (sizeof(Result) == 64) return Result(_mm512_cvtepu16_epi32(__m256i(narrow)));
#endif
#ifdef __AVX2__
  if constexpr (sizeof(Result) == 32 && sizeof(T) == 4)
    return Result(_mm256_cvtepu16_epi32(__m128i(narrow)));
  if constexpr (sizeof(Result) == 32 && sizeof(T) == 2)
    return Result(_mm256_cvtepu8_epi16(__m128i(narrow)));
#endif
  return convert<T>(narrow);
}

template <int kCount, class T, class = decltype(T::bits), class = void>
inline Vector<float, kCount> load(const T* data, int count) {
  const auto bits = load<kCount>(&data->bits, count);
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<float>(extend<uint32_t>(bits) << 16);
  } else {
    Vector<uint16_t, kCount> half;
    if constexpr (sizeof(T) == 1) half = as_half<T>(extend<uint16_t>(bits));
    if constexpr (sizeof(T) == 2) half = bits;
#ifdef __AVX512F__
    if constexpr (kCount == 16) return _mm512_cvtph_ps(__m256i(half)) * kHalves<T>;
#endif
#ifdef __F16C__
    if constexpr (kCount == 8) return _mm256_cvtph_ps(__m128i(half)) * kHalves<T>;
#endif
    return from_half(extend<uint32_t>(half)) * kHalves<T>;
  }
}

template <class V>
inline Like<V, uint16_t> halves(V value) {
#ifdef __AVX512F__
  if constexpr (sizeof value == 64)
    return Like<V, uint16_t>(_mm512_cvtps_ph(value, _MM_FROUND_TO_ZERO));
#endif
#ifdef __F16C__
  if constexpr (sizeof value == 32)
    return Like<V, uint16_t>(_mm256_cvtps_ph(value, _MM_FROUND_TO_ZERO));
#endif
  return convert<uint16_t>(to_half(value));
}

// `value` must have been rounded to T.
template <class T, class V, class Bits = decltype(T::bits)>
inline void store(T* data, V value, int count) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store(&data->bits, convert<Bits>(bit_cast<uint32_t>(value) >> 16), count);
  } else {
    store(&data->bits, convert<Bits>(half_as<T>(halves(value * (1 / kHalves<T>)))), count);
  }
}

// Lane j of the result is lane index[j] of `values`.
template <class V, class I>
inline V pick(V values, I index) {
#ifdef __clang__
  V result;
  for (int j = 0; j < Lanes<V>::kCount; ++j) result[j] = values[index[j] % Lanes<V>::kCount];
  return result;
#else
  return __builtin_shuffle(values, __builtin_convertvector(index, decltype(values < values)));
#endif
}

// The sums of neighbouring lanes: those of `a`, then those of `b`.
template <class V, int... kIndex>
inline V add_neighbours(V a, V b, std::integer_sequence<int, kIndex...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, 2 * kIndex...) +
         __builtin_shufflevector(a, b, 2 * kIndex + 1 ...);
#else
  const decltype(a < b) even{2 * kIndex...};
  return __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
#endif
}

template <class V>
inline V add_neighbours(V a, V b) {
  return add_neighbours(a, b, std::make_integer_sequence<int, Lanes<V>::kCount>());
}

// Lane r of the result is the sum of the lanes of row(r), in a tenth of the work of folding each.
template <class V, int kRows = Lanes<V>::kCount, class Row>
inline V fold_each(Row row, int first = 0) {
  if constexpr (kRows == 1) {
    return row(first);
  } else {
    return add_neighbours(fold_each<V, kRows / 2>(row, first),
                          fold_each<V, kRows / 2>(row, first + kRows / 2));
  }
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
