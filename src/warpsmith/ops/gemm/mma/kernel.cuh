// The GEMM on mma.sync, for Turing, Ampere, Ada and sm_120. `layout.py` defines its types and constants.
//
// The loop is that of the last tensor-core lesson: copies run several steps of K ahead of the multiplications, and
// fragments one mma ahead, even across the barrier. Turing's copies pass through registers, which are then a stage of
// their own. Either operand may lie in either layout, since ldmatrix can transpose.
#pragma once

#include <warpsmith/activations.cuh>
#include <warpsmith/fragments.cuh>
#include <warpsmith/vector.cuh>

constexpr int WARPS_N = TILE_N / WARP_N, THREADS = TILE_M / WARP_M * WARPS_N * WARP;
constexpr int STEPS = TILE_K / 16;  // in a stage
static_assert(STEPS % 2 == 0 && (SM_80 || STAGES == 2));

// A batch of matrices. Matrix i lies at the sum over the axes of i / period % size * stride.
template <typename T>
struct Matrices {
  T* base;
  int64_t row, col;  // strides
  struct {
    unsigned period, size;
    int64_t stride;
  } axes[at_least(AXES, 1)];

  __device__ __forceinline__ int64_t offset(unsigned index) const {
    int64_t sum = 0;
    for (int i = 0; i < AXES; ++i) sum += index / axes[i].period % axes[i].size * axes[i].stride;
    return sum;
  }
};

// Those of a weight that was quantized: one for each column, or with a stride of 0, one for all.
struct ColumnScales {
  const float* base;
  int64_t stride;
  int count;

  __device__ __forceinline__ float at(int col) const { return base[at_most(col, count - 1) * stride]; }
};

struct Arguments {
  Matrices<const Element> a, b;  // both with K along their columns
  Matrices<const Bias> bias;
  Matrices<const Addend> c;
  Matrices<Result> out;  // one for each slice of each matmul
  Result* saved;         // laid out as `out` is
  ColumnScales scales;
  float alpha, beta;
  int m, n, k;
  int slices, slice_depth;
  int band, bands_of_rows;
};

// Brings the tiles of A or B, each SIDE x TILE_K, to shared memory one after another. Rows end on whole chunks.
template <int SIDE, bool ALONG_K>
struct Stream {
  using Tile = SwizzledTile<Element, ALONG_K ? SIDE : TILE_K, ALONG_K ? TILE_K : SIDE>;
  TileCopy<Tile, THREADS> copy;
  int pitch, room;
  const Element* next;

  __device__ __forceinline__ Stream(const Matrices<const Element>& x, int batch, int length, int start, int depth)
      : pitch(ALONG_K ? x.row : x.col),
        room(length - start),
        next(x.base + x.offset(batch) + start * x.row + depth * x.col + copy.offset(pitch)) {}

  // With `remaining` of K left, the rest arrives as zeros.
  __device__ __forceinline__ void start(Tile& tile, int remaining, int part, int parts) {
    copy.start(tile, next, pitch, ALONG_K ? Bounds{room, remaining} : Bounds{remaining, room}, part, parts);
    if (part == parts - 1) next += ALONG_K ? TILE_K : TILE_K * pitch;
    asm("" : "+l"(next));  // or the compiler would keep the corner, and add the thread's offset in every step
  }
};

using StreamA = Stream<TILE_M, A_ALONG_K>;
using StreamB = Stream<TILE_N, B_ALONG_K>;
using Accumulators = Sums[WARP_M / 16][WARP_N / 16];

struct Stage {
  StreamA::Tile a;
  StreamB::Tile b;
};

// 16 rows of a warp's accumulators. The padding puts the rows that half a warp writes at once in different banks.
using Strip = float[16][WARP_N + 8];
static_assert(at_least(STAGES * sizeof(Stage), THREADS / WARP * sizeof(Strip)) == SHARED_BYTES);

// Blocks go across a band of tiles before they move along it, so those that run together share both operands in L2.
__device__ __forceinline__ int2 tile_in_bands(int index, int across, int along, int band) {
  const int first = index / (band * along) * band, within = index % (band * along);
  const int width = at_most(across - first, band);
  return {first + within % width, within / width};
}

// Adds WIDTH neighbours of `from`, times `factor`, in loads of at most 16 bytes.
template <typename T>
__device__ __forceinline__ void add(float (&values)[WIDTH], const T* from, float factor) {
  constexpr int AT_ONCE = at_most(WIDTH, 16 / sizeof(T));
#pragma unroll
  for (int i = 0; i < WIDTH; i += AT_ONCE) {
    const Vector<T, AT_ONCE> part = load<AT_ONCE>(from + i);
    for (int j = 0; j < AT_ONCE; ++j) values[i + j] += factor * float(part.at[j]);
  }
}

