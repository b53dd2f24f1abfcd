// The records of AdaCubic's passes.
#pragma once

#include "../tiles.h"

namespace fused::adacubic {

constexpr int kPoints = 8;  // shifts tried in one pass; also the doubles per tile in `partials`

struct Settings {
  FIELDS(double eta1, eta2, alpha1, alpha2, kappa_easy, xi0, xi_min, xi_max, hessian_beta;
         double probes;       // 0 on a step that keeps its Hessian estimate
         double probe, adds;  // the current probe, and whether the sample already holds a product
         double share;        // 1 / ranks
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
  FIELDS(double xi, step, seed, skipped;
         double loss, trial_loss, ratio, radius, nu, accepted, passes;
         double stalls, slack, peak;  // the last is the greatest |loss| so far
         double valid, stage;
         double unit, norm;    // scales the gradient to this norm: 1, unless it is extreme
         double base;          // the least H where g is not 0
         double least;         // the least H
         double may_fill;      // whether the first point is the least shift allowed, and least < 0
         double shift;         // (lam + base) * unit * radius
         double fill, pivot;)  // the hard case: the missing share of radius^2, and its coordinate
  double points[kPoints];
};

struct Args : Tiling {
  FIELDS(Control* control;
         double* partials;
         const double* all_partials;  // of every bucket
         int64_t all_tiles;
         int32_t* moved;     // per tile: whether `sample` holds weights to go back to
         double* estimates;  // per tensor: Hessian samples averaged so far
         void* hessian;
         void* gradient;  // holds each probe first
         void* sample;)  // the Hessian sample, then the new average, then the starting weights

  KERNEL_FN const Settings& settings() const {
    return *reinterpret_cast<const Settings*>(table + 3 * tensors);
  }
  KERNEL_FN const Group& group(int64_t tensor) const {
    return reinterpret_cast<const Group*>(&settings() + 1)[entries[tensor].group];
  }
};

// One tile with its operands typed.
template <class A>
struct Work : Tile {
  const Entry& entry;
  const Order order;
  const A decay;
  A *const x, *const hessian, *const gradient, *const sample;

  KERNEL_FN Work(const Args& args, int64_t index)
      : Tile(args.tile(index)),
        entry(args.entries[tensor]),
        order(entry),
        decay(args.group(tensor).weight_decay),
        x(args.pointer<A>(0, tensor)),
        hessian(static_cast<A*>(args.hessian) + entry.offset),
        gradient(static_cast<A*>(args.gradient) + entry.offset),
        sample(static_cast<A*>(args.sample) + entry.offset) {}
};

}  // namespace fused::adacubic
