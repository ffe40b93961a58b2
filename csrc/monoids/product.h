// Products. The floating ones see to it that grouping alone never overflows or underflows.
#pragma once

#include "monoids/monoid.h"

namespace lanefold {

// Integers are multiplied unsigned, so that they wrap.
template <class V, class I>
struct Product {
  using Value = V;
  using Index = I;
  using State = V;
  LF_CONST int kLaws = Number<V>::kFloating ? kSerial : kCommutative | kExact;

  static LF_FN State identity() { return splat<V>(1); }
  static LF_FN V padding() { return identity(); }
  static LF_FN State lift(V x, I /*position*/) { return x; }
  static LF_FN State combine(State a, State b) { return a * b; }
  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) { return {s, s}; }

  // Whether a product of N factors like x is sure to be zero or a normal number.
  template <int N>
  static LF_FN auto regroupable(V x) -> decltype(x == x) {
    const Bits<V> limit = splat<Bits<V>>((Number<V>::kBias - 1) / N);
    const V size = binade(x);
    return x == V{} || (size >= power_of_two<V>(-limit) && size < power_of_two<V>(limit));
  }
};

// A floating product as fraction x 2^exponent, whose range has no end. `kWidened` says that the
// elements were floats and V is double, so that four of them multiply safely as they are.
template <class V, class I, bool kWidened>
struct ScaledProduct {
  using Value = V;
  using Index = I;
  struct State {
    V fraction;
    I exponent;
  };
  LF_CONST int kLaws = kCommutative | kScaled;

  // Scaling by a power of two is exact, and leaves zero, infinity and NaN as they are.
  static LF_FN State normalised(V x, I exponent) {
    const V unit = nearest_unit(binade(x));
    const Bits<V> biased = bit_cast<Bits<V>>(unit) >> Number<V>::kFractionBits;
    return {x * reciprocal_of_unit(unit), exponent + convert<I>(biased - Number<V>::kBias)};
  }

  static LF_FN State identity() { return {splat<V>(1), I{}}; }
  static LF_FN V padding() { return splat<V>(1); }
  static LF_FN State lift(V x, I /*position*/) {
    if (kWidened) return {x, I{}};
    return normalised(x, I{});
  }
  static LF_FN State combine(State a, State b) {
    return normalised(a.fraction * b.fraction, a.exponent + b.exponent);
  }

  // Two steps span the whole range, and only the second can round.
  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) {
    const I limit = splat<I>(2 * (Number<V>::kBias - 1));
    const Bits<V> exponent = convert<Bits<V>>(smaller(larger(s.exponent, -limit), limit));
    const Bits<V> step = exponent >> 1;
    const V result = s.fraction * power_of_two<V>(step) * power_of_two<V>(exponent - step);
    return {result, result};
  }
};

// Four lifted fractions multiply without leaving the normal range, subnormal elements included.
template <class V, class I, bool kWidened>
struct RunFolder<ScaledProduct<V, I, kWidened>> {
  using M = ScaledProduct<V, I, kWidened>;

  template <int N>
  static LF_FN typename M::State fold(Run<V, I, N> run) {
    constexpr int kBatch = N < 4 ? N : 4;
    Array<typename M::State, N / kBatch> batches;
    LF_UNROLL
    for (int b = 0; b < N / kBatch; ++b) {
      typename M::State batch = M::identity();
      LF_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        const typename M::State next = M::lift(run.value[b * kBatch + k], I{});
        batch = {batch.fraction * next.fraction, batch.exponent + next.exponent};
      }
      if (kBatch > 2) batch = M::normalised(batch.fraction, batch.exponent);
      batches.at[b] = batch;
    }
    return Tree<M, N / kBatch>::fold(batches);
  }
};

}  // namespace lanefold
