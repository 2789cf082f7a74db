// A tensor map
//
// A tile of a matrix is not contiguous, so TMA needs to know the matrix. The host describes it once, in a tensor map:
// its sizes, the bytes from one row to the next, and the box that each copy takes. The dimension that changes fastest
// comes first. A kernel then names only a box's corner, and what lies beyond the matrix arrives as zeros.
//
// Task:  the kernel pads a matrix with zeros to whole boxes, and needs no guard. Describe x to it.
// Limit: at most 0 global load requests
// Read:  docs/learn/hopper.md
// If:    "out of bounds" The map describes more memory than x has. Which size comes first, and is the pitch that of one
//        row?
// If:    "Wrong:" Both `sizes` and `box` give the columns first, and the pitch is the bytes of one row of x.
// Hint:  In a row-major matrix the column changes fastest, so the sizes are {cols, rows}, and the box is in the same
//        order. Only the pitch is in bytes.
#include <cuda.h>

#include <warpsmith/tma.cuh>
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int BOX_ROWS = 8, BOX_COLS = 32;
using Map = TensorMap<float, BOX_ROWS, BOX_COLS>;

__global__ void pad(const __grid_constant__ Map x_map, float* out) {
  __shared__ alignas(128) float tile[BOX_ROWS][BOX_COLS];
  __shared__ Barrier landed;
  const int y = threadIdx.y, x = threadIdx.x, top = blockIdx.y * BOX_ROWS, left = blockIdx.x * BOX_COLS;
  if (x == 0 && y == 0) {
    landed.init(1);
    landed.expect(sizeof(tile));
    tma_load(tile[0], x_map, top, left, landed);
  }
  __syncthreads();  // the barrier is ready
  landed.wait(0);
  out[(top + y) * gridDim.x * BOX_COLS + left + x] = tile[y][x];
}

// cols is a multiple of 4, since TMA needs each row to start on 16 bytes.
void solve(const float* x, float* out, unsigned rows, unsigned cols) {
#if SOLUTION
  const cuuint64_t sizes[2] = {cols, rows};
  const cuuint64_t pitch = cols * sizeof(float);
  const cuuint32_t box[2] = {BOX_COLS, BOX_ROWS};
#else
  const cuuint64_t sizes[2] = {0, 0};  // TODO: of the matrix, in elements.
  const cuuint64_t pitch = 0;          // TODO: from one row to the next, in bytes.
  const cuuint32_t box[2] = {0, 0};    // TODO: of one copy, in elements.
#endif
  const cuuint32_t steps[2] = {1, 1};  // no element is skipped
  Map map;
  if (cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2,
                             const_cast<float*>(x), sizes, &pitch, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                             CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    printf("The tensor map was refused.\n");
    exit(1);
  }
  pad<<<dim3(ceil_div(cols, BOX_COLS), ceil_div(rows, BOX_ROWS)), dim3(BOX_COLS, BOX_ROWS)>>>(map, out);
}

int main() {
  const int rows = 20, cols = 44;  // which are padded to 24 and 64
  const test::Input<float> x(rows * cols);
  const test::Output<float> out(24 * 64);
  solve(x, out, rows, cols);
  test::expect("out", out, [&](int i) { return i / 64 < rows && i % 64 < cols ? x.at(i / 64 * cols + i % 64) : 0; });
  return test::passed();
}
