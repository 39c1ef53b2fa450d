// The epilogue of Q, K and V that clips them, RMS-norms each head, and rotates the heads of Q and K.
//
// A tile is two heads wide, so a warp's 16 rows are 32 rows of one head: each lane takes one, whole.
#pragma once

#include "linear.cuh"

namespace encfuse {

// The rotation turns channel i with channel i + n / 2, in each of `kSegments` runs of n channels.
template <int kHeadSize, int kSegments>
struct NormedHeads {
  static constexpr bool kIsGated = false;
  static constexpr int kVectors = kHeadSize / 8;
  template <class T>
  static constexpr int kPitch = (kHeadSize / kPacketSize<T> | 1) * 16;  // odd, to spread over the banks
  template <class T>
  static constexpr int kWarpStagingBytes = kWarpSize * kPitch<T>;
  static constexpr int kHalfSegment = kHeadSize / kSegments / 2;
  static_assert(kHeadSize % (4 * kSegments) == 0, "channels are turned a pair at a time");

  template <class T, int kColumns, int kSlabs, int kRegisters>
  struct Warp : WarpTile<T, kColumns, kSlabs> {
    using Base = WarpTile<T, kColumns, kSlabs>;
    static_assert(kColumns == 2 * kHeadSize);
    const LinearParams& p;
    int product, first_row;

    ENCFUSE_DEVICE Warp(const LinearParams& p, const LinearTile& t, int warp_row)
        : Base(p, t, warp_row), p(p), product(t.product), first_row(t.row + warp_row) {}

    ENCFUSE_DEVICE void start() const {}

    static ENCFUSE_DEVICE T* place(uint8_t* staging, int row, int column) {
      const int head = column >= kHeadSize;
      return reinterpret_cast<T*>(staging + (head * kWarpRows + row) * kPitch<T>) + column - head * kHeadSize;
    }

    ENCFUSE_DEVICE void transform(T* own, int row) const {
      Vector<T> x[kVectors];
      float squares = 0.0f;
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        x[v] = Vector<T>::load(own + 8 * v), squares += x[v].squares_about(0.0f);
      const float scale = rsqrtf(squares * (1.0f / kHeadSize) + p.head_epsilon);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const auto weight = Vector<T>::load_or(p.head_weights[product], 8 * v, 1.0f);
        x[v] = Vector<T>::of([&](int i) { return x[v][i] * scale * weight[i]; });
      }
      if (product == 2) {
#pragma unroll
        for (int v = 0; v < kVectors; ++v) x[v].store_shared(own + 8 * v);
        return;
      }
      const int64_t angles = int64_t{min(row, p.rows - 1)} * kHeadSize;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const auto cos = Vector<T>::load(static_cast<const T*>(p.cos) + angles + 8 * v);
        const auto sin = Vector<T>::load(static_cast<const T*>(p.sin) + angles + 8 * v);
        Vector<T>::of_words([&](int i) {
          constexpr int kPerWord = 4 / sizeof(T);
          const int channel = 8 * v + kPerWord * i, is_second = channel / kHalfSegment % 2;
          const int partner = channel + (is_second ? -kHalfSegment : kHalfSegment);
          const Word<T> turned = x[partner / 8].word(partner % 8 / kPerWord) * sin.word(i);
          if constexpr (sizeof(T) == 4) {
            return fmaf(x[v].word(i), cos.word(i), is_second ? turned : -turned);
          } else {
            return __hfma2(x[v].word(i), cos.word(i), is_second ? turned : -turned);
          }
        }).store_shared(own + 8 * v);
      }
    }

    ENCFUSE_DEVICE void finish(const typename Base::Sums& sums, uint8_t* staging) const {
      const Bounds<T> clip(p.bounds[product]);
      T* output = static_cast<T*>(p.outputs[product]) + this->origin;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const auto& sum = sums[slab];
#pragma unroll
        for (int i = 0; i < kColumns / 2; i += 2) {
          clip.pair_at(sum, i).store_shared(place(staging, sum.row(i), i / 4 * 8) + sum.column(0));
        }
        __syncwarp();
        transform(place(staging, lane_index(), 0),
                  first_row + slab * kWarpgroupRows + lane_index() % kWarpRows);
        __syncwarp();
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const unsigned index = v * kWarpSize + lane_index(), own = index / (2 * kVectors),
                         column = index % (2 * kVectors) * 8;
          const int row = slab * kWarpgroupRows + own;
          if (this->holds(row, column))
            Vector<T>::load(place(staging, own, column)).store(output + row * this->stride + column);
        }
        __syncwarp();
      }
    }
  };
};

}  // namespace encfuse
