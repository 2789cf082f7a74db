// x @ weight.T for a 4-bit weight on Hopper: one thread loads by TMA, and four warpgroups decode and multiply.
//
// wgmma takes the decoded weights from registers, 64 rows for each warpgroup, and x from shared memory. A warpgroup
// waits for its own products before it decodes more, and the other three keep the tensor cores busy meanwhile.
// If the tile has fewer than 256 rows of the weight, the warpgroups form TEAMS, which take turns along K.
#include <warpsmith/ring.cuh>

#include "output.cuh"
#include "wgmma_from_registers.cuh"
using namespace warpsmith;

constexpr int TILE_M = 64;   // tune: 8, 16, 32, 64, 128
constexpr int TILE_N = 256;  // tune: 64, 128, 256
constexpr int STAGES = 4;    // tune: 3, 4, 5, 6, 8, 12, 16
constexpr int TEAMS = 256 / TILE_N, TEAM_WARPS = TILE_N / 16;
constexpr int CONSUMERS = 512, THREADS = 128 + CONSUMERS;
constexpr int STAGE_BYTES = TILE_M * 256 + ceil_div(TILE_N * 67, 1024) * 1024;
static_assert(STAGES % TEAMS == 0, "a stage must always go to the same team");
static_assert(TEAMS * TILE_M * (TILE_N + 4) * 4 <= STAGES * STAGE_BYTES, "the sums must fit in the stages");

constexpr Launch launch(int m, int n, int slices) {
  const int blocks = slices * ceil_div(m, TILE_M) * ceil_div(n, TILE_N);
  return {.grid = {blocks}, .block = {THREADS}, .shared = STAGES * STAGE_BYTES + 1024};
}

template <Float16 T>
struct alignas(1024) Stage {
  T x[2][TILE_M][64];  // a box is at most 128 bytes wide
  WeightTile weights[TILE_N / STRIP];
};

// As `bulk_load`, for a number of tiles that is known only at run time.
__device__ __forceinline__ void load_tiles(WeightTile* to, const WeightTile* from, int count, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(count * int(sizeof(WeightTile))), "r"(shared_address(&done))
               : "memory");
}

__device__ __forceinline__ void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory"); }

// The weight is `groups` x `strips` tiles. A slice of K is `slice_groups` long.
template <Float16 T, typename Out, Activation ACTIVATION>
__global__ __launch_bounds__(THREADS, 1) void gemm_int4(const __grid_constant__ TensorMap<T, TILE_M, 64> x_map,
                                                        const int* weight, const T* bias, Out* out, int m, int n,
                                                        int pitch, int groups, int strips, int slice_groups,
                                                        float alpha) {
  static_assert(sizeof(Stage<T>) == STAGE_BYTES);
  auto& ring = *dynamic_shared<Ring<Stage<T>, STAGES>>();
  const Work<TILE_M, TILE_N> work(m, n);
  const int first = work.slice * slice_groups, steps = at_most(slice_groups, groups - first);
  const int tiles = at_most(strips - work.left / STRIP, TILE_N / STRIP);
  if (threadIdx.x == 0) ring.init(TEAM_WARPS);
  __syncthreads();  // the barriers are ready
  wait_for_previous_kernel();

  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {  // the producer
    shrink_registers<32>();
    if (!is_elected()) return;
    const WeightTile* from = reinterpret_cast<const WeightTile*>(weight) + int64_t(first) * strips + work.left / STRIP;
    for (unsigned step = 0; step < steps; ++step, from += strips) {
      Stage<T>& stage = ring[step];
      Barrier& full = ring.full(step);
      ring.empty(step).wait(step / STAGES - 1);
      full.expect(sizeof(stage.x) + tiles * sizeof(WeightTile));
      load_tiles(stage.weights, from, tiles, full);
      for (int i = 0; i < 2; ++i) tma_load(stage.x[i][0], x_map, work.top, (first + step) * GROUP + 64 * i, full);
    }
  } else {  // the consumers
    grow_registers<112>();
    const int team = (warpgroup - 1) / (4 / TEAMS), strip = (threadIdx.x / WARP - 4) % TEAM_WARPS;
    const int tile = at_most(strip, tiles - 1);  // a warp beyond the weight's edge must still take part in wgmma

    // Main loop.
    float acc[TILE_M / 2] = {};
    for (unsigned step = team; step < steps; step += TEAMS) {
      Stage<T>& stage = ring.await(step);
      Decoder<T> decoder;
      decoder.read(stage.weights[tile]);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        uint32_t weights[4][4];
        for (int i = 0; i < 4; ++i) decoder.decode(weights[i], 64 * box + 16 * i);
        wgmma_fence();
        for (int i = 0; i < 4; ++i) wgmma_from_registers<T>(acc, weights[i], describe(&stage.x[box][0][16 * i]));
        wgmma_commit();
        if (box == 1 || TILE_M > 64) wgmma_finish(acc);  // a long accumulator leaves registers for one box's weights
      }
      fence_for_tma();  // it refills the weights through another proxy than they were read by
      __syncwarp();     // and one lane arrives for all
      ring.release(step);
    }

    // Epilogue.
    auto& partial = *dynamic_shared<PartialSums<TILE_M, TILE_N, TEAMS>>();
    sync_consumers();  // the sums take the place of the stages
    partial.put(acc, team, strip);
    sync_consumers();
    partial.template write<CONSUMERS, ACTIVATION>(out, bias, work, m, n, pitch, alpha);
  }
}
