// Which tiles a block computes, and over which steps along K.
//
// A worker is a cluster. Its blocks hold neighbouring tiles, x along the M operand and y along the N operand, and walk
// K together so that they can share their loads. Blocks along z hold slices of K of the same tile.
#pragma once

#include <warpsmith/cluster.cuh>
#include <warpsmith/tma.cuh>

// The grid is one cluster high and one deep.
__device__ __forceinline__ dim3 blocks_of_cluster() { return {__clusterDim().x, gridDim.y, gridDim.z}; }
__device__ __forceinline__ dim3 block_in_cluster() { return {__clusterRelativeBlockIdx().x, blockIdx.y, blockIdx.z}; }
__device__ __forceinline__ int blocks_sharing_loads() { return __clusterDim().x * gridDim.y; }

// Division by a number that the host knows: see primitives/division.py.
struct Divisor {
  int value;
  uint64_t reciprocal;

  __device__ __forceinline__ int quotient(int dividend) const { return __umul64hi(uint64_t(dividend) * 4, reciprocal); }
  __device__ __forceinline__ int remainder(int dividend) const { return dividend - quotient(dividend) * value; }
};

// A dimension of a batch, which advances once every `period` matrices. One that a matrix lacks has a size of 1.
constexpr int AXES = 3;
struct Axis {
  int period, size;
  int64_t stride;

  __device__ __forceinline__ int position(unsigned batch) const {
    if (GROUPED) return at_most(batch, size - 1);  // it has one axis, and may move along it in every step
    return BATCHED || JOIN == Join::kernel ? batch / period % size : 0;
  }
};

// A tile along one operand.
struct Side {
  int start;  // where it is loaded from
  int own;    // where the part that no other tile stores begins
};

// One tile, over some steps. With none, the block has no more to do.
struct Work {
  int batch;
  int slab;  // the matrix of the output, which is `batch` unless a second kernel adds slices of K
  Side m, n;
  int first_step, steps;
  int slice;  // for stream-K: a helper's own, or the first that an owner adds
};

// Where both operands' tiles of a step lie.
struct Corner {
  int batch, k;
};

// Stream-K (https://arxiv.org/abs/2301.03598) gives the workers that a last wave would leave idle a share of its steps.
// Even shares would put each worker at another K, and with no operand in common in L2, all would wait for memory.
// So each patch keeps an owner, and the owners walk K together. Helpers take its first steps, a slice at a time.
struct Tail {
  Divisor patches;
  int round;    // in which it begins
  int helpers;  // the first workers, which the GPU starts before the owners that will wait for them
  int slices, slice_steps, helped_steps;  // of all the patches, of one slice, and of one patch

  // Returns the patch.
  __device__ __forceinline__ int cut(Work& work, int worker, int turn, int steps) const {
    if (worker < helpers) {
      work.slice = turn * helpers + worker;
      work.first_step = patches.quotient(work.slice) * slice_steps;
      work.steps = work.slice < slices ? slice_steps : 0;
    } else {
      work.slice = worker - helpers;
      work.first_step = helped_steps;
      work.steps = turn == 0 && work.slice < patches.value ? steps - helped_steps : 0;
    }
    return patches.remainder(work.slice);
  }
};

// A kernel argument. Another type may take its place, whose `walk` keeps state: see ops/grouped/groups.cuh.
struct Schedule {
  // As primitives/tile_order.py has it, in patches of a cluster's tiles.
  Divisor matrix_patches, band_patches, width, last_width;
  int whole_bands, bands_along_m;

  int m_size, n_size;
  int m_last, n_last;  // TMA fills rows beyond a matrix slowly, so tiles start no further than this, and overlap
  int units;           // patches, times the slices that a second kernel adds, less those left to stream-K
  int steps;
  Divisor slices;
  int slice_steps;
  Tail tail;

  __device__ __forceinline__ const Schedule& walk() const { return *this; }
  __device__ __forceinline__ Corner corner(const Work& work, int step) const { return {work.batch, step * TILE_K}; }

  // The worker's `round`-th piece of work.
  __device__ __forceinline__ Work find(int round) const {
    const int worker = __clusterIdx().x, workers = __clusterGridDimInClusters().x;
    int unit = round * workers + worker;
    Work work = {.steps = unit < units ? steps : 0, .slice = tail.slices};
    if (JOIN == Join::stream && unit >= units) unit = units + tail.cut(work, worker, round - tail.round, steps);
    place(work, unit);
    if (JOIN == Join::kernel || JOIN == Join::cluster) {
      work.first_step = slice_steps * (JOIN == Join::kernel ? slices.remainder(work.slab) : blockIdx.z);
      work.steps = at_least(at_most(work.steps - work.first_step, slice_steps), 0);
    }
    work.batch = JOIN == Join::kernel ? slices.quotient(work.slab) : work.slab;
    return work;
  }

  __device__ __forceinline__ void place(Work& work, int patch) const {
    work.slab = matrix_patches.quotient(patch);
    const int in_matrix = matrix_patches.remainder(patch);
    const int band = band_patches.quotient(in_matrix), in_band = band_patches.remainder(in_matrix);
    const Divisor breadth = band < whole_bands ? width : last_width;
    const int along = breadth.quotient(in_band), across = band * width.value + breadth.remainder(in_band);

    const dim3 blocks = blocks_of_cluster(), block = block_in_cluster();
    work.m.own = ((bands_along_m ? across : along) * blocks.x + block.x) * MMA_M;
    work.n.own = ((bands_along_m ? along : across) * blocks.y + block.y) * MMA_N;
    work.m.start = at_most(work.m.own, m_last);
    work.n.start = at_most(work.n.own, n_last);
  }
};
