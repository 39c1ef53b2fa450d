// Attention inside the windows of an image whose tokens stay in image order. Padding, the cyclic shift, the
// partition and the shift mask are all address arithmetic.
//
// A block serves one head, so it takes in that head's bias once and then walks over windows. The work is
// bound by memory, and windows are small: warps take 16 queries each with mma.sync, where wgmma would
// take 64.
#pragma once

#include "async_copy.cuh"
#include "dependent_launch.cuh"
#include "softmax.cuh"
#include "warp_mma.cuh"

namespace encfuse {

struct BiasSource {
  const void* table;     // [entry, head]
  const int64_t* index;  // [query, key] -> entry
  int entries, heads;

  // A lane's share of 16 queries by 16 keys, as an accumulator holds it. Keys past the window get -inf.
  // `is_valid` is cleared by an entry out of range; a negative one counts from the end.
  template <class T, int kTokens>
  ENCFUSE_DEVICE Vector<T> gather(int head, int first_query, int first_key, bool& is_valid) const {
    using Scores = Accumulator<kStepDepth>;
    return Vector<T>::of([&](int i) {
      const int query = min(first_query + Scores::row(i), kTokens - 1), key = first_key + Scores::column(i);
      const int64_t entry = key < kTokens ? index[query * kTokens + key] : 0;
      is_valid &= uint64_t(entry + entries) < 2u * entries;
      const unsigned safe_entry = min(min(unsigned(entry), unsigned(entry) + entries), entries - 1u);
      const float bias = static_cast<const T*>(table)[safe_entry * heads + head];
      return key < kTokens ? bias : -INFINITY;
    });
  }
};

struct GatherBiasParams {
  BiasSource bias;
  void* gathered;  // [head, 16 queries, 16 keys, lane] vectors
  int query_tiles;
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
    wait_for_predecessor();
    bool is_valid = true;
    p.bias.gather<T, kTokens>(head, tile * kWarpRows, step * kStepDepth, is_valid)
        .store(static_cast<Vector<T>*>(p.gathered) + int64_t{blockIdx.x} * kWarpSize + threadIdx.x);
    if (!is_valid) __trap();  // as PyTorch's own indexing would
  }
};

struct WindowAttentionParams {
  const uint8_t* operands[3];  // query, key and value: [batch, y, x, head, channel]
  const uint8_t* paddings[3];  // what a token outside the image holds: [head, channel]; null for zeros
  void* output;
  BiasSource bias;
  const void* gathered_bias;  // what GatherBias made of it; null where a block is to gather its own
  const void* head_scales;    // [head]; may be null
  int token_bytes[3];
  Divisor heads, windows_across, windows_down;
  int height, width, shift_down, shift_across, windows, walkers;
  int bias_is_ready;  // no kernel still in flight writes the table or the index
  float scale, mask_value;
};

template <class Operand, int kHeadSize, int kWindow, int kWarps, int kBlocksPerSm_, bool kCosine>
struct WindowAttention {
  using Params = WindowAttentionParams;
  using T = Stored<Operand>;
  using Square = warp_mma::Square<Operand>;
  static constexpr int kThreads = kWarps * kWarpSize, kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kTokens = kWindow * kWindow, kSteps = ceil_div(kTokens, kStepDepth);
  static constexpr int kQueries = kWarps * kWarpRows, kSlices = ceil_div(kTokens, kQueries);
  static constexpr int kPackets = kHeadSize / kPacketSize<T>, kChannels = round_up(kHeadSize, kStepDepth);
  static constexpr int kStepsAtOnce =
      ceil_div(kSteps, ceil_div(kSteps, 5));  // so that scores fit in registers

  using Row =
      T[kChannels + kPacketSize<T>];  // an odd number of packets, so that ldmatrix meets no bank twice
  struct Stage {
    Row queries[kQueries], keys[kSteps * kStepDepth], values[kSteps * kStepDepth];
  };
  struct Shared {
    Stage stages[2];
    alignas(16) Vector<T> bias[kWarps][kSteps][kWarpSize];  // as the accumulators hold it
    uint8_t sides[kSteps * kStepDepth];
  };

