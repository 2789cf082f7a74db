// The Hopper GEMM: persistent, warp-specialised, and in clusters that share their loads.
//
// One block stays on each SM and walks its part of the work. The producer, `produce`, keeps a ring of shared-memory
// stages full by TMA, and runs ahead into the next tile while this one is stored. Consumer warpgroups, `consume`, drain
// the ring with asynchronous wgmma. There are four ways to arrange them:
//
// - single: one warpgroup, for small tiles.
// - cooperative: two, each with half the rows of a large tile, which has the least traffic from L2. They can keep a
//   rounded tile in registers, and store it while they multiply the next: see KEPT in direct.cuh.
// - triple: three, with 64 rows each, for tiles that have a side of 192.
// - pingpong: two that take tiles in turn, so one's whole epilogue runs while the other has the tensor cores.
//
// wgmma's M is always 64, while its N is any multiple of 8, so a tile can be cut to make a whole number of waves.
// Usually A is the M operand and B the N operand. With SWAP (swap-AB) they change places, and the tile is computed
// transposed. source.py writes the constants that this file is compiled with, and the wgmma for their N.
#include "direct.cuh"
#include "join.cuh"
#include "operand.cuh"
#include "promoted.cuh"

using Epilogue = EPILOGUE;
using Scaling = SCALING;

constexpr bool PINGPONG = CONSUMERS == Consumers::pingpong;
constexpr int GROUPS = CONSUMERS == Consumers::single ? 1 : CONSUMERS == Consumers::triple ? 3 : 2;
// Where a cluster splits K, no block finishes the rows of two neighbouring warpgroups. So they share their staging
// buffers, which often leaves room for another stage.
constexpr int STAGING_SHARERS = JOIN == Join::cluster ? 2 : 1;
constexpr int MMA_K = 32 / sizeof(Element);

struct Arguments {
  Operands<M_SOURCES, false> m;
  Operands<N_SOURCES, N_STACKED> n;
  SCHEDULE schedule;
  int step_bytes;  // less than a stage if A has fewer rows than a tile: the rest is never written, and never stored
  float alpha;
  Workspace workspace;
  Scaling scaling;
  Epilogue epilogue;
};

struct Stage {
  OperandTile<MMA_M, M_ALONG_K> m;
  OperandTile<MMA_N, N_ALONG_K> n;
};

struct Shared {
  Subtile<Epilogue::Staged> staging[ceil_div(GROUPS, STAGING_SHARERS)][BUFFERS];
  Stage stages[STAGES];
  Barrier full[STAGES];   // completes when a stage's bytes have landed
  Barrier empty[STAGES];  // completes when every block that shares loads with this one has read its own stage
  Barrier turns[2];       // for pingpong: barrier i completes when consumer i may begin its next tile
  Barrier joins[GROUPS];  // when a cluster splits K: completes when the other blocks' sums are in the inbox
  alignas(8) float scales[STAGES][STAGED_SCALES ? MMA_M + MMA_N : 1];

  __device__ __forceinline__ float4* inbox() { return reinterpret_cast<float4*>(this + 1); }
};

// The compiler must have the value here, and cannot compute anything from the result any earlier.
__device__ __forceinline__ int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ void clear(Accumulators& sums) {
#pragma unroll
  for (int i = 0; i < PARTS * MMA_N / 2; ++i) sums[i / (MMA_N / 2)][i % (MMA_N / 2)] = 0;
}

// A place in the ring. Each lap flips the barriers' phase.
struct Cursor {
  unsigned slot = 0, lap = 0;

  __device__ __forceinline__ void next() {
    if (++slot == STAGES) slot = 0, ++lap;
  }

  __device__ __forceinline__ void skip(unsigned steps) {
    lap += (slot + steps) / STAGES;
    slot = (slot + steps) % STAGES;
  }
};

// The blocks of a cluster that need the same tiles of an operand. They take turns, a step each, to load it for all.
// So the tile need not divide among them, and the same code serves every shape of cluster.
struct Sharers {
  int count, turn;  // it is this block's turn at 0
  uint16_t blocks;  // 0 if this one is alone

  // Their ranks are `stride` apart, and this block is at `index` among them.
  __device__ __forceinline__ Sharers(int count, int index, int stride) : count(count), turn(index), blocks(0) {
#pragma unroll 1
    for (int i = 0; i < count && count > 1; ++i) blocks |= 1 << cluster_rank() + (i - index) * stride;
  }

  __device__ __forceinline__ bool take_turn() {
    const bool is_mine = turn == 0;
    turn = (is_mine ? count : turn) - 1;
    return is_mine;
  }
};

