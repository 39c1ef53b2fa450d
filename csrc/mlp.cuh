// total = x + fc2(activation(fc1(norm(x)))), and optionally the next norm of `total`, for narrow rows. With
// `kProjects`, x is first made here, as input + out(attended).
//
// Unfused, the hidden layer would be most of the traffic of a kernel that is bound by memory. Here a
// warpgroup keeps 64 whole rows and walks along the hidden layer 64 units at a time, which never leave its
// registers. The warpgroups of a block share the stream of weights, and one's activation hides behind
// another's products.
#pragma once

#include "activation.cuh"
#include "dependent_launch.cuh"
#include "pipeline.cuh"
#include "staging.cuh"

namespace encfuse {

struct MlpParams {
  TensorMap up, down, out;
  const void* input;
  const void* up_bias;    // may be null
  const void* down_bias;  // may be null
  void* total;
  void* normed;  // may be null
  const void* attended;
  const void* out_bias;  // may be null
  RowNorm norm, next_norm;
  int rows, hidden, stages;
  int weights_are_ready;  // no kernel still in flight writes the three weights
};

template <class T, int kWidth, int kWarpgroups, Activation kActivation, bool kProjects>
struct Mlp {
  using Params = MlpParams;
  using Block = Roles<kWarpgroups, 1>;
  // A turn is one step's second product and the next step's first. Three warpgroups do better without.
  using Order = Turns<kWarpgroups == 2>;
  using Strip = Strips<T, kWidth>;
  static constexpr int kThreads = Block::kThreads, kBlocksPerSm = 1;
  static constexpr int kUnits = kPanelColumns<T>;
  static constexpr int kOutStages = kProjects * Strip::kCount;
  static_assert(sizeof(T) == 2);

  // A stage takes 64 rows of `up`, as panels, or 64 columns of `down` or `out`, as one panel that is no
  // larger.
  using Panels = uint8_t[Strip::kCount][kWarpgroupRows * kPanelRowBytes];
  struct Shared {
    Handoff handoffs[kMaxStages];
    alignas(1024) Panels inputs[kWarpgroups];  // each doubles as the staging of its output

    ENCFUSE_DEVICE Panels& stage(int slot) { return reinterpret_cast<Panels*>(this + 1)[slot]; }
  };

  // Tiles go round the blocks before they go round the warpgroups, so that few rows still spread out.
  static ENCFUSE_DEVICE int64_t first_row(int round, int warpgroup) {
    return (int64_t{round * kWarpgroups + warpgroup} * gridDim.x + blockIdx.x) * kWarpgroupRows;
  }

  // A warp's 16 rows, eight lanes to a row.
  struct Rows {
    Vector<T> vectors[Strip::kCount][Strip::kVectors];

    template <class Visit>
    static ENCFUSE_DEVICE void for_each(int rows, Visit visit) {
#pragma unroll
      for (int strip = 0; strip < Strip::kCount; ++strip) {
#pragma unroll
        for (int v = 0; v < Strip::kVectors; ++v) {
          if (Strip::row(v) < rows && Strip::column(strip) < kWidth)
            visit(strip, v, Strip::row(v) * kWidth + Strip::column(strip));
        }
      }
    }

    static ENCFUSE_DEVICE Rows load(const T* source, int rows) {
      Rows loaded{};
      for_each(rows,
               [&](int strip, int v, int at) { loaded.vectors[strip][v] = Vector<T>::load(source + at); });
      return loaded;
    }

    ENCFUSE_DEVICE void store(T* destination, int rows) const {
      for_each(rows, [&](int strip, int v, int at) { vectors[strip][v].store(destination + at); });
    }

    // For the tensor cores of the warpgroup, which all of it must call.
    ENCFUSE_DEVICE void share(Panels& panels, int warp) const {
      for_each(kWarpRows, [&](int strip, int v, int) {
        vectors[strip][v].store_shared(panels[strip] +
                                       swizzled(warp % 4 * kWarpRows + Strip::row(v), lane_index() % 8));
      });
      fence_async_proxy();
      cutlass::arch::NamedBarrier::sync(4 * kWarpSize, warp / 4);
    }

    ENCFUSE_DEVICE void add(const Accumulator<kWidth>& sums, uint8_t* staging) {
#pragma unroll
      for (int strip = 0; strip < Strip::kCount; ++strip) {
        Vector<T> branch[Strip::kVectors];
        Strip::transpose(strip, staging, branch, [&](int i) { return sums[i]; });
#pragma unroll
        for (int v = 0; v < Strip::kVectors; ++v) vectors[strip][v] = vectors[strip][v] + branch[v];
      }
    }

