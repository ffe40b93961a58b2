// The collectives of lanefold's kernels, for a kernel of one's own. See docs/collectives.md.
//
// M is any struct with a `State`, a static `identity()` and a static, associative `combine(a, b)`.
// `tid` numbers the threads of a block, and items lie in the order of their threads.
#pragma once

#include "kernels/collectives.h"
#include "monoids/table.h"

namespace lanefold {

template <class M, class = void>
struct LawsOf {
  LF_CONST int kValue = 0;
};
template <class M>
struct LawsOf<M, decltype(static_cast<void>(M::kLaws))> {
  LF_CONST int kValue = M::kLaws;
};

// M with a state of whole words, which is what shuffles move.
template <class M>
struct Boxed {
  struct State {
    alignas(4) alignas(typename M::State) typename M::State value;
  };
  LF_CONST int kLaws = LawsOf<M>::kValue;

  static LF_FN State identity() { return {M::identity()}; }
  static LF_FN State combine(State a, State b) { return {M::combine(a.value, b.value)}; }
};

// Collectives over each kLanes adjacent lanes, a power of two. The whole warp must call them.
template <class M, int kLanes = kWarpSize>
struct Warp {
  static_assert(kLanes <= kWarpSize && (kLanes & (kLanes - 1)) == 0, "kLanes must divide a warp");
  using State = typename M::State;
  using Scanner = TeamScan<Boxed<M>, kWarpSize, kLanes>;
  using Left = Carries<Boxed<M>, Scanner::kLevels + 1>;

  // Returns the total to every lane.
  static LF_FN State reduce(State x, u32 tid) {
    return shuffle(TeamReduce<Boxed<M>, kWarpSize, kLanes>::reduce_lanes({x}, tid),
                   tid & ~(kLanes - 1U))
        .value;
  }

  static LF_FN State inclusive_scan(State x, u32 tid) {
    Left left = Left::none();
    return Scanner::scan_lanes({x}, left, tid).value;
  }

  static LF_FN State exclusive_scan(State x, u32 tid, State initial = M::identity()) {
    Left left = Left::none();
    Scanner::scan_lanes({x}, left, tid);
    Left::push(left, Scanner::kLevels, {initial});
    return Left::apply(left, Left::start(left)).value;
  }
};

// Collectives over a block, all of whose kThreads threads must call them. Only the first `count`
// items are valid. Each call returns their total to every thread, and `shared` can then be reused.
template <class M, int kThreads>
struct Block {
  using State = typename M::State;
  using Box = typename Boxed<M>::State;
  using Scanner = TeamScan<Boxed<M>, kThreads, kThreads>;
  using Reducer = TeamReduce<Boxed<M>, kThreads, kThreads>;
  using Left = Carries<Boxed<M>, Scanner::kLevels + 1>;

  struct Shared {
    typename Scanner::Shared scan;
    typename Reducer::Shared reduce;
    Box broadcast;
  };
  // Pass this in place of `Shared` for a reduction that uses no shuffles.
  struct Tree {
    Box node[kThreads];
  };

  template <int N>
  static LF_FN State reduce(Array<State, N> items, LF_SHARED Shared& shared, u32 tid,
                            int count = kThreads * N) {
    return broadcast(Reducer::reduce(total_of(items, tid, count), shared.reduce, tid), shared, tid)
        .value;
  }

  template <int N>
  static LF_FN State reduce(Array<State, N> items, LF_SHARED Tree& shared, u32 tid,
                            int count = kThreads * N) {
    shared.node[tid] = total_of(items, tid, count);
    block_barrier();
    for (u32 step = 1; step < kThreads; step *= 2) {
      if (tid % (2 * step) == 0 && tid + step < kThreads) {
        shared.node[tid] = Boxed<M>::combine(shared.node[tid], shared.node[tid + step]);
      }
      block_barrier();
    }
    const Box total = shared.node[0];
    block_barrier();
    return total.value;
  }

  // These scan the valid items in place. The total that they return does not include `initial`.
  template <int N>
  static LF_FN State inclusive_scan(LF_THREAD Array<State, N>& items, LF_SHARED Shared& shared,
                                    u32 tid, int count = kThreads * N,
                                    State initial = M::identity()) {
    return scan_from<false>(items, shared, tid, count, initial);
  }
  template <int N>
  static LF_FN State exclusive_scan(LF_THREAD Array<State, N>& items, LF_SHARED Shared& shared,
                                    u32 tid, int count = kThreads * N,
                                    State initial = M::identity()) {
    return scan_from<true>(items, shared, tid, count, initial);
  }

