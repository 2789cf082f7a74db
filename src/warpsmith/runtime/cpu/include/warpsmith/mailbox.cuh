// Stands in for primitives/include/warpsmith/mailbox.cuh. Here, to receive is a barrier of the whole cluster.
#pragma once

#include <warpsmith/cluster.cuh>

namespace warpsmith {

template <int LETTERS>
struct Mailbox {
  alignas(16) float slots[4 * LETTERS];

  __forceinline__ void init() {}

  template <typename Letter>
  __forceinline__ void send(Letter letter, int slot, int rank) {
    in_block(reinterpret_cast<Letter*>(slots), rank)[slot] = letter;
  }

  template <typename Letter>
  __forceinline__ const Letter* receive(int) {
    cluster_sync();
    return reinterpret_cast<const Letter*>(slots);
  }
};

}  // namespace warpsmith
