// Hopper's copy engine, the Tensor Memory Accelerator, and the barriers that it reports to.
#pragma once

#include <warpsmith/ptx.cuh>

namespace warpsmith {

// Describes a row-major matrix that is copied in boxes of ROWS x COLS. The host fills it in.
// A box's rows are 128 bytes. In shared memory they are swizzled as in SwizzledTile, from a multiple of 1024.
template <typename T, int ROWS, int COLS>
struct alignas(64) TensorMap {
  static_assert(COLS * sizeof(T) == 128 && ROWS <= 256);
  uint64_t opaque[16];
};

// A barrier in shared memory that counts arrivals and bytes. When both are complete its phase flips, and it
// starts again. Unlike at __syncthreads, those who arrive need not wait, and those who wait need not arrive.
struct Barrier {
  uint64_t state;

  // A barrier of the block, or of the cluster, must follow before it is used.
  __device__ __forceinline__ void init(int arrivals) {
    only_if(SM_90);
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at this barrier's twin in another block of the cluster.
  __device__ __forceinline__ void arrive_in_block(int rank) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)), "r"(rank)
                 : "memory");
  }

  // Arrives, and keeps the phase open until TMA has also delivered `bytes`.
  __device__ __forceinline__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of a phase, counted from 0. Only its parity is compared, so phase -1 is over at once.
  __device__ __forceinline__ void wait(int phase) {
    asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;"
                 "  @!over bra again; }" ::"r"(shared_address(this)), "r"(phase & 1)
                 : "memory");
  }
};

// True in one thread of one warp of the block. Told so by an instruction, the compiler issues that thread's copies
// directly; after `threadIdx.x == 0` it wraps each in a loop over the lanes.
__device__ __forceinline__ bool is_elected(int warp = 0) {
  if (__shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) != warp) return false;
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// One thread starts the copy of the box at (row, col). What lies beyond the matrix arrives as zeros.
template <typename T, int ROWS, int COLS>
__device__ __forceinline__ void tma_load(T* to, const TensorMap<T, ROWS, COLS>& map, int row, int col,
                                         Barrier& done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)), "l"(&map), "r"(col), "r"(row),
               "r"(shared_address(&done))
               : "memory");
}

// The same, into each of the cluster's BLOCKS, at the same address and to the same barrier in each.
template <int BLOCKS, typename T, int ROWS, int COLS>
__device__ __forceinline__ void tma_multicast(T* to, const TensorMap<T, ROWS, COLS>& map, int row, int col,
                                              Barrier& done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)), "l"(&map), "r"(col), "r"(row),
               "r"(shared_address(&done)), "h"(uint16_t((1 << BLOCKS) - 1))
               : "memory");
}

// The same for contiguous bytes, which need no map. Both addresses are multiples of 16.
template <typename Array>
__device__ __forceinline__ void bulk_load(Array& to, const void* from, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(&to)), "l"(from), "n"(sizeof(Array)), "r"(shared_address(&done))
               : "memory");
}

// Lets TMA see what this thread wrote to shared memory. A barrier alone orders only ordinary accesses.
__device__ __forceinline__ void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts the copy of a box to global memory. What lies beyond the matrix is dropped.
template <typename T, int ROWS, int COLS>
__device__ __forceinline__ void tma_store(const TensorMap<T, ROWS, COLS>& map, int row, int col, const T* from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               "cp.async.bulk.commit_group;" ::"l"(&map), "r"(col), "r"(row), "r"(shared_address(from))
               : "memory");
}

// Waits until all but this thread's newest PENDING stores have read their shared memory.
template <int PENDING>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

}  // namespace warpsmith
