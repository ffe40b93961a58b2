// Scans and reductions over a team: a power-of-two number of threads, within a warp or across
// several, or else a whole block of any size. Every thread of the block takes part, each with its
// own team. Operands stay in order.
#pragma once

#include "monoids/wrappers.h"

namespace lanefold {

enum : u32 { kWarpSize = 32 };

// The base-2 logarithm of N, rounded up.
template <int N>
struct Log2 {
  LF_CONST int kValue = 1 + Log2<(N + 1) / 2>::kValue;
};
template <>
struct Log2<1> {
  LF_CONST int kValue = 0;
};

template <class T>
using Words = Array<u32, sizeof(T) / 4>;

// The value that `lane` holds.
template <class T>
LF_FN T shuffle(T value, u32 lane) {
  Words<T> words = bit_cast<Words<T>>(value);
  LF_UNROLL
  for (u32 k = 0; k < sizeof(T) / 4; ++k) words.at[k] = shuffle_word(words.at[k], lane % kWarpSize);
  return bit_cast<T>(words);
}

// What lies left of a thread's run: one total for each level of the tree, innermost first.
//
// A rounded sum stays monotone only if each level's total is added to the finished level inside it,
// so a monotone monoid keeps the totals apart. Any other monoid combines them into one.
template <class M, int kLevels>
struct Carries {
  using State = typename M::State;
  LF_CONST bool kApart = (M::kLaws & kMonotone) != 0;
  LF_CONST int kKept = kApart ? kLevels : 1;
  State level[kKept];

  static LF_FN Carries none() {
    Carries carries;
    LF_UNROLL
    for (int k = 0; k < kKept; ++k) carries.level[k] = M::identity();
    return carries;
  }

  static LF_FN void push(LF_THREAD Carries& carries, int k, State left) {
    if (!kApart) left = M::combine(left, carries.level[0]);
    carries.level[kApart ? k : 0] = left;
  }

  // A run is scanned from `start`, and each of its states goes through `apply`.
  static LF_FN State start(Carries carries) {
    if (kApart) return M::identity();
    return carries.level[0];
  }
  static LF_FN State apply(Carries carries, State state) {
    LF_UNROLL
    for (int k = 0; k < (kApart ? kLevels : 0); ++k) state = M::combine(carries.level[k], state);
    return state;
  }
};

// Carries from before a segment's head are dropped once here, and not for every element.
template <class M, int kLevels>
struct Carries<Segmented<M>, kLevels> {
  using State = typename Segmented<M>::State;
  using Inner = Carries<M, kLevels>;
  Inner inner;
  bool headed;

  static LF_FN Carries none() { return {Inner::none(), false}; }
  static LF_FN void push(LF_THREAD Carries& carries, int k, State left) {
    if (carries.headed) return;
    Inner::push(carries.inner, k, left.inner);
    carries.headed = left.headed != 0;
  }
  static LF_FN State start(Carries carries) { return {Inner::start(carries.inner), 0}; }
  static LF_FN State apply(Carries carries, State state) {
    return {choose(state.headed != 0, state.inner, Inner::apply(carries.inner, state.inner)),
            carries.headed ? 1 : state.headed};
  }
};

// A thread's rank within its aligned group of `reach` threads, where reach <= kMostReach.
template <u32 kMostReach>
LF_FN u32 rank_within(u32 reach, u32 tid) {
  // Only a whole block is not a power of two.
  return (kMostReach & (kMostReach - 1)) == 0 ? tid & (reach - 1) : tid;
}

// A scan over teams of kTeam threads that lie kStride apart. If kTeam is a power of two, a block
// may pass a smaller `team`, and gets the same bits as from a scan compiled for that size.
template <class M, int kThreads, int kTeam, int kStride = 1>
struct TeamScan {
  using State = typename M::State;
  LF_CONST u32 kReach = kTeam * kStride;
  LF_CONST u32 kPitch = kStride < kWarpSize ? kWarpSize : kStride;
  // A team has kLanes threads in each of kWarps warps.
  LF_CONST u32 kLanes = kReach < kPitch ? 1 << Log2<kTeam>::kValue : kPitch / kStride;
  LF_CONST u32 kWarps = (kTeam + kLanes - 1) / kLanes;
  LF_CONST bool kRagged = kTeam % kLanes != 0;
  LF_CONST int kLaneLevels = Log2<kLanes>::kValue;
  LF_CONST int kLevels = kLaneLevels + (kWarps > 1 ? 1 : 0);

