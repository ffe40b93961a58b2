// The shape of a monoid. Each is a struct over a value type V and an index type I, with:
//
//   Value, Index, State   the two parameters, and what is carried along the axis
//   kLaws                 a sum of `Law` flags
//   identity()            the state of no elements
//   lift(x, position)     the state of one element
//   combine(a, b)         the state of a's elements followed by b's
//   finish(state, how)    the results
//   padding()             for reductions: an element that changes no result when appended
//   absorbs(state, x)     optional: a quick test that appending x changes nothing
//   regroupable<N>(item)  optional: where this is false, the CPU scans one element at a time
//   settled(state)        optional: what matters of a state that nothing will be put in front of
//   weighable, weight     optional: a way to scan by plain sums; see logsum.h
#pragma once

#include "monoids/vocabulary.h"

namespace lanefold {

enum Law : int {
  // Operands may be reordered, so a reduction may group them by position modulo a width.
  kCommutative = 1,
  // Every grouping gives the same bits.
  kExact = 2,
  // A scan must not step down, so it applies each level's carry on its own, inside out.
  kMonotone = 4,
  // A scan on the CPU never splits the axis.
  kSerial = 8,
  // The state holds a position.
  kIndexed = 16,
  // The state holds a sum of exponents in an Index, which fills sooner than a position does.
  kScaled = 32,
  // These say what an `Item` has besides its element: a gain, a weight, a mask, a head.
  // A scan with a weight has two results.
  kGated = 64,
  kWeighted = 128,
  kMasked = 256,
  kSegmented = 512,
  // Integers wrap, so a result may be cut down to fewer bits.
  kWrapping = 1024,
  // The scan is a backward pass. It reads weights one position ahead, and a head ends a segment.
  kAdjoint = 2048,
};

// What a call adds to its monoid's last step.
template <class V>
struct Finish {
  // The count for a mean, the degrees of freedom for a variance, the order for a norm, else 1.
  Part<V> parameter;
  bool variant;  // a standard deviation, not a variance
  bool counts;   // whether `parameter` is only a correction, to take off the count of `Masked`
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
// rest are padding. The real ones come first unless the run has gaps.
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