// Each warp turns its accumulators through shared memory, so that a lane has WIDTH neighbours and a warp whole rows.
__device__ __forceinline__ void epilogue(const Arguments& args, Accumulators& acc, int slab, int top, int left) {
  Strip& strip = dynamic_shared<Strip>()[threadIdx.x / WARP];
  const Addend* c = args.c.base + args.c.offset(slab);
  const int64_t start = args.out.offset(slab);
#pragma unroll
  for (int i = 0; i < WARP_M / 16; ++i) {
    for (int j = 0; j < WARP_N / 16; ++j)
      for (int row = 0; row < 2; ++row)
        for (int e = 0; e < 4; e += 2)
          store<float, 2>(&strip[Sums::row_of(row)][16 * j + Sums::col_of(e)],
                          {acc[i][j].at(row, e), acc[i][j].at(row, e + 1)});
    __syncwarp();
#pragma unroll 4
    for (int done = 0; done < 16 * WARP_N; done += WARP * WIDTH) {
      const unsigned index = done + threadIdx.x % WARP * WIDTH;
      const int row = top + 16 * i + index / WARP_N, col = left + index % WARP_N;
      if (row >= args.m || col >= args.n) continue;
      auto in_row = [&](const auto& x) { return WIDTH > 1 ? col : col * x.col; };
      auto place = [&](const auto& x) { return row * x.row + in_row(x); };
      float values[WIDTH];
      for (float& one : values) one = -0.0f;  // which leaves the sign of a zero that is added to it
      add(values, &strip[index / WARP_N][index % WARP_N], args.alpha);
      if constexpr (HAS_SCALES)
        for (int e = 0; e < WIDTH; ++e) values[e] *= args.scales.at(col + e);
      if constexpr (HAS_BIAS) add(values, args.bias.base + in_row(args.bias), 1);
      if constexpr (HAS_C) add(values, c + place(args.c), args.beta);
      Vector<Result, WIDTH> results;
      if constexpr (SAVES) {
        for (int e = 0; e < WIDTH; ++e) results.at[e] = Result(saturate(values[e]));
        store(args.saved + start + place(args.out), results);
      }
      for (int e = 0; e < WIDTH; ++e) results.at[e] = Result(activate<Activation(ACTIVATION)>(values[e]));
      store(args.out.base + start + place(args.out), results);
    }
    __syncwarp();  // the strip has been read
  }
}

__global__ __launch_bounds__(THREADS) void gemm_mma(const __grid_constant__ Arguments args) {
  Stage* stages = dynamic_shared<Stage>();
  const int rows = ceil_div(args.m, TILE_M), cols = ceil_div(args.n, TILE_N);
  const int slab = blockIdx.x / (rows * cols), by_rows = args.bands_of_rows;
  const int2 tile = tile_in_bands(blockIdx.x % (rows * cols), by_rows ? rows : cols, by_rows ? cols : rows, args.band);
  const int top = (by_rows ? tile.x : tile.y) * TILE_M, left = (by_rows ? tile.y : tile.x) * TILE_N;
  const int warp = warp_index(), y = warp / WARPS_N * WARP_M, x = warp % WARPS_N * WARP_N;
  const int first_depth = slab % args.slices * args.slice_depth;
  const int depth = at_most(args.slice_depth, args.k - first_depth);

  // Past the end of K this copies zeros, so that every stage is one group, and the waits count right.
  StreamA of_a(args.a, slab / args.slices, args.m, top, first_depth);
  StreamB of_b(args.b, slab / args.slices, args.n, left, first_depth);
  int unfetched = depth;
  auto fetch = [&](Stage& stage, int part = 0, int parts = 1) {
    of_a.start(stage.a, unfetched, part, parts);
    of_b.start(stage.b, unfetched, part, parts);
    if (part < parts - 1) return;
    cp_async_commit();
    unfetched -= TILE_K;
  };
  auto await = [&](Stage& stage) {
    cp_async_wait<STAGES - 2>();
    of_a.copy.finish(stage.a);
    of_b.copy.finish(stage.b);
    if constexpr (!SM_80) fetch(stage);  // into the registers that have just been emptied
    __syncthreads();                     // this stage is whole, and the one before it has been read
  };
  Fragment from_a[2][WARP_M / 16], from_b[2][WARP_N / 16];
  auto read = [&](Stage& stage, int step) {
    for (int i = 0; i < WARP_M / 16; ++i)
      read_fragment<Operand::a, A_ALONG_K>(from_a[step % 2][i], stage.a, y, 16 * i, 16 * step);
    for (int j = 0; j < WARP_N / 16; ++j)
      read_fragment<Operand::b, B_ALONG_K>(from_b[step % 2][j], stage.b, x, 16 * j, 16 * step);
  };

  // Prologue: all the stages but one are in flight.
  Accumulators acc = {};
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stages[stage]);
  await(stages[0]);
  read(stages[0], 0);

  // Main loop. It is unrolled over the stages, so that the instructions hold their addresses as constants.
  auto multiply_stage = [&](Stage& spent, Stage& stage, Stage& next) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (step == STEPS - 1) await(next);
      read(step == STEPS - 1 ? next : stage, (step + 1) % STEPS);
      if (SM_80 && step < STEPS - 1) fetch(spent, step, STEPS - 1);
      multiply<Element>(acc, from_a[step % 2], from_b[step % 2]);
    }
  };
#pragma unroll 1
  for (int remaining = depth; remaining > 0;) {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) {
      multiply_stage(stages[(i + STAGES - 1) % STAGES], stages[i], stages[(i + 1) % STAGES]);
      remaining -= TILE_K;
      if (remaining <= 0) break;
    }
  }

  // Epilogue.
  cp_async_wait<0>();
  __syncthreads();  // the stages are free, to hold the strips
  epilogue(args, acc, slab, top + y, left + x);
}
