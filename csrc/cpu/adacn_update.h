// AdaCN's update on the CPU. A row is read from memory once; its second reading hits the cache.
#pragma once

#include "../adacn/args.h"
#include "block.h"

namespace cubic::cpu {

template <class W, class S, class A = Wide<W>>
adacn::Outcome<A> update_row(Block& block, const adacn::Work<W, S>& work, Slice row,
                             adacn::Segment<A> segment) {
  const auto run = [&](auto logical) {
    const auto visit = [&, step = work.step](int i, adacn::Outcome<A>& outcome, W& x, W g, S& m,
                                             S& v, S& b) {
      const uint32_t noise = work.noise(logical(uint32_t(row.start) + i));
      W weight = x;
      S first = m, second = v, curvature = b;
      update_element(step, segment, work.shift, noise, outcome, weight, g, first, second,
                     curvature);
      x = weight, m = first, v = second, b = curvature;
    };
    return block.map<adacn::Outcome<A>>(row, visit, work.x, work.g, work.m, work.v, work.b);
  };
  if constexpr (sizeof(W) == 2 || sizeof(S) == 2) {
    if (work.order.channels.value > 1) {
      return run([&](uint32_t place) { return work.order.logical(place); });
    }
  }
  return run([](uint32_t place) { return place; });
}

template <class W, class S, class A = Wide<W>>
adacn::Outcome<A> update_tile(Block& block, const adacn::Work<W, S>& work) {
  using namespace adacn;
  const bool split = work.entry.chunks;
  Outcome<A> total;
  for (int r = 0; r < work.rows; ++r) {
    const Slice row = work.row_slice(r);
    const Segment<A> segment =
        split ? work.split_segment()
              : work.whole_segment(r, work.secant(block, row, work.last_scale(r)));
    Outcome<A> outcome;
    if (segment.skipped) {
      outcome.at[kSkipped] = work.starts_row();
    } else {
      outcome = update_row(block, work, row, segment);
    }
    if (!split) {
      remember(work.last_scale(r), work.last_slope(r), segment.skipped, work.step.scale,
               outcome.at[kSlope]);
    }
    total.merge(outcome.at);
  }
  return total;
}

}  // namespace cubic::cpu
