// Sums and means.
#pragma once

#include "monoids/item.h"
#include "monoids/twofold.h"

namespace lanefold {

// A sum that is this many bits below overflow has room for every element that a tensor can hold.
enum : int { kHeadroom = 40 };

// Integers are summed unsigned, so that they wrap.
template <class V, class I>
struct Sum {
  using Value = V;
  using Index = I;
  using State = V;
  LF_CONST int kLaws = kCommutative | (Number<V>::kFloating ? kMonotone : kExact | kWrapping);
  LF_CONST int kTraits = 0;

  // Adding +0 would turn -0 into +0.
  static LF_FN State identity() { return splat<V>(-0.0F); }
  static LF_FN V padding() { return identity(); }
  static LF_FN State lift(V x, I /*position*/) { return x; }
  static LF_FN State combine(State a, State b) { return a + b; }
  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) { return {s, s}; }
};

// An exclusive scan begins with +0.
template <class V, class I>
struct Display<Sum<V, I>> {
  static LF_FN V before(V s, Item<V, I> /*item*/) { return s + V{}; }
  static LF_FN Results<V> results(V s, Item<V, I> /*item*/) { return {s, s}; }
};

// A floating sum that keeps what each addition rounds away, so that its error does not grow with
// the length.
template <class V, class I>
struct CompensatedSum {
  using Value = V;
  using Index = I;
  using State = Twofold<V>;
  LF_CONST int kLaws = kCommutative;
  LF_CONST int kTraits = 0;

  static LF_FN State identity() { return {V{}, V{}}; }
  static LF_FN V padding() { return V{}; }
  static LF_FN State lift(V x, I /*position*/) { return {x, splat<V>(-0.0F)}; }

  static LF_FN State combine(State a, State b) { return a + b; }

  // As in torch, a sum of zeros is +0.
  static LF_FN Results<V> finish(State s, Finish<V> how) {
    const V result = (Digits<V, State>::rounded(s) + V{}) / how.parameter;
    return {result, result};
  }
};

// A run is so short that a plain tree of additions is accurate without compensation.
template <class V, class I>
struct RunFolder<CompensatedSum<V, I>> {
  template <int N>
  static LF_FN typename CompensatedSum<V, I>::State fold(Run<V, I, N> run) {
    return CompensatedSum<V, I>::lift(RunFolder<Sum<V, I>>::fold(run), I{});
  }
};

}  // namespace lanefold
