// The order in which blocks take the tiles of a matrix.
#pragma once

#include <warpsmith/launch.cuh>

namespace warpsmith {

struct Tile {
  int row, col;  // counted in tiles
};

// Goes down a band of BAND tile rows before it moves one column on. Blocks that run together then cover a
// squarish patch, which reads far fewer rows of A and columns of B than a long strip does.
template <int BAND>
__device__ __forceinline__ Tile tile_at(int index, int rows, int cols) {
  const int top = index / (BAND * cols) * BAND, within = index % (BAND * cols);
  const int height = at_most(rows - top, BAND);
  return {top + within % height, within / height};
}

}  // namespace warpsmith
