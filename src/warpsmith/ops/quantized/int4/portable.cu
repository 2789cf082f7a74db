// x @ weight.T for a 4-bit weight and few rows of x: mma.sync behind a pipeline of cp.async.
//
// Reading the weight is nearly all the cost, so every SM must keep tens of KiB of it in flight. A narrow tile gives
// each SM a block with no second kernel to add up slices of K. Its warps then form TEAMS, which take turns along K.
#include "output.cuh"
using namespace warpsmith;

constexpr int TILE_M = 16;  // tune: 8, 16, 32, 64
constexpr int TILE_N = 64;  // tune: 16, 32, 64, 128
constexpr int TEAMS = 2;    // tune: 1, 2, 4, 8
constexpr int STAGES = 4;   // tune: 2, 3, 4, 5, 6, 8
constexpr int STRIPS = at_most(TILE_N / 16, 2);  // for each warp, so that one ldmatrix of x serves both
constexpr int TEAM_WARPS = TILE_N / 16 / STRIPS, THREADS = TEAMS * TEAM_WARPS * 32;
constexpr int STAGE_BYTES = TILE_M * (TEAMS * 256 + 16) + TEAMS * TILE_N * 67;
constexpr int SUMS_BYTES = TEAMS * TILE_M * (TILE_N + 4) * 4;
static_assert(THREADS <= 512, "a block has at most 16 warps");

constexpr Launch launch(int m, int n, int slices) {
  const int blocks = slices * ceil_div(m, TILE_M) * ceil_div(n, TILE_N);
  return {.grid = {blocks}, .block = {THREADS}, .shared = at_least(STAGES * STAGE_BYTES, SUMS_BYTES)};
}

template <Float16 T>
struct Stage {
  T x[TILE_M][TEAMS * GROUP + 8];  // padded for ldmatrix. A swizzle would cost instructions, which decoding needs
  WeightTile weights[TEAMS][TILE_N / STRIP];
};

// The rows of `x` are `depth` long, and end in zeros. The weight is `groups` x `strips` tiles.
// A slice of K is `slice_groups` long, which is a multiple of TEAMS.
template <Float16 T, typename Out, Activation ACTIVATION>
__global__ __launch_bounds__(THREADS, 1) void gemm_int4(const T* x, const int* weight, const T* bias, Out* out,
                                                        int m, int n, int depth, int pitch, int groups, int strips,
                                                        int slice_groups, float alpha) {
  static_assert(sizeof(Stage<T>) == STAGE_BYTES);
  Stage<T>* stages = dynamic_shared<Stage<T>>();
  const Work<TILE_M, TILE_N> work(m, n);
  const int first = work.slice * slice_groups, steps = ceil_div(at_most(slice_groups, groups - first), TEAMS);
  const int team = threadIdx.x / WARP / TEAM_WARPS, strip = threadIdx.x / WARP % TEAM_WARPS * STRIPS;
  const int lane = threadIdx.x % WARP;

  // A warp's tiles for one group are contiguous, and it copies them itself. Beyond the weight it gets zeros.
  constexpr int TILE_CHUNKS = sizeof(WeightTile) / sizeof(uint4), CHUNKS = STRIPS * TILE_CHUNKS;
  const int own = work.left / STRIP + strip, chunks = at_most(strips - own, STRIPS) * TILE_CHUNKS;
  const uint4* source = reinterpret_cast<const uint4*>(weight) + int64_t(own) * TILE_CHUNKS + lane;
  auto fetch_weights = [&](int group, Stage<T>& stage) {
    const uint4* from = source + int64_t(group) * (strips * TILE_CHUNKS);
    uint4* to = reinterpret_cast<uint4*>(&stage.weights[team][strip]) + lane;
    const int inside = group < groups ? chunks - lane : 0;
#pragma unroll
    for (int i = 0; i < CHUNKS; i += WARP)
      if (i + WARP <= CHUNKS || i + lane < CHUNKS) cp_async(to + i, from + i, i < inside);
  };

  // The whole block copies x, a few rows in each pass.
  constexpr int ROW_CHUNKS = TEAMS * GROUP / 8, ROWS_A_PASS = THREADS / ROW_CHUNKS;
  const int row = threadIdx.x / ROW_CHUNKS, col = threadIdx.x % ROW_CHUNKS * 8;
  auto fetch_x = [&](int k, Stage<T>& stage) {
    const T* from = x + int64_t(work.top + row) * depth + k + col;
    const int inside = k + col < depth ? m - work.top - row : 0;
#pragma unroll
    for (int down = 0; down < TILE_M; down += ROWS_A_PASS)
      cp_async(&stage.x[row + down][col], from + down * depth, down < inside);
  };

  auto fetch = [&](int step, Stage<T>& stage) {
    if (const int group = first + step * TEAMS; step < steps) {
      fetch_weights(group + team, stage);
      fetch_x(group * GROUP, stage);
    }
    cp_async_commit();  // an empty group too, so that the wait below counts right
  };

  // Prologue.
  wait_for_previous_kernel();
  for (int step = 0; step < STAGES - 1; ++step) fetch(step, stages[step]);

  // Main loop.
  float acc[STRIPS][TILE_M / 8][4] = {};
  for (unsigned step = 0; step < steps; ++step) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();  // this step's stage is whole, and the last step's has been read
    fetch(step + STAGES - 1, stages[(step + STAGES - 1) % STAGES]);
    Stage<T>& stage = stages[step % STAGES];
    Decoder<T> decoders[STRIPS];
    for (int s = 0; s < STRIPS; ++s) decoders[s].read(stage.weights[team][strip + s]);
#pragma unroll
    for (int k = 0; k < GROUP; k += 32) {
      uint32_t weights[2][STRIPS][4], inputs[4];
      for (int s = 0; s < STRIPS; ++s) decoders[s].decode(weights[0][s], k);
      for (int s = 0; s < STRIPS; ++s) decoders[s].decode(weights[1][s], k + 16);
#pragma unroll
      for (int j = 0; j < TILE_M / 8; ++j) {
        ldmatrix(inputs, &stage.x[8 * j + lane % 8][team * GROUP + k + lane / 8 * 8]);
        for (int s = 0; s < STRIPS; ++s) mma<T>(acc[s][j], weights[0][s], inputs[0], inputs[1]);
        for (int s = 0; s < STRIPS; ++s) mma<T>(acc[s][j], weights[1][s], inputs[2], inputs[3]);
      }
    }
  }

  // Epilogue.
  auto& partial = *dynamic_shared<PartialSums<TILE_M, TILE_N, TEAMS>>();
  __syncthreads();  // the sums take the place of the stages
#pragma unroll
  for (int s = 0; s < STRIPS; ++s) partial.put(acc[s][0], team, strip + s);
  __syncthreads();
  partial.template write<THREADS, ACTIVATION>(out, bias, work, m, n, pitch, alpha);
}
