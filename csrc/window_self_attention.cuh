// Window attention that makes its own Q, K and V, for narrow rows. Unfused, those tensors are three quarters
// of the traffic of two kernels that memory bounds.
//
// A block keeps the weights of a few heads on chip. Each of its warpgroups walks over windows on its own, and
// takes a window through all of those heads, with its tokens in registers. All products are wgmma, since
// mma.sync would stall behind the other warpgroups'.
#pragma once

#include "pipeline.cuh"
#include "staging.cuh"
#include "window_head.cuh"

namespace encfuse {

// The input is `operands[0]`, and the biases are `paddings`: what a token of zeros turns into.
template <class T, int kWidth, int kWindow, int kWarpgroups, bool kCosine>
struct WindowSelfAttention {
  using Params = WindowAttentionParams;
  static constexpr int kHeadSize = 32, kColumns = 3 * kHeadSize, kSteps = kWidth / kStepDepth;
  static constexpr int kRunWidth = 2 * kStepDepth, kRuns = kWidth / kRunWidth;
  static constexpr int kThreads = 4 * kWarpgroups * kWarpSize, kBlocksPerSm = 1;
  using Head = WindowHead<T, kHeadSize, kWindow, 4>;
  using Window = Head::Window;
  using Sums = Accumulator<kColumns>;
  static_assert(sizeof(T) == 2 && kWidth % kRunWidth == 0 && Head::kSteps == 4);

  using KeysAndValues = uint8_t[1][kWarpgroupRows * kPanelRowBytes];  // a row is a value and then a key
  struct alignas(1024) OfHead {
    uint8_t weights[ceil_div(kWidth, kPanelColumns<T>)][kColumns * kPanelRowBytes];
    Head::WarpBias score_biases[4];
    Vector<f32, 4> biases[kColumns / 8][4];  // as the accumulators hold them
    float scale;
  };
  struct alignas(1024) Shared {
    KeysAndValues panels[kWarpgroups][2];  // one for this head, and one through which its result leaves
    uint8_t sides[kWarpgroupRows * kPanelRowBytes];

    ENCFUSE_DEVICE OfHead& head(int index) { return reinterpret_cast<OfHead*>(this + 1)[index]; }
  };

  // A lane's two tokens go straight from global memory to the tensor cores. It loads 8 neighbouring channels
  // of each run of 32, where a fragment holds pairs that are 8 apart, so the weights are reordered to match.
  struct Tokens {
    Vector<T> runs[kRuns][2];
    bool exists[2];

    ENCFUSE_DEVICE void load(const Params& p, const Window& window, int warp) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = warp * kWarpRows + Sums::row(2 * half);
        const int row = window.row(p, min(token, Head::kTokens - 1));
        exists[half] = row >= 0;
        const uint8_t* source = p.operands[0] + int64_t{max(row, 0)} * p.token_bytes[0];
#pragma unroll
        for (int run = 0; run < kRuns; ++run)
          runs[run][half] = Vector<T>::load(source + (run * kRunWidth + lane_index() % 4 * 8) * sizeof(T));
      }
    }

    // Zeros are chosen here, and not by the load, or ptxas would await the words at once to reorder them.
    ENCFUSE_DEVICE Fragment fragment(int step) const {
      auto word = [&](int i) {
        return exists[i % 2] ? runs[step / 2][i % 2].words[step % 2 * 2 + i / 2] : 0;
      };
      return {word(0), word(1), word(2), word(3)};
    }
  };

  static ENCFUSE_DEVICE void load_weights(const Params& p, Shared& shared, int first_head) {
#pragma unroll 3
    for (unsigned at = threadIdx.x; at < p.heads_in_block * kColumns * kRuns; at += kThreads) {
      const int run = at % kRuns, row = at / kRuns % kColumns, head = at / kRuns / kColumns;
      const int product = row / kHeadSize, channel = (first_head + head) * kHeadSize + row % kHeadSize;
      const T* weight = static_cast<const T*>(p.weights[product]) + channel * kWidth + run * kRunWidth;
      const auto [words] = Vector<T, kRunWidth>::load(weight);
      const auto bias = Vector<T, 2>::load_or(p.paddings[product], channel & ~1, 0.0f);
      OfHead& own = shared.head(head);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Vector<T> pairs{words[i], words[4 + i], words[8 + i], words[12 + i]};
        pairs.store_shared(own.weights[run / 2] + swizzled(row, run % 2 * 4 + i));
      }
      if (run == 0 && row % 2 == 0)
        own.biases[row / 8][row / 2 % 4] = Vector<f32, 4>::of([&](int i) { return bias[i % 2]; });
    }
    fence_async_proxy();
  }

  static ENCFUSE_DEVICE Sums project(const Fragment (&tokens)[kSteps], const OfHead& head) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 4) {
      const auto biases = Vector<f32, 4>::load(&head.biases[i / 4][lane_index() % 4]);
#pragma unroll
      for (int k = 0; k < 4; ++k) sums[i + k] = biases[k];
    }
    sums.pin();
    wgmma::begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Panel panel = Panel::at(head.weights).down(step / kPanelSteps * kColumns);
      wgmma::times_transposed<T>(sums, tokens[step], panel.at_step(step % kPanelSteps));
    }
    wgmma::finish(sums);
    return sums;
  }

  static ENCFUSE_DEVICE void normalise_queries_and_keys(Sums& sums) {
    constexpr int kPart = kHeadSize / 2;
    float factors[2][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kPart; ++i) factors[i / kPart][Sums::half(i)] += sums[i] * sums[i];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      factors[i / 2][i % 2] = Head::to_unit_length(lanes_sum<4>(factors[i / 2][i % 2]));
#pragma unroll
    for (int i = 0; i < 2 * kPart; ++i) sums[i] *= factors[i / kPart][Sums::half(i)];
  }

  static ENCFUSE_DEVICE void attend(const Head& own, const Head::OwnRows& rows, int seams, Sums sums,
                                    float scale, Panel sides, KeysAndValues& panel, KeysAndValues& spare) {
    constexpr int kKeys = round_up(Head::kTokens, 8), kHeadSteps = kHeadSize / kStepDepth;
    if constexpr (kCosine) normalise_queries_and_keys(sums);
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; ++i) sums[i] *= scale;
    auto rounded = [&](int product, int step) {
      return Fragment::of<T>([&](int i) { return sums[product * kHeadSize / 2 + 8 * step + i]; });
    };
    Fragment queries[kHeadSteps], weights[Head::kSteps];
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      uint8_t* row =
          panel[0] + swizzled(own.warp * kWarpRows + lane_index() % 16, 2 * step + lane_index() / 16);
      rounded(2 - step / kHeadSteps, step % kHeadSteps).store_rows(row);
      if (step < kHeadSteps) queries[step] = rounded(0, step), queries[step].pin();
    }
    fence_async_proxy();
    auto scores = own.template bias<0, kKeys>();
    Fragment mask = Fragment::of<T>([&](int i) { return own.mask(seams, i); });
    scores.pin(), mask.pin();
    cutlass::arch::NamedBarrier::sync(4 * kWarpSize, threadIdx.x / (4 * kWarpSize));

    wgmma::begin();
