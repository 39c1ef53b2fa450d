// An fp32 matrix product as three of fp16. Each row of both operands is scaled by the largest of its numbers
// so far, and cut into a high and a low half: the weight in place in shared memory, the input in registers.
//
// The tensor cores truncate as they accumulate. So each stage is summed from zero, small terms first, and
// then added to the real sums in fp32.
//
// A number below 2^-17 of its row's largest loses bits. That matters only to a result whose terms are all
// that small, so results are checked, and the few that could be affected are computed again in plain fp32.
#pragma once

#include "pipeline.cuh"
#include "wgmma.cuh"

namespace encfuse {

// The power of two that a row's numbers do not exceed, or zero if all of them are.
struct Ceiling {
  static constexpr int kLog2Scaled = 15;
  float value;

  // `largest` is of this lane's numbers; four neighbouring lanes share the row.
  ENCFUSE_DEVICE void raise(float largest) {
    largest = lanes_max<4>(largest);
    const float power = __uint_as_float(__float_as_uint(largest) + 0x7fffff & 0x7f800000);
    if (largest > value) value = fmaxf(power, 0x1p-100f);
  }

  // 2^15 / value, and something finite for zero.
  ENCFUSE_DEVICE float scale() const {
    return __uint_as_float((254u + kLog2Scaled << 23) - __float_as_uint(value));
  }
};

// A stage is two panels deep. The halves pair a number of the first with the same place in the second, so the
// weight's high halves can replace its first panel and the low ones its second.
struct Halves {
  Fragment high, low;

  // Even words belong to one row, and odd words to another.
  static ENCFUSE_DEVICE Halves of(const Fragment& first, const Fragment& second, float even_scale,
                                  float odd_scale) {
    Halves halves;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = i % 2 ? odd_scale : even_scale, a = first[i] * scale, b = second[i] * scale;
      const float2 high = unpack<f16>(halves.high.words[i] = pack<f16>(a, b));
      halves.low.words[i] = pack<f16>(a - high.x, b - high.y);
    }
    return halves;
  }
};

template <int kColumns>
struct HalvedStage {
  static constexpr int kWeightBytes = kColumns * kPanelRowBytes;
  // The weight's ceilings follow its panels, twice: a lap's are still read after the stage is handed back.
  static constexpr int kCeilingRows = round_up(2 * kColumns * sizeof(float), 1024) / kPanelRowBytes;

  uint8_t* input;
  int input_bytes;  // of one panel
  int parity;

  ENCFUSE_DEVICE uint8_t* weight() const { return input + 2 * input_bytes; }
  ENCFUSE_DEVICE float* ceilings() const {
    return reinterpret_cast<float*>(weight() + 2 * kWeightBytes) + parity * kColumns;
  }

  // A helper takes eight rows at a time, the same in every stage. `earlier` is null for a tile's first stage.
  ENCFUSE_DEVICE void cut_weight(int helper, const float* earlier) const {
    const int lane = lane_index();
#pragma unroll 2
    for (int first = 0; first < kColumns; first += 8 * kHelpers) {
      const int row = first + 8 * helper + lane / 4;
      if (first + 8 * helper >= kColumns) break;
      // Neighbouring rows start in different banks.
      auto at = [&](int panel, int half) {
        return weight() + panel * kWeightBytes + row * kPanelRowBytes + (lane % 8 ^ 4 * half) * 16;
      };
      Fragment whole[2][2];
      float largest[2] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) whole[i / 2][i % 2] = Fragment::load_packet(at(i % 2, i / 2));
#pragma unroll
      for (int i = 0; i < 16; ++i)
        largest[i / 8] = fmaxf(largest[i / 8], fabsf(whole[i / 8][i / 4 % 2][i % 4]));
      Ceiling ceiling{earlier ? earlier[row] : 0.0f};
      ceiling.raise(fmaxf(largest[0], largest[1]));
      if (lane % 4 == 0) ceilings()[row] = ceiling.value;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto [high, low] = Halves::of(whole[half][0], whole[half][1], ceiling.scale(), ceiling.scale());
        high.store(at(0, half)), low.store(at(1, half));
      }
    }
  }

  // `row` is the one whose address this lane gives to ldmatrix.
  ENCFUSE_DEVICE void cut_input(int row, Ceiling (&ceilings)[2], Halves (&halves)[kPanelSteps]) const {
    Fragment whole[kPanelSteps][2];
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kPanelSteps; ++i) {
      const Fragment& loaded = whole[i / 2][i % 2] =
          Fragment::load(input + i % 2 * input_bytes + swizzled(row, i / 2 * 2 + lane_index() / 16));
#pragma unroll
      for (int word = 0; word < 4; ++word) largest[word] = fmaxf(largest[word], fabsf(loaded[word]));
    }
    ceilings[0].raise(fmaxf(largest[0], largest[2]));
    ceilings[1].raise(fmaxf(largest[1], largest[3]));
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      halves[step] = Halves::of(whole[step][0], whole[step][1], ceilings[0].scale(), ceilings[1].scale());
      halves[step].high.pin(), halves[step].low.pin();
    }
  }

  ENCFUSE_DEVICE void multiply(const Halves (&halves)[kPanelSteps], Accumulator<kColumns>& fresh,
                               int warp_row) const {
    const Panel high = Panel::at(weight()), low = high.down(kColumns);
    auto issue = [&](Fragment Halves::* half, Panel right, bool is_first) {
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step)
        wgmma::times_transposed<f16>(fresh, halves[step].*half, right.at_step(step), !is_first || step > 0);
    };
    wgmma::begin();
    issue(&Halves::low, high, true);
    issue(&Halves::high, low, false);

