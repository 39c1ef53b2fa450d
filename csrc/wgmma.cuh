// Warpgroup matrix products over panels: shared-memory tiles of 128-byte rows in the 128-byte swizzle.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>
#include <utility>

#include "element.cuh"

namespace encfuse {

constexpr int kWarpgroupRows = 64;
constexpr int kWarpRows = 16;
constexpr int kStepDepth = 16;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelColumns = 64;

// The descriptor by which the tensor cores find a panel. It starts on a multiple of eight rows.
struct Panel {
  uint32_t start;  // in units of 16 bytes

  static ENCFUSE_DEVICE Panel at(const void* address) {
    return {(cute::cast_smem_ptr_to_uint(address) & 0x3ffff) / 16};
  }

  ENCFUSE_DEVICE Panel down(int rows) const { return {start + rows * (kPanelRowBytes / 16)}; }
  ENCFUSE_DEVICE Panel right(int columns) const { return {start + columns / 8}; }

  ENCFUSE_DEVICE uint64_t descriptor() const {
    constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRowStride = uint64_t{8 * kPanelRowBytes / 16} << 32;
    return kSwizzle128 | kEightRowStride | start;
  }
};

// Byte offset of the 16-byte vector `vector` of `row` in a panel.
ENCFUSE_DEVICE int swizzled(int row, int vector) { return row * kPanelRowBytes + (vector ^ row % 8) * 16; }

// A 64 x kColumns block of fp32 sums. Each warp holds 16 rows; `values[i]` of a lane lies at `row(i)` and
// `column(i)` of those.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  static ENCFUSE_DEVICE constexpr int half(int i) { return i / 2 % 2; }
  static ENCFUSE_DEVICE int row(int i) { return lane_index() / 4 + 8 * half(i); }
  static ENCFUSE_DEVICE int column(int i) { return lane_index() % 4 * 2 + i / 4 * 8 + i % 2; }

  ENCFUSE_DEVICE float& operator[](int i) { return values[i]; }
  ENCFUSE_DEVICE float operator[](int i) const { return values[i]; }

  // Keeps the compiler from moving accesses across the start or the end of an asynchronous product.
  ENCFUSE_DEVICE void pin() {
#pragma unroll
    for (float& value : values) cute::warpgroup_fence_operand(value);
  }
};

// A 64 x 16 left operand in registers, laid out like 16 columns of an accumulator.
struct Fragment {
  uint32_t words[4];

  // Rounds `element(0)` to `element(7)`, which are numbered as in an accumulator.
  template <class T, class Element>
  static ENCFUSE_DEVICE Fragment of(Element element) {
    return {pack<T>(element(0), element(1)), pack<T>(element(2), element(3)), pack<T>(element(4), element(5)),
            pack<T>(element(6), element(7))};
  }
};

namespace wgmma {

namespace gmma = cute::SM90::GMMA;

template <class T>
using CuteType = std::conditional_t<std::is_same_v<T, f16>, cute::half_t, cute::bfloat16_t>;

template <int kColumns>
using Shape = cute::tuple<cute::Int<kWarpgroupRows>, cute::Int<kColumns>, cute::Int<kStepDepth>>;

template <class Instruction, size_t... kIndices, class... Operands>
ENCFUSE_DEVICE void issue(float* sums, bool accumulate, std::index_sequence<kIndices...>,
                          Operands... operands) {
  Instruction::fma(operands..., sums[kIndices]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// sums (+)= left @ right.T, over 16 columns of both panels.
template <class T, int kColumns>
ENCFUSE_DEVICE void times_transposed(Accumulator<kColumns>& sums, Panel left, Panel right,
                                     bool accumulate = true) {
  using Instruction = decltype(gmma::ss_op_selector<CuteType<T>, CuteType<T>, float, Shape<kColumns>>());
  static_assert(std::extent_v<typename Instruction::CRegisters> == kColumns / 2, "no such wgmma shape");
  issue<Instruction>(sums.values, accumulate, std::make_index_sequence<kColumns / 2>{}, left.descriptor(),
                     right.descriptor());
}

// sums[:, kFirst : kFirst + kCount] += left @ right, over 16 rows of the panel.
template <class T, int kFirst, int kCount, int kColumns>
ENCFUSE_DEVICE void times(Accumulator<kColumns>& sums, const Fragment& left, Panel right) {
  static_assert(kCount <= kPanelColumns && kFirst + kCount <= kColumns);
  using Instruction = decltype(gmma::rs_op_selector<CuteType<T>, CuteType<T>, float, Shape<kCount>,
                                                    gmma::Major::K, gmma::Major::MN>());
  static_assert(std::extent_v<typename Instruction::CRegisters> == kCount / 2, "no such wgmma shape");
  issue<Instruction>(sums.values + kFirst / 2, true, std::make_index_sequence<kCount / 2>{}, left.words[0],
                     left.words[1], left.words[2], left.words[3], right.descriptor());
}

ENCFUSE_DEVICE void begin() { cute::warpgroup_arrive(); }
ENCFUSE_DEVICE void commit() { cute::warpgroup_commit_batch(); }

template <int kStillRunning = 0>
ENCFUSE_DEVICE void wait() {
  cute::warpgroup_wait<kStillRunning>();
}

}  // namespace wgmma
}  // namespace encfuse
