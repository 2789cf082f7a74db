// A scan
//
// A scan gives every running total: out[i] is x[0] + ... + x[i]. Each seems to need the one before, yet it can be done
// in rounds. Every element adds the one 1 place before it, then the one 2 before, then 4, and so on. After the round of
// distance d, each holds the sum of the 2d inputs that end with its own. 1024 elements take 10 rounds.
//
// Task:  scan `totals` in rounds. Take care: in a round, the element that a thread reads is one that another writes.
// Limit: at most 2,000 shared requests
// Limit: at most 40 global load requests
// Read:  docs/learn/patterns.md
// If:    "races on shared" In one round, a thread reads totals[t - distance] while its owner adds to it. The reads and
//        the writes each need a barrier after them.
// If:    "Wrong:" Follow four elements by hand, through distances 1 and 2. A thread with t < distance has nothing to
//        add.
// Hint:  A round has two halves, with a barrier after each. First read totals[t - distance] into a variable, if there
//        is such an element. Then add it to totals[t].
#include <warpsmith/testing.cuh>
using namespace warpsmith;

// One block, with a thread for each element.
__global__ void scan(const float* x, float* out, int count) {
  __shared__ float totals[1024];
  const int t = threadIdx.x;
  totals[t] = x[t];
  __syncthreads();  // every element is there
#if SOLUTION
  for (int distance = 1; distance < count; distance *= 2) {
    const float before = t >= distance ? totals[t - distance] : 0;
    __syncthreads();  // all have read the last round's totals
    totals[t] += before;
    __syncthreads();  // all have written this round's
  }
#else
  // TODO
#endif
  out[t] = totals[t];
}

void solve(const float* x, float* out, int count) { scan<<<1, count>>>(x, out, count); }

int main() {
  for (const int count : {37, 1000}) {
    const test::Input<float> x(count);
    const test::Output<float> out(count);
    solve(x, out, count);
    test::expect("out", out, [&](int i) { return test::sum(i + 1, [&](int j) { return x.at(j); }); });
  }
  return test::passed();
}