  // A barrier must separate two scans that use the same `Shared`.
  struct Shared {
    State warp_total[kWarps > 1 ? kThreads / kTeam * kWarps : 1];
  };

  // Returns the inclusive scan within a warp, and pushes the first kLaneLevels carries.
  template <int N>
  static LF_FN State scan_lanes(State state, LF_THREAD Carries<M, N>& carries, u32 tid,
                                u32 team = kTeam) {
    // At each level, the right half of a group takes the total of the left.
    LF_UNROLL
    for (int level = 0; level < kLaneLevels; ++level) {
      if (1U << level >= team) break;
      const u32 width = kStride << level;
      const State left = shuffle(state, (tid & ~width) | (width - kStride));
      if ((tid & width) != 0) {
        state = M::combine(left, state);
        Carries<M, N>::push(carries, level, left);
      }
    }
    return state;
  }

  // Pushes the first kLevels carries, and returns the team's total to each of its threads.
  template <int N>
  static LF_FN State scan(State state, LF_THREAD Carries<M, N>& carries, LF_SHARED Shared& shared,
                          u32 tid, u32 team = kTeam) {
    state = scan_lanes(state, carries, tid, team);
    if (team == 1) return state;
    const u32 lanes = kRagged ? kLanes : smaller(team, u32{kLanes});
    const u32 last = smaller(tid | (lanes - 1) * kStride, kRagged ? kThreads - 1U : ~0U);
    if (team <= kLanes) return shuffle(state, last);

    const u32 rank = rank_within<kReach>(team * kStride, tid);
    const u32 warp = rank / kPitch;
    LF_SHARED State* totals = shared.warp_total + (tid - rank) / kPitch * kStride + tid % kStride;
    if (tid == last) totals[warp * kStride] = state;
    block_barrier();
    State left = M::identity();
    State total = totals[0];
    LF_UNROLL
    for (u32 k = 1; k < kWarps; ++k) {
      if (k * kLanes >= team) break;
      if (k == warp) left = total;
      total = M::combine(total, totals[k * kStride]);
    }
    Carries<M, N>::push(carries, kLaneLevels, left);
    return total;
  }
};

// A reduction over teams of kTeam threads that lie kStride apart. `team` is as in `TeamScan`.
template <class M, int kThreads, int kTeam, int kStride = 1>
struct TeamReduce {
  using State = typename M::State;
  LF_CONST u32 kReach = kTeam * kStride;
  LF_CONST u32 kPitch = kStride < kWarpSize ? kWarpSize : kStride;
  LF_CONST bool kCrossesWarps = kReach > kPitch;
  LF_CONST bool kRagged = (kTeam & (kTeam - 1)) != 0;

  // A barrier must separate two reductions that use the same `Shared`.
  struct Shared {
    State partial[kCrossesWarps ? (kThreads + kPitch - 1) / kPitch * kStride : 1];
  };

  static LF_FN bool leads(u32 tid, u32 team = kTeam) {
    return rank_within<kReach>(team * kStride, tid) < kStride;
  }

  // Reduces the team's threads within each warp.
  static LF_FN State reduce_lanes(State state, u32 tid, u32 team = kTeam) {
    LF_UNROLL
    for (u32 step = kStride; step < kReach && step < kWarpSize; step *= 2) {
      if (step >= team * kStride) break;
      const State right = shuffle(state, tid + step);
      if (!kRagged || tid + step < kThreads) state = M::combine(state, right);
    }
    return state;
  }

  // The team's total, in the thread that `leads` it.
  static LF_FN State reduce(State state, LF_SHARED Shared& shared, u32 tid, u32 team = kTeam) {
    state = reduce_lanes(state, tid, team);
    if (team * kStride <= kPitch) return state;

    const u32 slot = tid / kPitch * kStride + tid % kPitch;
    if (tid % kPitch < kStride) shared.partial[slot] = state;
    block_barrier();
    if (leads(tid, team)) {
      for (u32 k = 1; k * kPitch < team * kStride; ++k) {
        state = M::combine(state, shared.partial[slot + k * kStride]);
      }
    }
    return state;
  }
};

}  // namespace lanefold
