// AdaCN's update on the CPU. A row is read from memory once; its second reading hits the cache.
// Rows go in batches, so that what is done once a row is done for a vector of rows at a time.
#pragma once

#include <algorithm>

#include "../adacn/args.h"
#include "block.h"

namespace fused::cpu {

constexpr int kBatch = 1024;  // elements of neighbouring rows that are taken together

template <class W, class G, class S, class A = Wide<W>>
class TileUpdate {
  static constexpr int kLanes = kVectorBytes / sizeof(A);
  using V = Vector<A, kLanes>;
  using Secant = adacn::Secant<V>;
  using Outcome = adacn::Outcome<V>;
  using Segment = adacn::Segment<V>;
  using Nothing = Tally<V, 0>;
  // Up to this width, vectors run across rows.
  static constexpr int kShortRow = kLanes - 1;

 public:
  explicit TileUpdate(const adacn::Work<W, G, S>& w) : work(w) {}

  adacn::Outcome<A> run() {
    if (work.entry.chunks) {
      split_row();
    } else {
      const int batch = std::clamp(kBatch / width, 1, kLanes);
      for (int first = 0; first < work.rows; first += batch) {
        const int rows = smaller(batch, work.rows - first);
        width <= kShortRow ? short_rows(first, rows) : long_rows(first, rows);
      }
    }
    return Block::folded<adacn::Outcome<A>>(total);
  }

 private:
  const adacn::Work<W, G, S> work;  // a copy, which no store can be suspected of changing
  const int width = work.slice.count;
  Outcome total;

  template <class Shared, class I>
  void update(const adacn::Segment<Shared>& segment, Slice part, I i, Outcome& outcome, V last,
              V raw, V& x, V& m, V& v, V& b) const {
    const auto place = uint32_t(part.start) + convert<uint32_t>(i);
    const auto index = work.channels_last ? work.order.logical(0, place) : place;
    adacn::update_element<W, S>(work.step, segment, work.shift, scramble(work.seed(index)), outcome,
                                last, work.step.gradient(raw, x), x, m, v, b);
  }

  void split_row() {
    const auto memory = work.args.template memory<A>(work.segment(0));
    const auto segment = work.split_segment(memory);
    if (segment.skipped()) {
      total.at[adacn::kSkipped][0] = work.starts_row();
      return;
    }
    const auto visit = [&](auto i, auto& outcome, V raw, V& x, V& m, V& v, V& b) {
      const V last = adacn::displacement(adacn::rate(memory.last_scale, v), m);
      update(segment, work.slice, i, outcome, last, raw, x, m, v, b);
    };
    Outcome outcome;
    Block::sweep(outcome, work.slice, visit, in(work.g), work.x, work.m, work.v, work.b);
    total = outcome;
  }

  // What these rows have kept, a lane each.
  adacn::Memory<V> recall(int first, int rows) const {
    const auto read = [&](void* buffer) {
      return load<kLanes>(static_cast<A*>(buffer) + work.segment(first), rows);
    };
    return {read(work.args.last_scale), read(work.args.last_slope), read(work.args.grad_rms)};
  }
  void keep(int first, int rows, const Segment& segments, V slopes, V old_rms) {
    const auto write = [&](void* buffer, V values) {
      store(static_cast<A*>(buffer) + work.segment(first), values, rows);
    };
    const adacn::Memory<V> memory = segments.remember(work.step, slopes, old_rms);
    write(work.args.last_scale, memory.last_scale), write(work.args.last_slope, memory.last_slope);
    write(work.args.grad_rms, memory.grad_rms);
    total.add(adacn::kSkipped, segments.skipped() ? V{} + 1 : V{});  // spare lanes never are
  }

  // Lane r is the sum of the lanes of row(r).
  template <class Row>
  static V row_sums(int rows, Row row) {
    if (rows > 2) return fold_each<V>([&](int r) { return r < rows ? row(r) : V{}; });
    const auto sum = [&](int r) { return fold(row(r), [](auto a, auto b) { return a + b; }); };
    return V{sum(0), rows > 1 ? sum(1) : 0};
  }

  template <class... T>
  static void prefetch(int64_t at, const T*... data) {
    (__builtin_prefetch(data + at), ...);
  }

