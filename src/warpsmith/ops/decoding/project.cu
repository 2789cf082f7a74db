// A few rows times up to three weights, with all that a decoder's layer does around the products:
//
//     out[i] = residual + activation(rms_norm(x) @ weight[i].T + bias[i])      or, gated,
//     out[0] = activation(rms_norm(x) @ weight[0].T + bias[0]) * (rms_norm(x) @ weight[1].T + bias[1])
//
// The weight is the tensor cores' A operand, so 8 rows of x fill an mma. A block has TILE_N rows of a weight and all of
// K, along which TEAMS of its warps take turns. So a small matrix still gives every SM a block, with no second pass.
// The norm's factor is one number a row, so it is applied after the product, and the sum of squares costs no pass either.
//
// Every block reads all of x, which for many rows and a narrow tile is more than it reads of the weight. From sm_90, a
// cluster can have a wider tile instead, and each of its blocks one of the SLICES of K.
#include <warpsmith/activations.cuh>
#include <warpsmith/cluster.cuh>

#include "formats.cuh"
using namespace warpsmith;

enum class Norm { none, times_gain, times_one_plus_gain };

template <Float16 T>
struct Matrix {
  const void* data;
  const float* scale;  // for each row, or null
  const T* bias;       // or null
  T* out;
  int64_t pitch;
  int first, n;  // its rows that are used
};

template <Float16 T>
struct Arguments {
  Matrix<T> matrices[3];
  const T *x, *gain, *residual;  // the last two may be null
  int x_pitch, m, k;
  float eps;
};

template <Float16 T, template <Float16> class Format, Norm NORM, Activation ACTIVATION, bool IS_GATED, int TILE_M,
          int TILE_N, int TEAMS, int STAGES, int STRIPS, int SLICES>
struct Projection {
  using Reader = Format<T>;
  using Tile = typename Reader::Tile;
  static constexpr int TEAM_WARPS = TILE_N / STRIP / STRIPS, THREADS = TEAMS * TEAM_WARPS * WARP;
  static constexpr int DEPTH = TEAMS * GROUP, PITCH = DEPTH + 8;  // the padding spreads x's rows over the banks
  static constexpr int OPERANDS = ceil_div(TILE_M, 8), OPERAND_ROWS = at_most(TILE_M, 8);
  static constexpr int COLS = IS_GATED ? TILE_N / 2 : TILE_N;  // of the result. The first half of a tile is the gate's
  static constexpr int ROWS_A_PASS = THREADS / COLS, PASSES = ceil_div(TILE_M, SLICES * ROWS_A_PASS);

  struct Stage {
    Tile weights[TEAMS][TILE_N / STRIP];
    T x[TILE_M + (NORM != Norm::none)][PITCH];  // and then the gain
  };

  // Each team's products, transposed. A row's sum of squares follows them, and its padding spreads the rows over the banks.
  struct Sums {
    float of[TEAMS][8 * OPERANDS][TILE_N + 4];

    // Into the first team's, so that less has to cross between the blocks of a cluster.
    __device__ __forceinline__ void add_teams(int rows) {
      constexpr int ACROSS = TILE_N / 4 + (NORM != Norm::none);
      for (int i = threadIdx.x; i < rows * ACROSS; i += THREADS) {
        Vector<float, 4> total = {};
        for (int team = 0; team < TEAMS; ++team) {
          const Vector<float, 4> part = load<4>(&of[team][i / ACROSS][i % ACROSS * 4]);
          for (int j = 0; j < 4; ++j) total.at[j] += part.at[j];
        }
        store(&of[0][i / ACROSS][i % ACROSS * 4], total);
      }
    }

    // Over all of K, in a fixed order.
    __device__ __forceinline__ float total(int row, int col) const {
      float sum = 0;
      if constexpr (SLICES > 1)
        for (int slice = 0; slice < SLICES; ++slice) sum += in_block(this, slice)->of[0][row][col];
      else
        for (int team = 0; team < TEAMS; ++team) sum += of[team][row][col];
      return sum;
    }
  };

  // What the epilogue needs of one row of a weight.
  struct Affine {
    float scale = 1, bias = 0;

