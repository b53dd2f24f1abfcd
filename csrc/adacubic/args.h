// The records of AdaCubic's passes.
#pragma once

#include "../tiles.h"

namespace fused::adacubic {

constexpr int kPoints = 8;  // shifts tried in one pass; also the doubles per tile in `partials`

struct Settings {
  FIELDS(double kappa_easy, hessian_beta;
         double eta1, eta2, alpha1, alpha2, xi0, xi_min, xi_max;  // the paper's
         // The constants of relative units. adacn_cuda/adacubic/relative.py explains them.
         double beta1, beta2, spike, max_radius, min_radius, budget, warm_up, coherence;
         double caution, confirmation, patience, doubling, setback, max_streak;
         double least_ratio, growth, retreat, least_trust, stall_ratio;
         double relative;     // the units
         double curved;       // whether there is a Hessian estimate
         double judged;       // whether the loss is evaluated at the moved weights
         double probes;       // 0 on a step that keeps its Hessian estimate
         double summed;       // whether the sample is in its buffer, and not the table's product
         double probe, adds;  // the current probe, and whether that buffer already holds a product
         double noise;        // the loss's relative rounding noise
         double tiny;)  // the least scaled shift that the narrowest dtype handles
};
struct Group {
  FIELDS(double lr, weight_decay;)
};

// A stall is a rejection that a smooth loss, evaluated the same way twice, would not give: the
// region has collapsed, the slope dwarfs the curvature, and the loss is neither flat nor gone.
constexpr double kCollapse = 1e-11, kSteep = 100, kFlat = 1e-8, kGone = 1e-4;
// After one, a rise by this share of the loss counts as noise, so that steps can cross a kink.
// Each further stall doubles it, until they can cross a jump.
constexpr double kSlack = 0.03, kFade = 0.995;

constexpr double kDone = 0, kSearch = 1, kLocate = 2;

// The trust region and the state of the solve. It never leaves the device.
struct Control {
  FIELDS(double xi, step, seed, skipped, trials, acceptances;
         double trust, harm, streak, usual_gradient, usual_loss, top_loss, rate;
         double loss, trial_loss, ratio, radius, nu, accepted, passes;
         double stalls, slack, peak;  // the last is the greatest |loss| so far
         double clip;  // scales the gradient: 1, unless it is a spike
         double valid, stage;
         double unit, norm;    // scales the gradient to this norm: 1, unless it is extreme
         double slope;         // unit * the longest step allowed
         double base;          // the least H where g is not 0
         double least;         // the least H
         double may_fill;      // whether the first point is the least shift allowed, and least < 0
         double shift;         // (lam + base) * slope
         double fill, pivot;)  // the hard case: the missing share of radius^2, and its coordinate
  double points[kPoints];
};

struct Args : Tiling {
  FIELDS(Control* control;
         double* partials;
         const double* all_partials;  // of every bucket
         int64_t all_tiles;
         int32_t* moved;     // per tile: whether `scratch` holds weights to go back to
         double* estimates;  // per tensor: Hessian samples averaged so far
         double* updates;    // per tensor: gradients averaged so far
         const double* scale;  // per tensor: the size of its weights
         void* exp_avg;
         void* exp_avg_sq;
         void* hessian;
         void* scratch;  // each probe, then the starting weights
         void* sample;)  // the sum over several probes

  KERNEL_FN const Settings& settings() const {
    return *reinterpret_cast<const Settings*>(table + 3 * tensors);
  }
  KERNEL_FN const Group& group(int64_t tensor) const {
    return reinterpret_cast<const Group*>(&settings() + 1)[entries[tensor].group];
  }
};

// The share of the newest of `count` values in their bias-corrected running average.
// Every thread needs it, and on a GPU pow() would take more float64 work than its elements do.
KERNEL_FN double newest_share(double beta, double count) {
  if (count * (1 - beta) > 40) return 1 - beta;  // the power is below float64's resolution
  double power = 1, square = beta;
  for (int64_t bits = count; bits; bits >>= 1, square *= square) power *= bits & 1 ? square : 1;
  return beta == 0 ? 1 : (1 - beta) / (1 - power);
}

// One tile with its operands typed.
template <class A>
struct Work : Tile {
  const Args& args;
  const Entry& entry;
  const Order order;
  const bool active;
  const A decay;
  A* const x;
  const A* const gradient;

  KERNEL_FN Work(const Args& a, int64_t index)
      : Tile(a.tile(index)),
        args(a),
        entry(a.entries[tensor]),
        order(entry),
        active(a.active(tensor)),
        decay(a.group(tensor).weight_decay),
        x(a.pointer<A>(0, tensor)),
        gradient(a.pointer<const A>(1, tensor)) {}

  KERNEL_FN A* in_flat(void* buffer) const { return static_cast<A*>(buffer) + entry.offset; }
  KERNEL_FN bool options_in_range() const {
    return in_range(args.group(tensor).lr) && in_range(args.group(tensor).weight_decay);
  }
};

}  // namespace fused::adacubic
