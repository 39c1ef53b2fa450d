// Programmatic dependent launch. Every kernel may start while its predecessor in the stream still runs, so
// every thread that touches global memory first calls `wait_for_predecessor`. Prefetches are exempt: L2 is
// coherent, so a prefetched line that is written later is still read right.
#pragma once

#include "element.cuh"

namespace encfuse {

ENCFUSE_DEVICE void wait_for_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

ENCFUSE_DEVICE void let_successor_start() { asm volatile("griddepcontrol.launch_dependents;"); }

ENCFUSE_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Memory that a grid brings into L2 for a later kernel, each block its share.
struct Prefetch {
  const uint8_t* start;
  int bytes, bytes_per_block;

  ENCFUSE_DEVICE void issue() const {
    const int first = blockIdx.x * bytes_per_block, size = min(bytes_per_block, bytes - first);
    if (size > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + first), "r"(size));
  }
};

}  // namespace encfuse
