// A depthwise convolution of channels-last images. It is bound by memory, so the aim is wide loads, many in flight.
//
// A thread takes a vector of channels, whose weights stay in its registers, and a patch of ROWS x COLS outputs. It goes
// down the input a line at a time, adds each line to all the rows that read it, and stores a row when it is complete.
// Threads are numbered along the channels and then along the image, so no lane idles, whatever the channels' count.
#include <warpsmith/activations.cuh>

#include "patch.cuh"

constexpr int VECTOR = 4;  // tune: 1, 2, 4, 8
constexpr int ROWS = 8;    // tune: 2, 4, 7, 8, 14
constexpr int COLS = 2;    // tune: 1, 2, 4
constexpr int AHEAD = 2;   // tune: 1, 2, 3, 4
constexpr int BLOCKS = 4;  // tune: 2, 3, 4, 5, 6
constexpr int THREADS = 128;

constexpr Launch launch(int batch, int rows, int cols, int channels) {
  const int threads = batch * ceil_div(rows, ROWS) * ceil_div(cols, COLS) * (channels / VECTOR);
  return {.grid = {ceil_div(threads, THREADS)}, .block = {THREADS}};
}

// `weight` is channels x TAP_ROWS x TAP_COLS, and `rows` and `cols` are the output's. Strides count elements.
template <typename T, int TAP_ROWS, int TAP_COLS, int STRIDE, Activation ACTIVATION>
__global__ __launch_bounds__(THREADS, BLOCKS) void conv_depthwise(
    const T* __restrict__ x, const T* __restrict__ weight, const T* __restrict__ bias, T* __restrict__ out, int batch,
    int height, int width, int rows, int cols, int channels, int first_row, int first_col, int64_t x_image, int x_row,
    int x_col, int64_t out_image, int out_row, int out_col, int out_offset) {
  constexpr int TAPS = TAP_ROWS * TAP_COLS;
  constexpr int LINES = (ROWS - 1) * STRIDE + TAP_ROWS, SPAN = (COLS - 1) * STRIDE + TAP_COLS;

  const unsigned vectors = channels / VECTOR, thread = blockIdx.x * THREADS + threadIdx.x;
  const int channel = thread % vectors * VECTOR;
  const auto [image, top, left] = Patch<ROWS, COLS>(thread / vectors, rows, cols);
  if constexpr (SM_90) wait_for_previous_kernel();
  if (image >= batch) return;

  // Prologue: the first lines, and then the weights.
  Lines<T, VECTOR, LINES, SPAN> input = {
      x + image * x_image + channel, top * STRIDE + first_row, left * STRIDE + first_col, height, width, x_row, x_col};
#pragma unroll
  for (int line = 0; line < AHEAD; ++line) input.fetch(line);

  float weights[VECTOR * TAPS], sums[ROWS][COLS][VECTOR];
#pragma unroll
  for (int i = 0; i < TAPS; ++i) {
    const auto packed = Packed<T, VECTOR>::at(weight + channel * TAPS + i * VECTOR, true);
    for (int e = 0; e < VECTOR; ++e) weights[i * VECTOR + e] = packed[e];
  }
  const auto biases = Packed<T, VECTOR>::at(bias + channel, bias);
  T* results = out + image * out_image + (out_offset + top * out_row + left * out_col + channel);

  // Main loop.
#pragma unroll
  for (int line = 0; line < LINES; ++line) {
    input.fetch(line + AHEAD);
#pragma unroll
    for (int e = 0; e < VECTOR; ++e)
#pragma unroll
      for (int j = 0; j < SPAN; ++j) {
        // All the products of one input follow one another, so that it is read from the registers' banks only once.
        const float value = input.pixels[line][j][e];
#pragma unroll
        for (int row = 0; row < ROWS; ++row)
#pragma unroll
          for (int col = 0; col < COLS; ++col) {
            const int tap_row = line - row * STRIDE, tap_col = j - col * STRIDE;
            if (tap_row < 0 || tap_row >= TAP_ROWS || tap_col < 0 || tap_col >= TAP_COLS) continue;
            const float before = tap_row || tap_col ? sums[row][col][e] : biases[e];
            sums[row][col][e] = before + value * weights[e * TAPS + tap_row * TAP_COLS + tap_col];
          }
      }
    if (line + 1 < TAP_ROWS || (line + 1 - TAP_ROWS) % STRIDE) continue;
    const int row = (line + 1 - TAP_ROWS) / STRIDE;  // which is now complete
#pragma unroll
    for (int col = 0; col < COLS; ++col) {
      Vector<T, VECTOR> finished;
      for (int e = 0; e < VECTOR; ++e) finished.at[e] = T(activate<ACTIVATION>(sums[row][col][e]));
      if (top + row < rows && left + col < cols) store(results + (row * out_row + col * out_col), finished);
    }
  }
}
