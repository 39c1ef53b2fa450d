// Copies from global to shared memory that pass through no register.
#pragma once

#include <cute/arch/util.hpp>

#include "element.cuh"

namespace encfuse {

// Copies 16 bytes, or writes zeros if they do not `exist`.
ENCFUSE_DEVICE void copy_async(void* destination, const void* source, bool exists = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   cute::cast_smem_ptr_to_uint(destination)),
               "l"(source), "r"(exists ? 16 : 0));
}

ENCFUSE_DEVICE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace encfuse
