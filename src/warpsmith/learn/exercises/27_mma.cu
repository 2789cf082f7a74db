// Which lane holds what
//
// WMMA hides where a fragment's elements are. The instruction beneath it, mma.sync, documents that, so a kernel can go
// on working with its sums in registers. One mma makes a 16 x 8 piece of c, of which each lane holds four elements.
// sums[0] and sums[1] are in row lane / 4, at column lane % 4 * 2 and the next. sums[2] and sums[3] are 8 rows below.
//
// Task:  one warp has multiplied two 16 x 16 matrices, as a left and a right piece. Store the sums where they belong.
// Limit: at most 8 shared load requests
// Read:  docs/learn/tensor-cores.md
// If:    "Wrong:" Take lane 5. Its sums[0][0] belongs in row 1 and column 2, its sums[0][2] in row 9, and its
//        sums[1][0] in column 10.
// Hint:  sums[piece][i] is in row lane / 4 + i / 2 * 8, and column piece * 8 + lane % 4 * 2 + i % 2.
#include <warpsmith/ptx.cuh>
#include <warpsmith/testing.cuh>
using namespace warpsmith;

__global__ void gemm(const half* a, const half* b, float* c) {
  __shared__ alignas(16) half a_tile[16][16], b_tile[16][16];
  const int lane = threadIdx.x;
  for (int i = lane; i < 16 * 16; i += 32) {
    a_tile[i / 16][i % 16] = a[i];
    b_tile[i / 16][i % 16] = b[i];
  }
  __syncwarp();  // the tiles are full

  // Each lane names one row of 8 elements, and ldmatrix deals them out as mma takes them.
  uint32_t a_part[4], b_part[4];
  ldmatrix(a_part, &a_tile[lane % 16][lane / 16 * 8]);
  ldmatrix<true>(b_part, &b_tile[lane % 16][lane / 16 * 8]);
  float sums[2][4] = {};
  mma<half>(sums[0], a_part, b_part[0], b_part[1]);  // columns 0 to 7
  mma<half>(sums[1], a_part, b_part[2], b_part[3]);  // columns 8 to 15

#if SOLUTION
  const int row = lane / 4, col = lane % 4 * 2;
  for (int piece = 0; piece < 2; ++piece)
    for (int i = 0; i < 4; ++i) c[(row + i / 2 * 8) * 16 + piece * 8 + col + i % 2] = sums[piece][i];
#else
  // TODO: this puts them in the wrong places.
  for (int piece = 0; piece < 2; ++piece)
    for (int i = 0; i < 4; ++i) c[lane * 8 + piece * 4 + i] = sums[piece][i];
#endif
}

void solve(const half* a, const half* b, float* c) { gemm<<<1, 32>>>(a, b, c); }

int main() {
  const test::Input<half> a(16 * 16), b(16 * 16);
  const test::Output<float> c(16 * 16);
  solve(a, b, c);
  test::expect("c", c, test::product(a, b, 16, 16));
  return test::passed();
}
