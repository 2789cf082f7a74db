// What both passes are given, and how they find their work. Each struct here has a twin among the Triton kernels'
// arguments, in the module that its comment names, where the idea is explained. `layout.py` fills them in.
#pragma once

#include <warpsmith/activations.cuh>
#include <warpsmith/fragments.cuh>
#include <warpsmith/vector.cuh>

constexpr int THREADS = WARPS * WARP;
constexpr int BLOCKS_D = ceil_div(D, 16), BLOCKS_DV = ceil_div(DV, 16);  // of 16 channels

// A tile's width. Rows of 32 channels are the shortest that a warp copies in whole sectors.
constexpr int padded(int channels) { return ceil_div(channels, 32) * 32; }

// heads.py: a tensor of [batch, head, token, channel].
template <typename T>
struct Heads {
  T* base;
  int64_t batch, head;  // strides
  int row;

  __device__ __forceinline__ T* at(int sample, int number, int token) const {
    return base + sample * batch + number * head + int64_t(token) * row;
  }
};

// Starts to copy the tokens from `top` on. Those outside [first, end) are not read, and arrive as zeros.
template <int WIDTH>
__device__ __forceinline__ void start_rows(auto& copy, auto& tile, const Element* head, int pitch, int top, int first,
                                           int end) {
  __builtin_assume(top >= 0);
  copy.start(tile, head + int64_t(top) * pitch + copy.offset(pitch), pitch, {end - top, WIDTH, first - top});
}

// Stores a warp's results, which it turns through its own rows of `tile` so that each lane writes 16 bytes.
template <int WIDTH, int BLOCKS>
__device__ __forceinline__ void store_rows(Sums (&sums)[STRIPS][BLOCKS], auto& tile, Element* to, int pitch,
                                           int count) {
  const int y = threadIdx.x / WARP * 16 * STRIPS;
  __syncwarp();  // the rows have been read
#pragma unroll
  for (int i = 0; i < STRIPS; ++i)
#pragma unroll
    for (int j = 0; j < BLOCKS; ++j) {
      Fragment rounded;
      round_to_fragment<Element>(rounded, sums[i][j]);
      write_fragment(rounded, tile, y, 16 * i, 16 * j);
    }
  __syncwarp();
#pragma unroll
  for (int done = 0; done < 2 * STRIPS * WIDTH; done += WARP) {
    const unsigned chunk = done + threadIdx.x % WARP, row = chunk / (WIDTH / 8), col = chunk % (WIDTH / 8) * 8;
    if (int(row) < at_most(count, 16 * STRIPS))
      store(as_words(to + int64_t(row) * pitch + col), load<4>(as_words(tile.at(y + row, col))));
  }
}

// order.py
struct Work {
  int batch, head, kv_head, rank;
};

struct Order {
  int tiles, section, all_heads, heads, group;

  __device__ __forceinline__ Work locate(unsigned index) const {
    const unsigned first = index / (section * tiles) * section, within = index - first * tiles;
    const unsigned size = at_most(section, all_heads - first), number = first + within % size;
    return {uniform(number / heads), uniform(number % heads), uniform(number % heads / group), uniform(within / size)};
  }
};

// primitives/masking.py
struct Span {
  int first, end;

  __device__ __forceinline__ bool holds(int index) const { return index >= first && index < end; }
};

struct Pairs {
  const void* base;  // may be null
  int64_t stride, gap;
  int is_wide;

  // Whatever memory holds, the span lies within the limit.
  __device__ __forceinline__ Span read(int index, int limit) const {
    auto clamped = [&](int64_t at, int least) {
      const int64_t value = is_wide ? static_cast<const int64_t*>(base)[at] : static_cast<const int*>(base)[at];
      return int(min(max(value, int64_t(least)), int64_t(limit)));
    };
    const int first = clamped(index * stride, 0);
    return {uniform(first), uniform(clamped(index * stride + gap, first))};
  }
};

// Query i sees key j if `real` holds j, and below <= j - i <= above.
struct Sequence {
  int q_start, queries, k_start, keys;
  Span real;
  int below, above;

  // The keys that any of the queries in [top, bottom) sees.
  __device__ __forceinline__ Span keys_of(int top, int bottom) const {
    return {max(real.first, top + below), top < queries ? min(real.end, min(bottom, queries) + above) : 0};
  }

  // The queries that see any of the keys in [left, right).
  __device__ __forceinline__ Span queries_of(int left, int right) const {
    left = max(left, real.first);
    right = min(right, real.end);
    return {max(left - above, 0), left < right ? min(queries, right - below) : 0};
  }

  // The keys that all of the queries in [top, bottom) see.
  __device__ __forceinline__ Span common_keys(int top, int bottom) const {
    return {max(real.first, bottom - 1 + below), min(real.end, top + 1 + above)};
  }
};

struct Batch {
  int queries, keys;
  Pairs q_offsets, k_offsets, key_range;
  int left, right;

  __device__ __forceinline__ Sequence at(int index) const {
    Span q = {0, queries}, k = {0, keys};
    int shift = 0;  // the key that lines up with the first query
    if (q_offsets.base) {
      q = q_offsets.read(index, queries);
      k = k_offsets.read(index, keys);
      shift = (k.end - k.first) - (q.end - q.first);
    }
    const Span real = key_range.base ? key_range.read(index, keys) : Span{0, k.end - k.first};
    return {q.first, q.end - q.first, k.first, k.end - k.first, real, shift - left, shift + right};
  }
};

// summary.py: the blocks of a mask that are not empty. Rows are what a kernel keeps, and columns what it streams.
struct Strides {
  int64_t batch, head, down, across;

