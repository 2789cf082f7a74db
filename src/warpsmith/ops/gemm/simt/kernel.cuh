// IEEE float32 on the CUDA cores, for operands with any strides, batches, and slices of K.
//
// The loop is that of the last CUDA-core lesson. Both operands are kept in shared memory with K outermost, so one
// that is contiguous along K is transposed on its way in. layout.py writes the constants that this is compiled with.
#include <warpsmith/activations.cuh>
#include <warpsmith/cluster.cuh>
#include <warpsmith/tile_order.cuh>
#include <warpsmith/vector.cuh>

// In the largest tile, a lane's 8 x 16 accumulators take 6 loads for 128 multiply-adds.
constexpr int WARPS = 4, THREADS = WARP * WARPS;
constexpr int WARPS_M = TILE_M > 2 * TILE_N ? 4 : TILE_N > 2 * TILE_M ? 1 : 2, WARPS_N = WARPS / WARPS_M;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int LANES_M = WARP_M < WARP_N ? 4 : 8, LANES_N = WARP / LANES_M;
constexpr int THREAD_M = WARP_M / LANES_M, THREAD_N = WARP_N / LANES_N;
constexpr int BAND = 8;
constexpr auto ACTIVATION = Activation(ACTIVATION_INDEX);

// A batch of matrices in global memory. Each axis of the batch advances once every `period` matrices.
template <typename T>
struct Matrix {
  T* base;
  int64_t row, col;
  struct {
    unsigned period, size;
    int64_t stride;
  } axes[AXES];

  __device__ __forceinline__ T* of(unsigned batch) const {
    T* matrix = base;
    for (const auto& axis : axes)
      if (axis.size > 1) matrix += batch / axis.period % axis.size * axis.stride;
    return matrix;
  }
};

struct Arguments {
  Matrix<const float> a, b;  // both with K along their columns
  Matrix<Out> out, saved;
  Matrix<const Bias> bias;
  Matrix<const C> c;
  float alpha, beta;
  int batch, m, n, k;

  // Below the first `whole_rows` rows of each product, K is cut into slices, and a second kernel adds them.
  int whole_rows, slices, slice_depth;
  float* partials;  // a matrix for each slice of each product, with room for N rounded up to 4
  int64_t partials_pitch;

  const int* verdicts;  // null, or one for each tile of each slice, row by row: only those that are 0 are computed
};

// Leaves `values` as they were, unless `inside`. A step along K takes only a part of each cache line, so L2 is told to
// fetch the rest of it too.
template <int WIDTH>
__device__ __forceinline__ void reload(Vector<float, WIDTH>& values, const float* from, bool inside) {
  float(&to)[WIDTH] = values.at;
  if constexpr (WIDTH == 4)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L2::128B.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                 : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3]) : "l"(from), "r"(int(inside)) : "memory");
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.L2::128B.f32 %0, [%1]; }"
                 : "+f"(to[0]) : "l"(from), "r"(int(inside)) : "memory");
}

// One thread's part in bringing the tiles of A or B, each SIDE x TILE_K, from global to shared memory, WIDTH elements
// at a time. What lies past the end of a vector's row must be readable, and along K it must be zero.
template <int SIDE, bool ALONG_K, int WIDTH>
struct Operand {
  // The tile as it lies in global memory, and the threads that cover a part of it in one pass.
  static constexpr int LINES = ALONG_K ? SIDE : TILE_K, LENGTH = ALONG_K ? TILE_K : SIDE;
  static constexpr int ACROSS = at_most(LENGTH / WIDTH, ALONG_K ? 8 : THREADS), DOWN = THREADS / ACROSS;
  static constexpr int SIDE_STEP = ALONG_K ? DOWN : ACROSS * WIDTH, DEPTH_STEP = ALONG_K ? ACROSS * WIDTH : DOWN;
  static_assert(DOWN <= LINES, "the tile is too small for each thread to load a part");

  // In a transposing store, the lanes along a line write depths that are WIDTH apart. SKEW gives each its own banks.
  static constexpr int SKEW = ALONG_K ? WARP / ACROSS : 0;
  __device__ static constexpr int place(int side, int depth) { return depth * SIDE + depth / WIDTH * SKEW + side; }
  static constexpr int FLOATS = TILE_K * SIDE + TILE_K / WIDTH * SKEW;

  int side, depth;  // of its first vector in the tile
  int room;
  int64_t side_stride, depth_stride;
  const float* next;
  Vector<float, WIDTH> held[SIDE / SIDE_STEP][TILE_K / DEPTH_STEP];

  __device__ Operand(const Matrix<const float>& matrix, int batch, int length, int start, int first_depth)
      : side_stride(WIDTH > 1 && !ALONG_K ? 1 : matrix.row), depth_stride(WIDTH > 1 && ALONG_K ? 1 : matrix.col) {
    const int line = threadIdx.x / ACROSS, along = threadIdx.x % ACROSS * WIDTH;
    side = ALONG_K ? line : along;
    depth = ALONG_K ? along : line;
    room = length - start - side;
    next = matrix.of(batch) + (start + side) * side_stride + (first_depth + depth) * depth_stride;
  }

