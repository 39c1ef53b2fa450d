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
  unsigned token_bytes[3];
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

  // The mask is one more step of the scores' product. Of a key's four words, the one for its side is 1.
  static ENCFUSE_DEVICE Packet<T> key_side(const Params& p, int key) {
    constexpr int kStep = kPacketSize<T> / 4;
    return Packet<T>::of([&](int i) { return float(i == kStep * side(p, key)); });
  }

  // A warp moves its own 16 tokens in laps of a packet a lane.
  static constexpr int kLaps = ceil_div(kWarpRows * kPackets, kWarpSize);
  static constexpr int kNoToken = -2;
  struct OwnRows {
    int at[kLaps];  // as `Window::row`, or `kNoToken`
  };
  static ENCFUSE_DEVICE unsigned own_token(int lap) {
    return (lap * kWarpSize + threadIdx.x % kWarpSize) / kPackets;
  }
  static ENCFUSE_DEVICE unsigned own_column(int lap) {
    return (lap * kWarpSize + threadIdx.x % kWarpSize) % kPackets * kPacketSize<T>;
  }

  const Params& p;
  WarpBias& own_bias;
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

  ENCFUSE_DEVICE OwnRows rows(const Window& window) const {
    OwnRows rows;
#pragma unroll
    for (int lap = 0; lap < kLaps; ++lap) {
      const unsigned token = first_query + warp * kWarpRows + own_token(lap);
      const bool is_whole = kTokens % kQueries == 0 && kWarpRows * kPackets % kWarpSize == 0;
      rows.at[lap] =
          is_whole || (own_token(lap) < kWarpRows && token < kTokens) ? window.row(p, token) : kNoToken;
    }
    return rows;
  }

  // For the keys from step `kFirstStep` on. Their products start from this, so the queries carry the scale.
  template <int kFirstStep, int kKeys>
  ENCFUSE_DEVICE Accumulator<kKeys> bias() const {
    Accumulator<kKeys> scores;
#pragma unroll
    for (int first = 0; first < kKeys / 2; first += 8) {
      const auto bias = Vector<T>::load(&own_bias.steps[kFirstStep + first / 8][lane_index()]);
#pragma unroll
      for (int i = first; i < least(first + 8, kKeys / 2); ++i) scores[i] = bias[i - first];
    }
    return scores;
  }

  // Element `i` of what the queries multiply the keys' sides by.
  ENCFUSE_DEVICE float mask(int seams, int i) const {
    if (i != 0 && i != 2) return 0.0f;
    const int query = first_query + warp * kWarpRows + Accumulator<kStepDepth>::row(i);
    return (side(p, query) ^ lane_index() % 4) & seams ? p.mask_value : 0.0f;
  }

  // The result goes through 16 rows of the warp's own, to leave as whole vectors.
  ENCFUSE_DEVICE void store(const OwnRows& rows, const Accumulator<kChannels>& output,
                            const float (&totals)[2], Row* staging) const {
    const float factors[] = {fast_reciprocal(totals[0]), fast_reciprocal(totals[1])};
    auto result = [&](int i) { return output[i] * factors[output.half(i)]; };
    __syncwarp();
    if constexpr (sizeof(T) == 2 && kHeadSize == kChannels) {
#pragma unroll
      for (int step = 0; step < kChannels / kStepDepth; ++step) {
        Fragment::of<T>([&](int i) {
          return result(8 * step + i);
        }).store_rows(staging[lane_index() % 16] + step * kStepDepth + lane_index() / 16 * 8);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kHeadSize / 2; i += 2) {
        Vector<T, 2>::of([&](int next) {
          return result(i + next);
        }).store_shared(staging[output.row(i)] + output.column(i));
      }
    }
    __syncwarp();
#pragma unroll
    for (int lap = 0; lap < kLaps; ++lap) {
      if (rows.at[lap] < 0) continue;
      const unsigned width = p.heads.value * kHeadSize, column = head * kHeadSize + own_column(lap);
      Packet<T>::load(staging[own_token(lap)] + own_column(lap))
          .store(static_cast<T*>(p.output) + (uint64_t{unsigned(rows.at[lap])} * width + column));
    }
  }
};

}  // namespace encfuse
