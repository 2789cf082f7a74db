// The weight's gradient of a depthwise convolution of channels-last images.
//
// A thread keeps the sums of every tap for a vector of channels, and walks the patches of `depthwise.cu`. A block is
// `breadth` vectors by as many patches as fit. It adds its threads' sums in a fixed order, and writes one slice.
#include "patch.cuh"

constexpr int VECTOR = 4;  // tune: 1, 2, 4, 8
constexpr int ROWS = 8;    // tune: 2, 4, 7, 8, 14
constexpr int COLS = 2;    // tune: 1, 2, 4
constexpr int AHEAD = 2;   // tune: 1, 2, 3, 4
constexpr int BLOCKS = 2;  // tune: 1, 2, 3
constexpr int THREADS = 256;

constexpr Launch launch(int channels, int breadth, int slices) {
  return {.grid = {ceil_div(channels / VECTOR, breadth), slices}, .block = {breadth, THREADS / breadth}};
}

// `out` is the output's gradient, and `parts` is slices x channels x TAP_ROWS x TAP_COLS.
template <typename T, int TAP_ROWS, int TAP_COLS, int STRIDE>
__global__ __launch_bounds__(THREADS, BLOCKS) void conv_depthwise_weight(
    const T* __restrict__ x, const T* __restrict__ out, float* __restrict__ parts, int batch, int height, int width,
    int rows, int cols, int channels, int first_row, int first_col, int64_t x_image, int x_row, int x_col,
    int64_t out_image, int out_row, int out_col) {
  constexpr int LINES = (ROWS - 1) * STRIDE + TAP_ROWS, SPAN = (COLS - 1) * STRIDE + TAP_COLS;
  const int first_channel = blockIdx.x * blockDim.x * VECTOR, channel = first_channel + threadIdx.x * VECTOR;
  const int patches = channel < channels ? batch * ceil_div(rows, ROWS) * ceil_div(cols, COLS) : 0;
  if constexpr (SM_90) wait_for_previous_kernel();

  // Main loop.
  float sums[TAP_ROWS][TAP_COLS][VECTOR] = {};
#pragma unroll 1
  for (int index = blockIdx.y * blockDim.y + threadIdx.y; index < patches; index += gridDim.y * blockDim.y) {
    const auto [image, top, left] = Patch<ROWS, COLS>(index, rows, cols);
    Lines<T, VECTOR, LINES, SPAN> input = {x + image * x_image + channel, top * STRIDE + first_row,
                                           left * STRIDE + first_col, height, width, x_row, x_col};
    Lines<T, VECTOR, ROWS, COLS> grad = {out + image * out_image + channel, top, left, rows, cols, out_row, out_col};
#pragma unroll
    for (int line = -AHEAD; line < LINES; ++line) {
      input.fetch(line + AHEAD);
      if ((line + AHEAD) % STRIDE == 0) grad.fetch((line + AHEAD) / STRIDE);
#pragma unroll
      for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row) {
        const int row = (line - tap_row) / STRIDE;
        if (line < tap_row || (line - tap_row) % STRIDE || row >= ROWS) continue;
#pragma unroll
        for (int col = 0; col < COLS; ++col) {
          const bool exists = grad.has(row, col);  // a zero would not stop an Inf or a NaN of the input's
#pragma unroll
          for (int e = 0; e < VECTOR; ++e)
#pragma unroll
            for (int tap_col = 0; tap_col < TAP_COLS; ++tap_col)
              asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
                  : "+f"(sums[tap_row][tap_col][e])
                  : "f"(input.pixels[line][col * STRIDE + tap_col][e]), "f"(grad.pixels[row][col][e]),
                    "r"(int(exists)));
        }
      }
    }
  }

  // Epilogue, a row of the filter at a time.
  __shared__ float staged[THREADS * VECTOR * TAP_COLS];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, count = blockDim.x * VECTOR * TAP_COLS;
#pragma unroll
  for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row) {
    __syncthreads();  // the last row has been read
#pragma unroll
    for (int i = 0; i < VECTOR * TAP_COLS; ++i)
      staged[thread * VECTOR * TAP_COLS + i] = sums[tap_row][i % TAP_COLS][i / TAP_COLS];
    __syncthreads();
#pragma unroll 1
    for (int i = thread; i < count && first_channel + i / TAP_COLS < channels; i += blockDim.x * blockDim.y) {
      float total = 0;
      for (int y = 0; y < blockDim.y; ++y) total += staged[y * count + i];
      const int64_t filter = int64_t(blockIdx.y) * channels + first_channel + i / TAP_COLS;
      parts[(filter * TAP_ROWS + tap_row) * TAP_COLS + i % TAP_COLS] = total;
    }
  }
}
