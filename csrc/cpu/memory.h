// Moves SIMD vectors and bundles of any storage type between memory and registers.
#pragma once

#include "bundle.h"

namespace fused::cpu {

template <class V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V value;
};

// The first `count` elements. The other lanes read as zeros, and are not written.
template <int kCount, class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
inline auto load(const T* data, int count) {
  using V = Vector<T, kCount>;
  if (count >= kCount) return V(reinterpret_cast<const Unaligned<V>*>(data)->value);
#ifdef __AVX512F__
  const uint64_t bytes = _bzhi_u64(~0ull, count * sizeof(T));
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(bytes, data));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(bytes, data));
  if constexpr (sizeof(V) == 16) return V(_mm_maskz_loadu_epi8(bytes, data));
#endif
  V result{};
  memcpy(&result, data, count * sizeof(T));
  return result;
}

template <class V>
inline void store(Scalar<V>* data, V value, int count) {
  if (count >= Lanes<V>::kCount) return void(reinterpret_cast<Unaligned<V>*>(data)->value = value);
#ifdef __AVX512F__
  const uint64_t bytes = _bzhi_u64(~0ull, count * sizeof *data);
  if constexpr (sizeof value == 64) return _mm512_mask_storeu_epi8(data, bytes, __m512i(value));
  if constexpr (sizeof value == 32) return _mm256_mask_storeu_epi8(data, bytes, __m256i(value));
  if constexpr (sizeof value == 16) return _mm_mask_storeu_epi8(data, bytes, __m128i(value));
#endif
  const V copy = value;  // or `value` would live in memory on the way above too
  memcpy(data, &copy, count * sizeof *data);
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

template <class T>
using Bundled = Bundle<Native<Wide<T>>>;

// How much of a bundle exists in memory: either this, or a number of elements.
struct Whole {};

template <class T>
inline Bundled<T> read(const T* data, int count) {
  constexpr int kLanes = kNativeLanes<Wide<T>>;
  return bundle_of([&](int k) {
    const int rest = count - k * kLanes;
    return rest > 0 ? load<kLanes>(data + k * kLanes, rest) : Native<Wide<T>>{};
  });
}
template <class T>
inline void write(T* data, const Bundled<T>& values, int count) {
  constexpr int kLanes = kNativeLanes<Wide<T>>;
  UNROLL for (int k = 0; k < kBundle; ++k) {
    if (const int rest = count - k * kLanes; rest > 0) store(data + k * kLanes, values.at[k], rest);
  }
}

// So few elements that one vector takes them. As a bundle, it is followed by zeros.
struct Few {
  int count;
};
template <class A>
inline Native<A> read(const A* data, Few few) {
  return load<kNativeLanes<A>>(data, few.count);
}
template <class A>
inline void write(A* data, Native<A> values, Few few) {
  store(data, values, few.count);
}
template <class A>
inline void write(A* data, Native<A> values) {
  write(data, Bundled<A>{{values}}, Lanes<Bundled<A>>::kCount);
}

// AVX-512 converts the narrow formats two vectors at a time.
template <class T>
inline Bundled<T> read(const T* data, Whole = {}) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bundle_of([&](int k) {
      const auto both = __m512i(load<32>(&data[k / 2 * 32].bits, 32));
      const auto own = __m512i((iota<16>() + k % 2 * 16) << 16);
      return Native<float>(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, own, both));
    });
  } else if constexpr (sizeof(T) == 1) {
    return bundle_of([&](int k) {
      const auto bytes = __m256i(load<32>(&data[k / 2 * 32].bits, 32));
      const auto wide = Vector<uint16_t, 32>(_mm512_cvtepi8_epi16(bytes));  // extends the sign
      const auto both = __m512i(std::is_same_v<T, E4M3> ? wide << 7 & 0xbfff : wide << 8);
      const auto half = k % 2 ? _mm512_extracti64x4_epi64(both, 1) : _mm512_castsi512_si256(both);
      return Native<float>(_mm512_cvtph_ps(half) * kHalves<T>);
    });
  }
#endif
  return read(data, Lanes<Bundled<T>>::kCount);
}
template <class T>
inline void write(T* data, const Bundled<T>& values, Whole = {}) {
#ifdef __AVX512F__
  if constexpr (std::is_class_v<T>) {
    UNROLL for (int k = 0; k < kBundle; k += 2) {
      const auto low = values.at[k], high = values.at[k + 1];
      const auto upper = __m512i(convert<uint16_t>(iota<32>() * 2 + 1));
      const auto half = [](auto value) { return __m256i(halves(value * (1 / kHalves<T>))); };
      const auto both = std::is_same_v<T, BFloat16>
                            ? _mm512_permutex2var_epi16(__m512i(low), upper, __m512i(high))
                            : _mm512_inserti64x4(_mm512_castsi256_si512(half(low)), half(high), 1);
      const auto bits = half_as<T>(Vector<uint16_t, 32>(both));
      store(&data[k * 16].bits, convert<decltype(T::bits)>(bits), 32);
    }
    return;
  }
#endif
  write(data, values, Lanes<Bundled<T>>::kCount);
}

// Calls visit(Whole{}) if `rest` elements fill a bundle of A, or else visit(rest) if there are any.
template <class A, class F>
inline void up_to(int rest, F visit) {
  if (__builtin_expect(rest >= Lanes<Bundled<A>>::kCount, true)) {
    visit(Whole{});
  } else if (rest > 0) {
    visit(rest);
  }
}

// Calls visit(i, count) for the bundles that cover `elements`.
template <class A, class F>
inline void each_bundle(int elements, F visit) {
  for (int i = 0; i < elements; i += Lanes<Bundled<A>>::kCount) {
    up_to<A>(elements - i, [&](auto count) { visit(i, count); });
  }
}

// Unless they are inlined first, GCC drops calls that do nothing but prefetch.
template <class T>
[[gnu::always_inline]] inline void prefetch(int count, const T* data) {
  UNROLL for (int i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(data + i);
}
template <class... T>
[[gnu::always_inline]] inline void prefetch(int count, int64_t at, const T*... data) {
  (prefetch(count, data + at), ...);
}

}  // namespace fused::cpu
