// A queue of stages in shared memory, which one thread fills by TMA and whole warps drain.
#pragma once

#include <warpsmith/tma.cuh>

namespace warpsmith {

// A `position` counts the stages that have gone through, so position / STAGES is the barriers' phase.
template <typename Stage, int STAGES>
struct Ring {
  Stage stages[STAGES];
  Barrier full_barriers[STAGES], empty_barriers[STAGES];

  __device__ __forceinline__ Stage& operator[](unsigned position) { return stages[position % STAGES]; }
  __device__ __forceinline__ Barrier& full(unsigned position) { return full_barriers[position % STAGES]; }
  __device__ __forceinline__ Barrier& empty(unsigned position) { return empty_barriers[position % STAGES]; }

  // `readers` is how many warps read each stage.
  __device__ __forceinline__ void init(int readers) {
    for (int i = 0; i < STAGES; ++i) full(i).init(1), empty(i).init(readers);
  }

  // For the producer: waits until the last lap's readers have left. Its copies must then fill the whole stage.
  __device__ __forceinline__ Stage& claim(unsigned position) {
    empty(position).wait(position / STAGES - 1);
    full(position).expect(sizeof(Stage));
    return (*this)[position];
  }

  // For a consumer: waits until the copies have landed.
  __device__ __forceinline__ Stage& await(unsigned position) {
    full(position).wait(position / STAGES);
    return (*this)[position];
  }

  // For a consumer: this warp will read the stage no more.
  __device__ __forceinline__ void release(unsigned position) {
    if (threadIdx.x % WARP == 0) empty(position).arrive();
  }
};

}  // namespace warpsmith
