// Products of one warp's 16 rows by mma.sync, over plain rows of shared memory, and the copies that fill
// those.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "accumulator.cuh"

namespace encfuse {

// Copies a vector from global to shared memory, or writes zeros if it does not `exist`.
ENCFUSE_DEVICE void copy_async(void* destination, const void* source, bool exists = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   cute::cast_smem_ptr_to_uint(destination)),
               "l"(source), "r"(exists ? 16 : 0));
}

ENCFUSE_DEVICE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

namespace warp_mma {

template <class Instruction, class T>
ENCFUSE_DEVICE Fragment load_matrices(const T* lane_address) {
  Fragment fragment;
  auto& [a, b, c, d] = fragment.words;
  Instruction::copy(*reinterpret_cast<const cute::uint128_t*>(lane_address), a, b, c, d);
  return fragment;
}

// Eight columns of `sums`, from `first` on.
template <class T, int kColumns>
ENCFUSE_DEVICE void issue(Accumulator<kColumns>& sums, int first, const Fragment& left, uint32_t right_low,
                          uint32_t right_high) {
  using Instruction = std::conditional_t<std::is_same_v<T, f16>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                         cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  float* d = sums.values + first / 2;
  const uint32_t* a = left.words;
  Instruction::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], right_low, right_high, d[0], d[1], d[2],
                   d[3]);
}

// The left operand: 16 rows.
template <int kSteps, class Row>
ENCFUSE_DEVICE void load(Fragment (&left)[kSteps], const Row* rows) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    left[step] = load_matrices<cute::SM75_U32x4_LDSM_N>(rows[lane_index() % 16] + step * kStepDepth +
                                                        lane_index() / 16 * 8);
  }
}

// sums += left @ right.T. Reads `right` up to a multiple of 16 rows.
template <class T, int kColumns, int kSteps, class Row>
ENCFUSE_DEVICE void times_transposed(Accumulator<kColumns>& sums, const Fragment (&left)[kSteps],
                                     const Row* right) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    Fragment rows[kSteps];
    load(rows, right + column);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      issue<T>(sums, column, left[step], rows[step].words[0], rows[step].words[2]);
      if (column + 8 < kColumns)
        issue<T>(sums, column + 8, left[step], rows[step].words[1], rows[step].words[3]);
    }
  }
}

// sums += left @ right, over 16 rows of `right`.
template <class T, int kColumns, class Row>
ENCFUSE_DEVICE void times(Accumulator<kColumns>& sums, const Fragment& left, const Row* right) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    const auto [words] =
        load_matrices<cute::SM75_U16x8_LDSM_T>(right[lane_index() % 16] + column + lane_index() / 16 * 8);
    issue<T>(sums, column, left, words[0], words[1]);
    issue<T>(sums, column + 8, left, words[2], words[3]);
  }
}

}  // namespace warp_mma
}  // namespace encfuse
