// The contract of a monoid. A monoid is a struct over a value type V and an index type I, which
// are scalars on a GPU and SIMD vectors on the CPU. It has these types and static members:
//
//   Value, Index, State   an element, a position, and the fold of some consecutive elements
//   kLaws, kTraits        sums of `Law` flags and of `Trait` flags
//   identity()            the state of no elements
//   combine(a, b)         the state of a's elements followed by b's; associative, up to rounding
//   lift(x, position)     the state of one element, unless `RunFolder` or `Stepper` supplies it
//   finish(state, how)    the `Results`
//   padding()             for reductions: an element that fills a short `Run`. It must change no
//                         result, unless the monoid's `RunFolder` skips it.
//
// States are copied as bytes: by shuffles, through scratch, and to other processes as opaque states
// (plan/problem.h, ops/shards.h). So a State must be trivially copyable. On a GPU it is whole
// 32-bit words, and on the CPU every field is a vector whose lanes are as wide as those of Index.
//
// A monoid may specialise these templates, each of which has a default:
//
//   RunFolder    below               all   folds a `Run` in a cheaper way than a tree of `combine`
//   Stepper      item.h              all   lifts and appends an `Item`, which may be a tuple
//   Display      item.h              all   gives what a scan writes, if that is not `finish`
//   QuickSteps   kernels/steps.h     GPU   scans a batch by cheaper steps, which are checked
//   Moderate     simd/moderate.h     CPU   reduces with no scaling, unless a total needs it
//   Brief        simd/shortcuts.h    CPU   reduces rows of a few vectors with a cheaper monoid
//   Attempt      simd/shortcuts.h    CPU   folds a reduction's `Run` in a way that may fail
//   kIsBulky     simd/shortcuts.h    CPU   keeps a reduction's long `RunFolder` out of line
//   OneLane      simd/serial_rows.h  CPU   scans short rows with a scalar monoid
//
// The CPU's scans (simd/lane_scan.h) also use these members, if a monoid has them:
//
//   absorbs(state, x)     a quick test that appending x changes nothing
//   settled(state)        an equivalent state, given that nothing will be combined in front of it
//   weighable, weight     a scan by plain sums of weights; see logsum.h
//   is_lower, Tier        a scan by a plain sum while elements are small; see tiered_sum.h
//   Plain, of_plain(s)    a `kScaled` monoid's form with no exponent, for `regroupable` items
//   regroupable<N>(item)  whether N such items may be scanned as a tree, and not one at a time. A
//                         `kSerial` scan must have it, unless it has `weighable`.
#pragma once

#include "monoids/vocabulary.h"

namespace lanefold {

// What is true of `combine`.
enum Law : int {
  // Operands may be reordered, so a reduction may group them by position modulo a width.
  kCommutative = 1,
  // Every grouping gives the same bits.
  kExact = 2,
  // A larger operand never gives a smaller result, even after rounding. A scan keeps that true by
  // applying each level's carry on its own, from the inside out.
  kMonotone = 4,
  // Integers wrap, so a result may be cut down to fewer bits.
  kWrapping = 8,
};

// What else the back ends must know of a monoid.
enum Trait : int {
  kIndexed = 1,     // The state holds a position.
  kScaled = 2,      // The state sums exponents in an Index, which fills sooner than a position.
  kSerial = 4,      // A scan on the CPU never splits the axis.
  kMasked = 8,      // The monoid is `Masked`.
  kSegmented = 16,  // The monoid is `Segmented`.
  kTwoValues = 32,  // A scan's second result is a value of its own.
  kHeadLast = 64,   // The scan runs against its segments, so a head is the last of its segment.
};

// What a call adds to its monoid's last step.
template <class V>
struct Finish {
  // The count for a mean, the degrees of freedom for a variance, the order for a norm, else 1.
  Part<V> parameter;
  bool variant;  // a standard deviation, not a variance
  bool counts;   // whether `parameter` is a correction to subtract from the count of `Masked`
};

// A monoid with one result gives it twice.
template <class A, class B = A>
struct Results {
  using First = A;
  using Second = B;
  A first;
  B second;
};

// Combines states as a balanced tree, in order.
template <class M, int N, int kFrom = 0, int kCount = N>
struct Tree {
  static LF_FN typename M::State fold(Array<typename M::State, N> states) {
    return M::combine(Tree<M, N, kFrom, kCount / 2>::fold(states),
                      Tree<M, N, kFrom + kCount / 2, kCount - kCount / 2>::fold(states));
  }
};
template <class M, int N, int kFrom>
struct Tree<M, N, kFrom, 1> {
  static LF_FN typename M::State fold(Array<typename M::State, N> states) {
    return states.at[kFrom];
  }
};

// Elements that one thread or lane holds, at rising positions. `count` of them are real and the
// rest are padding. The real elements come first, unless a mask has left `gaps`.
template <class V, class I, int N>
struct Run {
  V value[N];
  I position[N];
  I count;
  Part<V> parameter;  // see `Finish`
  bool gaps;
  I kept[N];  // with gaps, 1 for a real element and 0 for padding
};

template <class V, class I, int N>
LF_FN auto is_real(LF_THREAD const Run<V, I, N>& run, int k) -> decltype(I{} == I{}) {
  return run.gaps ? run.kept[k] != 0 : run.count > splat<I>(k);
}

// The state of a run. A monoid specialises this where it knows a cheaper way.
template <class M>
struct RunFolder {
  template <int N>
  static LF_FN typename M::State fold(Run<typename M::Value, typename M::Index, N> run) {
    Array<typename M::State, N> states;
    LF_UNROLL
    for (int k = 0; k < N; ++k) states.at[k] = M::lift(run.value[k], run.position[k]);
    return Tree<M, N>::fold(states);
  }
};

}  // namespace lanefold
