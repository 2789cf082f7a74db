// Find the bug: a barrier's phases
//
// An mbarrier can be used again and again. Once its arrivals and bytes are all in, it ends one phase and begins the
// next, counting from 0. wait(phase) returns when that phase is over, and so returns at once if it ended earlier.
//
// Task:  this kernel sums the columns of a matrix, and fetches each row by TMA. It is right only for one row.
// Limit: at most 0 global load requests
// Read:  docs/learn/hopper.md
// If:    "races on shared" TMA writes the buffer while a thread reads it. No __syncthreads can order those two. So the
//        wait has let that thread through too soon.
// Hint:  Each row's copy ends one phase. Which phase does the second round wait for, and which should it?
#include <warpsmith/tma.cuh>
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int COLS = 128;

// One block, with a thread for each column.
__global__ void column_sums(const float* x, float* out, int rows) {
  __shared__ alignas(16) float buffer[COLS];
  __shared__ Barrier landed;
  const int t = threadIdx.x;
  if (t == 0) landed.init(1);
  __syncthreads();  // the barrier is ready

  float sum = 0;
  for (int row = 0; row < rows; ++row) {
    if (t == 0) {
      landed.expect(sizeof(buffer));
      bulk_load(buffer, x + row * COLS, landed);
    }
#if SOLUTION
    landed.wait(row);
#else
    landed.wait(0);
#endif
    sum += buffer[t];
    fence_for_tma();  // orders this read before TMA's next write
    __syncthreads();  // all have read the row, so the buffer is free
  }
  out[t] = sum;
}

void solve(const float* x, float* out, int rows) { column_sums<<<1, COLS>>>(x, out, rows); }

int main() {
  for (const int rows : {1, 5}) {
    const test::Input<float> x(rows * 128);
    const test::Output<float> out(128);
    solve(x, out, rows);
    test::expect("out", out, [&](int col) { return test::sum(rows, [&](int row) { return x.at(row * 128 + col); }); });
  }
  return test::passed();
}
