// Picks each sequence's next token from its logits, and moves the sequence on by one. A block has one sequence.
//
// Top-k, top-p and min-p each keep the tokens above some score, so nothing is sorted: a radix select finds that score
// in two passes. All sums are of integers, so the same seed gives the same token in whatever order the threads run.
#include <warpsmith/activations.cuh>
#include <warpsmith/dependent_launch.cuh>
#include <warpsmith/vector.cuh>
using namespace warpsmith;

constexpr int THREADS = 1024;
constexpr uint8_t SEEN = 1, END = 2;
constexpr int64_t FAILED = 1ull << 63;

// They lie in device memory, so that one CUDA graph serves any.
struct Settings {
  double temperature;  // 0 is greedy
  double top_k, top_p, min_p, penalty;
  double shortest;  // no end token is picked for a place before this
  double pad;       // what a sequence that has ended gets
};

template <typename T>
struct Arguments {
  const T* logits;
  const Settings* settings;
  const int64_t* seeds;
  uint8_t* marks;  // SEEN and END, for each token of each sequence
  int64_t *tokens, *positions, *lengths, *has_ended, *history;
  int64_t logits_pitch, history_pitch;
  int vocabulary;
};

// A token's rank is how far its score lies below the best, in fixed point: the mantissa of a float from 32 to 64.
// Tokens further down are left out, since each is under 1e-13 as likely as the best.
constexpr float RANGE = 32;
constexpr uint32_t RANK_0 = 0x42000000, LAST_RANK = (1 << 23) - 1;
constexpr int LOW_BITS = 11, BINS = (LAST_RANK >> LOW_BITS) + 1;
constexpr float MASS_OF_BEST = 0x1p31f;

__device__ __forceinline__ uint32_t rank_of(float gap) { return __float_as_uint(gap + RANGE) - RANK_0; }
__device__ __forceinline__ float odds_of(uint32_t rank) {
  return fast_exp2((RANGE - __uint_as_float(rank + RANK_0)) * LOG2_OF_E);
}

struct Scan {
  uint64_t before, total;
};