    ENCFUSE_DEVICE void normalise(const RowNorm& norm) {
      float means[Strip::kVectors] = {}, scales[Strip::kVectors] = {};
      // Without branches, the passes share their conversions.
#pragma unroll
      for (int v = 0; v < Strip::kVectors; ++v) {
#pragma unroll
        for (int strip = 0; strip < Strip::kCount; ++strip)
          means[v] += Strip::column(strip) < kWidth ? vectors[strip][v].sum() : 0.0f;
        means[v] = lanes_sum<8>(means[v]) * (1.0f / kWidth);
#pragma unroll
        for (int strip = 0; strip < Strip::kCount; ++strip) {
          const float squares = vectors[strip][v].squares_about(means[v]);
          scales[v] += Strip::column(strip) < kWidth ? squares : 0.0f;
        }
      }
#pragma unroll
      for (float& scale : scales) scale = rsqrtf(lanes_sum<8>(scale) * (1.0f / kWidth) + norm.epsilon);
#pragma unroll
      for (int strip = 0; strip < Strip::kCount; ++strip) {
        const int column = min(Strip::column(strip), kWidth - 8);
        const auto weight = Vector<T>::load_or(norm.weight, column, 1.0f),
                   bias = Vector<T>::load_or(norm.bias, column, 0.0f);
#pragma unroll
        for (int v = 0; v < Strip::kVectors; ++v)
          vectors[strip][v] = vectors[strip][v].normalised(means[v], scales[v], weight, bias);
      }
    }
  };

  static ENCFUSE_DEVICE void load(const Params& p, Shared& shared) {
    if (!p.weights_are_ready) wait_for_predecessor();
    Cursor cursor{p.stages};
    auto acquire = [&](int bytes) -> Handoff& {
      shared.handoffs[cursor.slot].wait_until_empty(cursor);
      shared.handoffs[cursor.slot].expect(bytes);
      return shared.handoffs[cursor.slot];
    };
    for (int round = 0; first_row(round, 0) < p.rows; ++round) {
      for (int panel = 0; panel < kOutStages; ++panel, cursor.advance())
        p.out.load(shared.stage(cursor.slot), acquire(kWidth * kPanelRowBytes).arrival(), panel * kUnits, 0);
#pragma unroll 1
      for (int unit = 0; unit < p.hidden; unit += kUnits) {
        Handoff& up = acquire(sizeof(Panels));
        for (int panel = 0; panel < Strip::kCount; ++panel) {
          p.up.load(shared.stage(cursor.slot)[panel], up.arrival(), panel * kPanelColumns<T>, unit);
        }
        cursor.advance();
        p.down.load(shared.stage(cursor.slot), acquire(kWidth * kPanelRowBytes).arrival(), unit, 0);
        cursor.advance();
      }
    }
  }

  // Adds the projection of the warpgroup's rows to `sums`.
  static ENCFUSE_DEVICE void project(Shared& shared, Cursor& cursor, const Panels& input,
                                     Accumulator<kWidth>& sums) {
    Cursor first = cursor;
    Panel weights[Strip::kCount];
#pragma unroll
    for (int panel = 0; panel < kOutStages; ++panel, cursor.advance()) {
      shared.handoffs[cursor.slot].wait_until_full(cursor);
      weights[panel] = Panel::at(shared.stage(cursor.slot));
    }
    sums.pin();
    wgmma::begin();
#pragma unroll
    for (int step = 0; step < kWidth / kStepDepth; ++step) {
      const int panel = step / kPanelSteps;
      wgmma::times_transposed<T>(sums, Panel::at(input[panel]).at_step(step % kPanelSteps),
                                 weights[panel].at_step(step % kPanelSteps));
    }
    wgmma::finish(sums);
#pragma unroll
    for (int panel = 0; panel < kOutStages; ++panel, first.advance()) shared.handoffs[first.slot].release();
  }

  // After the first product of the step at `unit`.
  static ENCFUSE_DEVICE void pass_turn(const Params& p, int warpgroup, int unit) {
    Order::pass(warpgroup, warpgroup == 0 ? unit > 0 : unit + kUnits < p.hidden);
  }

