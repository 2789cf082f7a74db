// What both lessons share: the sizes, and the host code that times a chain of layers and checks its result.
#pragma once

#include <cuda_fp16.h>

#include <warpsmith/testing.cuh>

namespace warpsmith {

constexpr int WARP = 32, WIDTH = 4096, ROWS = 4, THREADS = ROWS * WARP, LOADS = WIDTH / (8 * WARP);
constexpr int MOST_LAYERS = 64;

// One load brings all eight.
using Eight = uint4;

__device__ inline Eight load_eight(const half* from) { return *reinterpret_cast<const Eight*>(from); }

__device__ inline float dot(const Eight a, const Eight b) {
  float sum = 0;
  for (int i = 0; i < 4; ++i) {
    const float2 one = __half22float2(reinterpret_cast<const half2*>(&a)[i]);
    const float2 other = __half22float2(reinterpret_cast<const half2*>(&b)[i]);
    sum += one.x * other.x + one.y * other.y;
  }
  return sum;
}

// It keeps every value a small whole number, so the result is exact.
__host__ __device__ inline float activation(float x) { return fminf(fmaxf(x, -2), 2); }

// `launch(weight, x, y, is_first)` queues one layer.
template <typename Launcher>
int run_chain(int layers, Launcher launch) {
  if (layers < 1 || layers > MOST_LAYERS) {
    printf("The number of layers must be from 1 to %d, and is %d.\n", MOST_LAYERS, layers);
    return 1;
  }
  const test::Input<half> weights(layers * WIDTH * WIDTH, -1, 1), first(WIDTH, -2, 2);
  const test::Output<half> even(WIDTH), odd(WIDTH);  // the layers write to each in turn
  cudaEvent_t start, stop;
  test::check(cudaEventCreate(&start));
  test::check(cudaEventCreate(&stop));
  for (int pass = 0; pass < 2; ++pass) {  // the first loads the kernel, and lets the host get ahead
    test::check(cudaEventRecord(start));
    for (int i = 0; i < layers; ++i) {
      const half* x = i == 0 ? first : static_cast<const half*>(i % 2 ? even : odd);
      launch(weights + i * WIDTH * WIDTH, x, i % 2 ? odd : even, i == 0);
    }
  }
  test::check(cudaEventRecord(stop));
  test::check(cudaEventSynchronize(stop));
  float ms;
  test::check(cudaEventElapsedTime(&ms, start, stop));
  printf("%.1f us a layer, %.0f GB/s\n", 1e3 * ms / layers, 1e-6 * layers * WIDTH * WIDTH * sizeof(half) / ms);
  test::check(cudaEventDestroy(start));
  test::check(cudaEventDestroy(stop));

  std::vector<double> x(WIDTH), y(WIDTH);
  for (int j = 0; j < WIDTH; ++j) x[j] = first.at(j);
  for (int i = 0; i < layers; ++i, x.swap(y))
    for (int row = 0; row < WIDTH; ++row)
      y[row] = activation(test::sum(WIDTH, [&](int j) { return weights.at((i * WIDTH + row) * WIDTH + j) * x[j]; }));
  test::expect("y", layers % 2 ? even : odd, [&](int j) { return x[j]; });
  return test::passed();
}

}  // namespace warpsmith
