// What an emulated kernel asks of the machine that runs it. `machine/` implements this.
//
// The kernel is compiled with -fsanitize=thread, which makes g++ call __tsan_read4 and its like before each
// access. The machine defines those, and is itself compiled without. A request that touches memory is known by
// its return address, so the headers beside this one inline all that leads up to it.
#pragma once

#include <stdint.h>

extern "C" char emulator_dynamic_shared[];

namespace emulator {

struct Index {
  unsigned x, y, z;
};

enum class Vote { count, all, any };

// __syncthreads. Returns what the threads' predicates come to.
int sync_block(int predicate = 0, Vote vote = Vote::count);

// The blocks of a cluster take turns, each running until it waits for the others.
void sync_cluster();
int cluster_rank();
void* in_block(const void* variable, int rank);

// Waits for the lanes of `mask`, and copies each one's `size` bytes to its place in `all`. Returns those lanes.
unsigned gather(unsigned mask, const void* mine, int size, void* all);
unsigned live_lanes();
int lane();

// Reports an atomic access, which races with no other atomic one.
void atomic(const void* address, int size);

void copy_async(void* to, const void* from, int size, int valid_size);
void commit_copies();
void wait_for_copies(int pending);

float from_half(uint16_t bits);
float from_bfloat16(uint16_t bits);
uint16_t to_half(float value);
uint16_t to_bfloat16(float value);

void load_matrices(uint32_t* to, const void* row, bool transposed);
void multiply_m16n8k16(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, bool bfloat16);
void multiply_sparse(float* sums, const uint32_t* a, const uint32_t* b, uint32_t metadata, int pair, bool bfloat16);

// A WMMA fragment is `lines` rows or columns of `length` elements. Lane i has a run of line i % lines.
struct FragmentShape {
  int lines, length;
  bool column_major;
};
void load_fragment(void* to, const void* matrix, unsigned pitch, FragmentShape shape, int size);
void store_fragment(void* matrix, const void* from, unsigned pitch, FragmentShape shape, int size);
void transpose_fragment(float* values, FragmentShape shape);
void multiply_fragments(float* sums, const float* a, FragmentShape of_a, const float* b, FragmentShape of_b);

[[noreturn]] void trap(const char* reason);

// Calls a kernel with the values that `arguments` point to.
template <typename... Parameters>
__attribute__((no_sanitize_thread)) void call(void (*kernel)(Parameters...), void** arguments) {
  [&]<unsigned long... I>() __attribute__((no_sanitize_thread)) {
    kernel(*static_cast<Parameters*>(arguments[I])...);
  }.template operator()<__integer_pack(sizeof...(Parameters))...>();
}

}  // namespace emulator
