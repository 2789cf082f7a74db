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
  int first_worker;  // for stream-K: the one that has the tile's first step
};

// Where both operands' tiles of a step lie.
struct Corner {
  int batch, k;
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
  int tail_steps, share;  // for stream-K: the steps of all the patches that are left, and of each worker

  __device__ __forceinline__ const Schedule& walk() const { return *this; }
  __device__ __forceinline__ Corner corner(const Work& work, int step) const { return {work.batch, step * TILE_K}; }

  // The worker's `round`-th piece of work.
  __device__ __forceinline__ Work find(int round) const {
    const int worker = __clusterIdx().x, workers = __clusterGridDimInClusters().x;
    const int unit = round * workers + worker;
    Work work = {.steps = unit < units ? steps : 0, .first_worker = worker};
    place(work, JOIN == Join::stream && unit >= units ? cut_tail(work, worker, round - units / workers) : unit);
    if (JOIN == Join::kernel || JOIN == Join::cluster) {
      work.first_step = slice_steps * (JOIN == Join::kernel ? slices.remainder(work.slab) : blockIdx.z);
      work.steps = at_least(at_most(work.steps - work.first_step, slice_steps), 0);
    }
    work.batch = JOIN == Join::kernel ? slices.quotient(work.slab) : work.slab;
    return work;
  }

  // Stream-K (https://arxiv.org/abs/2301.03598) deals out the last wave by steps, so a share spans at most two patches.
  // The later comes first: another worker waits for its sums. Returns the patch.
  __device__ __forceinline__ int cut_tail(Work& work, int worker, int piece) const {
    const int begin = worker * share, end = at_most(begin + share, tail_steps);
    const int patch = at_least((end - 1) / steps - piece, 0), origin = patch * steps;
    work.first_step = at_least(begin - origin, 0);
    work.steps = piece > (end - 1) / steps ? 0 : at_least(at_most(end - origin, steps) - work.first_step, 0);
    work.first_worker = origin / share;
    return units + patch;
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
