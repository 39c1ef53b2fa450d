// Programmatic dependent launch. Every kernel may start while its predecessor in the stream still runs, so
// every thread that touches global memory first calls `wait_for_predecessor`. Prefetches are exempt: L2 is
// coherent, so a prefetched line that is written later is still read right.
#pragma once

#include "element.cuh"

namespace encfuse {

ENCFUSE_DEVICE void wait_for_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

ENCFUSE_DEVICE void let_successor_start() { asm volatile("griddepcontrol.launch_dependents;"); }

ENCFUSE_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Memory that a grid brings into L2 for a later kernel, in shares.
struct Prefetch {
  const uint8_t* start;
  int bytes, share_bytes;

  ENCFUSE_DEVICE void issue(int share) const {
    const int first = share * share_bytes, size = min(share_bytes, bytes - first);
    if (size > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + first), "r"(size));
  }
};

}  // namespace encfuse
