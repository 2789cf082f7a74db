// A stencil
//
// In a stencil each output depends on a few neighbouring inputs, so neighbouring threads load much the same values.
// A block can load them once, into shared memory. It needs a few more inputs than it has outputs, and those extra ones
// at the edge of its tile are called the halo.
//
// Task:  out[i] is the sum of x[i] to x[i + WIDTH - 1], and x is long enough for that. Load each block's inputs once.
// Limit: at most 300 global load requests
// Read:  docs/learn/patterns.md
// If:    "reads memory that nothing wrote" The last threads read past the block's own THREADS inputs. Some threads must
//        load those too: they are the halo.
// Hint:  The tile has THREADS + WIDTH - 1 elements. Each thread loads one, and the first WIDTH - 1 threads load a
//        second. After a barrier, thread t adds tile[t] to tile[t + WIDTH - 1].
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, WIDTH = 9;

__global__ void window_sums(const float* x, float* out) {
  const int t = threadIdx.x, i = blockIdx.x * THREADS + t;
  float sum = 0;
#if SOLUTION
  __shared__ float tile[THREADS + WIDTH - 1];
  tile[t] = x[i];
  if (t < WIDTH - 1) tile[THREADS + t] = x[THREADS + i];
  __syncthreads();  // the tile and its halo are there
  for (int j = 0; j < WIDTH; ++j) sum += tile[t + j];
#else
  for (int j = 0; j < WIDTH; ++j) sum += x[i + j];  // TODO
#endif
  out[i] = sum;
}

// `count` is the number of outputs, and a multiple of THREADS.
void solve(const float* x, float* out, int count) { window_sums<<<count / THREADS, THREADS>>>(x, out); }

int main() {
  const int count = 4096;
  const test::Input<float> x(count + 8);
  const test::Output<float> out(count);
  solve(x, out, count);
  test::expect("out", out, [&](int i) { return test::sum(9, [&](int j) { return x.at(i + j); }); });
  return test::passed();
}
