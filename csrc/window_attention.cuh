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
  // So that scores fit in registers.
  static constexpr int kMostSteps = kWarps * kBlocksPerSm > 16 ? 4 : 5;
  static constexpr int kStepsAtOnce = ceil_div(kSteps, ceil_div(kSteps, kMostSteps));

  // A product with ones adds up the weights in an eighth of the instructions.
  static constexpr bool kMultipliesTotals = sizeof(T) == 2;

  struct Stage {
    Row queries[kQueries], keys[kSteps * kStepDepth], values[kSteps * kStepDepth];
  };
  struct Shared {
    Stage stages[2];
    Head::WarpBias biases[kWarps];
  };

  // Copies a packet of each of the operands from `kFirst` to `kLast`.
  template <int kFirst, int kLast>
  static ENCFUSE_DEVICE void copy_token(const Params& p, const Head& own, int row, unsigned token,
                                        unsigned column, Stage& stage) {
    const unsigned offset = (own.head * kHeadSize + column) * sizeof(T);
    Row* const destinations[] = {stage.queries, stage.keys, stage.values};
    if (row >= 0) {
#pragma unroll
      for (int i = kFirst; i <= kLast; ++i)
        copy_async(destinations[i][token] + column,
                   p.operands[i] + (uint64_t{unsigned(row)} * p.token_bytes[i] + offset));
    } else if (row != Head::kNoToken) {
#pragma unroll
      for (int i = kFirst; i <= kLast; ++i)
        copy_async(destinations[i][token] + column, (p.paddings[i] ? p.paddings[i] : p.operands[i]) + offset,
                   p.paddings[i]);
    }
  }

  static ENCFUSE_DEVICE Head::OwnRows load(const Params& p, const Head& own, const Window& window,
                                           Stage& stage) {
    const auto rows = own.rows(window);
#pragma unroll
    for (int lap = 0; lap < Head::kLaps; ++lap) {
      const unsigned token = own.warp * kWarpRows + Head::own_token(lap);
      copy_token<0, kSlices == 1 ? 2 : 0>(p, own, rows.at[lap], token, Head::own_column(lap), stage);
    }
    if constexpr (kSlices > 1) {
#pragma unroll
      for (unsigned first = 0; first < kTokens * kPackets; first += kThreads) {
        const unsigned token = (first + threadIdx.x) / kPackets, packet = (first + threadIdx.x) % kPackets;
        if (token < kTokens)
          copy_token<1, 2>(p, own, window.row(p, token), token, packet * kPacketSize<T>, stage);
      }
    }
    return rows;
  }

  static ENCFUSE_DEVICE void normalise(Row& row, float length) {
    constexpr int kVectors = kHeadSize / 8;
    Vector<T> vectors[kVectors];
    float squares = 0.0f;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      vectors[v] = Vector<T>::load(row + 8 * v);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares = fmaf(vectors[v][i], vectors[v][i], squares);
    }
    const float factor = length * Head::to_unit_length(squares);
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

  // They lie in the packet that pads each key.
  struct Sides : Elements {
    ENCFUSE_DEVICE const T* operator()(int row, int) const { return this->rows[row] + kChannels; }
  };

  struct Queries {
    int seams;
    Square mask, steps[kChannels / kStepDepth];
  };

  // Takes the keys of `kStepsAtOnce` steps from `kFirstStep` on, and then the rest.
  template <int kFirstStep>
  static ENCFUSE_DEVICE void attend(const Head& own, const Stage& stage, const Queries& queries,
                                    OnlineSoftmax<false>& softmax, Accumulator<kChannels>& output,
                                    Accumulator<8>& totals) {
    constexpr int kFirstKey = kFirstStep * kStepDepth;
    constexpr int kKeys = least(kStepsAtOnce * kStepDepth, round_up(kTokens, 8) - kFirstKey);
    auto scores = own.template bias<kFirstStep, kKeys>();
    if (queries.seams) warp_mma::times_transposed(scores, queries.mask, Sides{stage.keys + kFirstKey}, 0);
#pragma unroll
    for (int step = 0; step < kChannels / kStepDepth; ++step)
      warp_mma::times_transposed(scores, queries.steps[step], Elements{stage.keys + kFirstKey},
                                 step * kStepDepth);

    float rescale[2];
    softmax.update(scores, rescale);
#pragma unroll
    for (int i = 0; kFirstStep > 0 && i < kChannels / 2; ++i) output[i] *= rescale[output.half(i)];
    if constexpr (kFirstStep > 0) totals[0] *= rescale[0], totals[2] *= rescale[1];
#pragma unroll
    for (int step = 0; step < ceil_div(kKeys, kStepDepth); ++step) {
      const auto weights =
          Square::of([&](int i) { return 8 * step + i < kKeys / 2 ? scores[8 * step + i] : 0.0f; });
      warp_mma::times(output, weights, Elements{stage.values + kFirstKey}, step * kStepDepth);
      if constexpr (kMultipliesTotals)
        warp_mma::multiply(totals, 0, weights, Square::of([](int) { return 1.0f; }));
    }
    if constexpr (kFirstStep + kStepsAtOnce < kSteps) {
      attend<kFirstStep + kStepsAtOnce>(own, stage, queries, softmax, output, totals);
    }
  }

  static ENCFUSE_DEVICE void compute(const Head& own, const Head::OwnRows& rows, int seams, Stage& stage,
                                     float scale) {
    Row* own_rows = stage.queries + own.warp * kWarpRows;
    Queries queries{seams};
    if (seams) queries.mask = Square::of([&](int i) { return own.mask(seams, i); });
#pragma unroll
    for (int step = 0; step < kChannels / kStepDepth; ++step) {
      queries.steps[step] =
          Square::load(Elements{own_rows}, 0, step * kStepDepth,
                       [&](const Packet<T>& packet) { return kCosine ? packet : packet.times(scale); });
    }
    OnlineSoftmax<false> softmax{kLog2E};
    Accumulator<kChannels> output{};
    Accumulator<8> totals{};
    attend<0>(own, stage, queries, softmax, output, totals);
    if constexpr (!kMultipliesTotals) totals[0] = softmax.total(0), totals[2] = softmax.total(1);
    own.store(rows, output, {totals[0], totals[2]}, own_rows);
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    let_successor_start();
    Shared& shared = shared_memory<Shared>();
    int block = blockIdx.x;
    const int head = p.heads.peel(block), warp = warp_index();
    const Head own{p, shared.biases[warp], head, block % kSlices * kQueries, warp};
    int index = block / kSlices;

    // Rows and channels past the window and the head are never loaded, and must not hold NaNs.
    if constexpr (kTokens % kStepDepth || kHeadSize % kStepDepth) {
      for (int i = threadIdx.x; i < sizeof(shared.stages) / 16; i += kThreads)
        reinterpret_cast<uint4*>(shared.stages)[i] = {};
      __syncthreads();
    }
    for (int key = threadIdx.x; key < kTokens; key += kThreads) {
      for (Stage& stage : shared.stages) Head::key_side(p, key).store_shared(stage.keys[key] + kChannels);
    }
    const Window window(p, index);
    int seams = window.seams;
    typename Head::OwnRows rows;
    auto start = [&] {
      wait_for_predecessor();
      rows = load(p, own, window, shared.stages[0]);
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
      const auto current_rows = rows;
      const int current_seams = seams;
      if ((index += p.walkers) < p.windows) {
        const Window next(p, index);
        rows = load(p, own, next, shared.stages[slot ^ 1]), seams = next.seams;
      }
      if constexpr (kCosine) {
        for (int i = threadIdx.x; i < kQueries + kTokens; i += kThreads)
          normalise(i < kQueries ? stage.queries[i] : stage.keys[i - kQueries], i < kQueries ? scale : 1.0f);
        __syncthreads();
      }
      compute(own, current_rows, current_seams, stage, scale);
    }
  }
};

}  // namespace encfuse