  // Adds the MLP of the warpgroup's normalised rows to `sums`.
  static ENCFUSE_DEVICE void multiply(const Params& p, Shared& shared, Cursor& cursor, int warpgroup,
                                      Accumulator<kWidth>& sums) {
    const Panels& input = shared.inputs[warpgroup];
    const T* up_bias = static_cast<const T*>(p.up_bias);
    auto next_stage = [&] {
      shared.handoffs[cursor.slot].wait_until_full(cursor);
      const int slot = cursor.slot;
      cursor.advance();
      return slot;
    };
    Accumulator<kUnits> hidden;
    auto start_up = [&](int slot) {
#pragma unroll
      for (int step = 0; step < kWidth / kStepDepth; ++step) {
        const int panel = step / kPanelSteps;
        wgmma::times_transposed<T>(
            hidden, Panel::at(input).down(panel * kWarpgroupRows).at_step(step % kPanelSteps),
            Panel::at(shared.stage(slot)).down(panel * kUnits).at_step(step % kPanelSteps));
      }
      wgmma::commit();
    };

    auto bias_from = [&](int unit) {
      return BiasRow<T, kUnits>::load(up_bias ? up_bias + unit : nullptr, p.hidden - unit);
    };

    bias_from(0).fill(hidden);
    hidden.pin(), sums.pin();
    int down_slot = -1, unit = 0;
#pragma unroll 1
    do {
      const int up_slot = next_stage();
      wgmma::begin();
      start_up(up_slot);
      pass_turn(p, warpgroup, unit);
      const auto next_bias = bias_from(unit + kUnits);
      wgmma::wait();
      hidden.pin();
      shared.handoffs[up_slot].release();
      if (down_slot >= 0) shared.handoffs[down_slot].release();

      Fragment activated[kUnits / kStepDepth];
#pragma unroll
      for (int step = 0; step < kUnits / kStepDepth; ++step) {
        activated[step] =
            Fragment::of<T>([&](int i) { return activate<kActivation, T>(hidden[8 * step + i]); });
      }
      next_bias.fill(hidden);
      hidden.pin();
      down_slot = next_stage();
      if (unit + kUnits < p.hidden) Order::take(warpgroup);
      wgmma::begin();
#pragma unroll
      for (int step = 0; step < kUnits / kStepDepth; ++step) {
        wgmma::times_transposed<T>(sums, activated[step], Panel::at(shared.stage(down_slot)).at_step(step));
      }
      wgmma::commit();
    } while ((unit += kUnits) < p.hidden);
    wgmma::wait();
    sums.pin();
    shared.handoffs[down_slot].release();
  }

  static ENCFUSE_DEVICE void compute(const Params& p, Shared& shared, int warp) {
    const int warpgroup = warp / 4, warp_row = warp % 4 * kWarpRows;
    Panels& input = shared.inputs[warpgroup];
    Cursor cursor{p.stages};
    wait_for_predecessor();
    let_successor_start();

    for (int round = 0; first_row(round, 0) < p.rows; ++round) {
      if (first_row(round, warpgroup) >= p.rows) {
        for (int i = -kOutStages; i < 2 * ceil_div(p.hidden, kUnits); ++i, cursor.advance()) {
          shared.handoffs[cursor.slot].wait_until_full(cursor);
          shared.handoffs[cursor.slot].release();
          if (i > 0 && i % 2 == 0) Order::take(warpgroup);
          if (i >= 0 && i % 2 == 0) pass_turn(p, warpgroup, i / 2 * kUnits);
        }
        return;
      }
      const int64_t row = first_row(round, warpgroup) + warp_row,
                    next_row = first_row(round + 1, warpgroup) + warp_row;
      const int rows = p.rows - row;
      const T* source = static_cast<const T*>(p.input) + row * kWidth;
      const T* attended = static_cast<const T*>(p.attended) + row * kWidth;
      T* total = static_cast<T*>(p.total) + row * kWidth;
      uint8_t* staging = input[0] + warp_row * kPanelRowBytes;

      Accumulator<kWidth> sums;
      Rows x = Rows::load(source, rows);
      if constexpr (kProjects) Rows::load(attended, rows).share(input, warp);
      if (next_row + kWarpRows <= p.rows) {
        Rows::for_each(kWarpRows, [&](int, int, int at) {
          prefetch(source + (next_row - row) * kWidth + at);
          if constexpr (kProjects) prefetch(attended + (next_row - row) * kWidth + at);
        });
      }
      if constexpr (kProjects) {
        BiasRow<T, kWidth>::load(static_cast<const T*>(p.out_bias), kWidth).fill(sums);
        project(shared, cursor, input, sums);
        x.add(sums, staging);
        x.store(total, rows);
        source = total;
      }
      x.normalise(p.norm);
      const auto down_bias = BiasRow<T, kWidth>::load(static_cast<const T*>(p.down_bias), kWidth);
      x.share(input, warp);
      down_bias.fill(sums);
      multiply(p, shared, cursor, warpgroup, sums);

      // The rows are read again, from L2, because there is no register to keep them in.
      x = Rows::load(source, rows);
      x.add(sums, staging);
      x.store(total, rows);
      if (p.normed) {
        x.normalise(p.next_norm);
        x.store(static_cast<T*>(p.normed) + row * kWidth, rows);
      }
    }
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    set_up_barriers([&] {
#pragma unroll
      for (Handoff& handoff : shared.handoffs) handoff.init(1, Block::kComputeWarps);
    });
    Block::run(
        [&] {
          if (cute::elect_one_sync()) load(p, shared);
        },
        [&](int warp) { compute(p, shared, warp); });
  }
};

}  // namespace encfuse