  // The tile that is `ahead` on, of which only the first `depths` lie inside the matrix. The rest become zeros.
  __device__ void fetch_cut(int ahead, int depths) {
#pragma unroll
    for (int i = 0; i < SIDE; i += SIDE_STEP)
#pragma unroll
      for (int j = 0; j < TILE_K; j += DEPTH_STEP) {
        const float* from = next + i * side_stride + (ahead + j) * depth_stride;
        held[i / SIDE_STEP][j / DEPTH_STEP] = load_or_zero<WIDTH>(from, i < room && depth + j < depths);
      }
  }

  // The next whole tile, if there is one. Rows beyond the matrix stay zeros.
  __device__ void fetch(bool exists) {
#pragma unroll
    for (int i = 0; i < SIDE; i += SIDE_STEP)
#pragma unroll
      for (int j = 0; j < TILE_K; j += DEPTH_STEP)
        reload(held[i / SIDE_STEP][j / DEPTH_STEP], next + i * side_stride + j * depth_stride, exists && i < room);
    next += TILE_K * depth_stride;
  }

  __device__ void publish(float* tile) const {
    float* first = tile + place(side, depth);
#pragma unroll
    for (int i = 0; i < SIDE; i += SIDE_STEP)
#pragma unroll
      for (int j = 0; j < TILE_K; j += DEPTH_STEP) {
        const Vector<float, WIDTH>& values = held[i / SIDE_STEP][j / DEPTH_STEP];
        if constexpr (ALONG_K)
          for (int e = 0; e < WIDTH; ++e) first[place(i, j + e)] = values.at[e];
        else
          store(first + place(i, j), values);
      }
  }
};

using Sums = float[THREAD_M][THREAD_N];

// A thread holds squares of 4 x 4, which lie as far apart as its warp's lanes reach.
__device__ __forceinline__ constexpr int row_of(int i) { return i / 4 * 4 * LANES_M + i % 4; }
__device__ __forceinline__ constexpr int col_of(int j) { return j / 4 * 4 * LANES_N + j % 4; }

// out = activation(alpha * sums + bias + beta * c). `c` may be `out`. It goes a row at a time, to need few registers:
// once a kernel needs all 255, ptxas no longer keeps the main loop's operands in different banks.
__device__ __forceinline__ void store_result(const Arguments& arguments, const Sums& sums, int batch, int top,
                                             int left) {
  const Matrix<Out>& out = arguments.out;
  const Matrix<const Bias>& bias = arguments.bias;
  const Matrix<const C>& c = arguments.c;
  const int64_t out_col = OUT_WIDTH > 1 ? 1 : out.col;
  const int64_t first = out.of(batch) - out.base + top * out.row + left * out_col;
  const C* addends = c.of(batch) + top * c.row + left * c.col;
  const int height = arguments.m - top, width = arguments.n - left;
  float biases[THREAD_N];
#pragma unroll
  for (int j = 0; j < THREAD_N; ++j)
    biases[j] = bias.base && col_of(j) < width ? float(bias.base[(left + col_of(j)) * bias.col]) : -0.0f;

#pragma unroll
  for (int i = 0; i < THREAD_M; ++i) {
    if (row_of(i) >= height) return;
    float values[THREAD_N];
#pragma unroll
    for (int j = 0; j < THREAD_N; ++j) {
      values[j] = arguments.alpha * sums[i][j] + biases[j];
      const C* addend = addends + row_of(i) * c.row + col_of(j) * c.col;
      if constexpr (HAS_C) values[j] += arguments.beta * float(load_or_zero<1>(addend, col_of(j) < width).at[0]);
    }
#pragma unroll
    for (int j = 0; j < THREAD_N; j += OUT_WIDTH) {
      Vector<Out, OUT_WIDTH> results, inputs;
#pragma unroll
      for (int e = 0; e < OUT_WIDTH; ++e) {
        inputs.at[e] = Out(saturate(values[j + e]));
        results.at[e] = Out(activate<ACTIVATION>(values[j + e]));
      }
      const int64_t offset = first + row_of(i) * out.row + col_of(j) * out_col;
      if (col_of(j) < width) store(out.base + offset, results);
      if (SAVES && col_of(j) < width) store(arguments.saved.base + offset, inputs);
    }
  }
}