#ifdef TURNS
    if (blockDim.x > 256) cutlass::arch::NamedBarrier::arrive(256, 1 - warp_row / 64);
#endif
    issue(&Halves::high, high, false);
    wgmma::commit();
    wgmma::wait();
    fresh.pin();
  }
};

// What is known of a warp's results after a stage.
template <int kColumns>
struct HalvedSums {
  Accumulator<kColumns> fresh;  // of the last stage alone, scaled
  Ceiling rows[2] = {};
  const float* columns;  // the weight's ceilings

  ENCFUSE_DEVICE float column(int i) const {
    return Vector<f32, 2>::load(columns + fresh.column(i & ~3))[i % 2];
  }

  ENCFUSE_DEVICE float unit(int i) const {
    constexpr float kUnscale = 1.0f / (1 << 2 * Ceiling::kLog2Scaled);
    return rows[fresh.half(i)].value * kUnscale * column(i);
  }

  ENCFUSE_DEVICE void add_to(Accumulator<kColumns>& sums) const {
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) sums[i] = fmaf(fresh[i], unit(i), sums[i]);
  }

  // A bit for each 16 columns in which the warp has a result that is not finite, or whose terms may be so
  // small that the lost bits outweigh fp32's rounding. A sum is also small by chance, but not together with
  // its last stage.
  ENCFUSE_DEVICE unsigned doubtful(const Accumulator<kColumns>& sums, int stages) const {
    const float tolerance = 0x1p-16f * sqrtf(stages);
    auto is_small = [&](float x, int i) {
      return fabsf(x) < fmaf(rows[sums.half(i)].value * tolerance, column(i), 0x1p-95f);
    };
    bool any = false;
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) any |= is_small(sums[i], i) || !isfinite(sums[i]);
    if (!__any_sync(kAllLanes, any)) return 0;

    unsigned blocks = 0;
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) {
      const bool has_terms = rows[sums.half(i)].value > 0.0f && column(i) > 0.0f;
      const bool is_lost = has_terms && is_small(sums[i], i) && is_small(fresh[i] * unit(i), i);
      if (is_lost || !isfinite(sums[i])) blocks |= 1 << i / 8;
    }
    return __reduce_or_sync(kAllLanes, blocks);
  }
};

// 16 x 16 results in plain fp32, straight from global memory. `input(row)` and `weight(column)` give rows.
template <class Input, class Weight>
ENCFUSE_DEVICE Accumulator<16> exact_products(Input input, Weight weight, int first, int end) {
  Accumulator<16> sums{};
  const float *left[] = {input(sums.row(0)), input(sums.row(2))},
              *right[] = {weight(sums.column(0)), weight(sums.column(1)), weight(sums.column(4)),
                          weight(sums.column(5))};
#pragma unroll 1
  for (int depth = first; depth < end; depth += 8) {
    const Vector<f32> x[] = {Vector<f32>::load(left[0] + depth), Vector<f32>::load(left[1] + depth)};
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const auto w = Vector<f32>::load(right[column] + depth);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float part = 0.0f;
#pragma unroll
        for (int k = 0; k < 8; ++k) part = fmaf(x[half][k], w[k], part);
        sums[column / 2 * 4 + 2 * half + column % 2] += part;
      }
    }
  }
  return sums;
}

}  // namespace encfuse
