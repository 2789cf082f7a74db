// The implicit GEMM on Hopper: the dense GEMM's pipeline, with TMA doing the gather.
//
// The output is cut into patches of PIXELS, each a box of images x rows x columns. At stride 1, what a patch reads
// through one tap is the same box of the input, moved. TMA copies that box as the rows of a wgmma operand, and fills
// what lies outside the image with zeros, which is the padding. No thread computes an address or a mask.
//
// A box for each tap fetches each input nine times for a 3 x 3 filter, and with few filters that binds the kernel. So
// with HALO, a patch is 8 columns wide and is loaded once, with its border. wgmma takes its operand in groups of 8 rows
// at any pitch, and both it and TMA swizzle by address, so each tap is only another start within that one box.
//
// At stride 2, a tap reads every other pixel: a box of one of the image's four phases. They differ only in where they
// start, so each tensor map has a leading dimension that moves its origin by whole pixels.
//
// Filters are wgmma's M and pixels its N, which can be cut to fit the image. Two consumer warpgroups take tiles in
// turn, or if COOPERATIVE, each takes half of a tile's filters. layout.py writes the constants for this file.
#include <warpsmith/activations.cuh>
#include <warpsmith/cluster.cuh>
#include <warpsmith/tma.cuh>
#include <warpsmith/vector.cuh>

constexpr int LINE = 128, RUN = LINE / sizeof(Element);  // the channels or filters of a pixel that move at a time
constexpr int PARTS = FILTERS / (COOPERATIVE ? 128 : 64);    // a consumer's filters, in 64s
constexpr int MOST_STAGES = WARP / 2;                        // one warp sets up a barrier for every stage of both rings
constexpr int BARRIER_BYTES = 1024;
constexpr auto ACTIVATION = Activation(ACTIVATION_INDEX);

struct alignas(64) Map {
  uint64_t opaque[16];
};

// Along rows or along columns: tap t of output i reads input i * stride + t * step + start.
struct Window {
  int taps, step, start;
};

// The stages of one operand.
struct Queue {
  int stages, pitch;
  int bytes;  // that one load brings
};

struct Arguments {
  Map x, weight, out;  // origins x N x H x W x C, taps x filters x C, and origins x N x P x Q x filters
  const Element* bias;
  int64_t bias_stride;
  Queue inputs, weights;
  Window down, across;
  int strided;      // 1 at stride 2, and else 0
  int phase_pitch;  // pixels from the origin of the even rows' phases to that of the odd rows'
  int out_origin;
  int box_images, box_rows, box_cols, row_bytes;  // a patch, and a row of its box with the halo
  int tiles, filter_tiles, patches_across, patches_down;
  int runs, filters;
};

struct Barriers {
  Barrier full, empty;
};

// One side's place in a ring of stages. Each lap flips the barriers' phase.
struct Ring {
  Queue queue;
  Barriers* barriers;
  uint32_t first_stage;
  unsigned slot = 0, lap = 0;

  __device__ __forceinline__ uint32_t stage() const { return first_stage + slot * queue.pitch; }
  __device__ __forceinline__ Barrier& full() const { return barriers[slot].full; }

  __device__ __forceinline__ void next() {
    if (++slot == queue.stages) slot = 0, ++lap;
  }

  __device__ __forceinline__ void skip(unsigned steps) {
    lap += (slot + steps) / queue.stages;
    slot = (slot + steps) % queue.stages;
  }

  // For the producer: waits until the last lap's readers have left.
  __device__ __forceinline__ void claim() const {
    barriers[slot].empty.wait(lap - 1);
    full().expect(queue.bytes);
  }

  // For a consumer: this warp will read that stage no more. A slot below zero is none.
  __device__ __forceinline__ void release(int done) const {
    if (threadIdx.x % WARP == 0 && done >= 0) barriers[done].empty.arrive();
  }
};

struct Tile {
  int filter, image, row, col;

  __device__ __forceinline__ Tile(const Arguments& arguments, unsigned index) {
    const unsigned patch = index / arguments.filter_tiles, line = patch / arguments.patches_across;
    filter = index % arguments.filter_tiles * FILTERS;
    col = patch % arguments.patches_across * arguments.box_cols;
    row = line % arguments.patches_down * arguments.box_rows;
    image = line / arguments.patches_down * arguments.box_images;
  }
};

