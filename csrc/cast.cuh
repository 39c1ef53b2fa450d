// Casts many tensors at once, such as a layer's weights under autocast.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

// The tensors, cut into chunks that one warp casts.
template <int kTensors>
struct Casts {
  const void* sources[kTensors];
  void* destinations[kTensors];
  int64_t sizes[kTensors];
  int first_chunks[kTensors];  // ascending; past the last tensor, `chunks`
  int chunks;

  // Four fp32 elements at a time, so that a warp's load takes whole sectors.
  static constexpr int kLaps = 4, kLapSize = 4 * kWarpSize, kChunkSize = kLaps * kLapSize;

  template <class From, class To>
  struct Chunk {
    const From* source;
    To* destination;
    int64_t left;  // in the tensor, from this chunk on

    ENCFUSE_DEVICE void prefetch_later(int chunks_on) const {
      const int64_t at = int64_t{chunks_on} * kChunkSize + lane_index() * (kChunkSize / kWarpSize);
      if (at < left) prefetch(source + at);
    }

    ENCFUSE_DEVICE void cast() const {
      if (left >= kChunkSize) {
        // Loaded as a stream, so that L2 keeps the copies and not their sources.
        using Four = std::conditional_t<sizeof(From) == 4, uint4, uint2>;
        Four values[kLaps];
#pragma unroll
        for (int lap = 0; lap < kLaps; ++lap)
          values[lap] = __ldcs(reinterpret_cast<const Four*>(source + lap * kLapSize) + lane_index());
#pragma unroll
        for (int lap = 0; lap < kLaps; ++lap)
          Vector<From, 4>::load(values + lap)
              .template to<To>()
              .store(destination + lap * kLapSize + 4 * lane_index());
      } else {
#pragma unroll 1
        for (int first = lane_index(); first < int(left); first += 8 * kWarpSize) {
          From values[8];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            if (first + i * kWarpSize < int(left)) values[i] = source[first + i * kWarpSize];
          }
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            if (first + i * kWarpSize < int(left)) destination[first + i * kWarpSize] = To(float(values[i]));
          }
        }
      }
    }
  };

  template <class From, class To>
  ENCFUSE_DEVICE Chunk<From, To> chunk(int index) const {
    int tensor = 0;
#pragma unroll
    for (int step = kTensors / 2; step > 0; step /= 2) {
      if (first_chunks[tensor + step] <= index) tensor += step;
    }
    const int64_t first = int64_t{index - first_chunks[tensor]} * kChunkSize;
    return {static_cast<const From*>(sources[tensor]) + first, static_cast<To*>(destinations[tensor]) + first,
            sizes[tensor] - first};
  }

  // By a few warps of another kernel. Those have few loads in flight, so they have L2 look ahead.
  template <class From, class To>
  ENCFUSE_DEVICE void cast_on_the_side(int warp, int warps) const {
    if (warp < chunks) wait_for_predecessor();
#pragma unroll 1
    for (int index = warp; index < chunks; index += warps) {
      const auto own = chunk<From, To>(index);
      own.prefetch_later(3 * warps);
      own.cast();
    }
  }
};

template <class From, class To, int kTensors>
struct Cast {
  using Params = Casts<kTensors>;
  static constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kBlocksPerSm = 1;

  static ENCFUSE_DEVICE void run(const Params& p) {
    const int index = blockIdx.x * kWarps + warp_index();
    const auto own = p.template chunk<From, To>(min(index, p.chunks - 1));
    let_successor_start();
    wait_for_predecessor();
    if (index < p.chunks) own.cast();
  }
};

}  // namespace encfuse