// The sum over the threads before this one, and over all.
__device__ __forceinline__ Scan scan(uint64_t own) {
  __shared__ uint64_t of_warp[THREADS / WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  auto inclusive = [&](uint64_t sum) {
    for (int distance = 1; distance < WARP; distance *= 2)
      if (const uint64_t other = __shfl_up_sync(ALL_LANES, sum, distance); lane >= distance) sum += other;
    return sum;
  };
  const uint64_t in_warp = inclusive(own);
  __syncthreads();  // the last call has been read
  if (lane == WARP - 1) of_warp[warp] = in_warp;
  __syncthreads();
  const uint64_t warps = inclusive(of_warp[lane]);
  return {__shfl_sync(ALL_LANES, warps, warp) - of_warp[warp] + in_warp - own, __shfl_sync(ALL_LANES, warps, WARP - 1)};
}

// SplitMix64, from Steele et al., https://doi.org/10.1145/2714064.2660195.
__device__ __forceinline__ uint64_t random_bits(uint64_t seed, uint64_t count) {
  uint64_t bits = seed + count * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// The rank at which the weights, summed from the best token down, reach a target.
struct Cut {
  uint32_t rank, before, tied;  // the last two are the weight of the better tokens, and of those at that rank
};

template <typename T, int VECTOR>
struct Row {
  const T* logits;
  const uint8_t* marks;
  int vocabulary;
  float penalty;
  bool may_end;
  float best, coldness;

  // Calls `visit(token, score)` for this thread's tokens, in order.
  template <typename Visit>
  __device__ __forceinline__ void scores(Visit visit) const {
    const float reciprocal = __fdividef(1, penalty);
    const bool reads_marks = penalty != 1 || !may_end;
#pragma unroll 4
    for (int first = threadIdx.x * VECTOR; first < vocabulary; first += THREADS * VECTOR) {
      const Vector<T, VECTOR> values = load<VECTOR>(logits + first);
      const Vector<uint8_t, VECTOR> mark = load_or_zero<VECTOR>(marks + first, reads_marks);
      float found[VECTOR];
      int any = 0;
      for (int i = 0; i < VECTOR; ++i) found[i] = float(values.at[i]), any |= mark.at[i];
      if (any)
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          if (mark.at[i] & SEEN) found[i] *= found[i] < 0 ? penalty : reciprocal;
          if (mark.at[i] & END && !may_end) found[i] = -INFINITY;
        }
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) visit(first + i, found[i]);
    }
  }

  // Calls `visit(token, rank)` for those from rank `first` to `last`.
  template <typename Visit>
  __device__ __forceinline__ void ranks(uint32_t first, uint32_t last, Visit visit) const {
    scores([&](int token, float score) {
      if (const uint32_t rank = rank_of((best - score) * coldness); rank - first <= last - first) visit(token, rank);
    });
  }

  // The first of the best tokens, as `torch.argmax` gives it. NaN counts as the best.
  __device__ __forceinline__ int find_best() {
    __shared__ unsigned long long winner;
    if (threadIdx.x == 0) winner = 0;
    __syncthreads();
    float top = -INFINITY;
    uint32_t where = 0;
    scores([&](int token, float score) {
      if (!(score <= top) && top == top) top = score, where = token;
    });
    const uint32_t bits = __float_as_uint(top);
    uint32_t order = top != top ? ~0u : top < 0 ? ~bits : bits | 1u << 31;  // as an integer that sorts alike
    unsigned long long own = uint64_t(order) << 32 | ~where;
    for (int distance = 1; distance < WARP; distance *= 2) own = max(own, __shfl_xor_sync(ALL_LANES, own, distance));
    if (threadIdx.x % WARP == 0) atomicMax(&winner, own);
    __syncthreads();
    order = winner >> 32;
    best = __uint_as_float(order >> 31 ? order ^ 1u << 31 : ~order);
    return ~uint32_t(winner);
  }

  // Among the ranks up to `last`. If their weights fall short of the target, the cut is there, and nothing is tied.
  template <typename Weigh>
  __device__ __forceinline__ Cut cut(uint32_t target, uint32_t last, Weigh weigh) const {
    __shared__ uint32_t bins[BINS];
    __shared__ Cut shared;
    constexpr int OWN = BINS / THREADS;
    uint32_t* own = bins + threadIdx.x * OWN;
    Cut found = {0, 0, 0};
    for (int shift = LOW_BITS; shift >= 0; shift -= LOW_BITS) {
      for (int i = 0; i < OWN; ++i) own[i] = 0;
      __syncthreads();
      ranks(found.rank, shift ? last : min(last, found.rank + (1 << LOW_BITS) - 1),
            [&](int, uint32_t rank) { atomicAdd(&bins[(rank - found.rank) >> shift], weigh(rank)); });
      __syncthreads();
      uint32_t sum = 0;
      for (int i = 0; i < OWN; ++i) sum += own[i];
      const Scan sums = scan(sum);
      if (found.before + sums.total < target) return {last, 0, 0};
      uint32_t before = found.before + sums.before;
      for (int i = 0; i < OWN; before += own[i++])
        if (before < target && before + own[i] >= target)
          shared = {found.rank + ((threadIdx.x * OWN + i) << shift), before, own[i]};
      __syncthreads();
      found = shared;
    }
    return found;
  }

  __device__ __forceinline__ int draw(const Settings& settings, uint64_t bits) const {
    uint32_t last = LAST_RANK;
    float share = 1;  // of the tokens at that rank, how many are kept
    auto mass = [&](uint32_t rank) { return __float2uint_rn(odds_of(rank) * (rank == last ? share : 1) * MASS_OF_BEST); };
    auto own_mass = [&] {
      uint64_t sum = 0;
      ranks(0, last, [&](int, uint32_t rank) { sum += mass(rank); });
      return sum;
    };

    if (settings.top_k < vocabulary) last = cut(settings.top_k, last, [](uint32_t) { return 1u; }).rank;
    if (settings.top_p < 1) {
      const float unit = MASS_OF_BEST * MASS_OF_BEST / scan(own_mass()).total;
      auto probability = [&](uint32_t rank) { return __float2uint_rn(odds_of(rank) * unit); };
      const uint32_t target = max(1u, uint32_t(settings.top_p * MASS_OF_BEST));
      const Cut found = cut(target, last, probability);
      last = found.rank;
      // A sort would keep some of the tokens that tie at the cut. They all share that probability instead.
      if (const uint32_t one = probability(last); found.tied)
        share = float((target - found.before + one - 1) / one) / float(found.tied / one);
    }
    if (const uint32_t least = rank_of(-logf(settings.min_p)); least < last) last = least, share = 1;

    // The token is where a uniform point falls among all the masses, laid end to end.
    __shared__ int drawn;
    const uint64_t own = own_mass();
    const Scan sums = scan(own);
    if (uint64_t point = __umul64hi(bits, sums.total) - sums.before; point < own)
      ranks(0, last, [&](int token, uint32_t rank) {
        if (point < mass(rank)) drawn = token;
        point -= mass(rank);  // which wraps around after that token
      });
    __syncthreads();
    return drawn;
  }
};

template <typename T, int VECTOR>
__global__ __launch_bounds__(THREADS, 1) void sample(const __grid_constant__ Arguments<T> given) {
  wait_for_previous_kernel();
  const int64_t sequence = blockIdx.x, place = given.lengths[sequence] + 1;
  const Settings settings = *given.settings;
  uint8_t* marks = given.marks + sequence * given.vocabulary;
  const bool has_ended = given.has_ended[sequence];
  int64_t token = settings.pad;

  if (!has_ended) {
    Row<T, VECTOR> row = {given.logits + sequence * given.logits_pitch, marks, given.vocabulary,
                          float(settings.penalty), place >= settings.shortest};
    token = row.find_best();
    if (settings.temperature > 0) {
      row.coldness = 1 / settings.temperature;
      token = isfinite(row.best) ? row.draw(settings, random_bits(given.seeds[sequence], place)) : FAILED;
    }
  }

  __syncthreads();  // every thread has read what changes here
  if (threadIdx.x > 0) return;
  if (0 <= token && token < given.vocabulary) {  // else the model could not look it up
    given.has_ended[sequence] = has_ended || marks[token] & END;
    given.tokens[sequence] = token;
    marks[token] |= SEEN;
  }
  given.history[sequence * given.history_pitch + place] = token;
  given.lengths[sequence] = place;
  given.positions[sequence] += 1;
}
