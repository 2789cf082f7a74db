// Schedules of the Hopper GEMM for groups of rows whose sizes only the device knows. `groups.py` has them for Triton.
//
// Each thread walks the offsets by itself. A worker's units only ever move forward, so it reads each offset once.
#pragma once

#include "schedule.cuh"

// A kernel argument. The rows after the last offset are one more group.
template <typename Offset>
struct Groups {
  const Offset* offsets;
  int64_t stride;
  int count, rows;

  struct Span {
    int group = -1, start = 0, end = 0;
  };

  // Whatever the offsets hold, no group reaches outside the rows or into another.
  __device__ __forceinline__ Span after(Span span) const {
    const int group = span.group + 1;
    const Offset offset = group < count ? offsets[group * stride] : rows;
    return {group, span.end, offset < span.end ? span.end : offset > rows ? rows : int(offset)};
  }
};

// The groups cut M, and each has its own matrix as the N operand. A tile's last rows may be those of the next group.
// They are multiplied too, and not stored.
template <typename Offset>
struct GroupsAlongM {
  Schedule dense;  // as if all the rows were one group
  Groups<Offset> groups;
  int across, band;  // patches along N, and those along M that are swept together

  struct Walk {
    const GroupsAlongM& of;
    typename Groups<Offset>::Span span;
    int first_unit = 0, m_size = 0;
    const int n_size = of.dense.n_size, steps = of.dense.steps;

    __device__ __forceinline__ Work find(int round) {
      const dim3 blocks = blocks_of_cluster(), block = block_in_cluster();
      const int unit = round * __clusterGridDimInClusters().x + __clusterIdx().x;
      const auto down = [&] { return int(unsigned(ceil_div(span.end - span.start, MMA_M) + blocks.x - 1) / blocks.x); };
      while (unit >= first_unit + down() * of.across) {
        if (span.group == of.groups.count) return {};
        first_unit += down() * of.across;
        span = of.groups.after(span);
      }
      m_size = span.end;

      const unsigned index = unit - first_unit, top = index / (of.band * of.across) * of.band;
      const unsigned within = index - top * of.across, height = at_most(down() - top, of.band);
      const int row = span.start + ((top + within % height) * blocks.x + block.x) * MMA_M;
      const int col = (within / height * blocks.y + block.y) * MMA_N;
      // The rows of no group take one step beyond K, for which TMA gives zeros.
      const bool is_left_over = span.group == of.groups.count;
      return {.batch = span.group,
              .m = {row, row},
              .n = {at_most(col, of.dense.n_last), col},
              .first_step = is_left_over ? steps : 0,
              .steps = is_left_over ? 1 : steps};
    }

    __device__ __forceinline__ Corner corner(const Work& work, int step) const { return {work.batch, step * TILE_K}; }
  };

  __device__ __forceinline__ Walk walk() const { return {*this}; }
};

// For the weights' gradient the groups cut K. None of the next group's rows may come in, and TMA cannot stop at a
// group's end. So each operand is a batch of windows of TILE_K rows, one at every row. A box that begins before its
// window gets zeros for what lies outside, and then only as many rows as it still reaches. Both operands move alike.
template <typename Offset>
struct GroupsAlongK {
  Schedule dense;  // with a matrix for each group
  Groups<Offset> groups;

  struct Walk {
    const GroupsAlongK& of;
    typename Groups<Offset>::Span span;
    const int m_size = of.dense.m_size, n_size = of.dense.n_size, steps = of.dense.steps;

    __device__ __forceinline__ Work find(int round) {
      Work work = of.dense.find(round);
      if (!work.steps) return work;
      while (span.group < work.batch) span = of.groups.after(span);
      work.steps = at_least(ceil_div(span.end - span.start, TILE_K), 1);  // an empty group is one step of zeros
      return work;
    }

    __device__ __forceinline__ Corner corner(const Work&, int step) const {
      const int first = span.start + step * TILE_K;
      return {first, at_most(span.end - first - TILE_K, 0)};
    }
  };

  __device__ __forceinline__ Walk walk() const { return {*this}; }
};
