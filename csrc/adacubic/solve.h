// The dual solve: find lam such that s = -g / (H + lam) is as long as the radius.
//
// It works on t = -s / radius = g' / (d + shift), where g' = g * unit has norm 1 and
// d = (H - base) * unit * radius. As `base` is the least H that has a gradient, d and the shift are
// never negative: nothing cancels, and the bracket has a positive lower end for a geometric search.
#pragma once

#include "args.h"

namespace fused::adacubic {

template <class A>
struct Scaled {
  A unit, base, slope;

  KERNEL_FN explicit Scaled(const Control& c)
      : unit(c.unit), base(c.base), slope(c.unit * c.radius) {}
  template <class V>
  KERNEL_FN V gradient(V g) const {
    return g * unit;
  }
  template <class V>
  KERNEL_FN V distance(V h) const {
    return larger((h - base) * slope, A(0));
  }
};

// kReach is minus the largest |g| / radius - H, and kFaintest the least |g| that is not 0.
enum { kSquares, kLeast, kBase, kReach, kFaintest };
using Statistics = Tally<double, 1, 4>;

// Per tile: blends the sample into the running average, and takes the statistics for the bracket.
template <class A>
struct Survey {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Work<A> work(args, block.index);
    Statistics statistics;
    if (args.active(work.tensor)) {
      const double beta = args.settings().hessian_beta, count = args.estimates[work.tensor] + 1;
      const bool fresh = args.settings().probes > 0;
      const A weight = !fresh ? 0 : beta == 0 ? 1 : (1 - beta) / (1 - std::pow(beta, count));
      const A decay = work.decay;
      const double per_radius = 1 / std::cbrt(args.control->xi);
      const auto visit = [&](auto, auto& out, auto gradient, auto before, auto sample,
                             auto& after) {
        const auto average = (1 - weight) * before + weight * finite_or_zero(sample);
        const auto g = convert<double>(magnitude(gradient)), h = convert<double>(average + decay);
        const auto none = spread<decltype(+g)>(INFINITY);
        after = average;
        out.add(kSquares, g * g + h * 0);  // finite only if g and H are
        out.add(kLeast, h);
        out.add(kBase, g > 0 ? h : none);
        out.add(kReach, g > 0 ? h - g * per_radius : none);
        out.add(kFaintest, g > 0 ? g : none);
      };
      statistics = block.reduce(block.template map<Statistics>(
          work.slice, visit, in(work.gradient), weight == 1 ? nullptr : in(work.hessian),
          fresh ? in(work.sample) : nullptr, Out<A>{work.sample}));
      const Group& group = args.group(work.tensor);
      if (!in_range(group.lr) || !in_range(group.weight_decay)) statistics.at[kSquares] = NAN;
    }
    if (!block.leads()) return;
    statistics.write(args.partials + block.index * kPoints);
    args.moved[block.index] = 0;
  }
};

KERNEL_FN void spread_points(Control& c, double low, double high) {
  const double factor = std::exp((std::log(high) - std::log(low)) / (kPoints - 1));
  c.points[0] = low;
  for (int j = 1; j < kPoints - 1; ++j) c.points[j] = c.points[j - 1] * factor;
  c.points[kPoints - 1] = high;
}

// One block: starts a step by bracketing the root.
struct Bracket {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const auto all = combine_tallies<Statistics, kPoints>(block, args.all_partials, args.all_tiles);
    if (!block.leads()) return;
    Control& c = *args.control;
    const double tiny = args.settings().tiny, norm = std::sqrt(all.at[kSquares]);
    c.radius = std::cbrt(c.xi);
    c.valid = is_finite(norm) && is_finite(c.loss);
    c.stage = c.valid ? kSearch : kDone;
    c.accepted = c.passes = c.fill = 0;
    c.pivot = -1;
    if (!c.valid) return;

    const bool flat = !is_finite(all.at[kBase]);  // every gradient is 0
    c.least = finite_or_zero(all.at[kLeast]);
    c.base = flat ? c.least : all.at[kBase];
    c.unit = 1 / larger(smaller(norm, 1 / tiny), tiny);
    c.norm = norm * c.unit;
    const double slope = c.unit * c.radius;
    const double allowed =
        smaller(larger((c.base - smaller(c.least, 0.0)) * slope, tiny), kLargest<double> / 2);
    // No single |t| may exceed 1. The first bound is a difference, so it gives up its rounding.
    const double reach = c.base - all.at[kReach];
    const double slack = 1e-15 * (std::fabs(c.base) + std::fabs(all.at[kReach]));
    const double needed = flat ? 0 : larger((reach - slack) * slope, all.at[kFaintest] * c.unit);
    const double low = larger(allowed, needed);
    c.may_fill = c.least < 0 && allowed >= needed;
    spread_points(c, low, larger(low, c.norm));
  }
};

using Lengths = Tally<double, kPoints>;
using First = Tally<double, 0, 1>;

