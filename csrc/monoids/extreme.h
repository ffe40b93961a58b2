// Maxima and minima, with and without their positions. NaN beats every number.
#pragma once

#include "monoids/monoid.h"

namespace lanefold {

// The ends of the range of elements T, which are held as V.
template <class V, class T = Scalar<V>, bool kFloating = Number<V>::kFloating>
struct Range {
  static LF_FN V highest() { return infinity<V>(); }
  static LF_FN V lowest() { return -infinity<V>(); }
};
template <class V, class T>
struct Range<V, T, false> {
  LF_CONST bool kSigned =
      !Same<T, boolean>::kValue && !Same<T, u8>::kValue && Part<Held<T>>(-1) < 1;
  LF_CONST int kDigits = Same<T, boolean>::kValue ? 1 : 8 * sizeof(T) - (kSigned ? 1 : 0);
  static LF_FN V highest() { return splat<V>(~u64{0} >> (64 - kDigits)); }
  static LF_FN V lowest() { return kSigned ? ~highest() : V{}; }
};

template <class V, bool kInHardware = Hardware<V>::kPresent>
struct Compare {
  static LF_FN V max(V a, V b) { return a == a ? larger(a, b) : a; }
  static LF_FN V min(V a, V b) { return a == a ? smaller(a, b) : a; }
};
template <class V>
struct Compare<V, true> {
  static LF_FN V max(V a, V b) { return Hardware<V>::max(a, b); }
  static LF_FN V min(V a, V b) { return Hardware<V>::min(a, b); }
};

// An order gives the value that loses to every other, and compares. Comparisons with NaN are false.
template <class V, class T = Scalar<V>>
struct Greatest {
  static LF_FN V worst() { return Range<V, T>::lowest(); }
  static LF_FN V better(V a, V b) { return Compare<V>::max(a, b); }
  static LF_FN auto at_least(V a, V b) -> decltype(a >= b) { return a >= b; }
};
template <class V, class T = Scalar<V>>
struct Least {
  static LF_FN V worst() { return Range<V, T>::highest(); }
  static LF_FN V better(V a, V b) { return Compare<V>::min(a, b); }
  static LF_FN auto at_least(V a, V b) -> decltype(a <= b) { return a <= b; }
};

template <class V, class I, class Order>
struct Extreme {
  using Value = V;
  using Index = I;
  using State = V;
  LF_CONST int kLaws = kCommutative;
  LF_CONST int kTraits = 0;

  static LF_FN State identity() { return Order::worst(); }
  static LF_FN V padding() { return Order::worst(); }
  static LF_FN State lift(V x, I /*position*/) { return x; }
  static LF_FN State combine(State a, State b) { return Order::better(a, b); }
  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) { return {s, s}; }
};

// The minimum and the maximum together, as in torch.aminmax.
template <class V, class I, class T>
struct Extremes {
  using Value = V;
  using Index = I;
  using State = Pair<V>;
  using Min = Extreme<V, I, Least<V, T>>;
  using Max = Extreme<V, I, Greatest<V, T>>;
  LF_CONST int kLaws = kCommutative;
  LF_CONST int kTraits = 0;

  static LF_FN State identity() { return {Min::identity(), Max::identity()}; }
  // No padding is neutral for both extremes, so `RunFolder` skips the padding by its count.
  static LF_FN V padding() { return V{}; }
  static LF_FN State lift(V x, I /*position*/) { return {x, x}; }
  static LF_FN State combine(State a, State b) {
    return {Min::combine(a.x, b.x), Max::combine(a.y, b.y)};
  }
  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) { return {s.x, s.y}; }
};

template <class V, class I, class T>
struct RunFolder<Extremes<V, I, T>> {
  using M = Extremes<V, I, T>;

  template <int N>
  static LF_FN Pair<V> fold(Run<V, I, N> run) {
    Array<Pair<V>, N> states;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      states.at[k] = {is_real(run, k) ? run.value[k] : M::Min::identity(),
                      is_real(run, k) ? run.value[k] : M::Max::identity()};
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
  LF_CONST int kLaws = kCommutative | kExact;
  LF_CONST int kTraits = kIndexed;

  static LF_FN State identity() { return {Order::worst(), Range<I>::highest()}; }
  static LF_FN V padding() { return Order::worst(); }
  static LF_FN State lift(V x, I position) { return {x, position}; }

  static LF_FN State combine(State a, State b) {
    const auto a_stands = Order::at_least(a.value, b.value) || a.value != a.value;
    const auto b_stands = Order::at_least(b.value, a.value) || b.value != b.value;
    const auto keep = a_stands && (!b_stands || a.position < b.position);
    return {keep ? a.value : b.value, keep ? a.position : b.position};
  }

  static LF_FN Results<V, I> finish(State s, Finish<V> /*how*/) {
    return {s.value, s.position == Range<I>::highest() ? I{} - 1 : s.position};
  }
};

// Positions rise along a run, so the left element wins a tie, unless a mask has made it padding.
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
    if (!run.gaps) return RunFolder<InOrder>::fold(run);
    Array<Candidate<V, I>, N> states;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      states.at[k] = {run.value[k], is_real(run, k) ? run.position[k] : Range<I>::highest()};
    }
    return Tree<FirstExtreme<V, I, Order>, N>::fold(states);
  }
};

// The extreme, and the last position that holds it.
template <class V, class I, class Order>
struct LastExtreme {
  using Value = V;
  using Index = I;
  using State = Candidate<V, I>;
  LF_CONST int kLaws = kExact;
  LF_CONST int kTraits = kIndexed;

  static LF_FN State identity() { return {Order::worst(), splat<I>(-1)}; }
  static LF_FN State lift(V x, I position) { return {x, position}; }

  // Whether appending x is sure to leave s unchanged, as most elements of a long scan do.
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