  // The first warp calls `prefix(total)`, and lane 0's result is the initial value, as in CUB.
  template <int N, class Prefix>
  static LF_FN State inclusive_scan_tile(LF_THREAD Array<State, N>& items, LF_SHARED Shared& shared,
                                         u32 tid, int count, LF_THREAD Prefix& prefix) {
    return scan_tile<false>(items, shared, tid, count, prefix);
  }
  template <int N, class Prefix>
  static LF_FN State exclusive_scan_tile(LF_THREAD Array<State, N>& items, LF_SHARED Shared& shared,
                                         u32 tid, int count, LF_THREAD Prefix& prefix) {
    return scan_tile<true>(items, shared, tid, count, prefix);
  }

 private:
  template <int N>
  static LF_FN Box total_of(Array<State, N> items, u32 tid, int count) {
    const int first = static_cast<int>(tid) * N;
    Box total = choose(first < count, Box{items.at[0]}, Boxed<M>::identity());
    LF_UNROLL
    for (int k = 1; k < N; ++k) {
      if (first + k < count) total = Boxed<M>::combine(total, {items.at[k]});
    }
    return total;
  }

  static LF_FN Box broadcast(Box from_first, LF_SHARED Shared& shared, u32 tid) {
    if (tid == 0) shared.broadcast = from_first;
    block_barrier();
    const Box value = shared.broadcast;
    block_barrier();
    return value;
  }

  template <bool kExclusive, int N>
  static LF_FN void replay(LF_THREAD Array<State, N>& items, u32 tid, int count, Left left,
                           Box initial) {
    Left::push(left, Scanner::kLevels, initial);
    Box state = Left::start(left);
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      if (static_cast<int>(tid) * N + k >= count) continue;
      const Box after = Boxed<M>::combine(state, {items.at[k]});
      items.at[k] = Left::apply(left, choose(kExclusive, state, after)).value;
      state = after;
    }
  }

  template <bool kExclusive, int N>
  static LF_FN State scan_from(LF_THREAD Array<State, N>& items, LF_SHARED Shared& shared, u32 tid,
                               int count, State initial) {
    Left left = Left::none();
    const Box total = Scanner::scan(total_of(items, tid, count), left, shared.scan, tid);
    block_barrier();
    replay<kExclusive>(items, tid, count, left, {initial});
    return total.value;
  }

  template <bool kExclusive, int N, class Prefix>
  static LF_FN State scan_tile(LF_THREAD Array<State, N>& items, LF_SHARED Shared& shared, u32 tid,
                               int count, LF_THREAD Prefix& prefix) {
    Left left = Left::none();
    const Box total = Scanner::scan(total_of(items, tid, count), left, shared.scan, tid);
    Box initial = total;
    if (tid < kWarpSize) initial.value = prefix(total.value);
    replay<kExclusive>(items, tid, count, left, broadcast(initial, shared, tid));
    return total.value;
  }
};

// The built-in monoids, over numbers of 32 or 64 bits.
namespace monoids {
template <class T>
using Sum = lanefold::Sum<T, i32>;
template <class T>
using Product =
    Either<Number<T>::kFloating, ScaledProduct<T, i32, false>, lanefold::Product<T, i32>>;
template <class T>
using Min = Extreme<T, i32, Least<T>>;
template <class T>
using Max = Extreme<T, i32, Greatest<T>>;
template <class T, class Index = i32>
using Argmin = FirstExtreme<T, Index, Least<T>>;
template <class T, class Index = i32>
using Argmax = FirstExtreme<T, Index, Greatest<T>>;
template <class T>
using Welford = lanefold::Welford<T, i32, false>;
}  // namespace monoids

// A built-in monoid's state for one element.
template <class M>
LF_FN typename M::State lift(typename M::Value x, typename M::Index position = 0) {
  return Stepper<M>::lift({x, position, 1, 0, {}});
}

// The results of a built-in monoid's state. A variance is divided by `freedom`.
template <class M>
LF_FN auto finish(typename M::State state, typename M::Value freedom = 1)
    -> decltype(M::finish(state, {})) {
  return M::finish(state, {freedom, false, false});
}

}  // namespace lanefold
