// The memory lessons, for C++.
#pragma once

#include <warpsmith/activations.cuh>
#include <warpsmith/levels.cuh>
#include <warpsmith/vector.cuh>

// Each lesson gets a namespace. Its own includes have all been read by now, and so add nothing to it.
namespace warpsmith::detail {
namespace {
namespace add_naive {
#include "../../lessons/memory/01_add_naive.cu"
}
namespace add_grid_stride {
#include "../../lessons/memory/02_add_grid_stride.cu"
}
namespace add_float4 {
#include "../../lessons/memory/03_add_float4.cu"
}
namespace activation_scalar {
#include "../../lessons/memory/04_activation_scalar.cu"
}
namespace activation_vector {
#include "../../lessons/memory/05_activation_vector.cu"
}
namespace transpose_naive {
#include "../../lessons/memory/06_transpose_naive.cu"
}
namespace transpose_tiled {
#include "../../lessons/memory/07_transpose_tiled.cu"
}
namespace transpose_padded {
#include "../../lessons/memory/08_transpose_padded.cu"
}

template <Activation ACTIVATION, Level LEVEL>
void activation(const char* name, const float* x, float* out, int count, cudaStream_t stream) {
  if (is_empty("x", x, {count}) | is_empty("out", out, {count})) return;
  const Gpu gpu = this_gpu();
  auto run = [&](auto kernel, auto launch) {
    require(name, start(kernel, launch(count, gpu), gpu, stream, x, out, count));
  };
  if constexpr (LEVEL == Level::scalar) run(activation_scalar::activation<ACTIVATION>, activation_scalar::launch);
  else if constexpr (LEVEL == Level::vector || LEVEL == Level::best)
    run(activation_vector::activation<ACTIVATION>, activation_vector::launch);
  else static_assert(NO_SUCH_LEVEL<LEVEL>, "activation has no such level");
}

}  // namespace
}  // namespace warpsmith::detail

namespace warpsmith {

template <Level LEVEL = Level::best>
static void add(const float* x, const float* y, float* out, int count, cudaStream_t stream = nullptr) {
  using namespace detail;
  if (is_empty("x", x, {count}) | is_empty("y", y, {count}) | is_empty("out", out, {count})) return;
  const Gpu gpu = this_gpu();
  auto run = [&](auto kernel, auto launch) {
    require("add", start(kernel, launch(count, gpu), gpu, stream, x, y, out, count));
  };
  if constexpr (LEVEL == Level::naive) run(add_naive::add, add_naive::launch);
  else if constexpr (LEVEL == Level::grid_stride) run(add_grid_stride::add, add_grid_stride::launch);
  else if constexpr (LEVEL == Level::float4 || LEVEL == Level::best) run(add_float4::add, add_float4::launch);
  else static_assert(NO_SUCH_LEVEL<LEVEL>, "add has no such level");
}

template <Level LEVEL = Level::best>
static void gelu(const float* x, float* out, int count, cudaStream_t stream = nullptr) {
  detail::activation<Activation::gelu, LEVEL>("gelu", x, out, count, stream);
}

template <Level LEVEL = Level::best>
static void gelu_tanh(const float* x, float* out, int count, cudaStream_t stream = nullptr) {
  detail::activation<Activation::gelu_tanh, LEVEL>("gelu_tanh", x, out, count, stream);
}

template <Level LEVEL = Level::best>
static void relu(const float* x, float* out, int count, cudaStream_t stream = nullptr) {
  detail::activation<Activation::relu, LEVEL>("relu", x, out, count, stream);
}

template <Level LEVEL = Level::best>
static void sigmoid(const float* x, float* out, int count, cudaStream_t stream = nullptr) {
  detail::activation<Activation::sigmoid, LEVEL>("sigmoid", x, out, count, stream);
}

// x is rows x cols, and out is cols x rows.
template <Level LEVEL = Level::best>
static void transpose(const float* x, float* out, int rows, int cols, cudaStream_t stream = nullptr) {
  using namespace detail;
  if (is_empty("x", x, {rows, cols}) | is_empty("out", out, {cols, rows})) return;
  const Gpu gpu = this_gpu();
  auto run = [&](auto kernel, auto launch) {
    require("transpose", start(kernel, launch(rows, cols, gpu), gpu, stream, x, out, rows, cols));
  };
  if constexpr (LEVEL == Level::naive) run(transpose_naive::transpose, transpose_naive::launch);
  else if constexpr (LEVEL == Level::tiled) run(transpose_tiled::transpose, transpose_tiled::launch);
  else if constexpr (LEVEL == Level::padded || LEVEL == Level::best)
    run(transpose_padded::transpose, transpose_padded::launch);
  else static_assert(NO_SUCH_LEVEL<LEVEL>, "transpose has no such level");
}

}  // namespace warpsmith
