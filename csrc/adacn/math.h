// AdaCN on one element, or one SIMD vector of them. Equation numbers are those of Liu et al. 2021.
#pragma once

#include "../numeric.h"

namespace fused::adacn {

constexpr double kCurvatureLimit = 1e18;  // so that D^2 fits in float32

// What all elements of a tensor share in one step.
template <class A>
struct Step {
  FIELDS(A grad_factor;  // unscaling, clipping and maximize
         A decay, shrink;
         A beta1, rest1, beta2, rest2;
         A eps, half_rho, theta;
         A scale;)  // lr with both bias corrections

  template <class V>
  KERNEL_FN V gradient(V g, V x) const {
    return decay == 0 ? g * grad_factor : g * grad_factor + decay * x;
  }
};

// The step that the moments stand for. It is never stored: the next call derives it again.
template <class A, class S>
KERNEL_FN auto displacement(A scale, S first, S second) {
  using V = decltype(widen(first));
  const V m = widen(first), v = widen(second);
  const V s = confine(-scale * inverse_sqrt(v) * m, kLargest<V>);
  return v > 0 ? s : V{};
}

enum { kDot, kFourth };
template <class V>
using Secant = Tally<V, 2>;

// Adds to s.g and sum(s^4). The second turns NaN if, and only if, a gradient is not finite.
template <class A, class V, class W, class G>
KERNEL_FN void add_secant(const Step<A>& step, V s, Secant<V>& sums, W x, G raw) {
  const V g = step.gradient(widen(raw), widen(x));
  sums.add(kDot, s * g);
  sums.add(kFourth, (s * s) * (s * s) + g * 0);
}

// What all elements of a segment share.
template <class V>
struct Segment {
  V coefficient;
  decltype(V{} == V{}) skipped;

  // Eq. 11. `gap` is s.g less the slope s.(g_prev + B s), which the step before left behind.
  static KERNEL_FN Segment solve(V gap, V fourth, Scalar<V> eps) {
    return {finite_or_zero(gap / (fourth + eps)), fourth != fourth};
  }
};

enum { kSlope, kSquares, kSkipped };
template <class V>
using Outcome = Tally<V, 3>;

// `last` is the previous step, and `shift` is rho/2 * its norm.
// `noise` is random, and unused if nothing is 16 bits wide.
template <class A, class Shared, class U, class V, class W, class G, class S>
KERNEL_FN void update_element(const Step<A>& step, const Segment<Shared>& segment, A shift, U noise,
                              Outcome<V>& outcome, V last, W& x, G raw, S& m, S& v, S& b) {
  const A limit = A(kCurvatureLimit);
  const V weight = widen(x), g = step.gradient(widen(raw), weight);
  const U more = noise * 0x2c1b3c6du;

  round_to(b, confine(widen(b) + segment.coefficient * last * last, limit), more >> 16);  // eq. 11
  const V d = smaller(larger(magnitude(widen(b) + shift), step.theta), limit);            // eq. 13
  round_to(m, confine(step.beta1 * widen(m) + step.rest1 * g, kLargest<S>),
           noise & 0xffff);  // eq. 14
  round_to(v, step.beta2 * widen(v) + step.rest2 * d * d, more & 0xffff);
  const V s = displacement(step.scale, m, v);
  const V move = step.shrink == 0 ? s : s - step.shrink * weight;
  const V moved = saturate(weight + move, kLargest<W>);
  if constexpr (std::is_same_v<W, V>) {
    x = moved;
  } else {  // a GPU's NaN is all ones, which noise would carry over into -0
    round_to(x, moved, moved == moved ? noise >> 16 : U{});
  }

  outcome.add(kSlope, s * (g + widen(b) * s));
  outcome.add(kSquares, s * s);
}

// What a segment leaves for the next step. A scale of 0 marks a zero step.
template <class V, class Mask>
KERNEL_FN void remember(V& last_scale, V& last_slope, Mask skipped, Scalar<V> scale, V slope) {
  last_scale = skipped ? V{} : spread<V>(scale);
  last_slope = finite_or_zero(slope);
}

}  // namespace fused::adacn
