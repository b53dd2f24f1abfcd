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

// These three passes over the split rows, row by row, so that the update finds in the cache what
// the sums have read.
inline void run_split_rows(const Pass& dot, const Pass& reduce, const Pass& update, int threads) {
  struct Row {
    int64_t first, end, range;
  };
  std::vector<Row> own, shared;
  const auto args = api::read_args<adacn::Args>(dot);
  for (int64_t first = 0, end; first < dot.blocks; first = end) {
    const Tile tile = args.tile(first);
    const Entry& entry = args.entries[tile.tensor];
    end = first + entry.chunks;
    // Sharing a row costs two barriers, which take as long as a few tiles.
    const bool alone =
        entry.chunks <= larger(kCachedTiles, 4 * threads) && 2 * entry.chunks <= dot.blocks;
    (alone ? own : shared).push_back({first, end, entry.first_range + tile.row});
  }
  if (dot.blocks < 2 * kShortestRun) threads = 1;
#pragma omp parallel num_threads(threads)
  {
    // Each thread updates the tiles that it has summed, the latest first.
    for (const Row& row : shared) {
      const auto share = [&](int thread) {
        return row.first + (row.end - row.first) * thread / threads;
      };
#pragma omp for schedule(static, 1)
      for (int thread = 0; thread < threads; ++thread) dot(share(thread), share(thread + 1));
#pragma omp single
      reduce(row.range, row.range + 1);
#pragma omp for schedule(static, 1) nowait
      for (int thread = 0; thread < threads; ++thread) {
        for (int64_t last = share(thread + 1); last > share(thread); last -= kCachedTiles / 2) {
          update(larger(last - kCachedTiles / 2, share(thread)), last);
        }
      }
    }
#pragma omp for schedule(guided)
    for (size_t i = 0; i < own.size(); ++i) {
      const Row& row = own[i];
      dot(row.first, row.end), reduce(row.range, row.range + 1), update(row.first, row.end);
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
