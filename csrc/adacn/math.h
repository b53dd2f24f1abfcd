// AdaCN on one element, or one SIMD vector of them. Equation numbers are those of Liu et al. 2021.
#pragma once

#include "../numeric.h"

namespace fused::adacn {

constexpr double kCurvatureLimit = 1e18;  // so that D^2 fits in float32

// The format of V, which is never negative and spans twice the exponents of m and B.
template <class S>
using Squared = std::conditional_t<std::is_same_v<S, E4M3>, E5M2, S>;

// What all elements of a tensor share in one step.
template <class A>
struct alignas(16) Step {
  FIELDS(A grad_factor;    // unscaling, clipping and maximize
         A decay, shrink;  // L2, and AdamW's kind in absolute units
         A beta1, rest1, beta2, rest2;
         A eps, theta;
         A shift;     // rho/2 times the norm of the last step; in global scope, only rho/2
         A scale;     // lr with both bias corrections
         A share;     // of one element in its segment's means
         A rms_rest;  // this gradient's weight in its segment's size, or 0 in absolute units
         A of_moment, of_gradient, of_weight;)  // what the weights' move is made of

  template <class V>
  KERNEL_FN V gradient(V raw, V x) const {
    const V g = raw * grad_factor;
    return decay == 0 ? g : g + decay * x;
  }
};

// The step that the moments stand for is this times m. It is never stored, but derived again.
template <class A, class V>
KERNEL_FN V rate(A scale, V v) {
  return -scale * inverse_sqrt(v);
}
template <class V>
KERNEL_FN V displacement(V rate, V m) {
  return confine(rate * m, kLargest<Scalar<V>>);
}

// s.g, sum(s^4), sum(g^2), and half the mean of |g|, which is finite if, and only if, g is.
enum { kDot, kFourth, kGradSquares, kGradSize };
template <class V>
using Secant = Tally<V, 4>;

template <class A, class V>
KERNEL_FN void add_secant(const Step<A>& step, Secant<V>& sums, V s, V g) {
  sums.add(kDot, s * g);
  sums.add(kFourth, (s * s) * (s * s));
  sums.add(kGradSquares, g * g);
  sums.add(kGradSize, magnitude(g) * (step.share / 2));
}

// What a segment keeps between steps. A scale of 0 marks a zero step.
template <class V>
struct Memory {
  V last_scale, last_slope, grad_rms;
};

// The constants of relative units. docs/algorithms.md gives their reasons.
constexpr double kRmsDecay = 0.99;
constexpr double kRmsGrowth = 1.4142135623730951;  // at most, in one step
constexpr double kLeastUnit = 0.02, kMostVectorUnit = 0.1;
constexpr double kFreshShare = 0.3;  // of the move, that follows this gradient alone

// What all elements of a segment share. A NaN coefficient marks one that is skipped.
template <class V>
struct Segment {
  V coefficient;
  V unit;  // multiplies the gradient
  V grad_rms;

  KERNEL_FN auto skipped() const { return coefficient != coefficient; }

  template <class A>
  static KERNEL_FN Segment solve(const Step<A>& step, const Secant<V>& sums, V slope, V old_rms) {
    Segment result{V{}, V{} + 1, old_rms};
    if (step.rms_rest != 0) result.measure(step, sums);
    // Eq. 11. `slope` is s.(g_prev + B s), which the step before left behind.
    const V gap = sums.at[kDot] * result.unit - slope;
    result.coefficient =
        finite_or_zero(gap / (sums.at[kFourth] + step.eps)) + 0 * sums.at[kGradSize];
    return result;
  }

  template <class A>
  KERNEL_FN Memory<V> remember(const Step<A>& step, V slope, V old_rms) const {
    return {skipped() ? V{} : spread<V>(step.scale), skipped() ? V{} : finite_or_zero(slope),
            skipped() ? old_rms : grad_rms};
  }

 private:
  // Relative units. Nothing here is squared that could leave the range of A.
  template <class A>
  KERNEL_FN void measure(const Step<A>& step, const Secant<V>& sums) {
    const V mean = sums.at[kGradSquares] * step.share;
    const V rough = at_most(2 * sums.at[kGradSize], kLargest<A>);
    const V now = (mean < kLargest<A> ? mean : V{}) > A(1e-30) ? mean * inverse_sqrt(mean) : rough;
    // The second step undoes a spike in the first, which had nothing to be compared with.
    const V old = step.rms_rest > A(0.5) ? smaller(grad_rms, 2 * now) : grad_rms;
    const V top = larger(now, old), root = inverse_sqrt(top);
    const V a = now * root * root, b = old * root * root;
    const V blend = b * b + step.rms_rest * (a * a - b * b);
    const V rms = at_most(top * (blend * inverse_sqrt(blend)), kLargest<A>);
    unit = inverse_sqrt(rms);
    unit *= unit;
    grad_rms = old > 0 ? smaller(rms, old * A(kRmsGrowth)) : rms;
  }
};

// s.(g + B s), s.s, x.x, and the segments that were skipped.
enum { kSlope, kSquares, kWeights, kSkipped };
template <class V>
using Outcome = Tally<V, 4>;

// Weights are stored as W and state as S. `last` is the previous step, and `shift` is rho/2 times
// its norm. `noise` is random, and unused if nothing is narrower than A.
template <class W, class S, class A, class Shared, class U, class V>
KERNEL_FN void update_element(const Step<A>& step, const Segment<Shared>& segment, A shift, U noise,
                              Outcome<V>& outcome, V last, V g, V& x, V& m, V& v, V& b) {
  constexpr bool kBytes = sizeof(S) == 1;
  constexpr A kMostB = kBytes ? kLargest<S> : A(kCurvatureLimit);
  constexpr A kMostD = kBytes ? 239 : A(kCurvatureLimit);  // whose square V can hold
  const U more = noise * 0x2c1b3c6du;
  g *= segment.unit;

  b = round_to<S>(confine(b + segment.coefficient * last * last, kMostB), more >> 16);     // eq. 11
  const V d = at_most(at_least(magnitude(b + shift), step.theta), kMostD);                 // eq. 13
  m = round_to<S>(confine(step.beta1 * m + step.rest1 * g, kLargest<S>), noise & 0xffff);  // eq. 14
  v = step.beta2 * v + step.rest2 * d * d;
  v = round_to<Squared<S>>(kBytes ? at_least(v, Half::kFloor) : v, more & 0xffff);
  const V u = rate(step.scale, v), s = displacement(u, m);

  outcome.add(kSlope, s * (g + b * s));
  outcome.add(kSquares, s * s);
  outcome.add(kWeights, x * x);

  const V move =
      step.of_moment * s + u * (step.of_gradient * g + step.of_weight * x) - step.shrink * x;
  x = saturate(x + move, kLargest<W>);
  // A GPU's NaN is all ones, which noise would carry over into -0.
  if constexpr (std::is_class_v<W>) x = round_to<W>(x, x == x ? noise >> 16 : U{});
}

}  // namespace fused::adacn
