// Shares the blocks of passes among OpenMP's threads. No result depends on how.
#pragma once

#include "../adacn/args.h"
#include "../launch.h"

namespace fused::cpu {

struct Pass : api::Launch {
  api::Kernel kernel;
  void operator()(int64_t first, int64_t end) const { kernel(*this, first, end); }
};

constexpr int64_t kShortestRun = 8;  // fewer blocks are not worth waking a thread for
constexpr int64_t kLongestRun = 64;
constexpr int64_t kCachedTiles = 64;  // whose sums' operands stay in a core's share of the L3 cache

// The blocks from `from` on.
inline void run(const Pass& pass, int64_t from, int threads) {
  const int64_t blocks = pass.blocks - from;
  if (threads == 1 || blocks < 2 * kShortestRun) return pass(from, pass.blocks);
  // Runs of neighbouring tiles keep the prefetchers going. Tiles differ in size, hence dynamic.
  const int64_t length = smaller(larger(blocks / (4 * threads), kShortestRun), kLongestRun);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t first = from; first < pass.blocks; first += length) {
    pass(first, smaller(first + length, pass.blocks));
  }
}

// These three passes over the split rows, a few rows at a time. Each thread updates the tiles that
// it has just summed, the latest first, and so finds them in its cache.
inline void run_split_rows(const Pass& dot, const Pass& reduce, const Pass& update, int threads) {
  const auto args = api::read_args<adacn::Args>(dot);
  if (dot.blocks < 2 * kShortestRun) threads = 1;
#pragma omp parallel num_threads(threads)
  for (int64_t first = 0, end = 0; first < dot.blocks; first = end) {
    std::vector<int64_t> ranges;
    while (end < dot.blocks && end - first < kCachedTiles * threads) {
      const Tile tile = args.tile(end);
      ranges.push_back(args.entries[tile.tensor].first_range + tile.row);
      end += args.entries[tile.tensor].chunks;
    }
    const auto share = [&](int thread) { return first + (end - first) * thread / threads; };
#pragma omp for schedule(static, 1)
    for (int thread = 0; thread < threads; ++thread) dot(share(thread), share(thread + 1));
#pragma omp single
    for (const int64_t range : ranges) reduce(range, range + 1);
#pragma omp for schedule(static, 1) nowait
    for (int thread = 0; thread < threads; ++thread) {
      for (int64_t last = share(thread + 1); last > share(thread); last -= kCachedTiles / 2) {
        update(larger(last - kCachedTiles / 2, share(thread)), last);
      }
    }
  }
}

inline void run_all(const std::vector<Pass>& passes, int threads) {
  for (size_t i = 0; i < passes.size(); ++i) {
    int64_t done = 0;
    if (passes[i].pass == "adacn_dot" && i + 2 < passes.size() &&
        passes[i + 2].pass == "adacn_update") {
      run_split_rows(passes[i], passes[i + 1], passes[i + 2], threads);
      done = passes[i].blocks, i += 2;
    }
    run(passes[i], done, threads);
  }
}

}  // namespace fused::cpu
