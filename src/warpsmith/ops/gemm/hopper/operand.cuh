// An operand on its way to the tensor cores: how TMA lays a tile in shared memory, and how wgmma finds it there.
#pragma once

#include "schedule.cuh"

// A kernel argument: a batch of matrices, with K along their columns.
struct Operand {
  struct alignas(64) {
    uint64_t opaque[16];
  } map;  // of five dimensions if BATCHED, and else of two
  Axis axes[AXES];
  int first_row, first_k;  // where it lies in the whole operand, if it is a piece of one: see Operands

  __device__ __forceinline__ void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

  // Starts to copy one box. Unless `blocks` is 0, it goes to each block of the cluster that has a bit there.
  __device__ __forceinline__ void load(void* to, int batch, int outer, int inner, Barrier& full,
                                       uint16_t blocks) const {
#define COPY(RANK, MULTICAST, CORNER, MASK)                                                                         \
  asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST        \
               " [%0], [%1, {" CORNER "}], [%2]" MASK ";" ::"r"(shared_address(to)), "l"(&map),                     \
               "r"(shared_address(&full)), "h"(blocks), "r"(inner), "r"(outer), "r"(axes[0].position(batch)),       \
               "r"(axes[1].position(batch)), "r"(axes[2].position(batch))                                           \
               : "memory")
    if (BATCHED && blocks) COPY("5d", ".multicast::cluster", "%4, %5, %6, %7, %8", ", %3");
    else if (BATCHED) COPY("5d", "", "%4, %5, %6, %7, %8", "");
    else if (blocks) COPY("2d", ".multicast::cluster", "%4, %5", ", %3");
    else COPY("2d", "", "%4, %5", "");
#undef COPY
  }
};

// ROWS x TILE_K of an operand, contiguous along K or along its rows. TMA swizzles lines of at most 128 bytes, so the
// tile is cut into boxes along the way that it is contiguous.
template <int ROWS, bool ALONG_K>
struct alignas(1024) OperandTile {
  static constexpr int LENGTH = ALONG_K ? TILE_K : ROWS, LINES = ALONG_K ? ROWS : TILE_K;
  static constexpr int WIDTH = at_most(LENGTH & -LENGTH, 128 / sizeof(Element));  // of a box
  static constexpr int LINE_BYTES = WIDTH * sizeof(Element), BOX_BYTES = LINES * LINE_BYTES;
  Element boxes[LENGTH / WIDTH][LINES][WIDTH];

  // Loads one of the SHARES of its rows.
  template <int SHARES = 1>
  __device__ __forceinline__ void load(const Operand& from, int batch, int row, int k, Barrier& full, uint16_t blocks,
                                       int share = 0) {
    static_assert(ROWS / SHARES % (ALONG_K ? 8 : WIDTH) == 0, "a share is whole groups of 8 lines, or whole boxes");
    constexpr int BOXES = LENGTH / WIDTH / (ALONG_K ? 1 : SHARES);
#pragma unroll
    for (int i = 0; i < BOXES; ++i) {
      Element* to = ALONG_K ? boxes[i][share * ROWS / SHARES] : boxes[share * BOXES + i][0];
      from.load(to, batch, ALONG_K ? row : k, (ALONG_K ? k : row) + i * WIDTH, full, blocks);
    }
  }

  // wgmma's descriptor of the part from (row, k) on: its address, the strides between boxes and between groups of 8
  // lines, and the swizzle. It is made of two words, or the compiler would carry from one to the other.
  // https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout
  __device__ __forceinline__ uint64_t describe(unsigned row, unsigned k) const {
    constexpr uint32_t SWIZZLE = LINE_BYTES == 128 ? 1 : LINE_BYTES == 64 ? 2 : 3;
    const unsigned along = ALONG_K ? k : row, line = ALONG_K ? row : k;
    const uint32_t offset = along / WIDTH * BOX_BYTES + line * LINE_BYTES + along % WIDTH * sizeof(Element);
    const uint32_t low = (shared_address(this) & 0x3ffff) / 16 + offset / 16 + (BOX_BYTES / 16 << 16);
    uint64_t descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(8 * LINE_BYTES / 16 | SWIZZLE << 30));
    return descriptor;
  }
};

// A kernel argument: an operand that may be in pieces, each a tensor of its own. Only the producer knows of them.
//
// K is cut into SEGMENTS, each of whole steps, so the product is a sum of products. An operand's rows may come from
// several SOURCES, each of whole tiles. If those are the N operand's, the M operand may have a piece to go with each.
// Or the sources are STACKED: every tile has an equal share from each. TMA gives zeros beyond a piece.
template <int SOURCES, bool STACKED>
struct Operands {
  Operand pieces[SEGMENTS][SOURCES];

  __device__ __forceinline__ void prefetch_maps() const {
    for (const auto& segment : pieces)
      for (const Operand& piece : segment) piece.prefetch_map();
  }

  __device__ __forceinline__ int source_of(int row) const {
    int source = 0;
    for (int i = 1; i < SOURCES && !STACKED; ++i) source += row >= pieces[0][i].first_row;
    return source;
  }

  template <int ROWS, bool ALONG_K>
  __device__ __forceinline__ void load(OperandTile<ROWS, ALONG_K>& tile, int source, int batch, int row, int k,
                                       Barrier& full, uint16_t blocks) const {
    int segment = 0;
    for (int i = 1; i < SEGMENTS; ++i) segment += k >= pieces[i][0].first_k;
    if (SEGMENTS > 1) k -= pieces[segment][0].first_k;
    if constexpr (STACKED) {
#pragma unroll
      for (int i = 0; i < SOURCES; ++i) {
        const Operand& piece = pieces[segment][i];
        tile.template load<SOURCES>(piece, batch, row / SOURCES - piece.first_row, k, full, blocks, i);
      }
    } else {
      const Operand& piece = pieces[segment][SOURCES > 1 ? source : 0];
      tile.load(piece, batch, SOURCES > 1 ? row - piece.first_row : row, k, full, blocks);
    }
  }
};
