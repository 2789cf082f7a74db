// TMA: one thread copies for all
//
// Hopper has a copy engine, the Tensor Memory Accelerator. One thread asks it for a whole tile, and no register holds
// the data. It reports to an mbarrier, a barrier in shared memory that counts bytes as well as threads:
//
//   landed.expect(bytes);            // one thread arrives, and says how many bytes will come
//   bulk_load(array, from, landed);  // the same thread starts the copy, which fills all of the array
//   landed.wait(0);                  // every thread that will read the array waits
//
// Task:  fetch `run` by TMA, so that no warp loads from global memory.
// Limit: at most 0 global load requests
// Read:  docs/learn/hopper.md
// Hint:  Thread 0 calls expect(sizeof(run)) and bulk_load. The wait is outside that `if`, and takes the place of the
//        second __syncthreads.
#include <warpsmith/tma.cuh>
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 128;

__global__ void reverse(const float* x, float* out) {
  __shared__ alignas(16) float run[THREADS];
  __shared__ Barrier landed;
  const int t = threadIdx.x, first = blockIdx.x * THREADS;
  if (t == 0) landed.init(1);  // one thread will arrive
  __syncthreads();             // the barrier is ready

#if SOLUTION
  if (t == 0) {
    landed.expect(sizeof(run));
    bulk_load(run, x + first, landed);
  }
  landed.wait(0);
#else
  run[t] = x[first + t];  // TODO
  __syncthreads();
#endif
  out[first + t] = run[THREADS - 1 - t];
}

void solve(const float* x, float* out, int count) { reverse<<<count / THREADS, THREADS>>>(x, out); }

int main() {
  const test::Input<float> x(512);
  const test::Output<float> out(512);
  solve(x, out, 512);
  test::expect("out", out, [&](int i) { return x.at(i / 128 * 128 + 127 - i % 128); });
  return test::passed();
}