  __device__ __forceinline__ int64_t of(int sample, int number, int tile, int block) const {
    return sample * batch + number * head + tile * down + block * across;
  }
};

struct Summary {
  const int *entries, *ranks;
  const uint32_t* bits;
  Strides lists, blocks;
  int repeats;
};

struct Visit {
  int start;        // the block's first column
  bool is_partial;  // a boolean mask hides some of it
};

// The blocks of COLS columns that a tile visits: those in the band that its mask does not hide.
template <int COLS>
struct Visits {
  int first, count;
  const int* entries;
  bool repeats;

  __device__ __forceinline__ Visits(const Summary& summary, int sample, int head, int tile, Span band) {
    count = band.first < band.end ? ceil_div(band.end, COLS) - band.first / COLS : 0;
    first = count ? band.first / COLS : 0;
    if constexpr (HIDES || ADDS) {
      const int64_t list = summary.lists.of(sample, head, tile, 0);
      const int* ranks = summary.ranks + list;
      repeats = summary.repeats;
      entries = summary.entries + list + (repeats ? 0 : ranks[first]);
      count = repeats ? count * ranks[1] : ranks[first + count] - ranks[first];
    }
  }

  __device__ __forceinline__ Visit operator[](int i) const {
    if constexpr (!HIDES && !ADDS) return {(first + i) * COLS, false};
    const int entry = i < count ? entries[repeats ? 0 : i] : 0;
    return {(repeats ? first + i : entry >> 3) * COLS, bool(entry & 1)};
  }
};

// statistics.py and dropout.py: where a query's own numbers lie in scratch memory.
struct Lines {
  int64_t head, batch;

  __device__ __forceinline__ int64_t of(int sample, int number, const Sequence& seq) const {
    return number * head + sample * batch + (seq.q_start & -LINE_PADDING);
  }
};

// scoring.py and dropout.py
struct Scoring {
  float scale, softcap, dropout_p;
  const Bias* bias;
  Strides bias_strides;
  const uint32_t* words;
  int64_t key_words_at;

  // The scale that `score` leaves to the softmax.
  __device__ __forceinline__ float pending_scale() const { return FOLDS ? scale : 1; }

  // Turns an element of Q K^T into one of S, before any mask. Returns the softcap's derivative.
  __device__ __forceinline__ float score(float& value) const {
    if constexpr (!FOLDS) value = __fmul_rn(value, scale);  // never fused, so that both passes round alike
    if constexpr (!CAPS) return 1;
    const float squashed = tanhf(value * (1 / softcap));
    value = __fmul_rn(squashed, softcap);
    return 1 - squashed * squashed;
  }

  __device__ __forceinline__ float bias_at(const Work& work, const Sequence& seq, int query, int key) const {
    const bool inside = query < seq.queries && key < seq.keys;
    return inside ? float(bias[bias_strides.of(work.batch, work.head, query, key)]) : 0;
  }

  __device__ __forceinline__ bool keeps(uint32_t query_word, uint32_t key_word) const {
    return query_word * key_word >= uint32_t(fminf(dropout_p * 0x1p24f, 0x1p24f - 1)) << 8;
  }

  __device__ __forceinline__ float kept_scale() const { return !DROPS ? 1 : dropout_p < 1 ? 1 / (1 - dropout_p) : 0; }
};

// Calls action(value, row, col) for each of a lane's accumulators. `row` counts the lane's own rows, two in each strip.
// `col` is a constant, which leaves out the lane's own Sums::col_of(0).
template <int BLOCKS>
__device__ __forceinline__ void each_of_row(Sums (&sums)[STRIPS][BLOCKS], int row, auto action) {
#pragma unroll
  for (int i = 0; i < 4 * BLOCKS; ++i) action(sums[row / 2][i / 4].at(row % 2, i % 4), row, i / 2 * 8 + i % 2);
}

template <int BLOCKS>
__device__ __forceinline__ void each(Sums (&sums)[STRIPS][BLOCKS], auto action) {
#pragma unroll
  for (int row = 0; row < 2 * STRIPS; ++row) each_of_row(sums, row, action);
}

// The accumulator that `each` would give at this row and column.
template <int BLOCKS>
__device__ __forceinline__ float& element(Sums (&sums)[STRIPS][BLOCKS], int row, int col) {
  return sums[row / 2][col / 16].at(row % 2, col % 16 / 4 + col % 2);
}

// Hides the scores whose bits are clear. `words` has those of the warp's first row, and ROWS more for each 32 columns.
template <int ROWS, int BLOCKS>
__device__ __forceinline__ void hide_by_bits(Sums (&scores)[STRIPS][BLOCKS], const uint32_t* words, int first_col) {
  each(scores, [&](float& score, int row, int col) {
    const uint32_t word = __ldg(&words[(first_col + col) / 32 * ROWS + Sums::row_of(row)]) >> Sums::col_of(0);
    if (!(word >> (first_col + col) % 32 & 1)) score = -INFINITY;
  });
}

// Hides the scores outside the columns that `seen(position)` gives for each row. The block begins at (top, left).
template <int BLOCKS>
__device__ __forceinline__ void hide_outside(Sums (&scores)[STRIPS][BLOCKS], int top, int left, auto seen) {
  top += Sums::row_of(0);
  left += Sums::col_of(0);
  asm volatile("" : "+r"(top));  // few blocks come here, so the spans must not be kept in registers for all
  each(scores, [&](float& score, int row, int col) {
    const Span span = seen(top + 8 * row);
    if (col < span.first - left || col >= span.end - left) score = -INFINITY;
  });
}
