// Messages between the blocks of a cluster (sm_90).
//
// `cluster_sync` would do, but it is a fence: it waits for the block's stores to global memory, and empties L1.
// A letter is counted by the receiver's barrier as it lands, and orders nothing but itself.
#pragma once

#include <warpsmith/cluster.cuh>
#include <warpsmith/tma.cuh>

namespace warpsmith {

// The address of the same shared variable in the block of that rank.
__device__ __forceinline__ uint32_t twin(const void* variable, int rank) {
  uint32_t theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(shared_address(variable)), "r"(rank));
  return theirs;
}

// Stores one, two or four floats in another block, whose barrier `counter` counts the bytes.
template <typename Letter>
__device__ __forceinline__ void send(uint32_t to, Letter letter, uint32_t counter) {
  const float* f = reinterpret_cast<const float*>(&letter);
#define WARPSMITH_SEND(SHAPE, VALUES, ...)                                                                  \
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes" SHAPE ".f32 [%0], " VALUES ", [%1];" \
               ::"r"(to), "r"(counter), __VA_ARGS__ : "memory")
  if constexpr (sizeof(Letter) == 4) WARPSMITH_SEND("", "%2", "f"(f[0]));
  else if constexpr (sizeof(Letter) == 8) WARPSMITH_SEND(".v2", "{%2, %3}", "f"(f[0]), "f"(f[1]));
  else WARPSMITH_SEND(".v4", "{%2, %3, %4, %5}", "f"(f[0]), "f"(f[1]), "f"(f[2]), "f"(f[3]));
#undef WARPSMITH_SEND
}

// In shared memory. Each round brings it LETTERS letters of one type, which is made of one, two or four floats.
template <int LETTERS>
struct Mailbox {
  alignas(16) float slots[4 * LETTERS];
  Barrier delivered;

  // For one thread. A barrier of the cluster must follow before anyone sends.
  __device__ __forceinline__ void init() { delivered.init(1); }

  // To this mailbox's twin in the block of that rank, whose threads must have read the last round's letters.
  template <typename Letter>
  __device__ __forceinline__ void send(Letter letter, int slot, int rank) {
    warpsmith::send(twin(reinterpret_cast<Letter*>(slots) + slot, rank), letter, twin(&delivered, rank));
  }

  // For every thread of the block. Waits for all the letters of a round, counted from 0.
  template <typename Letter>
  __device__ __forceinline__ const Letter* receive(int round) {
    if (threadIdx.x == 0) delivered.expect(LETTERS * sizeof(Letter));
    delivered.wait(round);
    return reinterpret_cast<const Letter*>(slots);
  }
};

}  // namespace warpsmith