__device__ __forceinline__ void store_partial(const Arguments& arguments, const Sums& sums, int slab, int top,
                                              int left) {
  const int64_t first_row = int64_t(slab) * (arguments.m - arguments.whole_rows) + top - arguments.whole_rows;
  float* first = arguments.partials + first_row * arguments.partials_pitch + left;
#pragma unroll
  for (int i = 0; i < THREAD_M; ++i)
#pragma unroll
    for (int j = 0; j < THREAD_N; j += 4) {
      Vector<float, 4> values;
      for (int e = 0; e < 4; ++e) values.at[e] = arguments.alpha * sums[i][j + e];
      if (top + row_of(i) < arguments.m && left + col_of(j) < arguments.n)
        store(first + row_of(i) * arguments.partials_pitch + col_of(j), values);
    }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void gemm_simt(const __grid_constant__ Arguments arguments) {
  using A = Operand<TILE_M, A_ALONG_K, A_WIDTH>;
  using B = Operand<TILE_N, B_ALONG_K, B_WIDTH>;
  constexpr int STAGE = A::FLOATS + B::FLOATS;
  __shared__ __align__(16) float stages[2 * STAGE];

  // The whole tiles start first, and the short slices fill the gaps that they leave.
  const int m = arguments.m, n = arguments.n, whole_rows = arguments.whole_rows;
  const int cols = ceil_div(n, TILE_N), whole_blocks = arguments.batch * ceil_div(whole_rows, TILE_M) * cols;
  const bool is_whole = blockIdx.x < whole_blocks;
  const unsigned index = is_whole ? blockIdx.x : blockIdx.x - whole_blocks;
  const int rows = ceil_div(is_whole ? whole_rows : m - whole_rows, TILE_M), slab = index / (rows * cols);
  const Tile tile = tile_at<BAND>(index % (rows * cols), rows, cols);
  const int top = (is_whole ? 0 : whole_rows) + tile.row * TILE_M, left = tile.col * TILE_N;
  const int batch = is_whole ? slab : slab / arguments.slices;
  const int first_depth = is_whole ? 0 : slab % arguments.slices * arguments.slice_depth;

  // Shared memory serves a warp's 16-byte loads in two cycles, not four, if its lanes read in pairs, 1 or 2 apart.
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int y = warp / WARPS_N * WARP_M + lane / 2 % LANES_M * 4;
  const int x = warp % WARPS_N * WARP_N + (lane / 2 / LANES_M * 2 + lane % 2) * 4;

  A of_a(arguments.a, batch, m, top, first_depth);
  B of_b(arguments.b, batch, n, left, first_depth);
  int stage = 0;  // where the one that is being read begins
  auto publish = [&] {
    stage = STAGE - stage;
    of_a.publish(stages + stage);
    of_b.publish(stages + stage + A::FLOATS);
    __syncthreads();  // this stage is whole, and nobody will read the other again before it is replaced
  };
  Vector<float, 4> from_a[2][THREAD_M / 4], from_b[2][THREAD_N / 4];
  auto read = [&](int step) {
    const float *a = stages + stage + y, *b = stages + stage + x + A::FLOATS;
    for (int i = 0; i < THREAD_M; i += 4) from_a[step % 2][i / 4] = load<4>(a + A::place(row_of(i), step));
    for (int j = 0; j < THREAD_N; j += 4) from_b[step % 2][j / 4] = load<4>(b + B::place(col_of(j), step));
  };

  // Prologue. The last tile along K comes first, since only it may be cut short.
  if constexpr (SM_90) wait_for_previous_kernel();
  if (arguments.verdicts && arguments.verdicts[(slab * rows + tile.row) * cols + tile.col]) return;
  const int depths = is_whole ? arguments.k : at_most(arguments.slice_depth, arguments.k - first_depth);
  int remaining = (depths - 1) / TILE_K;  // tiles
  of_a.fetch_cut(remaining * TILE_K, depths - remaining * TILE_K);
  of_b.fetch_cut(remaining * TILE_K, depths - remaining * TILE_K);
  publish();
  of_a.fetch(remaining > 0);
  of_b.fetch(remaining > 0);
  read(0);

  // Main loop. Loads are issued at its end, since the compiler would put off any that had their use in sight.
  Sums sums = {};
#pragma unroll 1
  do {
#pragma unroll
    for (int step = 0; step < TILE_K; ++step) {
      if (step == TILE_K - 1) publish();
      read((step + 1) % TILE_K);
      if (step == TILE_K - 1) {
        of_a.fetch(remaining > 1);
        of_b.fetch(remaining > 1);
      }
#pragma unroll
      for (int j = 0; j < THREAD_N; ++j)
#pragma unroll
        for (int turn = 0; turn < THREAD_M; ++turn) {
          const int i = j % 2 ? THREAD_M - 1 - turn : turn;  // back and forth, so each shares an operand with the last
          sums[i][j] += from_a[step % 2][i / 4].at[i % 4] * from_b[step % 2][j / 4].at[j % 4];
        }
    }
  } while (--remaining >= 0);

  // Epilogue.
  if (is_whole) store_result(arguments, sums, batch, top + y, left + x);
  else store_partial(arguments, sums, slab, top + y, left + x);
}
