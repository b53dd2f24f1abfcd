// The step in relative units: s = -m / (max(H, 0) + lam * P), where P = sqrt(v) / w.
//
// For s * sqrt(P) the region is a sphere, so the paper's solve finds lam.
#pragma once

#include "estimate.h"
#include "solve.h"

namespace fused::adacubic {

template <class A>
constexpr A kLargestGradient = sizeof(A) == 4 ? 1e18 : 1e150;  // whose square is finite

// Per tile: the sum of |g|, scaled so that it is finite if they all are.
template <class A>
struct Screen {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Work<A> work(args, block.index);
    Tally<A, 1> size;
    if (work.active) {
      const auto visit = [](auto, auto& out, auto g) { out.add(0, magnitude(g) * A(0.5 / kTile)); };
      size = block.reduce(block.template map<Tally<A, 1>>(work.slice, visit, in(work.gradient)));
      if (!work.options_in_range()) size.at[0] = NAN;
    }
    if (block.leads()) size.write(args.partials + block.index * kPoints);
  }
};

// One block: skips a step that is not finite, and cuts a spike down, before either reaches the
// state.
struct Admit {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const double size =
        combine_tallies<Tally<double, 1>, kPoints>(block, args.all_partials, args.all_tiles).at[0];
    if (!block.leads()) return;
    Control& c = *args.control;
    const Settings& settings = args.settings();
    c.valid = is_finite(size) && is_finite(c.loss);
    c.accepted = c.passes = 0;
    c.stage = kDone;
    if (!c.valid) return;

    const double share = newest_share(settings.beta2, c.step - c.skipped + 1);
    const auto follow = [&](double& usual, double value) {
      if (usual > 0) value = smaller(value, settings.spike * usual);
      if (value > 0) usual = usual > 0 ? usual + share * (value - usual) : value;
      return value;
    };
    const double kept = follow(c.usual_gradient, size);
    c.clip = size > 0 ? kept / size : 1;
    follow(c.usual_loss, std::fabs(c.loss));
  }
};

// The first two are the slopes along the last step: of this gradient, and of the last m.
// The others are sum(P w^2), sum(m^2 / P) and sum(lr P w^2).
enum { kFound, kPromised, kWeights, kPull, kPaced };
using Moments = Tally<double, 5>;

// Per tile: adds the gradient and the Hessian sample to their averages.
template <class A>
struct Absorb {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Work<A> work(args, block.index);
    const Settings& settings = args.settings();
    Moments sums;
    if (args.control->valid && work.active) {
      const double count = args.updates[work.tensor] + 1;
      const A share1 = newest_share(settings.beta1, count), clip = args.control->clip;
      const A share2 = newest_share(settings.beta2, count);
      const auto visit = [&](auto, auto& out, auto gradient, auto& m, auto& v) {
        const auto g = confine(gradient * clip, kLargestGradient<A>), last = m * inverse_sqrt(v);
        out.add(kFound, g * last);
        out.add(kPromised, m * last);
        m += share1 * (g - m);
        v += share2 * (g * g - v);
        const auto inverse = inverse_sqrt(v);
        out.add(kWeights, v * inverse);
        out.add(kPull, m * inverse * m);
      };
      const auto tile = block.reduce(block.template map<Tally<A, kPaced>>(
          work.slice, visit, in(work.gradient), work.in_flat(args.exp_avg),
          work.in_flat(args.exp_avg_sq)));
      const double w = args.scale[work.tensor], lr = args.group(work.tensor).lr;
      UNROLL for (int k = 0; k < tile.kSize; ++k) {
        sums.at[k] = tile.at[k] * (k < kWeights ? lr * w : w);
      }
      sums.at[kPaced] = lr * sums.at[kWeights];
      if (settings.probes > 0) {
        const Estimate<A> estimate(work);
        block.template map<NoTally>(
            work.slice,
            [&](auto i, auto&, auto old, auto drawn, auto& h) {
              h = finite_or_zero(estimate(i, old, drawn));
            },
            estimate.before, estimate.sample, Out<A>{work.in_flat(args.hessian)});
      }
    }
    if (block.leads()) sums.write(args.partials + block.index * kPoints);
  }
};

// One block: chooses the radius r, and brackets the least lam >= 1 / r that bounds the step.
struct Bound {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const auto sums = combine_tallies<Moments, kPoints>(block, args.all_partials, args.all_tiles);
    Control& c = *args.control;
    if (!block.leads() || !c.valid) return;
    const Settings& settings = args.settings();
    const double weights = sums.at[kWeights], pull = sums.at[kPull];

    const double level = larger(c.usual_loss, settings.min_radius * weights / settings.budget);
    c.top_loss = larger(c.top_loss, level);
    c.harm = larger(c.harm - finite_or_zero(c.rate * sums.at[kFound] / c.top_loss), 0.0);
    // Steps that a low lr has kept short earn nothing, or the boost would undo a schedule.
    const bool earned = sums.at[kPaced] >= weights / 2;
    const bool confirmed =
        c.rate > 0 && sums.at[kFound] > settings.confirmation * sums.at[kPromised];
    c.streak = confirmed ? smaller(c.streak + earned, settings.max_streak)
                         : larger(c.streak - settings.setback, 0.0);

    const double boost = std::exp2(larger(c.streak - settings.patience, 0.0) / settings.doubling);
    double radius = settings.max_radius;
    if (weights > 0) radius = smaller(radius, settings.budget * level / weights);
    radius *= boost * smaller((c.step - c.skipped + 1) / settings.warm_up, 1.0) * c.trust /
              std::sqrt(std::sqrt(1 + settings.caution * c.harm));
    c.radius = radius;

