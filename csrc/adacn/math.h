// AdaCN on one element. Equation numbers are those of Liu et al. 2021.
#pragma once

#include "../numeric.h"

namespace cubic::adacn {

constexpr double kCurvatureLimit = 1e18;  // so that D^2 fits in float32

// What all elements of a tensor share in one step.
template <class A>
struct Step {
  A grad_factor;  // unscaling, clipping and maximize
  A decay, shrink;
  A beta1, rest1, beta2, rest2;
  A eps, half_rho, theta;
  A scale;  // lr with both bias corrections

  KERNEL_FN A gradient(A g, A x) const {
    return decay == 0 ? g * grad_factor : g * grad_factor + decay * x;
  }
};

// The step that the moments stand for. It is never stored: the next call derives it again.
template <class A>
KERNEL_FN A displacement(A scale, A m, A v) {
  const A s = saturate(-scale * inverse_sqrt(v) * m, kLargest<A>);
  return v > 0 ? s : A(0);
}

enum { kDot, kFourth };
template <class A>
using Secant = Tally<A, 2>;

// Adds to s.g and sum(s^4). The second turns NaN if, and only if, a gradient is not finite.
template <class A>
KERNEL_FN void add_secant(Secant<A>& sums, A s, A g) {
  sums.add(kDot, s * g);
  sums.add(kFourth, (s * s) * (s * s) + g * 0);
}

// Eq. 11. `slope` is s.(g_prev + B s), carried over from the step before.
template <class A, class T>
KERNEL_FN A secant_coefficient(T dot, T fourth, T slope, A eps) {
  return finite_or_zero(A(dot - slope) / (A(fourth) + eps));
}

// What all elements of a segment share.
template <class A>
struct Segment {
  A last_scale, coefficient;
  bool skipped;
};

enum { kSlope, kSquares, kSkipped };
template <class A>
using Outcome = Tally<A, 3>;

// `shift` is rho/2 * norm(s). `noise` is random, and unused if nothing is 16 bits wide.
template <class W, class S, class A>
KERNEL_FN void update_element(const Step<A>& step, const Segment<A>& segment, A shift,
                              uint32_t noise, Outcome<A>& outcome, W& x, W raw, S& m, S& v, S& b) {
  const A limit = A(kCurvatureLimit), weight = widen(x), g = step.gradient(widen(raw), weight);
  const A last = displacement(segment.last_scale, widen(m), widen(v));
  const uint32_t more = noise * 0x2c1b3c6du;

  b = narrow<S>(saturate(widen(b) + segment.coefficient * last * last, limit), more >> 16);
  const A d = smaller(larger(std::fabs(widen(b) + shift), step.theta), limit);  // eq. 13
  m = narrow<S>(saturate(step.beta1 * widen(m) + step.rest1 * g, kLargest<S>),
                noise & 0xffff);  // eq. 14
  v = narrow<S>(step.beta2 * widen(v) + step.rest2 * d * d, more & 0xffff);
  const A s = displacement(step.scale, widen(m), widen(v));
  x = narrow<W>(saturate(weight + (step.shrink == 0 ? s : s - step.shrink * weight), kLargest<W>),
                noise >> 16);

  outcome.add(kSlope, s * (g + widen(b) * s));
  outcome.add(kSquares, s * s);
}

}  // namespace cubic::adacn