// Per tile: |t|^2 at every point or, in the hard case, the first coordinate of least H.
template <class A>
struct Measure {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Control& c = *args.control;
    if (c.stage == kDone) return;
    const Work<A> work(args, block.index);
    const Slice slice{work.slice.start, args.active(work.tensor) ? work.slice.count : 0};
    const A decay = work.decay;
    double* tally = args.partials + block.index * kPoints;

    if (c.stage == kLocate) {
      First first;
      block.each(slice.count, [&](int64_t i) {
        const int64_t place = slice.start + i;
        if (work.sample[place] + decay != c.least) return;
        first.add(
            0, work.entry.position + place + int32_t(work.order.logical(slice.start, i) - place));
      });
      first = block.reduce(first);
      if (block.leads()) first.write(tally);
      return;
    }
    const Scaled<A> scaled(c);
    A points[kPoints];
    UNROLL for (int j = 0; j < kPoints; ++j) points[j] = c.points[j];
    const auto visit = [&](auto, auto& out, auto g, auto h) {
      UNROLL for (int j = 0; j < kPoints; ++j) {
        const auto t = rough_quotient(scaled.gradient(g), scaled.distance(h + decay) + points[j]);
        out.add(j, t * t);
      }
    };
    const auto lengths = block.reduce(
        block.template map<Tally<A, kPoints>>(slice, visit, in(work.gradient), in(work.sample)));
    if (block.leads()) lengths.write(tally);
  }
};

// Sets a shift with |t| <= 1 in the cell [a, a + 1] that holds the root, and returns an upper bound
// on phi = 1 / |t| there. phi is concave in the shift, and |t|^2 is concave in 1 / shift^2, so each
// lies above its chord and below its neighbours' chords, extended. The first is nearly straight if
// many coordinates share the step, and the second if a few with no distance dominate it.
KERNEL_FN double interpolate(Control& c, const double* squares, int a) {
  constexpr double kRoundedUp = 1 + 1e-5;  // an extended chord magnifies the rounding of its ends
  const double* u = c.points;
  const int b = a + 1;
  const auto phi = [&](int j) { return 1 / std::sqrt(squares[j]); };
  const auto w = [&](double shift) { return (u[b] / shift) * (u[b] / shift); };
  const auto shift_along = [&](int near, int far) {
    const double at = squares[near] * kRoundedUp, rise = at - squares[far];
    const double root = w(u[near]) + (1 - at) * (w(u[near]) - w(u[far])) / rise;
    return root > 1 && root < w(u[a]) ? u[b] / std::sqrt(root) : u[b];
  };

  const double along = phi(b) > 1 ? (1 - phi(a)) / (phi(b) - phi(a)) : 1;
  c.shift = u[a] + along * (u[b] - u[a]);
  if (a > 0) c.shift = smaller(c.shift, shift_along(a, a - 1));
  if (b + 1 < kPoints) c.shift = smaller(c.shift, shift_along(b, b + 1));

  const double share = finite_or_zero((w(c.shift) - 1) / (w(u[a]) - 1));
  double bound = 1 / std::sqrt(squares[b] + share * (squares[a] - squares[b]));
  if (a > 0) {
    const double rise = phi(a) * kRoundedUp - phi(a - 1);
    bound = smaller(bound, phi(a) + rise * (c.shift - u[a]) / (u[a] - u[a - 1]));
  }
  // Far to the right, phi's slope tends to 1 / |g'|.
  const double beyond = b + 1 < kPoints ? (phi(b + 1) - phi(b)) / (u[b + 1] - u[b]) : 1 / c.norm;
  return smaller(bound, phi(b) - beyond * (u[b] - c.shift));
}

// One block: keeps the cell that holds the root, and stops once the tolerance is certain.
struct Narrow {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    Control& c = *args.control;
    const double stage = c.stage;  // the reductions' barriers keep this ahead of the write
    if (stage == kDone) return;
    if (stage == kLocate) {
      const auto first = combine_tallies<First, kPoints>(block, args.all_partials, args.all_tiles);
      if (block.leads()) c.pivot = first.at[0], c.stage = kDone;
      return;
    }
    const auto lengths =
        combine_tallies<Lengths, kPoints>(block, args.all_partials, args.all_tiles);
    if (!block.leads()) return;
    c.passes += 1;
    if (lengths.at[0] <= 1) {
      c.shift = c.points[0];
      c.fill = c.may_fill ? 1 - lengths.at[0] : 0;
      c.stage = c.may_fill ? kLocate : kDone;
      return;
    }
    int a = 0;
    while (a + 2 < kPoints && lengths.at[a + 1] > 1) ++a;
    c.may_fill = 0;
    if (interpolate(c, lengths.at, a) <= 1 + args.settings().kappa_easy) {
      c.stage = kDone;
    } else {
      spread_points(c, c.points[a], c.points[a + 1]);
    }
  }
};

}  // namespace fused::adacubic