    // In the solve's units the root is 1 if H = 0, and lam = 1 / r is the shift `low`.
    const bool pulls = weights > 0 && pull > 0;
    const double low = pulls ? smaller(settings.coherence * std::sqrt(weights / pull), 1.0) : 1;
    c.unit = pulls ? 1 / std::sqrt(pull) : 1;
    c.norm = c.shift = 1;
    c.slope = low * radius;
    c.base = c.may_fill = 0;
    c.stage = settings.curved && low < 1 ? kSearch : kDone;
    spread_points(c, low, 1);
  }
};

// m / sqrt(P) and H / P.
template <class A>
struct RelativeModel {
  static constexpr bool kIndefinite = false;
  const Work<A>& work;

  KERNEL_FN explicit RelativeModel(const Work<A>& w) : work(w) {}

  template <class Result, class Block, class F>
  KERNEL_FN Result map(Block& block, F visit) const {
    const Args& args = work.args;
    const A w = args.scale[work.tensor];
    return block.template map<Result>(
        work.slice,
        [&](auto i, auto& out, auto m, auto v, auto h) {
          const auto per_p = w * inverse_sqrt(v);
          visit(i, out, m * square_root(per_p), h * per_p);
        },
        in(work.in_flat(args.exp_avg)), in(work.in_flat(args.exp_avg_sq)),
        in(work.in_flat(args.hessian)));
  }
};

// What the batch's gradient says of the whole move, and what m and H say of s.
enum { kBatchSlope, kModelSlope, kModelBend };
template <class T>
using Forecast = Tally<T, 3>;

// Per tile: moves the weights. Before a trial it also keeps the old ones, and sums the forecast.
template <class A>
struct Move {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Work<A> work(args, block.index);
    const Settings& settings = args.settings();
    const Control& c = *args.control;
    Forecast<A> forecast;
    if (c.valid && work.active) {
      const A pace = args.scale[work.tensor] * c.slope / c.shift;  // w / lam
      const A stride = args.group(work.tensor).lr * pace;
      const A shrink = smaller(stride * work.decay, A(1));
      const bool curved = settings.curved;
      const auto step = [&](auto m, auto v, auto h) {
        const auto inverse = inverse_sqrt(v), s = -stride * (m * inverse);
        return curved ? s / (1 + pace * (larger(h, A(0)) * inverse)) : s;
      };
      const A *m = in(work.in_flat(args.exp_avg)), *v = in(work.in_flat(args.exp_avg_sq));
      const A* h = curved ? work.in_flat(args.hessian) : nullptr;
      if (settings.judged) {
        const auto visit = [&](auto, auto& out, auto g, auto m, auto v, auto h, auto& x,
                               auto& start) {
          const auto s = step(m, v, h), move = s - shrink * x;
          start = x;
          x += move;
          out.add(kBatchSlope, g * move);
          out.add(kModelSlope, m * s);
          out.add(kModelBend, larger(h, A(0)) * s * s);
        };
        forecast = block.reduce(
            block.template map<Forecast<A>>(work.slice, visit, in(work.gradient), m, v, h, work.x,
                                            Out<A>{work.in_flat(args.scratch)}));
      } else {
        const auto visit = [&](auto, auto&, auto m, auto v, auto h, auto& x) {
          x += step(m, v, h) - shrink * x;
        };
        block.template map<NoTally>(work.slice, visit, m, v, h, work.x);
      }
      if (block.leads()) {
        args.moved[block.index] = settings.judged;
        if (work.slice.start == 0) {
          args.updates[work.tensor] += 1;
          if (settings.probes > 0) args.estimates[work.tensor] += 1;
        }
      }
    }
    if (block.leads()) forecast.write(args.partials + block.index * kPoints);
  }
};

// One block: ends the step. After a trial it takes the ratio test, which sets the trust.
struct Review {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Settings& settings = args.settings();
    const auto forecast = combine_tallies<Forecast<double>, kPoints>(
        block, args.all_partials, settings.judged ? args.all_tiles : 0);
    if (!block.leads()) return;
    Control& c = *args.control;
    c.step += 1;
    c.ratio = NAN;
    if (!c.valid) {
      c.skipped += 1;
      c.nu = NAN;
      return;
    }
    c.nu = c.shift / c.slope;
    c.accepted = 1;
    if (settings.judged) {
      const double rise = c.trial_loss - c.loss, delta = settings.noise * std::fabs(c.loss);
      const double predicted = delta - forecast.at[kModelSlope] - forecast.at[kModelBend] / 2;
      const double actual = delta - rise + forecast.at[kBatchSlope] - forecast.at[kModelSlope];
      c.ratio = actual == 0 && predicted == 0 ? 1 : actual / predicted;
      c.accepted = is_finite(rise) && rise <= c.top_loss;
      c.trials += 1;
      c.acceptances += c.accepted;

      const bool poor = c.ratio < settings.least_ratio;
      if (c.trust <= settings.least_trust && !(c.ratio >= settings.stall_ratio) &&
          std::fabs(c.loss) > kGone * c.top_loss) {
        c.stalls += 1;
        c.trust = 1;
      } else {
        c.trust *= !c.accepted ? settings.retreat : poor ? 1 / settings.growth : settings.growth;
        c.trust = larger(smaller(c.trust, 1.0), settings.least_trust);
      }
    }
    c.rate = c.accepted ? 1 / c.nu : 0;
  }
};

}  // namespace fused::adacubic
