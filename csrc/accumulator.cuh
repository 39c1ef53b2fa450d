// The layouts in which the tensor cores keep sums and left operands in registers.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "element.cuh"

namespace encfuse {

constexpr int kWarpRows = 16;
constexpr int kStepDepth = 16;

// A warp's 16 x kColumns fp32 sums. `values[i]` of a lane lies at `row(i)` and `column(i)`.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  static ENCFUSE_DEVICE constexpr int half(int i) { return i / 2 % 2; }
  static ENCFUSE_DEVICE int row(int i) { return lane_index() / 4 + 8 * half(i); }
  static ENCFUSE_DEVICE int column(int i) { return lane_index() % 4 * 2 + i / 4 * 8 + i % 2; }

  ENCFUSE_DEVICE float& operator[](int i) { return values[i]; }
  ENCFUSE_DEVICE float operator[](int i) const { return values[i]; }

  ENCFUSE_DEVICE void operator+=(const Accumulator& other) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += other[i];
  }

  // Keeps the compiler from moving accesses across the start or the end of an asynchronous product.
  ENCFUSE_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

// 16 rows by 32 bytes of an operand in registers. With 16-bit elements, laid out like 16 columns of an
// accumulator.
struct Fragment {
  uint32_t words[4];

  // From shared memory. Lane `i` gives the address of packet `i / 16` in row `i % 16`.
  template <class Instruction = cute::SM75_U32x4_LDSM_N>
  static ENCFUSE_DEVICE Fragment load(const void* lane_address) {
    Fragment fragment;
    auto& [a, b, c, d] = fragment.words;
    Instruction::copy(*static_cast<const cute::uint128_t*>(lane_address), a, b, c, d);
    return fragment;
  }

  // The inverse of `load`.
  ENCFUSE_DEVICE void store_rows(void* lane_address) const {
    cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                  *static_cast<cute::uint128_t*>(lane_address));
  }

  ENCFUSE_DEVICE void store(void* shared) const {
    *static_cast<uint4*>(shared) = {words[0], words[1], words[2], words[3]};
  }

  // Keeps the compiler from working it out between two asynchronous products.
  ENCFUSE_DEVICE void pin() {
#pragma unroll
    for (uint32_t& word : words) asm volatile("" : "+r"(word)::"memory");
  }

  // Rounds `element(0)` to `element(7)`, which are numbered as in an accumulator.
  template <class T, class Element>
  static ENCFUSE_DEVICE Fragment of(Element element) {
    return {pack<T>(element(0), element(1)), pack<T>(element(2), element(3)), pack<T>(element(4), element(5)),
            pack<T>(element(6), element(7))};
  }
};

// A bias for the columns of an accumulator, still packed.
template <class T, int kColumns>
struct BiasRow {
  using Pair = Vector<T, 2>;
  Pair pairs[kColumns / 8];

  // A null bias, and what lies past `columns`, are zeros.
  static ENCFUSE_DEVICE BiasRow load(const T* bias, int columns) {
    BiasRow row;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const int column = Accumulator<kColumns>::column(4 * i);
      row.pairs[i] = bias && column < columns ? Pair::load(bias + column) : Pair{};
    }
    return row;
  }

  ENCFUSE_DEVICE float operator[](int i) const { return pairs[i / 4][i % 2]; }

  template <int kFirstColumn = 0, int kAllColumns>
  ENCFUSE_DEVICE void fill(Accumulator<kAllColumns>& sums) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[kFirstColumn / 2 + i] = (*this)[i];
  }
};

}  // namespace encfuse
