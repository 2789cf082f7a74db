// A swizzle
//
// ldmatrix reads the same 16-byte chunk of 8 rows at once. If rows are 128 bytes long, as long as the 32 banks, those 8
// chunks all lie in the same banks. Padding would cure that, but it wastes memory, and Hopper's copy engine cannot pad.
// A swizzle shuffles the chunks within each row instead, and differently for each of 8 rows. XOR does that cheaply.
//
// Task:  change only `place`, so that no access has a conflict. `warpsmith learn --html page.html` draws the banks.
// Limit: at most 0 bank conflicts
// Limit: at most 8 global load requests
// Read:  docs/learn/bank-conflicts.md
// If:    "out of bounds" The tile has no room to spare, so a chunk must stay in its own row, at a place from 0 to 7.
//        There are 16 rows.
// Hint:  Put chunk c of a row at position c ^ (row % 8) of that row.
#include <warpsmith/ptx.cuh>
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int ROWS = 16, CHUNKS = 8;  // a chunk is 8 halves, so the matrices are 16 x 64

// Where in a tile a row keeps one of its chunks.
__device__ int place(int row, int chunk) {
#if SOLUTION
  return row * CHUNKS + (chunk ^ (row % 8));
#else
  return row * CHUNKS + chunk;  // TODO
#endif
}

// One warp multiplies a by the transpose of b.
__global__ void gemm(const half* a, const half* b, float* c) {
  __shared__ uint4 a_tile[ROWS * CHUNKS], b_tile[ROWS * CHUNKS];
  const int lane = threadIdx.x;
  for (int i = lane; i < ROWS * CHUNKS; i += 32) {
    a_tile[place(i / CHUNKS, i % CHUNKS)] = reinterpret_cast<const uint4*>(a)[i];
    b_tile[place(i / CHUNKS, i % CHUNKS)] = reinterpret_cast<const uint4*>(b)[i];
  }
  __syncwarp();  // the tiles are full

  float sums[2][4] = {};
  for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
    uint32_t a_part[4], b_part[4];
    ldmatrix(a_part, &a_tile[place(lane % 16, chunk + lane / 16)]);
    ldmatrix(b_part, &b_tile[place(lane % 16, chunk + lane / 16)]);
    mma<half>(sums[0], a_part, b_part[0], b_part[2]);
    mma<half>(sums[1], a_part, b_part[1], b_part[3]);
  }
  const int row = lane / 4, col = lane % 4 * 2;
  for (int piece = 0; piece < 2; ++piece)
    for (int i = 0; i < 4; ++i) c[(row + i / 2 * 8) * 16 + piece * 8 + col + i % 2] = sums[piece][i];
}

void solve(const half* a, const half* b, float* c) { gemm<<<1, 32>>>(a, b, c); }

int main() {
  const test::Input<half> a(16 * 64), b(16 * 64);
  const test::Output<float> c(16 * 16);
  solve(a, b, c);
  const auto dot = [&](int i) {
    return test::sum(64, [&](int j) { return a.at(i / 16 * 64 + j) * b.at(i % 16 * 64 + j); });
  };
  test::expect("c", c, dot);
  return test::passed();
}
