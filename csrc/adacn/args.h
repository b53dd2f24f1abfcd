// The records of AdaCN's passes.
#pragma once

#include "../tiles.h"
#include "math.h"

namespace fused::adacn {

constexpr int kTallySize = 4;  // doubles per tile in `partials`, and per range in `sums`

struct Settings {
  FIELDS(double grad_scale, found_inf, max_grad_norm;)
};
struct Group {
  FIELDS(double lr, beta1, beta2, eps, rho, theta, weight_decay, decoupled, maximize;)
};
// Over the tensors that have a gradient. After the norm pass, `dot` is g.g.
struct Totals {
  FIELDS(double dot, fourth, slope, last_norm_sq;)
};
// Tiles to be summed. Range i < tensors covers tensor i; each later one covers a long row.
struct Range {
  FIELDS(int64_t first_tile, tiles, tensor;)
};

struct Args : Tiling {
  FIELDS(const Range* ranges;
         int64_t range_count, global_scope;
         double *partials, *sums;
         Totals* totals;
         void* constants;                         // per tensor: its Step
         void *exp_avg, *exp_avg_sq, *curvature;  // per element
         void *last_scale, *last_slope;           // per segment
         double *step, *last_norm_sq, *skipped;)  // per tensor

  KERNEL_FN const Settings& settings() const {
    return *reinterpret_cast<const Settings*>(table + 2 * tensors);
  }
  KERNEL_FN const Group& group(int64_t tensor) const {
    return reinterpret_cast<const Group*>(&settings() + 1)[entries[tensor].group];
  }
  KERNEL_FN bool moves(int64_t tensor) const { return active(tensor) && settings().found_inf == 0; }
};

// One tile, with its operands typed and its element functions bound.
template <class W, class G, class S>
struct Work : Tile {
  using A = Wide<W>;
  const Args& args;
  const Entry& entry;
  const Step<A> step;
  const Order& order;  // a copy would cost registers that the update cannot spare
  W* const x;
  const G* const g;
  S *const m, *const v, *const b;
  const A shift;
  const uint32_t key, first_index;

  KERNEL_FN Work(const Args& a, const Tile& tile)
      : Tile(tile),
        args(a),
        entry(a.entries[tensor]),
        step(static_cast<const Step<A>*>(a.constants)[tensor]),
        order(entry),
        x(a.pointer<W>(0, tensor)),
        g(a.pointer<G>(1, tensor)),
        m(static_cast<S*>(a.exp_avg) + entry.offset),
        v(static_cast<S*>(a.exp_avg_sq) + entry.offset),
        b(static_cast<S*>(a.curvature) + entry.offset),
        shift(step.half_rho *
              std::sqrt(A(a.global_scope ? a.totals->last_norm_sq : a.last_norm_sq[tensor]))),
        key(random_bits(random_bits(0, entry.ordinal), int64_t(a.step[tensor]))),
        first_index(entry.first_index) {}

  KERNEL_FN A& last_scale(int r) const {
    return static_cast<A*>(args.last_scale)[entry.first_row + row + r];
  }
  KERNEL_FN A& last_slope(int r) const {
    return static_cast<A*>(args.last_slope)[entry.first_row + row + r];
  }
  KERNEL_FN Slice row_slice(int r) const {
    return {slice.start + int64_t(r) * slice.count, slice.count};
  }

  // The weights, if the gradient depends on them.
  KERNEL_FN const W* decayed() const { return step.decay == 0 ? nullptr : x; }

  // A split row, from the sums of the dot pass.
  KERNEL_FN Segment<A> split_segment() const {
    const double* sums = args.sums + (entry.first_range + row) * kTallySize;
    const Totals all =
        args.global_scope ? *args.totals : Totals{sums[kDot], sums[kFourth], last_slope(0)};
    return Segment<A>::solve(all.dot - all.slope, all.fourth, step.eps);
  }
  // A skipped segment is counted by the tile that it starts in.
  KERNEL_FN bool starts_row() const { return slice.start == row * entry.width; }

  template <class I>
  KERNEL_FN auto noise(Slice part, I i) const {
    return random_bits(key, first_index + order.logical(part.start, i));
  }
};

}  // namespace fused::adacn
