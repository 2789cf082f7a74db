// A stencil from a tile in shared memory, with a halo of the neighbouring tiles' edges around it.
//
// Bottleneck: 25 loads from global memory for each pixel, each with its own test of the edges.
// Change:     the block loads its pixels and their halo once. The edges are tested only then.
// Left:       the 25 reads are now of shared memory. A thread that made a column of pixels could reuse most.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int RADIUS = 2, WIDTH = 32, HEIGHT = 16;  // the last two are a block's
constexpr int TILE_WIDTH = WIDTH + 2 * RADIUS, TILE_HEIGHT = HEIGHT + 2 * RADIUS;

__device__ float pixel(const float* image, int row, int col, int rows, int cols) {
  return row >= 0 && row < rows && col >= 0 && col < cols ? image[row * cols + col] : 0;
}

__global__ void blur(const float* image, float* out, int rows, int cols) {
  __shared__ float tile[TILE_HEIGHT][TILE_WIDTH];
  const int y = threadIdx.y, x = threadIdx.x, top = blockIdx.y * HEIGHT, left = blockIdx.x * WIDTH;
  for (int i = y * WIDTH + x; i < TILE_HEIGHT * TILE_WIDTH; i += HEIGHT * WIDTH) {  // there are more than threads
    const int down = i / TILE_WIDTH, across = i % TILE_WIDTH;
    tile[down][across] = pixel(image, top - RADIUS + down, left - RADIUS + across, rows, cols);
  }
  __syncthreads();  // the tile is full

  const int row = top + y, col = left + x;
  if (row >= rows || col >= cols) return;  // only now, since these threads helped to load
  float sum = 0;
  for (int down = 0; down <= 2 * RADIUS; ++down)
    for (int across = 0; across <= 2 * RADIUS; ++across) sum += tile[y + down][x + across];
  out[row * cols + col] = sum;
}

int main() {
  const int rows = 100, cols = 200, side = 2 * RADIUS + 1;
  const test::Input<float> image(rows * cols);
  const test::Output<float> out(rows * cols);
  blur<<<dim3((cols + WIDTH - 1) / WIDTH, (rows + HEIGHT - 1) / HEIGHT), dim3(WIDTH, HEIGHT)>>>(image, out, rows, cols);
  test::expect("out", out, [&](int i) {
    return test::sum(side * side, [&](int j) {
      const int row = i / cols + j / side - RADIUS, col = i % cols + j % side - RADIUS;
      return row >= 0 && row < rows && col >= 0 && col < cols ? image.at(row * cols + col) : 0;
    });
  });
  return test::passed();
}
