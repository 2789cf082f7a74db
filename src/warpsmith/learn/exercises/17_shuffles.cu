// A sum by shuffles
//
// The lanes of a warp can read each other's registers, with no memory and no barrier. In
// __shfl_xor_sync(0xffffffff, value, distance), all 32 lanes offer a value, and each gets that of lane ^ distance.
// If every lane adds what it gets, for distances of 16, 8, 4, 2 and 1, they all end with the warp's sum.
//
// Task:  write warp_sum. The kernel calls it in each warp, and then once more on the warps' sums.
// Limit: at most 400 shared requests
// Limit: at most 40 global store requests
// Read:  docs/learn/patterns.md
// If:    "Wrong:" After warp_sum, every lane must hold the sum of all 32. That takes five rounds, and each adds to the
//        last one's result.
// If:    "is not among the lanes" The first argument has a bit for each lane that takes part. All 32 are 0xffffffff.
// Hint:  Start the distance at 16 and halve it down to 1. Each round is value += __shfl_xor_sync(...).
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, WARPS = THREADS / 32;

// Gives each lane the sum of all 32 lanes' values.
__device__ float warp_sum(float value) {
#if SOLUTION
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
#else
  // TODO
#endif
  return value;
}

__global__ void sum(const float* x, float* total, int count) {
  __shared__ float of_warp[WARPS];
  const int i = blockIdx.x * THREADS + threadIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const float own = warp_sum(i < count ? x[i] : 0);
  if (lane == 0) of_warp[warp] = own;
  __syncthreads();  // every warp's sum is there
  if (warp > 0) return;
  const float all = warp_sum(lane < WARPS ? of_warp[lane] : 0);
  if (lane == 0) atomicAdd(total, all);
}

void solve(const float* x, float* total, int count) {
  cudaMemset(total, 0, sizeof(float));
  sum<<<(count + THREADS - 1) / THREADS, THREADS>>>(x, total, count);
}

int main() {
  const int count = 10000;
  const test::Input<float> x(count);
  const test::Output<float> total(1);
  solve(x, total, count);
  test::expect("total", total, [&](int) { return test::sum(count, [&](int i) { return x.at(i); }); });
  return test::passed();
}
