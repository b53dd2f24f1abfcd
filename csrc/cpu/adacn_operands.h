// AdaCN's element math on bundles in a CPU's memory.
#pragma once

#include "../adacn/args.h"
#include "memory.h"

namespace fused::cpu {

// Elements between a prefetch and its use. Fewer leave memory idle, and more overflow L1.
constexpr int kAhead = 512;

// As a local variable, which no store can be suspected of changing.
template <class W, class G, class S>
struct Operands {
  using B = Bundled<W>;
  const adacn::Work<W, G, S>& work;
  W* const xs = work.x;
  const G* const gs = work.g;
  S *const ms = work.m, *const bs = work.b;
  adacn::Squared<S>* const vs = work.v;

  // What the sums read, and what only the update does.
  [[gnu::always_inline]] void prefetch_summed(int64_t at) const {
    prefetch(Lanes<B>::kCount, at + kAhead, gs, ms, vs);
  }
  [[gnu::always_inline]] void prefetch_rest(int64_t at) const {
    prefetch(Lanes<B>::kCount, at + kAhead, xs, bs);
  }

  // All that the sums derive. `last` is negated, which costs nothing and makes no difference.
  // GCC would not keep a const one in registers.
  struct Known {
    B last, g, m, v;
  };
  template <class Count, class Scale>
  Known derive(int64_t at, Count count, Scale last_scale) const {
    B g = read(gs + at, count);
    if (!work.step.plain()) g = work.step.gradient(g, work.decayed() ? read(xs + at, count) : B{});
    const B m = read(ms + at, count), v = read(vs + at, count);
    return {-adacn::last_step<S>(last_scale, m, v), g, m, v};
  }

  template <class Count, class Shared, class Sums>
  void update(int64_t at, Count count, Shared coefficient, Shared unit, Like<B, uint32_t> seeds,
              Sums& sums, Known known) const {
    const auto noise = stir(seeds);
    auto& [last, g, m, v] = known;
    B b = read(bs + at, count);
    g = g * unit;
    adacn::update_state<S>(work.step, coefficient, work.shift, noise, last, g, m, v, b);
    write(bs + at, b, count), write(ms + at, m, count), write(vs + at, v, count);
    const B x = read(xs + at, count);
    write(xs + at, adacn::moved<W, S>(work.step, noise, sums, x, g, m, v, b), count);
    if (work.measures) sums.add(adacn::kWeights, x * x);
  }
};

}  // namespace fused::cpu