// Without a halo, the runs of channels are the inner loop, so that neighbouring loads read neighbouring memory.
__device__ __forceinline__ void load_inputs(const Arguments& arguments, Ring ring) {
  const Window &down = arguments.down, &across = arguments.across;
  const int strided = arguments.strided;
  for (int index = blockIdx.x; index < arguments.tiles; index += gridDim.x) {
    const Tile tile(arguments, index);
    for (int tap_row = 0; tap_row < (HALO ? 1 : down.taps); ++tap_row)
      for (int tap_col = 0; tap_col < (HALO ? 1 : across.taps); ++tap_col) {
        const int below = tap_row * down.step + down.start, beside = tap_col * across.step + across.start;
        const int origin = (below & strided) * arguments.phase_pitch + (beside & strided);
#pragma unroll 1
        for (int run = 0; run < arguments.runs; ++run, ring.next()) {
          ring.claim();
          asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                       " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(ring.stage()), "l"(&arguments.x),
                       "r"(shared_address(&ring.full())), "r"(run * RUN), "r"(tile.col + (beside >> strided)),
                       "r"(tile.row + (below >> strided)), "r"(tile.image), "r"(origin)
                       : "memory");
        }
      }
  }
}

__device__ __forceinline__ void load_weights(const Arguments& arguments, Ring ring) {
  const int taps = arguments.down.taps * arguments.across.taps, runs = arguments.runs;
  for (int index = blockIdx.x; index < arguments.tiles; index += gridDim.x) {
    const Tile tile(arguments, index);
    for (int outer = 0; outer < (HALO ? runs : taps); ++outer)
#pragma unroll 1
      for (int inner = 0; inner < (HALO ? taps : runs); ++inner, ring.next()) {
        ring.claim();
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(ring.stage()), "l"(&arguments.weight),
                     "r"(shared_address(&ring.full())), "r"((HALO ? outer : inner) * RUN), "r"(tile.filter),
                     "r"(HALO ? inner : outer)
                     : "memory");
      }
  }
}

// wgmma's descriptor of swizzled lines of 128 bytes, whose groups of 8 are `pitch` bytes apart.
// It is made of two words, or the compiler would carry from one to the other.
__device__ __forceinline__ uint64_t describe_lines(uint32_t start, int offset, unsigned pitch) {
  constexpr uint32_t SWIZZLE_128 = 1 << 30;
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(start / 16 + offset / 16), "r"(pitch / 16 | SWIZZLE_128));
  return descriptor;
}

// Of each 8 pixels, a lane holds two neighbours for filter lane / 4 of its warp's 16, and for the filter 8 on.
using Sums = float[PARTS][PIXELS / 2];

__device__ __forceinline__ void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(WARPGROUP) : "memory");
}

// Writes this warp's 16 filters, from `first` on in a line, for every pixel. The lines are swizzled as TMA reads them.
template <typename T>
__device__ __forceinline__ void stage(char* lines, const float (&sums)[PIXELS / 2], const float (&biases)[2],
                                      int first) {
  const unsigned lane = threadIdx.x % WARP;
  const auto at = [&](unsigned pixel, unsigned filter) {
    return lines + pixel * LINE + (filter * sizeof(Element) ^ pixel % 8 * 16);
  };
  const auto result = [&](int i) { return activate<ACTIVATION>(sums[i] + biases[i / 2 % 2]); };
#pragma unroll
  for (int pixel = 0; pixel < PIXELS; pixel += 16) {
    if constexpr (Float16<T>) {
      uint32_t pairs[4];
      for (int i = 0; i < 4; ++i) pairs[i] = pack<T>(result(pixel / 2 + 2 * i), result(pixel / 2 + 2 * i + 1));
      stmatrix<true>(at(lane / 16 * 8 + lane % 8, first + (lane & 8)) + pixel * LINE, pairs);
    } else {
      for (int i = 0; i < 8; ++i) {
        char* to = at(lane % 4 * 2 + i % 2, first + lane / 4 + i / 2 % 2 * 8) + (pixel + i / 4 * 8) * LINE;
        *reinterpret_cast<float*>(to) = result(pixel / 2 + i);
      }
    }
  }
}

__device__ __forceinline__ void store_tile(const Arguments& arguments, const Tile& tile, const Sums& sums,
                                           const float (&biases)[PARTS][2], char* lines, int group) {
  const int first = threadIdx.x / WARP % 4 * 16;
  const bool is_leader = threadIdx.x % WARPGROUP == 0;
#pragma unroll
  for (int part = 0; part < PARTS; ++part)
#pragma unroll 1
    for (int run = 0; run < 64; run += RUN) {
      if (is_leader) tma_store_wait<0>();
      sync_warpgroup(group);  // the last store has read the lines
      if (RUN == 64 || first / RUN * RUN == run) stage<Element>(lines, sums[part], biases[part], first % RUN);
      fence_for_tma();
      sync_warpgroup(group);  // they are whole
      if (is_leader)
        asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
                     "cp.async.bulk.commit_group;" ::"l"(&arguments.out), "r"(tile.filter + 64 * part + run),
                     "r"(tile.col), "r"(tile.row), "r"(tile.image), "r"(arguments.out_origin),
                     "r"(shared_address(lines))
                     : "memory");
    }
}

// A loop that runs at least once. A path around it would make ptxas serialise every wgmma in it.
__device__ __forceinline__ void repeat(int count, auto body) {
  int index = 0;
#pragma unroll 1
  do body(index);
  while (++index < count);
}

