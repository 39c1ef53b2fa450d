// Prepares the operands of a large fp32 product, which then takes three fp16 products: half the time of
// TF32's three. A row is scaled so that its largest number is near the top of fp16's range, and cut into a
// high and a low half. Each 64 numbers become a panel's row of high halves and one of low halves, in the same
// 256 bytes.
#pragma once

#include "dependent_launch.cuh"
#include "row_threads.cuh"

namespace encfuse {

constexpr int kLog2ScaledCeiling = 15;
constexpr int kMaxHalved = 6;

struct Matrix {
  const float* start;
  int64_t stride;
  float* ceilings;  // for each row, a power of two that none of its numbers exceeds; 0 for a row of zeros
};

struct HalveParams {
  Matrix matrices[kMaxHalved];
  void* halves[kMaxHalved];
  int rows[kMaxHalved];
  int end_blocks[kMaxHalved];
  int depth;
};

template <int kRowThreads, int kVectors>
struct Halve {
  using Params = HalveParams;
  using Row = RowThreads<kRowThreads>;
  static constexpr int kThreads = Row::kThreads, kBlocksPerSm = 1;

  static ENCFUSE_DEVICE void run(const Params& p) {
    int which = 0;
    while (blockIdx.x >= p.end_blocks[which]) ++which;
    const int64_t row = Row::index(p.end_blocks[which]);
    const Matrix matrix = p.matrices[which];
    auto column = [](int i) { return (i * kRowThreads + threadIdx.x % kRowThreads) * 8; };
    let_successor_start();
    wait_for_predecessor();

    Vector<f32> values[kVectors] = {};
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (row < p.rows[which] && column(i) < p.depth)
        values[i] = Vector<f32>::load(matrix.start + row * matrix.stride + column(i));
    }
#pragma unroll
    for (int i = 0; i < kVectors * 8; ++i) largest = fmaxf(largest, fabsf(values[i / 8][i % 8]));
    largest = Row::template reduce<0>(largest, [](float a, float b) { return fmaxf(a, b); });
    if (row >= p.rows[which]) return;

    const uint32_t ceiling = __float_as_uint(fmaxf(largest, 0x1p-100f)) + 0x7fffff & 0x7f800000;
    const float scale = __uint_as_float((254u + kLog2ScaledCeiling << 23) - ceiling);
    if (threadIdx.x % kRowThreads == 0)
      matrix.ceilings[row] = largest > 0.0f ? __uint_as_float(ceiling) : 0.0f;
    const int padded_depth = round_up(p.depth, 64);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (column(i) >= padded_depth) break;
      f16* place = static_cast<f16*>(p.halves[which]) + 2 * (row * padded_depth + column(i)) - column(i) % 64;
      const auto high = Vector<f16>::of([&](int k) { return values[i][k] * scale; });
      high.store(place);
      Vector<f16>::of([&](int k) { return fmaf(values[i][k], scale, -high[k]); }).store(place + 64);
    }
  }
};

}  // namespace encfuse
