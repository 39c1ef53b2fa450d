// Checks the results of an fp32 product, and computes those in doubt again on the CUDA cores.
#pragma once

#include "accumulator.cuh"
#include "halve.cuh"

namespace encfuse {

// A warp's operands in global memory. Rows and columns past the end stand for the last.
template <int kColumns, int kWeights>
struct PlainOperands {
  static constexpr int kWeightColumns = kColumns / kWeights;
  static constexpr unsigned kAllBlocks = (1 << ceil_div(kColumns, 16)) - 1;
  const Matrix& input;
  const Matrix* weights;
  int first_row, rows, first_column, columns;

  ENCFUSE_DEVICE int row(int own) const { return min(first_row + own, rows - 1); }

  // Calls `visit(i, column, row's ceiling, column's ceiling)` for each of an accumulator's elements.
  template <class Visit>
  ENCFUSE_DEVICE void with_ceilings(Visit visit) const {
    using Sums = Accumulator<kColumns>;
    const float of_rows[] = {input.ceilings[row(Sums::row(0))], input.ceilings[row(Sums::row(2))]};
#pragma unroll
    for (int first = 0; first < Sums::kSize; first += 4) {
      const int which = 2 * first / kWeightColumns,
                column = first_column + Sums::column(first) - which * kWeightColumns;
      const auto of_columns = Vector<f32, 2>::load(weights[which].ceilings + min(column, columns - 2));
#pragma unroll
      for (int i = first; i < first + 4; ++i) visit(i, column, of_rows[Sums::half(i)], of_columns[i % 2]);
    }
  }

  // Adds the scaled `totals` to `sums`. Returns a bit for each 16 columns in which a result is in doubt.
  //
  // A number below 2^-17 of its row's ceiling has lost bits, which outweigh fp32's rounding only in a result
  // whose terms are all that small. A total is also small by chance, but not together with its `last` stage.
  ENCFUSE_DEVICE unsigned unscale(const Accumulator<kColumns>& totals, const Accumulator<kColumns>& last,
                                  int stages, Accumulator<kColumns>& sums) const {
    constexpr float kUnscale = 1.0f / (1 << 2 * kLog2ScaledCeiling);
    const float small = 0x1p14f * sqrtf(stages);
    auto size = [&](int i) { return fmaxf(fabsf(totals[i]), fabsf(last[i])); };
    float smallest[2] = {small, small};
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) smallest[i % 2] = fminf(smallest[i % 2], size(i));
    unsigned doubtful = 0;
    if (__any_sync(kAllLanes, fminf(smallest[0], smallest[1]) < small)) {  // mostly zeros, or a tile's edge
      with_ceilings([&](int i, int column, float of_row, float of_column) {
        const bool is_inside = first_row + sums.row(i) < rows & column < columns;
        if (is_inside & of_row > 0.0f & of_column > 0.0f & size(i) < small) doubtful |= 1 << i / 8;
      });
      doubtful = __reduce_or_sync(kAllLanes, doubtful);
    }
    with_ceilings([&](int i, int, float of_row, float of_column) {
      sums[i] = fmaf(totals[i] * (of_row * kUnscale), of_column, sums[i]);
    });
    return doubtful;
  }

  // Pieces and halves both turn an infinity into a NaN.
  static ENCFUSE_DEVICE bool are_finite(const Accumulator<kColumns>& sums) {
    float zeros[4] = {};
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) zeros[i % 4] = fmaf(sums[i], 0.0f, zeros[i % 4]);
    return !__any_sync(kAllLanes, (zeros[0] + zeros[1]) + (zeros[2] + zeros[3]) != 0.0f);
  }

  // 16 columns of results in plain fp32.
  ENCFUSE_DEVICE Accumulator<16> multiply(int block, int first_depth, int end_depth) const {
    Accumulator<16> sums{};
    const int which = kWeights > 1 && 16 * block >= kWeightColumns;
    const Matrix weight = weights[which];
#pragma unroll 1
    for (int depth = first_depth; depth < end_depth; depth += 8) {
#pragma unroll
      for (int i = 0; i < sums.kSize; ++i) {
        const int column =
            min(first_column + 16 * block + sums.column(i) - which * kWeightColumns, columns - 1);
        const auto x = Vector<f32>::load(input.start + row(sums.row(i)) * input.stride + depth),
                   w = Vector<f32>::load(weight.start + column * weight.stride + depth);
        float part = 0.0f;
#pragma unroll
        for (int k = 0; k < 8; ++k) part = fmaf(x[k], w[k], part);
        sums[i] += part;
      }
    }
    return sums;
  }

  // Puts `starts` plus the plain product into each of `blocks` of `sums`.
  ENCFUSE_DEVICE void redo(unsigned blocks, int first_depth, int end_depth,
                           const Accumulator<kColumns>& starts, Accumulator<kColumns>& sums) const {
#pragma unroll 1
    for (; blocks; blocks &= blocks - 1) {
      const int block = __ffs(blocks) - 1;
      const Accumulator<16> plain = multiply(block, first_depth, end_depth);
#pragma unroll
      for (int i = 0; i < sums.kSize; ++i) {
        if (i / 8 == block) sums[i] = starts[i] + plain[i % 8];
      }
    }
  }
};

}  // namespace encfuse
