// AdaCN's update for rows so short that they would leave most lanes idle. Vectors run across rows,
// and what differs by row goes through buffers with one value per element.
#pragma once

#include <algorithm>

#include "../adacn/args.h"
#include "block.h"

namespace fused::cpu {

constexpr int kShortRow = 16;
constexpr int kBatch = 256;  // elements of neighbouring rows that are taken together

template <class A>
struct RowBuffer {
  Block& block;
  const Slice all;
  const int rows, width;
  alignas(kVectorBytes) A by_element[kBatch + kShortRow], by_row[kBatch];

  RowBuffer(Block& b, Slice slice, int count)
      : block(b), all(slice), rows(count), width(slice.count / count) {}

  // Both of these are indexed like the tensor.
  Out<A> elements() { return {by_element - all.start}; }
  const A* repeat(const A* values) {
    if (width == 1) return values - all.start;
    // Each fill runs past its row's end, where the next one overwrites it.
    for (int r = 0; r < rows; ++r) std::fill_n(by_element + r * width, kShortRow, values[r]);
    return by_element - all.start;
  }

  const A* row_sums() {
    if (width == 1) return by_element;
    const auto add = [](auto, auto& sum, auto value) { sum.add(0, value); };
    for (int r = 0; r < rows; ++r) {
      by_row[r] = block.map<Tally<A, 1>>({r * width, width}, add, in(by_element)).at[0];
    }
    return by_row;
  }
};

template <class W, class G, class S, class A = Wide<W>>
adacn::Outcome<A> update_short_rows(Block& block, const adacn::Work<W, G, S>& work, int first,
                                    int rows) {
  using namespace adacn;
  using Nothing = Tally<A, 0>;
  const Slice all{work.row_slice(first).start, rows * work.slice.count}, each_row{0, rows};
  A *const scales = &work.last_scale(first), *const slopes = &work.last_slope(first);
  RowBuffer<A> steps(block, all, rows), terms(block, all, rows), fourths(block, all, rows),
      factors(block, all, rows);

  const auto secant = [&](auto, auto&, auto scale, auto& s, auto& dot, auto& fourth, auto x, auto g,
                          auto m, auto v) {
    Secant<decltype(scale)> sums;
    s = displacement(scale, m, v);
    add_secant(work.step, s, sums, x, g);
    dot = sums.at[kDot], fourth = sums.at[kFourth];
  };
  block.map<Nothing>(all, secant, factors.repeat(scales), steps.elements(), terms.elements(),
                     fourths.elements(), work.decayed(), work.g, in(work.m), in(work.v));

  // From here on, a NaN coefficient marks a skipped row.
  const auto solve = [&](auto, auto&, auto dot, auto fourth, auto slope, auto& coefficient) {
    const auto segment = Segment<decltype(dot)>::solve(dot - slope, fourth, work.step.eps);
    coefficient = segment.skipped ? fourth : segment.coefficient;
  };
  block.map<Nothing>(each_row, solve, terms.row_sums(), fourths.row_sums(), in(slopes),
                     Out<A>{factors.by_row});

  const auto update = [&](auto i, auto& total, auto last, auto coefficient, auto& slope, auto& x,
                          auto g, auto& m, auto& v, auto& b) {
    using V = decltype(last);
    const Segment<V> segment{coefficient, coefficient != coefficient};
    Outcome<V> outcome;
    auto new_x = x;
    auto new_m = m, new_v = v, new_b = b;
    update_element(work.step, segment, work.shift, work.noise(all, i), outcome, last, new_x, g,
                   new_m, new_v, new_b);
    const auto keep = [&](auto& old, auto updated) {
      round_to(old, segment.skipped ? widen(old) : widen(updated), Like<V, uint32_t>{});
    };
    keep(x, new_x), keep(m, new_m), keep(v, new_v), keep(b, new_b);
    slope = segment.skipped ? V{} : outcome.at[kSlope];
    total.add(kSquares, segment.skipped ? V{} : outcome.at[kSquares]);
  };
  auto outcome =
      block.map<Outcome<A>>(all, update, in(steps.elements().data), factors.repeat(factors.by_row),
                            terms.elements(), work.x, work.g, work.m, work.v, work.b);

  const auto finish = [&](auto, auto& total, auto coefficient, auto sum, auto& scale, auto& slope) {
    using V = decltype(sum);
    remember(scale, slope, coefficient != coefficient, work.step.scale, sum);
    total.add(kSkipped, coefficient != coefficient ? V{} + 1 : V{});
  };
  outcome.merge(block
                    .map<Outcome<A>>(each_row, finish, in(factors.by_row), terms.row_sums(),
                                     Out<A>{scales}, Out<A>{slopes})
                    .at);
  return outcome;
}

}  // namespace fused::cpu
