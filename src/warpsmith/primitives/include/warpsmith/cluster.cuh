// Clusters (sm_90): blocks that run at the same time on neighbouring SMs, and reach each other's shared memory.
#pragma once

#include <warpsmith/dependent_launch.cuh>
#include <warpsmith/ptx.cuh>

namespace warpsmith {

// This block's place in its cluster.
__device__ __forceinline__ int cluster_rank() {
  only_if(SM_90);
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A barrier for every thread of the cluster, in two halves, so that work can go between them.
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
__device__ __forceinline__ void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

// An arrival that orders none of this thread's accesses, and so waits for none.
__device__ __forceinline__ void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;"); }

// The same shared variable, in the block of that rank. That block must be running when it is accessed.
template <typename T>
__device__ __forceinline__ T* in_block(T* variable, int rank) {
  T* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(variable), "r"(rank));
  return theirs;
}

}  // namespace warpsmith