__device__ __forceinline__ void consume(const Arguments& arguments, Ring inputs, Ring weights, Barrier* turns,
                                        char* lines, int group) {
  const Window &down = arguments.down, &across = arguments.across;
  const int steps = arguments.runs * down.taps * across.taps, boxes = HALO ? arguments.runs : steps;
  const int pitch = HALO ? arguments.row_bytes : 8 * LINE;
  const int own = COOPERATIVE ? group * 64 * PARTS : 0, lane = threadIdx.x % WARP;
  for (int index = blockIdx.x, round = 0; index < arguments.tiles; index += gridDim.x, ++round) {
    // Prologue.
    if (!COOPERATIVE && round % 2 != group) {
      inputs.skip(boxes);
      weights.skip(steps);
      continue;
    }
    Tile tile(arguments, index);
    tile.filter += own;
    float biases[PARTS][2];
#pragma unroll
    for (int i = 0; i < 2 * PARTS; ++i) {
      const int filter = tile.filter + i / 2 * 64 + threadIdx.x / WARP % 4 * 16 + i % 2 * 8 + lane / 4;
      const bool exists = arguments.bias && filter < arguments.filters;
      biases[i / 2][i % 2] = exists ? float(arguments.bias[filter * arguments.bias_stride]) : -0.0f;
    }
    Sums sums = {};
    // Waiting on a ring any earlier could mistake an older lap's phase for this one's.
    if (!COOPERATIVE) turns[group].wait(round / 2 - 1 + group);

    // Main loop. One step stays in flight, so the tensor cores never idle. The one before it has read its stages.
    int last_weights = -1, last_inputs = -1;
    const auto multiply = [&](uint32_t pixels) {
      weights.full().wait(weights.lap);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < LINE; k += 32)
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
          wgmma(sums[part], describe_lines(weights.stage() + own * LINE, 64 * LINE * part + k, 8 * LINE),
                describe_lines(pixels, k, pitch), true);
      wgmma_commit();
      wgmma_wait<1>();
      weights.release(last_weights);
      inputs.release(last_inputs);
      last_weights = weights.slot;
      last_inputs = -1;
      weights.next();
    };
    repeat(boxes, [&](int) {
      inputs.full().wait(inputs.lap);
      repeat(HALO ? down.taps : 1, [&](int tap_row) {
        const uint32_t row = inputs.stage() + tap_row * down.step * pitch;
        repeat(HALO ? across.taps : 1, [&](int tap_col) { multiply(row + tap_col * across.step * LINE); });
      });
      last_inputs = inputs.slot;
      inputs.next();
    });
    if (!COOPERATIVE && lane == 0) turns[1 - group].arrive();
    for (auto& part : sums) wgmma_finish(part);
    weights.release(last_weights);
    inputs.release(last_inputs);

    // Epilogue.
    store_tile(arguments, tile, sums, biases, lines, group);
  }
  tma_store_wait<0>();  // shared memory must outlive the stores that read it
}

extern "C" __global__ __launch_bounds__(3 * WARPGROUP, 1) void conv_hopper(
    const __grid_constant__ Arguments arguments) {
  // Shared memory holds the barriers, each consumer's lines of results, the weights' stages, and the inputs'.
  // The shuffle makes the compiler keep the address, which it would otherwise work out again in every step.
  const uint32_t address = __shfl_sync(ALL_LANES, shared_address(dynamic_shared<char>()), 0);
  char* shared = static_cast<char*>(__cvta_shared_to_generic(address));
  Barriers* barriers = reinterpret_cast<Barriers*>(shared);
  Barrier* turns = reinterpret_cast<Barrier*>(barriers + 2 * MOST_STAGES);
  const Queue& of_weights = arguments.weights;
  const Ring weights = {of_weights, barriers, address + BARRIER_BYTES + 2 * PIXELS * LINE};
  const Ring inputs = {arguments.inputs, barriers + MOST_STAGES, weights.stage() + of_weights.stages * of_weights.pitch};

  const int group = warpgroup_index(), warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  const int lane = threadIdx.x % WARP;
  if (warp == 0) barriers[lane].full.init(1);
  if (warp == 1) barriers[lane].empty.init(COOPERATIVE ? 8 : 4);
  if (warp == 2 && lane < 2) turns[lane].init(4);
  if (warp == 3 && lane < 3) asm volatile("prefetch.tensormap [%0];" ::"l"(&arguments.x + lane));
  __syncthreads();

  wait_for_previous_kernel();
  if (group == 2) {
    shrink_registers<40>();
    if (warp == 8) {
      if (is_elected(8)) load_inputs(arguments, inputs);
    } else if (is_elected(9)) {
      load_weights(arguments, weights);
    }
  } else {
    grow_registers<232>();
    consume(arguments, inputs, weights, turns, shared + BARRIER_BYTES + group * PIXELS * LINE, group);
  }
}
