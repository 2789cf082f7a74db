// Stands in for primitives/include/warpsmith/cluster.cuh, which says what each of these does.
#pragma once

#include <warpsmith/ptx.cuh>

namespace warpsmith {

__forceinline__ int cluster_rank() { return emulator::cluster_rank(); }

// A block runs on until it must wait, so arriving has nothing to do.
__forceinline__ void cluster_arrive() {}
__forceinline__ void cluster_arrive_relaxed() {}
__forceinline__ void cluster_wait() { emulator::sync_cluster(); }
__forceinline__ void cluster_sync() { emulator::sync_cluster(); }

template <typename T>
__forceinline__ T* in_block(T* variable, int rank) {
  return static_cast<T*>(emulator::in_block(variable, rank));
}

}  // namespace warpsmith
