// Hutchinson's estimate of the Hessian diagonal, gathered into flat buffers with the gradient.
#pragma once

#include "args.h"

namespace fused::adacubic {

// A Rademacher vector, keyed by seed, step, probe, parameter and logical index.
template <class A>
struct Rademacher {
  const Work<A>& work;
  uint32_t key;

  KERNEL_FN Rademacher(const Args& args, const Work<A>& w) : work(w) {
    key = random_bits(int64_t(args.control->seed), int64_t(args.control->step));
    key = random_bits(random_bits(key, int64_t(args.settings().probe)), work.entry.ordinal);
  }
  template <class I>
  KERNEL_FN Like<I, A> operator()(I i) const {
    const auto bit = random_bits(key, work.order.logical(work.slice.start, i)) >> 31;
    return convert<A>(convert<int>(bit) * 2 - 1);
  }
};

// Per tile: writes the probe.
template <class A>
struct Probe {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Work<A> work(args, block.index);
    const Rademacher<A> z(args, work);
    block.template map<NoTally>(
        work.slice, [&](auto i, auto&, auto& out) { out = z(i); }, Out<A>{work.gradient});
  }
};

// Per tile: adds z * (Hessian @ z) to the sample. A missing product counts as zeros.
template <class A>
struct Accumulate {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Work<A> work(args, block.index);
    const Rademacher<A> z(args, work);
    const A weight = args.settings().share / args.settings().probes;
    block.template map<NoTally>(
        work.slice,
        [&](auto i, auto&, auto product, auto before, auto& after) {
          after = before + weight * z(i) * product;
        },
        args.pointer<const A>(2, work.tensor), args.settings().adds ? in(work.sample) : nullptr,
        Out<A>{work.sample});
  }
};

// Per tile: copies the gradient, with decay. A missing one is zeros, as another rank may have it.
template <class A>
struct Gather {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Work<A> work(args, block.index);
    const A share = args.settings().share, decay = work.decay;
    block.template map<NoTally>(
        work.slice, [&](auto, auto&, auto g, auto x, auto& out) { out = share * (g + decay * x); },
        args.pointer<const A>(1, work.tensor), decay == 0 ? nullptr : in(work.x),
        Out<A>{work.gradient});
  }
};

// Per tile: averages the sample over the positions of each convolution kernel.
template <class A>
struct Average {
  template <class Block>
  static KERNEL_FN void run(Block& block, const Args& args) {
    const Work<A> work(args, block.index);
    const int64_t window = work.entry.window, stride = work.order.channels;
    if (window == 1) return;
    const int64_t first = (work.slice.start + window - 1) / window;
    const int64_t end = (work.slice.start + work.slice.count + window - 1) / window;
    block.each(end - first, [&](int64_t i) {
      A* kernel = work.sample + work.order.place((first + i) * window);
      A sum = 0;
      for (int64_t k = 0; k < window; ++k) sum += kernel[k * stride];
      for (int64_t k = 0; k < window; ++k) kernel[k * stride] = sum / A(window);
    });
  }
};

}  // namespace fused::adacubic