__device__ __forceinline__ void produce(const Arguments& arguments, auto& schedule, Work work, Shared& shared) {
  const dim3 blocks = blocks_of_cluster(), block = block_in_cluster();
  Sharers of_m(blocks.y, block.y, blocks.x), of_n(blocks.x, block.x, 1);
  Cursor cursor;
  wait_for_previous_kernel();
  for (int round = 1; work.steps; work = schedule.find(round++)) {
    const int source =
        M_SOURCES > N_SOURCES ? arguments.m.source_of(work.m.start) : arguments.n.source_of(work.n.start);
#pragma unroll 1
    for (int step = work.first_step; step < work.first_step + work.steps; ++step, cursor.next()) {
      Stage& stage = shared.stages[cursor.slot];
      Barrier& full = shared.full[cursor.slot];
      shared.empty[cursor.slot].wait(cursor.lap - 1);
      full.expect(arguments.step_bytes);
      const auto [batch, k] = schedule.corner(work, step);
      if (of_m.take_turn()) arguments.m.load(stage.m, source, batch, work.m.start, k, full, of_m.blocks);
      if (of_n.take_turn()) arguments.n.load(stage.n, source, batch, work.n.start, k, full, of_n.blocks);
    }
  }
  // The barriers must outlive the other blocks' arrivals.
#pragma unroll 1
  for (int i = 0; i < STAGES && blocks_sharing_loads() > 1; ++i, cursor.next())
    shared.empty[cursor.slot].wait(cursor.lap - 1);
}