  // Both phases fetch a part of the next batch, so that memory is busy throughout.
  void long_rows(int first, int rows) {
    using namespace adacn;
    const Memory<V> memory = recall(first, rows);
    alignas(kVectorBytes) A steps[kLongRow];
    A* const last = steps - work.row_slice(first).start;  // indexed like x
    V by_row[Secant::kSize][kLanes];
    const int64_t ahead = int64_t(rows) * width;
    for (int r = 0; r < rows; ++r) {
      const Slice row = work.row_slice(first + r);
      const A scale = memory.last_scale[r];
      const auto visit = [&](auto i, auto& sums, V& s, V x, V raw, V m, V v) {
        prefetch(row.start + ahead + i[0], work.x);
        s = displacement(rate(scale, v), m);
        add_secant(work.step, sums, s, work.step.gradient(raw, x));
      };
      Secant sums;
      Block::sweep(sums, row, visit, Out<A>{last}, work.decayed(), in(work.g), in(work.m),
                   in(work.v));
      UNROLL for (int k = 0; k < Secant::kSize; ++k) by_row[k][r] = sums.at[k];
    }
    Secant sums;
    for (int k = 0; k < Secant::kSize; ++k)
      sums.at[k] = row_sums(rows, [&](int r) { return by_row[k][r]; });
    const Segment segments = Segment::solve(work.step, sums, memory.last_slope, memory.grad_rms);

    Outcome outcome = total;
    // Even rows, then odd ones: a load would wait for the masked store that ends the row before.
    for (int turn = 0; turn < rows; ++turn) {
      const int r = 2 * turn < rows ? 2 * turn : (2 * turn - rows) | 1;
      const Slice row = work.row_slice(first + r);
      const adacn::Segment<A> segment{segments.coefficient[r], segments.unit[r]};
      const auto visit = [&](auto i, auto& into, V s, V raw, V& x, V& m, V& v, V& b) {
        prefetch(row.start + ahead + i[0], work.g, work.m, work.v, work.b);
        update(segment, row, i, into, s, raw, x, m, v, b);
      };
      outcome.at[kSlope] = V{};
      if (!segment.skipped()) {
        Block::sweep(outcome, row, visit, in(last), in(work.g), work.x, work.m, work.v, work.b);
      }
      by_row[0][r] = outcome.at[kSlope];
    }
    total = outcome;
    keep(first, rows, segments, row_sums(rows, [&](int r) { return by_row[0][r]; }),
         memory.grad_rms);
  }

  // The rows fill `width` vectors. What differs by row is shuffled out to its elements, and back.
  void short_rows(int first, int rows) {
    using namespace adacn;
    const Memory<V> memory = recall(first, rows);
    const Slice all{work.row_slice(first).start, rows * width};
    const auto spread_out = [&](V by_row, auto i) {
      return width == 1 ? by_row : pick(by_row, i * (1024 / width + 1) >> 10);
    };
    V last[kShortRow], terms[Secant::kSize][kShortRow + 1];
    if (rows < kLanes) memset(terms, 0, sizeof terms);
    const auto sum_rows = [&](V* by_element) {
      if ((width & (width - 1)) == 0) {
        for (int n = width / 2; n; n /= 2) {
          for (int k = 0; k < n; ++k)
            by_element[k] = add_neighbours(by_element[2 * k], by_element[2 * k + 1]);
        }
        return by_element[0];
      }
      const A* values = reinterpret_cast<const A*>(by_element);
      return row_sums(rows, [&](int r) { return load<kLanes>(values + r * width, width); });
    };

    Nothing nothing;
    const auto secant = [&](auto i, auto&, V x, V raw, V m, V v) {
      Secant each;
      const V s = last[i[0] / kLanes] = displacement(rate(spread_out(memory.last_scale, i), v), m);
      add_secant(work.step, each, s, work.step.gradient(raw, x));
      UNROLL for (int k = 0; k < Secant::kSize; ++k) terms[k][i[0] / kLanes] = each.at[k];
    };
    Block::sweep(nothing, all, secant, work.decayed(), in(work.g), in(work.m), in(work.v));
    Secant sums;
    for (int k = 0; k < Secant::kSize; ++k) sums.at[k] = sum_rows(terms[k]);
    const Segment segments = Segment::solve(work.step, sums, memory.last_slope, memory.grad_rms);

    const auto visit = [&](auto i, auto& into, V raw, V& x, V& m, V& v, V& b) {
      prefetch(all.start + kBatch + i[0], work.x, work.g, work.m, work.v, work.b);
      const Segment segment{spread_out(segments.coefficient, i), spread_out(segments.unit, i)};
      const auto unless_skipped = [&](V updated, V old) {
        return segment.skipped() ? old : updated;
      };
      Outcome each;
      V new_x = x, new_m = m, new_v = v, new_b = b;
      update(segment, all, i, each, last[i[0] / kLanes], raw, new_x, new_m, new_v, new_b);
      x = unless_skipped(new_x, x), m = unless_skipped(new_m, m);
      v = unless_skipped(new_v, v), b = unless_skipped(new_b, b);
      terms[0][i[0] / kLanes] = each.at[kSlope];
      for (const int k : {kSquares, kWeights}) into.add(k, unless_skipped(each.at[k], V{}));
    };
    Block::sweep(total, all, visit, in(work.g), work.x, work.m, work.v, work.b);
    keep(first, rows, segments, sum_rows(terms[0]), memory.grad_rms);
  }
};

template <class W, class G, class S>
adacn::Outcome<Wide<W>> update_tile(Block&, const adacn::Work<W, G, S>& work) {
  return TileUpdate<W, G, S>(work).run();
}

}  // namespace fused::cpu
