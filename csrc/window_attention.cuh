// Attention inside the windows of an image, which memory bounds. A block serves one head, so it takes in that
// head's bias once and then walks over windows. Those are small: warps take 16 queries each with mma.sync,
// where wgmma would take 64.
#pragma once

#include "warp_mma.cuh"
#include "window_head.cuh"

namespace encfuse {

struct GatherBiasParams {
  BiasSource bias;
  void* gathered;  // [head, 16 queries, 16 keys, lane] vectors
  int query_tiles;
  int bias_is_ready;
};

// The gather is scattered, and costs a block as much as several windows. Where many blocks serve each head,
// it is done once for all of them.
template <class T, int kWindow>
struct GatherBias {
  using Params = GatherBiasParams;
  static constexpr int kTokens = kWindow * kWindow, kSteps = ceil_div(kTokens, kStepDepth);
  static constexpr int kThreads = kWarpSize, kBlocksPerSm = 1;

  static ENCFUSE_DEVICE void run(const Params& p) {
    const int step = blockIdx.x % kSteps, tile = blockIdx.x / kSteps % p.query_tiles,
              head = blockIdx.x / kSteps / p.query_tiles;
    let_successor_start();
    if (!p.bias_is_ready) wait_for_predecessor();
    bool is_valid = true;
    const auto gathered = p.bias.gather<T, kTokens>(head, tile * kWarpRows, step * kStepDepth, is_valid);
    wait_for_predecessor();
    gathered.store(static_cast<Vector<T>*>(p.gathered) + int64_t{blockIdx.x} * kWarpSize + threadIdx.x);
    if (!is_valid) __trap();  // as PyTorch's own indexing would
  }
};

template <class Operand, int kHeadSize, int kWindow, int kWarps, int kBlocksPerSm_, bool kCosine>
struct WindowAttention {
  using Params = WindowAttentionParams;
  using T = Stored<Operand>;
  using Head = WindowHead<T, kHeadSize, kWindow, kWarps>;
  using Window = Head::Window;
  using Row = Head::Row;
  using Square = warp_mma::Square<Operand>;
  static constexpr int kThreads = kWarps * kWarpSize, kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kTokens = Head::kTokens, kPackets = Head::kPackets, kSlices = Head::kSlices;
  static constexpr int kSteps = Head::kSteps, kQueries = Head::kQueries, kChannels = Head::kChannels;
  static constexpr int kStepsAtOnce =
      ceil_div(kSteps, ceil_div(kSteps, 5));  // so that scores fit in registers

  struct Stage {
    Row queries[kQueries], keys[kSteps * kStepDepth], values[kSteps * kStepDepth];
  };
  struct Shared {
    Stage stages[2];
    Head::WarpBias biases[kWarps];
    Head::Sides sides;
  };

  static ENCFUSE_DEVICE void load(const Params& p, const Head& own, const Window& window, Stage& stage) {
#pragma unroll
    for (int first = 0; first < kTokens * kPackets; first += kThreads) {
      const unsigned token = (first + threadIdx.x) / kPackets,
                     column = (first + threadIdx.x) % kPackets * kPacketSize<T>;
      if (token >= kTokens) break;
      const int row = window.row(p, token), offset = (own.head * kHeadSize + column) * sizeof(T);
      auto copy_all = [&](auto copy) {
        if (kSlices == 1 || token - own.first_query < kQueries)
          copy(0, stage.queries[token - own.first_query] + column);
        copy(1, stage.keys[token] + column);
        copy(2, stage.values[token] + column);
      };
      if (row >= 0) {
        copy_all(
            [&](int i, T* to) { copy_async(to, p.operands[i] + offset + int64_t{row} * p.token_bytes[i]); });
      } else {
        copy_all([&](int i, T* to) {
          copy_async(to, (p.paddings[i] ? p.paddings[i] : p.operands[i]) + offset, p.paddings[i]);
        });
      }
    }
  }

