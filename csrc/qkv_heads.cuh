// The epilogue of Q, K and V that clips them, RMS-norms each head, and rotates the heads of Q and K.
//
// A tile is two heads wide. The other team's products keep shared memory and L1 busy, so the work is laid out
// for few passes through them: a head is normed in the accumulator, staged as it is and with each channel in
// its partner's place, and then rotated by lanes that lie along the rows of `cos` and `sin`.
#pragma once

#include "linear.cuh"

namespace encfuse {

// The rotation turns channel i with channel i + n / 2, in each of `kSegments` runs of n channels.
template <int kHeadSize, int kSegments>
struct NormedHeads : PlainEpilogue {
  template <class T>
  static constexpr int kPitch = (kHeadSize / kPacketSize<T> | 1) * 16;  // odd, to spread over the banks
  template <class T>
  static constexpr int kWarpStagingBytes = 2 * kWarpRows * kPitch<T>;
  static constexpr int kHalfSegment = kHeadSize / kSegments / 2;
  static_assert(kHeadSize % (4 * kSegments) == 0, "channels are turned a pair at a time");

  template <class T, int kColumns, int kSlabs, int kRegisters>
  struct Warp : WarpTile<T, kColumns, kSlabs> {
    using Base = WarpTile<T, kColumns, kSlabs>;
    using Head = Accumulator<kHeadSize>;
    using Pair = Vector<T, 2>;
    static_assert(kColumns == 2 * kHeadSize);
    static constexpr int kRowPackets = kHeadSize / kPacketSize<T>, kPackets = kWarpRows * kRowPackets;
    static constexpr int kLaps = ceil_div(kPackets, kWarpSize);
    static constexpr bool kLoadsEarly = sizeof(T) == 2;  // in 32 bits there are no registers for that
    const LinearParams& p;
    int product, first_row;
    Bounds<T> clip;
    Pair weights[kHeadSize / 8];

    ENCFUSE_DEVICE Warp(const LinearParams& p, const LinearTile& t, int warp_row)
        : Base(p, t, warp_row), p(p), product(t.product), first_row(t.row + warp_row) {}

    ENCFUSE_DEVICE void load_weights() {
#pragma unroll
      for (int i = 0; i < kHeadSize / 8; ++i)
        weights[i] = Pair::load_or(p.head_weights[product], Head::column(4 * i), 1.0f);
    }

    ENCFUSE_DEVICE void start() {
      clip = p.bounds[product];
      if constexpr (kLoadsEarly) load_weights();
    }

    ENCFUSE_DEVICE bool rotates() const { return product < 2; }

    static ENCFUSE_DEVICE T* place(uint8_t* staging, bool is_turned, int row, int column) {
      return reinterpret_cast<T*>(staging + (is_turned * kWarpRows + row) * kPitch<T>) + column;
    }

    ENCFUSE_DEVICE void stage(const Accumulator<kColumns>& slab, int head, uint8_t* staging) const {
      Head x;
      float scales[2] = {};
#pragma unroll
      for (int i = 0; i < Head::kSize; ++i) {
        x[i] = clip.at(slab, head * Head::kSize + i);
        scales[x.half(i)] = fmaf(x[i], x[i], scales[x.half(i)]);
      }
#pragma unroll
      for (float& scale : scales) scale = rsqrtf(lanes_sum<4>(scale) * (1.0f / kHeadSize) + p.head_epsilon);
#pragma unroll
      for (int i = 0; i < Head::kSize; i += 2) {
        const Pair normed = Pair::of([&](int k) { return x[i + k] * scales[x.half(i)] * weights[i / 4][k]; });
        normed.store_shared(place(staging, false, x.row(i), x.column(i)));
        // Eight columns reach few half segments, so most of this is known when compiling.
        bool is_second = i / 4 * 8 / kHalfSegment % 2;
#pragma unroll
        for (int k = 2; k < 8; k += 2) is_second ^= (i / 4 * 8 + k) % kHalfSegment == 0 && x.column(0) >= k;
        const Pair turned =
            Pair::of_words([&](int k) { return is_second ? -normed.word(k) : normed.word(k); });
        const int partner = x.column(i) + (is_second ? -kHalfSegment : kHalfSegment);
        if (rotates()) turned.store_shared(place(staging, true, x.row(i), partner));
      }
    }

    // Calls `visit(lap, row, column)` for the lane's packets of a slab's head.
    template <class Visit>
    ENCFUSE_DEVICE void for_each_packet(int slab, Visit visit) const {
#pragma unroll
      for (int lap = 0; lap < kLaps; ++lap) {
        const unsigned index = lap * kWarpSize + lane_index();
        const int row = index / kRowPackets;
        if (index < kPackets && slab * kWarpgroupRows + row < this->rows)
          visit(lap, row, int(index % kRowPackets * kPacketSize<T>));
      }
    }

    ENCFUSE_DEVICE void finish(const typename Base::Sums& sums, uint8_t* staging) {
      if constexpr (!kLoadsEarly) load_weights();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        T* output = static_cast<T*>(p.outputs[product]) + this->origin + slab * kWarpgroupRows * this->stride;
        Packet<T> cos[kLaps] = {}, sin[kLaps] = {};
        auto load_angles = [&](int lap, auto...) {
          const int64_t at = int64_t{first_row + slab * kWarpgroupRows} * kHeadSize +
                             (lap * kWarpSize + lane_index()) * kPacketSize<T>;
          cos[lap] = Packet<T>::load(static_cast<const T*>(p.cos) + at);
          sin[lap] = Packet<T>::load(static_cast<const T*>(p.sin) + at);
        };
        if (kLoadsEarly && rotates()) for_each_packet(slab, load_angles);
#pragma unroll
        for (int head = 0; head < 2; ++head) {
          if (head * kHeadSize >= this->columns) break;
          stage(sums[slab], head, staging);
          __syncwarp();
          for_each_packet(slab, [&](int lap, int row, int column) {
            auto x = Packet<T>::load(place(staging, false, row, column));
            if (!kLoadsEarly && rotates()) load_angles(lap);
            if (rotates())
              x = x.times_plus(cos[lap], Packet<T>::load(place(staging, true, row, column)) * sin[lap]);
            x.store(output + row * this->stride + head * kHeadSize + column);
          });
          __syncwarp();
        }
      }
    }
  };
};

}  // namespace encfuse
