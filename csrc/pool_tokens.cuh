// Sums the tokens that share an index. A warp scans the indices for its own, so the order of addition is
// fixed.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

struct PoolTokensParams {
  const void* input;       // [batch, token, width]
  const int64_t* index;    // [batch, token]
  const uint8_t* ignored;  // [batch, token]; may be null
  void* output;            // [batch, pool, width]
  Divisor pools, column_runs;
  int tokens, width;
  float scale;
};

template <class T>
struct PoolTokens {
  using Params = PoolTokensParams;
  static constexpr int kThreads = kWarpSize, kBlocksPerSm = 1;
  static constexpr int kScansInFlight = 16;

  static ENCFUSE_DEVICE void run(const Params& p) {
    int batch = blockIdx.x;
    const int column = (p.column_runs.peel(batch) * kWarpSize + lane_index()) * 8, pool = p.pools.peel(batch);
    const int64_t first_token = int64_t{batch} * p.tokens;
    const T* input = static_cast<const T*>(p.input) + first_token * p.width + min(column, p.width - 8);
    let_successor_start();
    wait_for_predecessor();

    std::conditional_t<sizeof(T) == 4, double, float> sum[8] =
        {};  // a pool may be long, and is added up in order
    for (int first = 0; first < p.tokens; first += kScansInFlight * kWarpSize) {
      uint32_t mine = 0;  // a bit for each scan
      bool is_valid = true;
#pragma unroll
      for (int scan = 0; scan < kScansInFlight; ++scan) {
        const int token = first + scan * kWarpSize + lane_index();
        const int64_t at = first_token + min(token, p.tokens - 1), index = p.index[at];
        const bool is_ignored = p.ignored && p.ignored[at];
        is_valid &= uint64_t(index) < p.pools.value;
        mine |= (index == pool && token < p.tokens && !is_ignored) << scan;
      }
      if (!is_valid) __trap();  // as PyTorch's one_hot would
      for (uint32_t scans = __reduce_or_sync(kAllLanes, mine); scans; scans &= scans - 1) {
        const int scan = __ffs(scans) - 1;
        for (uint32_t lanes = __ballot_sync(kAllLanes, mine >> scan & 1); lanes; lanes &= lanes - 1) {
          const auto row =
              Vector<T>::load(input + int64_t{first + scan * kWarpSize + __ffs(lanes) - 1} * p.width);

#pragma unroll
          for (int i = 0; i < 8; ++i) sum[i] += row[i];
        }
      }
    }
    if (column < p.width) {
      Vector<T>::of([&](int i) {
        return float(sum[i] * p.scale);
      }).store(static_cast<T*>(p.output) + (int64_t{batch} * p.pools.value + pool) * p.width + column);
    }
  }
};

}  // namespace encfuse