#pragma unroll
    for (int step = 0; step < kHeadSteps; ++step)
      wgmma::times_transposed<T>(scores, queries[step], Panel::at(panel).at_step(kHeadSteps + step));
    wgmma::times_transposed<T>(scores, mask, sides);
    wgmma::finish(scores);
    OnlineSoftmax<false> softmax{kLog2E};
    float unused[2];
    softmax.update(scores, unused);
#pragma unroll
    for (int step = 0; step < Head::kSteps; ++step) {
      weights[step] =
          Fragment::of<T>([&](int i) { return 8 * step + i < kKeys / 2 ? scores[8 * step + i] : 0.0f; });
      weights[step].pin();
    }
    Accumulator<kHeadSize> output{};
    output.pin();
    wgmma::begin();
#pragma unroll
    for (int step = 0; step < Head::kSteps; ++step)
      wgmma::times<T, kHeadSize>(output, weights[step], panel, step * kStepDepth);
    wgmma::finish(output);
    own.store(rows, output, {softmax.total(0), softmax.total(1)},
              reinterpret_cast<Head::Row*>(spare[0] + own.warp * kStagingBytes));
    __syncwarp();
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    let_successor_start();
    Shared& shared = shared_memory<Shared>();
    const int warpgroup = warp_index() / 4, warp = warp_index() % 4;
    int index = blockIdx.x * p.heads_in_block;
    const int first_head = p.heads.peel(index);
    auto head_at = [&](int i) { return Head{p, shared.head(i).score_biases[warp], first_head + i, 0, warp}; };
    // Windows go round the blocks before they go round the warpgroups, so that few still spread out.
    index += warpgroup * p.walkers;

    if (const int key = threadIdx.x / 2; key < kWarpgroupRows)
      Head::key_side(p, key).store_shared(shared.sides + swizzled(key, threadIdx.x % 2));
    if (!p.weights_are_ready) wait_for_predecessor();
    load_weights(p, shared, first_head);
    if (!p.bias_is_ready) wait_for_predecessor();
    for (int i = warpgroup; i < p.heads_in_block; i += kWarpgroups) head_at(i).fetch_bias();
    wait_for_predecessor();
    Window window(p, min(index, p.windows - 1));
    Tokens tokens;
    tokens.load(p, window, warp);
    if (threadIdx.x < p.heads_in_block) shared.head(threadIdx.x).scale = head_at(threadIdx.x).scale();
    wait_for_async_copies();
    __syncthreads();

    int slot = 0;
    Fragment fragments[kSteps];
#pragma unroll 1
    while (index < p.windows) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        fragments[step] = tokens.fragment(step), fragments[step].pin();
      const auto rows = head_at(0).rows(window);
      const int seams = window.seams;
      auto finish = [&](int i, const Sums& sums) {
        auto& panels = shared.panels[warpgroup];
        slot ^= 1;
        attend(head_at(i), rows, seams, sums, shared.head(i).scale, Panel::at(shared.sides), panels[slot],
               panels[slot ^ 1]);
      };
      const int last = p.heads_in_block - 1;
#pragma unroll 1
      for (int i = 0; i < last; ++i) finish(i, project(fragments, shared.head(i)));
      // The next tokens take the registers of these.
      const Sums sums = project(fragments, shared.head(last));
      index += kWarpgroups * p.walkers;
      tokens.load(p, window = Window(p, min(index, p.windows - 1)), warp);
      finish(last, sums);
    }
  }
};

}  // namespace encfuse
