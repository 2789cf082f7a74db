// A stencil: each pixel becomes the sum of the 5 x 5 square around it, with zeros beyond the image.
//
// Change:  none yet. Each thread reads its own square.
// Left:    neighbours' squares overlap, so each pixel is asked for 25 times, and only the caches save the trips.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int RADIUS = 2, WIDTH = 32, HEIGHT = 16;  // the last two are a block's

__device__ float pixel(const float* image, int row, int col, int rows, int cols) {
  return row >= 0 && row < rows && col >= 0 && col < cols ? image[row * cols + col] : 0;
}

__global__ void blur(const float* image, float* out, int rows, int cols) {
  const int row = blockIdx.y * HEIGHT + threadIdx.y, col = blockIdx.x * WIDTH + threadIdx.x;
  if (row >= rows || col >= cols) return;
  float sum = 0;
  for (int down = -RADIUS; down <= RADIUS; ++down)
    for (int across = -RADIUS; across <= RADIUS; ++across) sum += pixel(image, row + down, col + across, rows, cols);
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
