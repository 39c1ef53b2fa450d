// Warpgroup matrix products over panels: shared-memory tiles of 128-byte rows in the 128-byte swizzle.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>
#include <utility>

#include "accumulator.cuh"
#include "fp8.cuh"

namespace encfuse {

constexpr int kWarpgroupRows = 64;

constexpr int kPanelRowBytes = 128;
constexpr int kPanelSteps = 4;  // an instruction takes 32 bytes of each row
template <class T>
constexpr int kPanelColumns = kPanelRowBytes / sizeof(T);

// The descriptor by which the tensor cores find a panel. It starts on a multiple of eight rows.
struct Panel {
  uint32_t start;  // in units of 16 bytes

  static ENCFUSE_DEVICE Panel at(const void* address) {
    return {(cute::cast_smem_ptr_to_uint(address) & 0x3ffff) / 16};
  }

  ENCFUSE_DEVICE Panel down(int rows) const { return {start + rows * (kPanelRowBytes / 16)}; }
  ENCFUSE_DEVICE Panel at_step(int step) const { return {start + 2 * step}; }

  // Only a transposed operand reaches into a next panel.
  ENCFUSE_DEVICE uint64_t descriptor(int bytes_to_next_panel = 0) const {
    constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRowStride = uint64_t{8 * kPanelRowBytes / 16} << 32;
    return kSwizzle128 | kEightRowStride | start + (bytes_to_next_panel / 16 << 16);
  }
};

// Byte offset of the 16-byte vector `vector` of `row` in a panel.
ENCFUSE_DEVICE int swizzled(int row, int vector) { return row * kPanelRowBytes + (vector ^ (row & 7)) * 16; }

namespace wgmma {

namespace gmma = cute::SM90::GMMA;

template <class T>
using CuteType = std::conditional_t<
    std::is_same_v<T, f16>, cute::half_t,
    std::conditional_t<std::is_same_v<T, bf16>, cute::bfloat16_t,
                       std::conditional_t<std::is_same_v<T, e4m3>, cute::float_e4m3_t, cute::tfloat32_t>>>;

// The selectors ask only that the depth be a multiple of the instruction's.
template <int kColumns>
using Shape = cute::tuple<cute::Int<kWarpgroupRows>, cute::Int<kColumns>, cute::Int<32>>;

template <class Instruction, int kColumns, size_t... kIndices, class... Operands>
ENCFUSE_DEVICE void issue(float* sums, bool accumulate, std::index_sequence<kIndices...>,
                          Operands... operands) {
  static_assert(std::extent_v<typename Instruction::CRegisters> == kColumns / 2, "no such wgmma shape");
  Instruction::fma(operands..., sums[kIndices]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// sums (+)= left @ right.T, over one step of both panels.
template <class T, int kColumns>
ENCFUSE_DEVICE void times_transposed(Accumulator<kColumns>& sums, Panel left, Panel right,
                                     bool accumulate = true) {
  using Instruction = decltype(gmma::ss_op_selector<CuteType<T>, CuteType<T>, float, Shape<kColumns>>());
  issue<Instruction, kColumns>(sums.values, accumulate, std::make_index_sequence<kColumns / 2>{},
                               left.descriptor(), right.descriptor());
}

template <class T, gmma::Major kRightMajor, int kColumns>
ENCFUSE_DEVICE void issue_from_registers(float* sums, const Fragment& left, uint64_t right,
                                         bool accumulate = true) {
  using Instruction = decltype(gmma::rs_op_selector<CuteType<T>, CuteType<T>, float, Shape<kColumns>,
                                                    gmma::Major::K, kRightMajor>());
  issue<Instruction, kColumns>(sums, accumulate, std::make_index_sequence<kColumns / 2>{}, left.words[0],
                               left.words[1], left.words[2], left.words[3], right);
}

template <class T, int kColumns>
ENCFUSE_DEVICE void times_transposed(Accumulator<kColumns>& sums, const Fragment& left, Panel right,
                                     bool accumulate = true) {
  issue_from_registers<T, gmma::Major::K, kColumns>(sums.values, left, right.descriptor(), accumulate);
}

// sums[:, :kCount] += left @ right[row : row + 16], where `right` is panels side by side.
template <class T, int kCount, int kColumns, int kPanels, int kPanelBytes>
ENCFUSE_DEVICE void times(Accumulator<kColumns>& sums, const Fragment& left,
                          const uint8_t (&right)[kPanels][kPanelBytes], int row) {
  static_assert(sizeof(T) == 2 && kCount <= least(kColumns, kPanels * kPanelColumns<T>));
  const uint64_t descriptor = Panel::at(right).down(row).descriptor(kPanels > 1 ? kPanelBytes : 0);
  issue_from_registers<T, gmma::Major::MN, kCount>(sums.values, left, descriptor);
}

ENCFUSE_DEVICE void begin() { cute::warpgroup_arrive(); }
ENCFUSE_DEVICE void commit() { cute::warpgroup_commit_batch(); }

template <int kStillRunning = 0>
ENCFUSE_DEVICE void wait() {
  cute::warpgroup_wait<kStillRunning>();
}

// Waits for all that has been issued, so that `sums` can be read.
template <int kColumns>
ENCFUSE_DEVICE void finish(Accumulator<kColumns>& sums) {
  commit();
  wait();
  sums.pin();
}

}  // namespace wgmma
}  // namespace encfuse
