// What the depthwise kernels share: a thread's vector of channels, and the lines of the input that its patch reads.
#pragma once

#include <warpsmith/cluster.cuh>
#include <warpsmith/vector.cuh>
using namespace warpsmith;

// A vector as the words that it is loaded in. Left as halves, the compiler would unpack it as soon as it is asked for.
template <typename T, int VECTOR>
struct Packed {
  static constexpr int WORDS = VECTOR * sizeof(T) / 4;
  Vector<uint32_t, WORDS> words;

  __device__ __forceinline__ static Packed at(const T* from, bool inside) {
    return {load_or_zero<WORDS>(as_words(from), inside)};
  }

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (same<T, float>) return __uint_as_float(words.at[index]);
    const uint32_t pair = words.at[index / 2];
    if constexpr (same<T, bfloat16>) return __uint_as_float(index % 2 ? pair & 0xffff0000 : pair << 16);
    return __half2float(__ushort_as_half(index % 2 ? pair >> 16 : pair));
  }
};

// ROWS x COLS outputs of one image. Patches are numbered along the rows of the output, which has `rows` and `cols`.
template <int ROWS, int COLS>
struct Patch {
  int image, top, left;

  __device__ __forceinline__ Patch(unsigned index, int rows, int cols) {
    const unsigned across = ceil_div(cols, COLS), down = ceil_div(rows, ROWS), strip = index / across;
    left = index % across * COLS;
    top = strip % down * ROWS;
    image = strip / down;
  }
};

// LINES x SPAN pixels of an image from (top, left) on, with zeros outside it. Every loop over them is unrolled, so only
// the lines that have been fetched and are still needed take registers.
template <typename T, int VECTOR, int LINES, int SPAN>
struct Lines {
  const T* image;
  int top, left, height, width, row_stride, col_stride;
  Packed<T, VECTOR> pixels[LINES][SPAN];

  __device__ __forceinline__ bool has(int line, int j) const {
    return unsigned(top + line) < height && unsigned(left + j) < width;
  }

  __device__ __forceinline__ void fetch(int line) {
    if (line >= LINES) return;
    const T* first = image + (top * row_stride + left * col_stride) + line * row_stride;
#pragma unroll
    for (int j = 0; j < SPAN; ++j) pixels[line][j] = Packed<T, VECTOR>::at(first + j * col_stride, has(line, j));
  }
};
