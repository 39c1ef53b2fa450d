// Products of one warp's 16 rows by mma.sync.
// An operand in shared memory is given as `at`: `at(row, column)` is an element's address, and
// `At::kIsRounded` tells whether TF32 elements were rounded on their way in.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "pieces.cuh"
#include "wgmma.cuh"

namespace encfuse {

namespace warp_mma {

template <class Operand>
constexpr bool kHasPieces = std::is_same_v<Operand, f32>;

template <class T>
struct InPanel {
  static constexpr bool kIsRounded = true;
  const uint8_t* panel;

  ENCFUSE_DEVICE const uint8_t* operator()(int row, int column) const {
    return panel + swizzled(row, column / kPacketSize<T>);
  }
};

// 16 x 16 of an operand: one fragment of 16-bit elements, or two of 32-bit ones.
template <class Operand>
struct Square {
  using T = Stored<Operand>;
  static constexpr int kFragments = sizeof(T) / 2;
  Pieces parts[kFragments];  // only fp32 has low pieces

  template <bool kIsRounded, class Source>
  static ENCFUSE_DEVICE Square from(Source fragment) {
    Square square;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      square.parts[i].high = fragment(i);
      if constexpr (kHasPieces<Operand>) {
        square.parts[i] = Pieces::of<true>(square.parts[i].high.words);
      } else if constexpr (sizeof(T) == 4 && !kIsRounded) {
#pragma unroll
        for (uint32_t& word : square.parts[i].high.words) word = round_to_tf32(__uint_as_float(word));
      }
    }
    return square;
  }

  // `change` takes and returns a packet of a lane's elements.
  template <class At, class Change = Unchanged>
  static ENCFUSE_DEVICE Square load(At at, int row, int column, Change change = {}) {
    return from<At::kIsRounded>([&](int i) {
      const auto [own] =
          Fragment::load(at(row + lane_index() % 16, column + (2 * i + lane_index() / 16) * kPacketSize<T>));
      const auto [words] = change(Packet<T>{own[0], own[1], own[2], own[3]});
      return Fragment{words[0], words[1], words[2], words[3]};
    });
  }

  // The same for a right operand, whose words an instruction takes from neighbouring registers in another
  // order.
  template <class At>
  static ENCFUSE_DEVICE Square load_right(At at, int row, int column) {
    const int lane = lane_index();
    return from<At::kIsRounded>([&](int i) {
      const auto [words] = Fragment::load(
          at(row + lane / 16 * 8 + lane % 8, column + (2 * i + lane / 8 % 2) * kPacketSize<T>));
      return Fragment{words[0], words[2], words[1], words[3]};
    });
  }

  // A lane holds two neighbouring columns of an accumulator, but a TF32 fragment wants two that are four
  // apart. The order along the depth does not matter, so `of` and `load_transposed` just agree on another.
  template <class Element>
  static ENCFUSE_DEVICE Square of(Element element) {
    return from<false>([&](int i) {
      if constexpr (sizeof(T) == 2) {
        return Fragment::of<T>(element);
      } else {
        auto bits = [&](int at) { return __float_as_uint(element(4 * i + at)); };
        return Fragment{bits(0), bits(2), bits(1), bits(3)};
      }
    });
  }

  template <class At>
  static ENCFUSE_DEVICE Square load_transposed(At at, int row, int column) {
    const int lane = lane_index();
    return from<At::kIsRounded>([&](int i) {
      if constexpr (sizeof(T) == 2) {
        const auto [words] =
            Fragment::load<cute::SM75_U16x8_LDSM_T>(at(row + lane % 16, column + lane / 16 * 8));
        return Fragment{words[0], words[2], words[1], words[3]};
      } else {
        auto bits = [&](int down, int across) {
          return __float_as_uint(*at(row + 8 * i + lane % 4 * 2 + down, column + lane / 4 + across));
        };
        return Fragment{bits(0, 0), bits(0, 8), bits(1, 0), bits(1, 8)};
      }
    });
  }
};

// sums[:, column : column + 16] += left @ right.T, as far as `sums` reaches.
template <class Operand, int kColumns>
ENCFUSE_DEVICE void multiply(Accumulator<kColumns>& sums, int column, const Square<Operand>& left,
                             const Square<Operand>& right) {
  using Instruction = std::conditional_t<
      std::is_same_v<Operand, f16>, cute::SM80_16x8x16_F32F16F16F32_TN,
      std::conditional_t<std::is_same_v<Operand, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                         cute::SM80_16x8x8_F32TF32TF32F32_TN>>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (column + 8 * half >= kColumns) break;
    float* const own = sums.values + column / 2 + 4 * half;
    auto issue = [&](float* d, Fragment Pieces::* left_piece, Fragment Pieces::* right_piece) {
#pragma unroll
      for (int i = 0; i < left.kFragments; ++i) {
        const uint32_t *a = (left.parts[i].*left_piece).words, *b = (right.parts[i].*right_piece).words;
        Instruction::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[half], b[half + 2], d[0], d[1],
                         d[2], d[3]);
      }
    };
    if constexpr (kHasPieces<Operand>) {
      float fresh[4] = {};
      issue(fresh, &Pieces::low, &Pieces::high);
      issue(fresh, &Pieces::high, &Pieces::low);
      issue(fresh, &Pieces::high, &Pieces::high);
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i] += fresh[i];
    } else {
      issue(own, &Pieces::high, &Pieces::high);
    }
  }
}

// sums += left @ right[:, depth : depth + 16].T. Reads `right` up to a multiple of 16 rows.
template <class Operand, int kColumns, class At>
ENCFUSE_DEVICE void times_transposed(Accumulator<kColumns>& sums, const Square<Operand>& left, At right,
                                     int depth) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 16)
    multiply(sums, column, left, Square<Operand>::load_right(right, column, depth));
}

// sums += left @ right[depth : depth + 16].
template <class Operand, int kColumns, class At>
ENCFUSE_DEVICE void times(Accumulator<kColumns>& sums, const Square<Operand>& left, At right, int depth) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 16)
    multiply(sums, column, left, Square<Operand>::load_transposed(right, depth, column));
}

}  // namespace warp_mma
}  // namespace encfuse
