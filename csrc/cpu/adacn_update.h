// AdaCN's update on the CPU. A row is read from memory once; its second reading hits the cache.
#pragma once

#include "adacn_short_rows.h"

namespace fused::cpu {

// Shorter rows do not stay long enough in the update for the hardware's prefetchers to fall idle.
constexpr int kPrefetchFrom = 2048;

// Solves the secant equation of row r, and keeps its previous step so that it is derived only once.
template <class W, class G, class S, class A = Wide<W>>
adacn::Segment<A> solve_row(Block& block, const adacn::Work<W, G, S>& work, int r, A* kept) {
  const A scale = work.last_scale(r);
  const auto visit = [&](auto, auto& sums, auto& s, auto x, auto g, auto m, auto v) {
    s = adacn::displacement(scale, m, v);
    add_secant(work.step, s, sums, x, g);
  };
  const auto sums = block.map<adacn::Secant<A>>(work.row_slice(r), visit, Out<A>{kept},
                                                work.decayed(), work.g, in(work.m), in(work.v));
  const A gap = sums.at[adacn::kDot] - work.last_slope(r);
  return adacn::Segment<A>::solve(gap, sums.at[adacn::kFourth], work.step.eps);
}

// A split row has no `kept` step.
template <class W, class G, class S, class A = Wide<W>>
adacn::Outcome<A> update_row(Block& block, const adacn::Work<W, G, S>& work, Slice row,
                             adacn::Segment<A> segment, const A* kept) {
  const A scale = work.last_scale(0);
  const bool prefetch = kept && row.count >= kPrefetchFrom;
  const auto visit = [&](auto i, auto& outcome, auto last, auto& x, auto g, auto& m, auto& v,
                         auto& b) {
    if (prefetch) {  // what the next row's sums will read
      const int64_t next = row.start + row.count + i[0];
      __builtin_prefetch(work.g + next, 0, 2);
      __builtin_prefetch(work.m + next, 0, 2);
      __builtin_prefetch(work.v + next, 0, 2);
    }
    if (!kept) last = adacn::displacement(scale, m, v);
    update_element(work.step, segment, work.shift, work.noise(row, i), outcome, last, x, g, m, v,
                   b);
  };
  return block.map<adacn::Outcome<A>>(row, visit, kept, work.x, work.g, work.m, work.v, work.b);
}

template <class W, class G, class S, class A = Wide<W>>
adacn::Outcome<A> update_tile(Block& block, const adacn::Work<W, G, S>& work) {
  using namespace adacn;
  const bool split = work.entry.chunks;
  Outcome<A> total;
  Segment<A> segments[kThreads];
  alignas(kVectorBytes) A steps[kLongRow];
  const int batch = larger(kBatch / work.slice.count, 1);
  for (int first = 0; first < work.rows; first += batch) {
    const int end = smaller(first + batch, work.rows);
    if (!split && work.slice.count <= kShortRow) {
      total.merge(update_short_rows(block, work, first, end - first).at);
      continue;
    }
    A* const kept = split ? nullptr : steps - work.row_slice(first).start;  // indexed like x
    for (int r = first; r < end; ++r) {
      segments[r] = split ? work.split_segment() : solve_row(block, work, r, kept);
    }
    for (int r = first; r < end; ++r) {
      Outcome<A> outcome;
      if (segments[r].skipped) {
        outcome.at[kSkipped] = work.starts_row();
      } else {
        outcome = update_row(block, work, work.row_slice(r), segments[r], kept);
      }
      if (!split) {
        remember(work.last_scale(r), work.last_slope(r), segments[r].skipped, work.step.scale,
                 outcome.at[kSlope]);
      }
      total.merge(outcome.at);
    }
  }
  return total;
}

}  // namespace fused::cpu
