// log(sum(exp(x))), in one pass.
#pragma once

#include "monoids/elementary.h"
#include "monoids/extreme.h"
#include "monoids/sum.h"

namespace lanefold {

// The result is reference + log(sum). The reference is an element, so the sum is 1 or more.
template <class V, class I, bool kWidened>
struct LogSum {
  using Value = V;
  using Index = I;
  using Math = Either<Hardware<V>::kPresent, Hardware<V>, Elementary<V, kWidened>>;
  struct State {
    V reference;
    V sum;
  };
  // To split an axis, the CPU would pay a second exp for every element.
  LF_CONST int kLaws = kCommutative | kSerial;

  static LF_FN State identity() { return {-infinity<V>(), V{}}; }
  static LF_FN V padding() { return -infinity<V>(); }
  static LF_FN State lift(V x, I /*position*/) { return {x, splat<V>(1)}; }

  // exp(x - reference), which is 1 for equal infinities too.
  static LF_FN V weight(V x, V reference) {
    return Math::exp(x == reference ? V{} : x - reference);
  }

  // Whether x's weight can be added to the sum as it is, with room for 2^60 more like it.
  static LF_FN auto weighable(V x, V reference) -> decltype(x == x) {
    return x - reference <= splat<V>(40);
  }

  static LF_FN State combine(State a, State b) {
    const auto a_leads = a.reference >= b.reference;
    const V reference = a_leads ? a.reference : b.reference;
    const V other = weight(a_leads ? b.reference : a.reference, reference);
    return {reference, multiply_add(a_leads ? b.sum : a.sum, other, a_leads ? a.sum : b.sum)};
  }

  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) {
    const V result = s.reference + Math::log(s.sum < splat<V>(1) ? splat<V>(1) : s.sum);
    return {result, result};
  }
};

// A run's weights are all taken against its largest element, and none waits for another.
template <class V, class I, bool kWidened>
struct RunFolder<LogSum<V, I, kWidened>> {
  using M = LogSum<V, I, kWidened>;

  template <int N>
  static LF_FN typename M::State fold(Run<V, I, N> run) {
    if (N == 1) return M::lift(run.value[0], I{});
    const V reference = RunFolder<Extreme<V, I, Greatest<V>>>::fold(run);
    LF_UNROLL
    for (int k = 0; k < N; ++k) run.value[k] = M::weight(run.value[k], reference);
    return {reference, RunFolder<Sum<V, I>>::fold(run)};
  }
};

}  // namespace lanefold
