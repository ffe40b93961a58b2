// A running sum that no grouping overflows, for elements that have no wider type to be summed in.
#pragma once

#include "monoids/sum.h"

namespace lanefold {

// Elements near the top of the range are scaled down, and summed apart from the others. Each tier
// is a plain sum, so the whole never steps down either.
template <class V, class I>
struct TieredSum {
  using Value = V;
  using Index = I;
  using Tier = Sum<V, I>;
  struct State {
    V lower;
    V upper;
  };
  LF_CONST int kLaws = Tier::kLaws;
  LF_CONST int kTraits = 0;

  static LF_FN auto is_lower(V x) -> decltype(x == x) {
    return binade(x) < two_to<V>(Number<V>::kBias - kHeadroom);
  }

  static LF_FN State identity() { return {Tier::identity(), Tier::identity()}; }
  static LF_FN State lift(V x, I /*position*/) {
    return {is_lower(x) ? x : Tier::identity(),
            (is_lower(x) ? Tier::identity() : x) * two_to<V>(-kHeadroom)};
  }
  static LF_FN State combine(State a, State b) { return {a.lower + b.lower, a.upper + b.upper}; }
  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) {
    const V result = multiply_add(s.upper, two_to<V>(kHeadroom), s.lower);
    return {result, result};
  }

  // Tiers of opposite signs are merged once their sum is small, or the lower tier would swamp later
  // small elements. A sum of non-negative elements is never merged, so it stays monotone.
  static LF_FN State settled(State s) {
    if (all_lanes(s.upper == V{})) return s;
    const V whole = finish(s, Finish<V>{}).first;
    const auto opposed = (s.lower < V{} && s.upper > V{}) || (s.lower > V{} && s.upper < V{});
    return choose(opposed && is_lower(whole), State{whole, Tier::identity()}, s);
  }
};

template <class V, class I>
struct Display<TieredSum<V, I>> {
  using M = TieredSum<V, I>;
  using State = typename M::State;

  static LF_FN State before(State s, Item<V, I> item) {
    return {Display<typename M::Tier>::before(s.lower, item), s.upper};
  }
  static LF_FN Results<V> results(State s, Item<V, I> /*item*/) {
    return M::finish(s, Finish<V>{});
  }
};

}  // namespace lanefold
