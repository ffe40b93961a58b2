// Maxima and minima, with and without their positions. NaN beats every number.
#pragma once

#include "monoids/monoid.h"

namespace lanefold {

template <class V, bool kFloating = Number<V>::kFloating>
struct Range {
  static LF_FN V highest() { return infinity<V>(); }
  static LF_FN V lowest() { return -infinity<V>(); }
};
template <class V>
struct Range<V, false> {
  static LF_FN V highest() { return splat<V>(~u64{0} >> (65 - 8 * sizeof(Scalar<V>))); }
  static LF_FN V lowest() { return ~highest(); }
};

// An order names the value that loses to all, and compares. Comparisons with NaN are false.
template <class V>
struct Greatest {
  static LF_FN V worst() { return Range<V>::lowest(); }
  static LF_FN auto at_least(V a, V b) -> decltype(a >= b) { return a >= b; }
};
template <class V>
struct Least {
  static LF_FN V worst() { return Range<V>::highest(); }
  static LF_FN auto at_least(V a, V b) -> decltype(a <= b) { return a <= b; }
};

template <class V, class I, class Order>
struct Extreme {
  using Value = V;
  using Index = I;
  using State = V;
  LF_CONST int kLaws = kCommutative;

  static LF_FN State identity() { return Order::worst(); }
  static LF_FN V padding() { return Order::worst(); }
  static LF_FN State lift(V x, I /*position*/) { return x; }
  static LF_FN State combine(State a, State b) { return Order::at_least(a, b) || a != a ? a : b; }
  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) { return {s, s}; }
};

// The least and the greatest.
template <class V, class I>
struct Extremes {
  using Value = V;
  using Index = I;
  using State = Pair<V>;
  using Min = Extreme<V, I, Least<V>>;
  using Max = Extreme<V, I, Greatest<V>>;
  LF_CONST int kLaws = kCommutative;

  static LF_FN State identity() { return {Min::identity(), Max::identity()}; }
  // No value suits both, so `RunFolder` goes by the count.
  static LF_FN V padding() { return V{}; }
  static LF_FN State lift(V x, I /*position*/) { return {x, x}; }
  static LF_FN State combine(State a, State b) {
    return {Min::combine(a.x, b.x), Max::combine(a.y, b.y)};
  }
  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) { return {s.x, s.y}; }
};

template <class V, class I>
struct RunFolder<Extremes<V, I>> {
  using M = Extremes<V, I>;

  template <int N>
  static LF_FN Pair<V> fold(Run<V, I, N> run) {
    Array<Pair<V>, N> states;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      states.at[k] = {run.count > k ? run.value[k] : M::Min::identity(),
                      run.count > k ? run.value[k] : M::Max::identity()};
    }
    return Tree<M, N>::fold(states);
  }
};

template <class V, class I>
struct Candidate {
  V value;
  I position;
};

// The extreme, and the first position that holds it.
template <class V, class I, class Order>
struct FirstExtreme {
  using Value = V;
  using Index = I;
  using State = Candidate<V, I>;
  LF_CONST int kLaws = kCommutative | kExact | kIndexed;

  static LF_FN State identity() { return {Order::worst(), Range<I>::highest()}; }
  static LF_FN V padding() { return Order::worst(); }
  static LF_FN State lift(V x, I position) { return {x, position}; }

  static LF_FN State combine(State a, State b) {
    const auto a_stands = Order::at_least(a.value, b.value) || a.value != a.value;
    const auto b_stands = Order::at_least(b.value, a.value) || b.value != b.value;
    const auto keep = a_stands && (!b_stands || a.position < b.position);
    return {keep ? a.value : b.value, keep ? a.position : b.position};
  }

  static LF_FN Results<V, I> finish(State s, Finish<V> /*how*/) { return {s.value, s.position}; }
};

// Positions rise along a run, so a tie needs no look at them.
template <class V, class I, class Order>
struct RunFolder<FirstExtreme<V, I, Order>> {
  struct InOrder {
    using Value = V;
    using Index = I;
    using State = Candidate<V, I>;
    static LF_FN State lift(V x, I position) { return {x, position}; }
    static LF_FN State combine(State a, State b) {
      const auto keep = Order::at_least(a.value, b.value) || a.value != a.value;
      return {keep ? a.value : b.value, keep ? a.position : b.position};
    }
  };

  template <int N>
  static LF_FN Candidate<V, I> fold(Run<V, I, N> run) {
    return RunFolder<InOrder>::fold(run);
  }
};

// The extreme, and the last position that holds it.
template <class V, class I, class Order>
struct LastExtreme {
  using Value = V;
  using Index = I;
  using State = Candidate<V, I>;
  LF_CONST int kLaws = kExact | kIndexed;

  static LF_FN State identity() { return {Order::worst(), splat<I>(-1)}; }
  static LF_FN State lift(V x, I position) { return {x, position}; }

  // Whether x is sure to leave s as it is. Most elements do, once a scan is under way.
  static LF_FN auto absorbs(State s, V x) -> decltype(x == x) {
    return !Order::at_least(x, s.value) && x == x;
  }

  // b's position is the larger one unless b is the identity, which must not win a tie.
  static LF_FN State combine(State a, State b) {
    const auto take = Order::at_least(b.value, a.value) || b.value != b.value;
    return {take ? b.value : a.value, take ? larger(a.position, b.position) : a.position};
  }

  static LF_FN Results<V, I> finish(State s, Finish<V> /*how*/) { return {s.value, s.position}; }
};

}  // namespace lanefold
