// Programmatic dependent launch: from sm_90, a kernel may start before the one before it in its stream has ended.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-griddepcontrol
#pragma once

#include <warpsmith/launch.cuh>

namespace warpsmith {

// Returns once the kernel before has ended, and its writes can be seen. Until then, write nothing to global memory,
// and read only what no running kernel writes.
__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (SM_90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel may start once every block has called this, or ended.
__device__ __forceinline__ void let_next_kernel_start() {
  if constexpr (SM_90) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace warpsmith
