// SIMD vectors, and sums and shuffles across their lanes.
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

template <class A>
inline constexpr int kNativeLanes = kVectorBytes / sizeof(A);
template <class A>
using Native = Vector<A, kNativeLanes<A>>;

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
template <int kCount>
constexpr Vector<int, kCount> iota() {
  return iota(std::make_integer_sequence<int, kCount>());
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

template <class V>
inline Scalar<V> sum_of(V value) {
  return fold(value, [](auto a, auto b) { return a + b; });
}

}  // namespace fused::cpu