  // The last windows of a shifted image hold tokens from both of its edges, which must not see each other.
  // A token's side has one bit for each axis.
  static ENCFUSE_DEVICE int side(const Params& p, int token) {
    return (token / kWindow >= kWindow - p.shift_down) | (token % kWindow >= kWindow - p.shift_across) << 1;
  }

  struct Window {
    int image, top, left, seams;

    ENCFUSE_DEVICE Window(const Params& p, int index) : image(p.windows - 1 - index) {
      const int across = p.windows_across.peel(image), down = p.windows_down.peel(image);
      top = down * kWindow + p.shift_down, left = across * kWindow + p.shift_across;
      seams = (p.shift_down && down + 1 == p.windows_down.value) |
              (p.shift_across && across + 1 == p.windows_across.value) << 1;
    }

    // The token's row in the operands, or -1 for padding.
    ENCFUSE_DEVICE int row(const Params& p, unsigned token) const {
      const unsigned y = top + token / kWindow, x = left + token % kWindow;
      const int wrapped_y = min(y, y - p.windows_down.value * kWindow);
      const int wrapped_x = min(x, x - p.windows_across.value * kWindow);
      return wrapped_y < p.height && wrapped_x < p.width
                 ? (image * p.height + wrapped_y) * p.width + wrapped_x
                 : -1;
    }
  };

  const Params& p;
  Shared& shared;
  int head, first_query, warp;

  ENCFUSE_DEVICE void load(const Window& window, Stage& stage) const {
#pragma unroll
    for (int first = 0; first < kTokens * kPackets; first += kThreads) {
      const unsigned token = (first + threadIdx.x) / kPackets,
                     column = (first + threadIdx.x) % kPackets * kPacketSize<T>;
      if (token >= kTokens) break;
      const int row = window.row(p, token), offset = (head * kHeadSize + column) * sizeof(T);
      auto copy_all = [&](auto copy) {
        if (kSlices == 1 || token - first_query < kQueries)
          copy(0, stage.queries[token - first_query] + column);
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

  ENCFUSE_DEVICE void fetch_bias() const {
    auto& own = shared.bias[warp];
    if (p.gathered_bias) {
      const int tile = head * kSlices * kWarps + first_query / kWarpRows + warp;
      const auto* source =
          static_cast<const Vector<T>*>(p.gathered_bias) + int64_t{tile} * kSteps * kWarpSize + lane_index();
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int word = 0; word < Vector<T>::kWords; word += 4)
          copy_async(own[step][lane_index()].words + word, source[step * kWarpSize].words + word);
      }
      return;
    }
    bool is_valid = true;
#pragma unroll 4
    for (int step = 0; step < kSteps; ++step) {
      own[step][lane_index()] =
          p.bias.gather<T, kTokens>(head, first_query + warp * kWarpRows, step * kStepDepth, is_valid);
    }
    if (!is_valid) __trap();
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
    const float factor = rsqrtf(fmaxf(squares, 1e-24f));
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
  ENCFUSE_DEVICE void attend(const Stage& stage, const Square (&queries)[kChannels / kStepDepth], int seams,
                             float scale, OnlineSoftmax<false>& softmax,
                             Accumulator<kChannels>& output) const {
    constexpr int kFirstKey = kFirstStep * kStepDepth;
    constexpr int kKeys = least(kStepsAtOnce * kStepDepth, round_up(kTokens, 8) - kFirstKey);
    Accumulator<kKeys> scores{};

#pragma unroll
    for (int step = 0; step < kChannels / kStepDepth; ++step)
      warp_mma::times_transposed(scores, queries[step], Elements{stage.keys + kFirstKey}, step * kStepDepth);
#pragma unroll
    for (int first = 0; first < kKeys / 2; first += 8) {
      const auto bias = Vector<T>::load(&shared.bias[warp][kFirstStep + first / 8][lane_index()]);
#pragma unroll
      for (int i = first; i < least(first + 8, kKeys / 2); ++i)
        scores[i] = fmaf(scores[i], scale, bias[i - first]);
    }
    if (seams) {
      const int query = first_query + warp * kWarpRows;
      const int query_sides[] = {side(p, query + scores.row(0)) * 0x101,
                                 side(p, query + scores.row(2)) * 0x101};
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int two_keys =
            reinterpret_cast<const uint16_t&>(shared.sides[kFirstKey + scores.column(i & ~1)]);
        if ((two_keys ^ query_sides[scores.half(i)]) & seams << i % 2 * 8) scores[i] += p.mask_value;
      }
    }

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
      attend<kFirstStep + kStepsAtOnce>(stage, queries, seams, scale, softmax, output);
    }
  }