  static ENCFUSE_DEVICE void normalise(Row& row) {
    constexpr int kVectors = kHeadSize / 8;
    Vector<T> vectors[kVectors];
    float squares = 0.0f;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      vectors[v] = Vector<T>::load(row + 8 * v);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares = fmaf(vectors[v][i], vectors[v][i], squares);
    }
    const float factor = Head::to_unit_length(squares);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Vector<T>::of([&](int i) { return vectors[v][i] * factor; }).store_shared(row + 8 * v);
    }
  }

  struct Elements {
    static constexpr bool kIsRounded = false;
    const Row* rows;

    ENCFUSE_DEVICE const T* operator()(int row, int column) const { return rows[row] + column; }
  };

  // Takes the keys of `kStepsAtOnce` steps from `kFirstStep` on, and then the rest.
  template <int kFirstStep>
  static ENCFUSE_DEVICE void attend(const Head& own, const Stage& stage,
                                    const Square (&queries)[kChannels / kStepDepth], int seams, float scale,
                                    OnlineSoftmax<false>& softmax, Accumulator<kChannels>& output) {
    constexpr int kFirstKey = kFirstStep * kStepDepth;
    constexpr int kKeys = least(kStepsAtOnce * kStepDepth, round_up(kTokens, 8) - kFirstKey);
    Accumulator<kKeys> scores{};

#pragma unroll
    for (int step = 0; step < kChannels / kStepDepth; ++step)
      warp_mma::times_transposed(scores, queries[step], Elements{stage.keys + kFirstKey}, step * kStepDepth);
    own.template add_bias<kFirstStep>(scores, scale, seams);

    float rescale[2];
    softmax.update(scores, rescale);
#pragma unroll
    for (int i = 0; kFirstStep > 0 && i < kChannels / 2; ++i) output[i] *= rescale[output.half(i)];
#pragma unroll
    for (int step = 0; step < ceil_div(kKeys, kStepDepth); ++step) {
      const auto weights =
          Square::of([&](int i) { return 8 * step + i < kKeys / 2 ? scores[8 * step + i] : 0.0f; });
      warp_mma::times(output, weights, Elements{stage.values + kFirstKey}, step * kStepDepth);
    }
    if constexpr (kFirstStep + kStepsAtOnce < kSteps) {
      attend<kFirstStep + kStepsAtOnce>(own, stage, queries, seams, scale, softmax, output);
    }
  }

  static ENCFUSE_DEVICE void compute(const Head& own, const Window& window, Stage& stage, float scale) {
    Row* own_rows = stage.queries + own.warp * kWarpRows;
    Square queries[kChannels / kStepDepth];
#pragma unroll
    for (int step = 0; step < kChannels / kStepDepth; ++step)
      queries[step] = Square::load(Elements{own_rows}, 0, step * kStepDepth);
    OnlineSoftmax<false> softmax{kLog2E};
    Accumulator<kChannels> output{};
    attend<0>(own, stage, queries, window.seams, scale, softmax, output);
    own.store(window, output, softmax, own_rows);
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    let_successor_start();
    Shared& shared = shared_memory<Shared>();
    int block = blockIdx.x;
    const int head = p.heads.peel(block), warp = warp_index();
    const Head own{p, shared.biases[warp], shared.sides, head, block % kSlices * kQueries, warp};
    int index = block / kSlices;

    // Rows and channels past the window and the head are never loaded, and must not hold NaNs.
    if constexpr (kTokens % kStepDepth || kHeadSize % kStepDepth) {
      for (int i = threadIdx.x; i < sizeof(shared.stages) / 16; i += kThreads)
        reinterpret_cast<uint4*>(shared.stages)[i] = {};
    }
    Head::mark(p, shared.sides);
    __syncthreads();
    Window window(p, index);
    auto start = [&] {
      wait_for_predecessor();
      load(p, own, window, shared.stages[0]);
    };
    if (!p.bias_is_ready) start();
    own.fetch_bias();
    if (p.bias_is_ready) start();
    const float scale = own.scale();

#pragma unroll 1
    for (int slot = 0; index < p.windows; slot ^= 1) {
      Stage& stage = shared.stages[slot];
      wait_for_async_copies();
      __syncthreads();
      const Window current = window;
      if ((index += p.walkers) < p.windows) load(p, own, window = Window(p, index), shared.stages[slot ^ 1]);
      if constexpr (kCosine) {
        for (int i = threadIdx.x; i < kQueries + kTokens; i += kThreads)
          normalise(i < kQueries ? stage.queries[i] : stage.keys[i - kQueries]);
        __syncthreads();
      }
      compute(own, current, stage, scale);
    }
  }
};

}  // namespace encfuse