    __device__ __forceinline__ void read(const Matrix<T>& matrix, int col) {
      if (col < matrix.n && matrix.scale) scale = matrix.scale[matrix.first + col];
      if (col < matrix.n && matrix.bias) bias = float(matrix.bias[matrix.first + col]);
    }
  };

  // The whole block copies `rows` rows of DEPTH from column `left`. Beyond the matrix it gets zeros.
  template <int ROWS>
  __device__ __forceinline__ static void fetch_rows(T (*to)[PITCH], const T* from, int pitch, int rows, int left, int k) {
    constexpr int CHUNKS = DEPTH / 8;
    constexpr int AT_ONCE = THREADS / CHUNKS;
    const int top = threadIdx.x / CHUNKS, col = threadIdx.x % CHUNKS * 8;
    const int below = left + col < k ? rows - top : 0;
    from += top * pitch + left + col;
#pragma unroll
    for (int down = 0; down < ROWS; down += AT_ONCE, from += AT_ONCE * pitch)
      if (ROWS >= AT_ONCE || top < ROWS) cp_async(&to[top + down][col], from, down < below);
  }

  __device__ __forceinline__ static void run(const Arguments<T>& given) {
    let_next_kernel_start();
    const int m = given.m, k = given.k, slice = SLICES > 1 ? blockIdx.y : 0;
    const int first_step = slice * ceil_div(k, DEPTH) / SLICES;
    const int steps = (slice + 1) * ceil_div(k, DEPTH) / SLICES - first_step;
    // After a shuffle, the compiler knows that the lanes agree, and keeps what follows from it in uniform registers.
    const unsigned lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const int team = warp / TEAM_WARPS, member = warp % TEAM_WARPS, first_strip = member * STRIPS;
    Stage* stages = dynamic_shared<Stage>();

    // The blocks of one matrix follow those of another.
    int which = 0, left = blockIdx.x * COLS;
    while (!IS_GATED && left >= given.matrices[which].n) left -= ceil_div(given.matrices[which++].n, COLS) * COLS;
    const Matrix<T>& matrix = given.matrices[which];
    Strip strips[STRIPS];
#pragma unroll
    for (int s = 0; s < STRIPS; ++s) {
      const int row = (first_strip + s) * STRIP;
      const Matrix<T>& own = given.matrices[which + row / COLS];
      strips[s] = Tile::locate(own.data, own.pitch, own.first + left + row % COLS, own.first + own.n);
    }

    auto fetch_constants = [&](int step, Stage& stage) {
      const int group = (first_step + step) * TEAMS;
      for (int s = 0; s < STRIPS; ++s) stage.weights[team][first_strip + s].fetch(strips[s], group + team, k);
      if constexpr (NORM != Norm::none) fetch_rows<1>(stage.x + TILE_M, given.gain, 0, 1, group * GROUP, k);
    };
    auto fetch_x = [&](int step, Stage& stage) {
      fetch_rows<TILE_M>(stage.x, given.x, given.x_pitch, m, (first_step + step) * DEPTH, k);
    };

    // Prologue: the weights are on their way before the kernel that makes x has ended.
    for (int step = 0; step < at_most(STAGES, steps); ++step) fetch_constants(step, stages[step]);
    const int col = threadIdx.x % COLS;  // of the results that this thread finishes
    auto row_of = [&](int pass) { return (pass * SLICES + slice) * ROWS_A_PASS + int(threadIdx.x) / COLS; };
    Affine affine, up_affine;
    affine.read(matrix, left + col);
    if constexpr (IS_GATED) up_affine.read(given.matrices[1], left + col);

    wait_for_previous_kernel();
    for (int step = 0; step < STAGES; ++step) {
      if (step < steps) fetch_x(step, stages[step]);
      cp_async_commit();  // an empty group too, so that the wait below counts right
    }
    T residuals[PASSES] = {};
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      if (const int row = row_of(pass); !IS_GATED && given.residual && row < m && left + col < matrix.n)
        residuals[pass] = given.residual[row * matrix.n + left + col];

    // Main loop. A team's warps share out the sums of squares.
    float products[STRIPS][OPERANDS][4] = {}, squares[ceil_div(OPERANDS, TEAM_WARPS)][4] = {};
    for (int step = 0, turn = 0; step < steps; ++step, turn = turn + 1 < STAGES ? turn + 1 : 0) {
      Stage& stage = stages[turn];
      cp_async_wait<STAGES - 1>();
      __syncthreads();  // the stage is whole
      Reader readers[STRIPS];
      for (int s = 0; s < STRIPS; ++s) readers[s].start(stage.weights[team][first_strip + s]);
#pragma unroll
      for (int along = 0; along < GROUP; along += 32) {
        uint32_t weights[STRIPS][2][4], gain[4], x[4];
        for (int s = 0; s < STRIPS; ++s) readers[s].weights(weights[s], along);
        if constexpr (NORM != Norm::none) Reader::inputs(gain, &stage.x[TILE_M][team * GROUP + along], 0, 1);
#pragma unroll
        for (int j = 0; j < OPERANDS; ++j) {
          Reader::inputs(x, &stage.x[8 * j][team * GROUP + along], PITCH, OPERAND_ROWS);
          if constexpr (NORM != Norm::none) {
            // The sums of squares are the diagonal of x @ x.T, and a B operand is also the top half of an A operand.
            if (j % TEAM_WARPS == member)
              for (int i = 0; i < 4; i += 2) mma<T>(squares[j / TEAM_WARPS], {x[i], 0, x[i + 1], 0}, x[i], x[i + 1]);
            for (int i = 0; i < 4; ++i) x[i] = fma_pairs<T>(x[i], gain[i], NORM == Norm::times_gain ? 0 : x[i]);
          }
          for (int i = 0; i < 2; ++i)
            for (int s = 0; s < STRIPS; ++s) mma<T>(products[s][j], weights[s][i], x[2 * i], x[2 * i + 1]);
        }
      }
      __syncthreads();  // the stage has been read
      if (step + STAGES < steps) {
        fetch_constants(step + STAGES, stage);
        fetch_x(step + STAGES, stage);
      }
      cp_async_commit();
    }

    // Epilogue: the sums take the place of the stages.
    Sums& sums = *dynamic_shared<Sums>();
#pragma unroll
    for (int j = 0; j < OPERANDS; ++j) {
      for (int s = 0; s < STRIPS; ++s)
        for (int i = 0; i < 2; ++i)
          store(&sums.of[team][8 * j + lane % 4 * 2 + i][(first_strip + s) * STRIP + lane / 4 * 2],
                Vector<float, 2>{products[s][j][i], products[s][j][i + 2]});
      const float* own = squares[j / TEAM_WARPS];
      if (NORM != Norm::none && j % TEAM_WARPS == member && lane % 4 == lane / 8)
        store(&sums.of[team][8 * j + lane / 4][TILE_N], Vector<float, 4>{lane / 4 % 2 ? own[1] : own[0]});
    }
    if constexpr (SLICES == 1 || TEAMS > 1) __syncthreads();
    if constexpr (SLICES > 1 && TEAMS > 1) sums.add_teams(m);
    if constexpr (SLICES > 1) cluster_sync();

    float results[PASSES];  // a store in between would hold up the next pass's loads
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = at_most(row_of(pass), m - 1);
      const float factor = NORM == Norm::none ? 1 : rsqrtf(sums.total(row, TILE_N) / k + given.eps);
      results[pass] = activate<ACTIVATION>(sums.total(row, col) * factor * affine.scale + affine.bias);
      if constexpr (IS_GATED) results[pass] *= sums.total(row, COLS + col) * factor * up_affine.scale + up_affine.bias;
    }
    if constexpr (SLICES > 1) cluster_arrive();
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      if (const int row = row_of(pass); row < m && left + col < matrix.n)
        matrix.out[row * matrix.n + left + col] = T(results[pass] + float(residuals[pass]));
    if constexpr (SLICES > 1) cluster_wait();  // no block may end while another reads its sums
  }
};

template <Float16 T, typename Kind>
__global__ __launch_bounds__(Kind::THREADS, 1) void project(const __grid_constant__ Arguments<T> given) {
  Kind::run(given);
}