  ENCFUSE_DEVICE void compute(const Window& window, Stage& stage, float scale) const {
    Row* own_rows = stage.queries + warp * kWarpRows;
    Square queries[kChannels / kStepDepth];
#pragma unroll
    for (int step = 0; step < kChannels / kStepDepth; ++step)
      queries[step] = Square::load(Elements{own_rows}, 0, step * kStepDepth);
    OnlineSoftmax<false> softmax{kLog2E};
    Accumulator<kChannels> output{};
    attend<0>(stage, queries, window.seams, scale, softmax, output);

    // The result goes through the warp's queries, to leave as whole vectors.
    const float factors[] = {__fdividef(1.0f, softmax.total(0)), __fdividef(1.0f, softmax.total(1))};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; i += 2) {
      const float factor = factors[output.half(i)];
      const auto pair = Vector<T, 2>::of([&](int next) { return output[i + next] * factor; });
      pair.store_shared(own_rows[output.row(i)] + output.column(i));
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kWarpRows * kPackets; first += kWarpSize) {
      const unsigned own = (first + lane_index()) / kPackets,
                     column = (first + lane_index()) % kPackets * kPacketSize<T>;
      const int token = first_query + warp * kWarpRows + own, row = window.row(p, token);
      if (own < kWarpRows && token < kTokens && row >= 0) {
        Packet<T>::load(own_rows[own] + column)
            .store(static_cast<T*>(p.output) + (int64_t{row} * p.heads.value + head) * kHeadSize + column);
      }
    }
  }

  ENCFUSE_DEVICE void walk(int index) const {
    // Rows and channels past the window and the head are never loaded, and must not hold NaNs.
    if constexpr (kTokens % kStepDepth || kHeadSize % kStepDepth) {
      for (int i = threadIdx.x; i < sizeof(shared.stages) / 16; i += kThreads)
        reinterpret_cast<uint4*>(shared.stages)[i] = {};
    }
    for (int i = threadIdx.x; i < sizeof(shared.sides); i += kThreads) shared.sides[i] = side(p, i);
    __syncthreads();
    Window window(p, index);
    auto start = [&] {
      wait_for_predecessor();
      load(window, shared.stages[0]);
    };
    if (!p.bias_is_ready) start();
    fetch_bias();
    if (p.bias_is_ready) start();
    const float scale = p.scale * (p.head_scales ? float(static_cast<const T*>(p.head_scales)[head]) : 1.0f);

#pragma unroll 1
    for (int slot = 0; index < p.windows; slot ^= 1) {
      Stage& stage = shared.stages[slot];
      wait_for_async_copies();
      __syncthreads();
      const Window current = window;
      if ((index += p.walkers) < p.windows) load(window = Window(p, index), shared.stages[slot ^ 1]);
      if constexpr (kCosine) {
        for (int i = threadIdx.x; i < kQueries + kTokens; i += kThreads) {
          normalise(i < kQueries ? stage.queries[i] : stage.keys[i - kQueries]);
        }
        __syncthreads();
      }
      compute(current, stage, scale);
    }
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    let_successor_start();
    int block = blockIdx.x;
    const int head = p.heads.peel(block);
    WindowAttention{p, shared_memory<Shared>(), head, block % kSlices * kQueries, warp_index()}.walk(block /
                                                                                                     kSlices);
  }
};

}  // namespace encfuse
