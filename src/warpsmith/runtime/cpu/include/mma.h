// WMMA. Which lane holds which element is unspecified on a GPU, and is not the same here.
#pragma once

#include "cuda_bf16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

template <typename T>
struct Stored {
  using Type = T;
};
template <>
struct Stored<precision::tf32> {
  using Type = float;
};

template <typename Use, int M, int N, int K, typename T, typename Layout = row_major>
struct fragment {
  using Element = typename Stored<T>::Type;
  static constexpr int ROWS = __is_same(Use, matrix_b) ? K : M, COLS = __is_same(Use, matrix_a) ? K : N;
  static constexpr int num_elements = ROWS * COLS / 32;
  Element x[num_elements];

  static emulator::FragmentShape shape(bool column_major = __is_same(Layout, col_major)) {
    return {column_major ? COLS : ROWS, column_major ? ROWS : COLS, column_major};
  }
  void widen(float* to) const {
    const unsigned kept = __is_same(T, precision::tf32) ? ~0x1fffu : ~0u;
    for (int i = 0; i < num_elements; ++i) to[i] = __uint_as_float(__float_as_uint(float(x[i])) & kept);
  }
  void narrow(const float* from) {
    for (int i = 0; i < num_elements; ++i) x[i] = from[i];
  }
  __forceinline__ void transpose(bool from_column_major) {
    float values[num_elements];
    widen(values);
    emulator::transpose_fragment(values, shape(from_column_major));
    narrow(values);
  }
};

template <typename Fragment, typename T>
void fill_fragment(Fragment& all, const T& value) {
  for (auto& one : all.x) one = float(value);
}

template <typename Fragment>
__forceinline__ void load_matrix_sync(Fragment& to, const typename Fragment::Element* matrix, unsigned pitch) {
  emulator::load_fragment(to.x, matrix, pitch, to.shape(), sizeof(*matrix));
}

template <typename Fragment>
__forceinline__ void load_matrix_sync(Fragment& to, const typename Fragment::Element* matrix, unsigned pitch,
                                      layout_t layout) {
  emulator::load_fragment(to.x, matrix, pitch, to.shape(layout == mem_col_major), sizeof(*matrix));
  if (layout == mem_col_major) to.transpose(true);
}

template <typename Fragment>
__forceinline__ void store_matrix_sync(typename Fragment::Element* matrix, Fragment from, unsigned pitch,
                                       layout_t layout) {
  if (layout == mem_col_major) from.transpose(false);
  emulator::store_fragment(matrix, from.x, pitch, from.shape(layout == mem_col_major), sizeof(*matrix));
}

template <typename Result, typename A, typename B, typename Sums>
__forceinline__ void mma_sync(Result& result, const A& a, const B& b, const Sums& sums) {
  float of_a[A::num_elements], of_b[B::num_elements], totals[Sums::num_elements];
  a.widen(of_a), b.widen(of_b), sums.widen(totals);
  emulator::multiply_fragments(totals, of_a, a.shape(), of_b, b.shape());
  result.narrow(totals);
}

// To nearest, with ties away from zero.
inline float __float_to_tf32(float x) { return x != x ? x : __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu); }

}  // namespace nvcuda::wmma
