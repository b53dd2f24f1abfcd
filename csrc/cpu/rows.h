// Between a value for each element and a value for each row, where a vector holds several rows.
#pragma once

#include "memory.h"

namespace fused::cpu {

// Which row each of up to kMost elements is in.
template <class A, int kMost>
class RowMap {
  static constexpr int kLanes = kNativeLanes<A>;
  static_assert(kMost <= 2048, "or the division by multiplication is not exact");
  Like<Native<A>, int> rows[kMost / kLanes];
  int first_rows[kMost / kLanes];  // of the vector of rows that they are all in

 public:
  RowMap(int count, int width) {
    const int inverse = (1 << 19) / width + 1;
    for (int i = 0; i < count || i % (kBundle * kLanes); i += kLanes) {
      rows[i / kLanes] = (iota<kLanes>() + i) * inverse >> 19;
      first_rows[i / kLanes] = i * inverse >> 19 & -kLanes;
    }
  }

  // For each element of a bundle, its row's value.
  Bundled<A> spread(const A* by_row, size_t bundle) const {
    return bundle_of([&](int k) {
      const size_t at = bundle * kBundle + k;
      return pick(load<kLanes>(by_row + first_rows[at], kLanes), rows[at]);
    });
  }
};

// The sums of `rows` runs of 2 or more terms, as a tree over rows padded to a power of two. It
// works on whole vectors of rows, and the sums of those that do not exist are arbitrary.
template <class A, int kPadded = 2>
[[gnu::noinline, gnu::flatten]] void sum_rows(A* sums, const A* terms, int rows, int width) {
  using V = Native<A>;
  constexpr int kLanes = kNativeLanes<A>;
  if constexpr (kPadded < kLanes) {
    if (width > kPadded) return sum_rows<A, 2 * kPadded>(sums, terms, rows, width);
  }
  const auto fold_all = [&](auto padded) {
    for (int r = 0; r < rows; r += kLanes) {
      const auto part = [&](int k) { return padded(terms + (r + k * kLanes / kPadded) * width); };
      store(sums + r, fold_each<V, kPadded>(part), kLanes);
    }
  };
  constexpr auto kLane = iota<kLanes>();
  const int last = (width - 1) & -kLanes;
  const auto real = convert<A>(kLane % kPadded) < A(width - last);
  const auto whole = [](const A* from) { return load<kLanes>(from, kLanes); };
  if (width == kPadded) {
    fold_all(whole);
  } else if (kPadded < kLanes || last == 0) {
    const auto index = kPadded < kLanes ? kLane / kPadded * width + kLane % kPadded : kLane;
    fold_all([&](const A* from) { return real ? pick(whole(from), index) : V{}; });
  } else {
    fold_all([&](const A* from) {
      V sum = real ? whole(from + last) : V{};
      UNROLL for (int k = 0; k < kBundle - 1; ++k) {
        if (k * kLanes < last) sum += whole(from + k * kLanes);
      }
      return sum;
    });
  }
}

}  // namespace fused::cpu
