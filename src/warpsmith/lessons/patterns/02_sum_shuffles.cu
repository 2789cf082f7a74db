// A sum by shuffles: first within a thread, then within a warp, and only then within the block.
//
// Bottleneck: barriers and shared memory at every level of the tree, for one element a thread.
// Change:     a thread adds several elements in a register, and a warp adds its lanes' sums by shuffles.
// Left:       the blocks' atomics come in any order, so the last bits of a sum of floats may differ between runs.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int EACH = 8;  // elements for a thread

// Each lane adds the value of the lane 16 away, then 8, 4, 2 and 1, and all end with the whole sum.
__device__ float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
  return value;
}

__global__ void sum(const float* x, float* total, int count) {
  __shared__ float of_warp[WARPS];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float own = 0;
  for (int j = 0; j < EACH; ++j) {
    const int i = (blockIdx.x * EACH + j) * THREADS + threadIdx.x;  // neighbouring lanes take neighbours
    if (i < count) own += x[i];
  }
  own = warp_sum(own);
  if (lane == 0) of_warp[warp] = own;
  __syncthreads();  // every warp's sum is there
  if (warp > 0) return;
  own = warp_sum(lane < WARPS ? of_warp[lane] : 0);
  if (lane == 0) atomicAdd(total, own);
}

int main() {
  const int count = 100000;
  const test::Input<float> x(count);
  const test::Output<float> total(1);
  test::check(cudaMemset(total, 0, sizeof(float)));
  sum<<<(count + EACH * THREADS - 1) / (EACH * THREADS), THREADS>>>(x, total, count);
  test::expect("total", total, [&](int) { return test::sum(count, [&](int i) { return x.at(i); }); });
  return test::passed();
}
