// A scan: every running total, out[i] = x[0] + ... + x[i].
//
// Change:  one step, at each level: scan the parts, scan the parts' totals, and add to each part the total before it.
//          Warps are the parts of a block, and blocks those of the array.
// Left:    the array is read and written twice. A scan that looks back at earlier blocks, as CUB's does, needs once.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, WARPS = THREADS / 32;

// After the round of distance d, a lane holds the sum of the 2d values that end with its own.
__device__ int warp_scan(int value, int lane) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(0xffffffff, value, distance);
    if (lane >= distance) value += before;
  }
  return value;
}

__global__ void scan_blocks(const int* x, int* out, int* block_totals, int count) {
  __shared__ int warp_totals[WARPS];
  const int i = blockIdx.x * THREADS + threadIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int value = warp_scan(i < count ? x[i] : 0, lane);
  if (lane == 31) warp_totals[warp] = value;
  __syncthreads();  // every warp's total is there
  const int through_warp = warp_scan(lane < WARPS ? warp_totals[lane] : 0, lane);
  if (warp > 0) value += __shfl_sync(0xffffffff, through_warp, warp - 1);
  if (i < count) out[i] = value;
  if (threadIdx.x == THREADS - 1) block_totals[blockIdx.x] = value;
}

__global__ void add_earlier_blocks(int* out, const int* through_block, int count) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (blockIdx.x > 0 && i < count) out[i] += through_block[blockIdx.x - 1];
}

// Blocks cannot wait for each other at a barrier, but a launch does wait for the one before it.
void scan(const int* x, int* out, int count) {
  const int blocks = (count + THREADS - 1) / THREADS;
  int* block_totals;
  test::check(cudaMalloc(&block_totals, blocks * sizeof(int)));
  scan_blocks<<<blocks, THREADS>>>(x, out, block_totals, count);
  if (blocks > 1) {
    scan(block_totals, block_totals, blocks);
    add_earlier_blocks<<<blocks, THREADS>>>(out, block_totals, count);
  }
  test::check(cudaFree(block_totals));
}

int main() {
  const int count = 100000;
  const test::Input<int> x(count);
  const test::Output<int> out(count);
  scan(x, out, count);
  std::vector<double> totals(count, x.at(0));
  for (int i = 1; i < count; ++i) totals[i] = totals[i - 1] + x.at(i);
  test::expect("out", out, [&](int i) { return totals[i]; });
  return test::passed();
}
