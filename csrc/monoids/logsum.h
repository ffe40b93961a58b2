// log(sum(exp(x))), in one pass.
#pragma once

#include "monoids/elementary.h"
#include "monoids/extreme.h"
#include "monoids/sum.h"

namespace lanefold {

// The reference is an element, and the weight of another is exp(x - reference). The result is
// reference + log1p(others), where `others` sums those weights. The reference's own weight of 1
// stays out of the sum, as it would swamp the small ones.
template <class V, class I, bool kWidened>
struct LogSum {
  using Value = V;
  using Index = I;
  using Math = Either<Hardware<V>::kPresent, Hardware<V>, Elementary<V, kWidened>>;
  struct State {
    V reference;
    V others;
  };
  // To split an axis, the CPU would pay a second exp for every element.
  LF_CONST int kLaws = kCommutative;
  LF_CONST int kTraits = kSerial;
  // Weights are stored times 2^kLift, so that no weight that affects the result is subnormal.
  LF_CONST int kLift = (Number<V>::kBias + 1) / 2;

  static LF_FN V one() { return two_to<V>(kLift); }
  static LF_FN V weight(V gap) { return Math::template exp<kLift>(gap); }

  static LF_FN State identity() { return {-infinity<V>(), -one()}; }
  static LF_FN V padding() { return -infinity<V>(); }
  static LF_FN State lift(V x, I /*position*/) { return {x, V{}}; }

  // Whether x may be weighed against a smaller reference. The sum of weights must not overflow, and
  // its log must not cancel the digits of a negative reference.
  static LF_FN auto weighable(V x, V reference) -> decltype(x == x) {
    const V most = splat<V>(20);
    const V uncancelled = larger(reference * Scalar<V>(-0.5F), splat<V>(kWidened ? 6 : 1));
    return x - reference <= (reference < V{} ? smaller(uncancelled, most) : most);
  }

  // Equal references are given a gap of 0, as subtracting equal infinities would give NaN.
  static LF_FN State combine(State a, State b) {
    const auto a_leads = a.reference >= b.reference;
    const V reference = a_leads ? a.reference : b.reference;
    const V trailing = a_leads ? b.reference : a.reference;
    const V sum =
        multiply_add(a_leads ? b.others : a.others, reciprocal_of_unit(one()), splat<V>(1));
    return {reference, multiply_add(sum, weight(trailing == reference ? V{} : trailing - reference),
                                    a_leads ? a.others : b.others)};
  }

  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) {
    const V result = s.reference + Math::log1p(larger(V{}, s.others) * reciprocal_of_unit(one()));
    return {result, result};
  }
};

// A run weighs every element against its largest, so that no exp waits for another. Elements that
// equal the largest are counted, as their gap is NaN if they are infinite.
template <class V, class I, bool kWidened>
struct RunFolder<LogSum<V, I, kWidened>> {
  using M = LogSum<V, I, kWidened>;

  template <int N>
  static LF_FN typename M::State fold(Run<V, I, N> run) {
    if (N == 1) return M::lift(run.value[0], I{});
    const V reference = RunFolder<Extreme<V, I, Greatest<V>>>::fold(run);
    V ties = -M::one();
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      const V weight = M::weight(run.value[k] - reference);
      ties = run.value[k] == reference ? ties + M::one() : ties;
      run.value[k] = run.value[k] == reference ? V{} : weight;
    }
    return {reference, RunFolder<Sum<V, I>>::fold(run) + ties};
  }
};

}  // namespace lanefold
