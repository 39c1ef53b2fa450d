// One warp's share of attention in a window of an image whose tokens stay in image order. Padding, the cyclic
// shift, the partition and the shift mask are all address arithmetic.
#pragma once

#include "async_copy.cuh"
#include "dependent_launch.cuh"
#include "softmax.cuh"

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
  const void* weights[3];  // this and the next two are for WindowSelfAttention
  int weights_are_ready, heads_in_block;
};

// `kWarps` take a slice of a window's queries together.
template <class T, int kHeadSize, int kWindow, int kWarps>
struct WindowHead {
  using Params = WindowAttentionParams;
  static constexpr int kTokens = kWindow * kWindow, kSteps = ceil_div(kTokens, kStepDepth);
  static constexpr int kQueries = kWarps * kWarpRows, kSlices = ceil_div(kTokens, kQueries);
  static constexpr int kPackets = kHeadSize / kPacketSize<T>, kChannels = round_up(kHeadSize, kStepDepth);

  using Row =
      T[kChannels + kPacketSize<T>];  // an odd number of packets, so that ldmatrix meets no bank twice
  struct alignas(16) WarpBias {
    Vector<T> steps[kSteps][kWarpSize];  // as the accumulators hold it
  };
  using Sides = uint8_t[kSteps * kStepDepth];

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

  static ENCFUSE_DEVICE float to_unit_length(float squares) { return rsqrtf(fmaxf(squares, 1e-24f)); }

  static ENCFUSE_DEVICE void mark(const Params& p, Sides& sides) {
    for (int i = threadIdx.x; i < sizeof(Sides); i += blockDim.x) sides[i] = side(p, i);
  }

  const Params& p;
  WarpBias& own_bias;
  const Sides& sides;
  int head, first_query, warp;

  // Of the scores.
  ENCFUSE_DEVICE float scale() const {
    return p.scale * (p.head_scales ? float(static_cast<const T*>(p.head_scales)[head]) : 1.0f);
  }

  ENCFUSE_DEVICE void fetch_bias() const {
    auto& own = own_bias.steps;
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

  // Turns the products with the keys from step `kFirstStep` on into scores.
  template <int kFirstStep, int kKeys>
  ENCFUSE_DEVICE void add_bias(Accumulator<kKeys>& scores, float scale, int seams) const {
    constexpr int kFirstKey = kFirstStep * kStepDepth;
#pragma unroll
    for (int first = 0; first < kKeys / 2; first += 8) {
      const auto bias = Vector<T>::load(&own_bias.steps[kFirstStep + first / 8][lane_index()]);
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
        const int two_keys = reinterpret_cast<const uint16_t&>(sides[kFirstKey + scores.column(i & ~1)]);
        if ((two_keys ^ query_sides[scores.half(i)]) & seams << i % 2 * 8) scores[i] += p.mask_value;
      }
    }
  }

  // The result goes through 16 rows of the warp's own, to leave as whole vectors.
  ENCFUSE_DEVICE void store(const Window& window, const Accumulator<kChannels>& output,
                            const OnlineSoftmax<false>& softmax, Row* own_rows) const {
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
};

}  // namespace encfuse