// A second producer, which is a whole warp: see scales.cuh.
__device__ __forceinline__ void produce_scales(const auto& scaling, auto& schedule, Work work, Shared& shared) {
  if constexpr (STAGED_SCALES) {
    Cursor cursor;
    wait_for_previous_kernel();
    for (int round = 1; work.steps; work = schedule.find(round++)) {
#pragma unroll 1
      for (int step = work.first_step; step < work.first_step + work.steps; ++step, cursor.next()) {
        shared.empty[cursor.slot].wait(cursor.lap - 1);
        scaling.stage(shared.scales[cursor.slot], work, step, shared.full[cursor.slot]);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
}

// The main loop. While each step is in flight it calls `meanwhile`, with the number that are still to be issued.
// With KEPT, the sums are not cleared: the first wgmma overwrites them.
__device__ __forceinline__ void multiply(const Unscaled&, auto& sums, Shared& shared, Cursor& cursor, const Work& work,
                                         int first_row, auto release_previous, auto meanwhile, auto on_issued) {
  int steps_left = work.steps;
#pragma unroll 1
  do {  // a path around the loop would make ptxas serialise every wgmma in it
    const Stage& stage = shared.stages[cursor.slot];
    const bool is_first = steps_left == work.steps;
    shared.full[cursor.slot].wait(cursor.lap);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < TILE_K; k += MMA_K)
#pragma unroll
      for (int part = 0; part < sizeof(sums) / sizeof(sums[0]); ++part) {
        const bool accumulates = !KEPT || k > 0 || !is_first;
        wgmma(sums[part], stage.m.describe(first_row + 64 * part, k), stage.n.describe(0, k), accumulates);
      }
    wgmma_commit();
    // One step stays in flight, so the tensor cores never idle. The one before it has read its stage.
    wgmma_wait<1>();
    if (!is_first) release_previous();
    cursor.next();
    meanwhile(--steps_left);
  } while (steps_left);
  on_issued();
  for (auto& part : sums) wgmma_finish(part);
  release_previous();
}

__device__ __forceinline__ void consume(const Arguments& arguments, Shared& shared, int group) {
  static_assert(!KEPT || (JOIN == Join::none && !PINGPONG && !GROUPED));
  auto&& schedule = arguments.schedule.walk();
  const int first_row = PINGPONG ? 0 : group * 64 * PARTS;
  const int lane = threadIdx.x % WARP, plane = blocks_sharing_loads();
  Cursor cursor;
  const auto release_previous = [&] {  // a lane for each block
    Barrier& empty = shared.empty[(cursor.slot ? cursor.slot : STAGES) - 1];
    if (lane < plane) empty.arrive_in_block(JOIN == Join::cluster ? blockIdx.z * plane + lane : lane);
  };
  Outlet<Epilogue::Staged> outlet{{shared.staging[group / STAGING_SHARERS], group}};
  Accumulators sums = {};

  wait_for_previous_kernel();
  Work next = KEPT ? schedule.find(0) : Work{};
  for (int round = 0;; ++round) {
    // Prologue.
    const Work work = KEPT ? next : schedule.find(round);
    if (!work.steps) break;
    if (PINGPONG && round % 2 != group) {
      cursor.skip(work.steps);
      continue;
    }
    const Box box = box_of(schedule, work, first_row);
    if (GROUPED && !PINGPONG && !box.rows) {  // the group has ended, so the other warpgroup gets the tensor cores
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step) {
        shared.full[cursor.slot].wait(cursor.lap);
        __syncwarp();  // or a slow lane could miss a whole lap of the ring
        cursor.next();
        release_previous();
      }
      continue;
    }
    arguments.epilogue.prefetch(box);
    if (!KEPT) clear(sums);
    // Waiting on the ring any earlier could mistake an older lap's phase for this one's.
    if (PINGPONG) shared.turns[group].wait(round / 2 - 1 + group);

    // Main loop. With KEPT it hides what would lie between two tiles: it sends a subtile of the last in each step, or
    // more if the steps would run out, and it finds the next.
    const auto meanwhile = [&](int steps_left) {
      if (!KEPT) return;
      if (outlet.waiting) outlet.drain(at_most(outlet.waiting - 1, steps_left));
      if (steps_left == work.steps - 1) next = schedule.find(pinned(round + 1));
    };
    const auto multiply_into = [&](auto& parts) {
      multiply(arguments.scaling, parts, shared, cursor, work, first_row, release_previous, meanwhile, [&] {
        if (PINGPONG && lane == 0) shared.turns[1 - group].arrive();
      });
    };
    if constexpr (GROUPED && PARTS > 1) {  // where a group ends in the first 64 rows, the others need no product
      if (box.rows <= 64 && box.corner.row == work.m.start + first_row)
        multiply_into(reinterpret_cast<float(&)[1][MMA_N / 2]>(sums));
      else multiply_into(sums);
    } else {
      multiply_into(sums);
    }

    // Epilogue.
    if (JOIN == Join::cluster && !join_cluster(sums, group, shared.inbox(), shared.joins[group])) return;
    if (JOIN == Join::stream && !arguments.workspace.join(sums, work, schedule.steps)) continue;
    store_tile(sums, arguments.alpha, arguments.epilogue, box, work.m.start + first_row, work.n.start, outlet);
    if (JOIN == Join::cluster) return;
  }
  outlet.drain(0);
  tma_store_wait<0>();  // shared memory must outlive any stores that read it
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void gemm_hopper(const __grid_constant__ Arguments arguments) {
  // The shuffle makes the compiler keep the address, which it would otherwise work out again in every step.
  const uint32_t address = __shfl_sync(ALL_LANES, shared_address(dynamic_shared<Shared>()), 0);
  Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(address));
  const int group = warpgroup_index(), plane = blocks_sharing_loads();

  // All meet once the barriers are ready in every block that this one will signal. Their own fence has released them.
  const bool is_cluster = plane > 1 || JOIN == Join::cluster;
  const auto meet = [&] {
    if (is_cluster) cluster_wait();
    else asm volatile("barrier.sync 0;" ::: "memory");
  };
  if (group == GROUPS) {
    // Everything waits for the first load, so the producer finds its tile while the consumers make the barriers.
    if (is_elected(4 * GROUPS)) arguments.m.prefetch_maps(), arguments.n.prefetch_maps();
    if (is_cluster) cluster_arrive_relaxed();
    if (GROUPED) wait_for_previous_kernel();  // which may have written the groups' sizes
    auto&& schedule = arguments.schedule.walk();
    const Work first = schedule.find(0);
    pinned(first.m.start), pinned(first.n.start);
    meet();
    if (GROUPS > 1) shrink_registers<GROUPS == 3 ? 32 : GROUPED ? 40 : 24>();
    // The shuffle shows the compiler that whole warps branch, so both producers can use the uniform registers.
    if (STAGED_SCALES && __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) == 4 * GROUPS + 1)
      produce_scales(arguments.scaling, schedule, first, shared);
    else if (is_elected(4 * GROUPS)) produce(arguments, schedule, first, shared);
  } else {
    if (is_elected(1))
      for (Barrier& full : shared.full) full.init(STAGED_SCALES ? 1 + WARP : 1);
    if (is_elected(2))
      for (Barrier& empty : shared.empty) empty.init(plane * 4 * (PINGPONG ? 1 : GROUPS));
    if (PINGPONG && is_elected(3))
      for (Barrier& turn : shared.turns) turn.init(4);
    if (JOIN == Join::cluster && is_elected(3))
      for (Barrier& join : shared.joins) join.init(1);
    if (is_cluster) cluster_arrive_relaxed();
    meet();
    if (GROUPS > 1) grow_registers<GROUPS == 3 ? 160 : GROUPED ? 232 : 240>();
    consume(arguments, shared, group);
  }
}
