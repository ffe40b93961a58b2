// Products. The floating ones ensure that grouping alone causes no overflow or underflow.
#pragma once

#include "monoids/item.h"
#include "monoids/twofold.h"

namespace lanefold {

// Whether a product of N factors of this binade is sure to be a normal number.
template <int N, class V>
LF_FN auto multiplies_safely(V size) -> decltype(size == size) {
  const Bits<V> limit = splat<Bits<V>>((Number<V>::kBias - 1) / N);
  return size >= power_of_two<V>(-limit) && size < power_of_two<V>(limit);
}

// Integers are multiplied unsigned, so that they wrap. F is as for `Digits`.
template <class V, class I, class F = V>
struct Product {
  using Value = V;
  using Index = I;
  using State = F;
  using D = Digits<V, F>;
  LF_CONST int kLaws = Number<V>::kFloating ? 0 : kCommutative | kExact | kWrapping;
  LF_CONST int kTraits = Number<V>::kFloating ? kSerial : 0;

  static LF_FN State identity() { return D::of(padding()); }
  static LF_FN V padding() { return splat<V>(1); }
  static LF_FN State lift(V x, I /*position*/) { return D::of(x); }
  static LF_FN State combine(State a, State b) { return a * b; }
  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) {
    return {D::rounded(s), D::rounded(s)};
  }

  template <int N>
  static LF_FN auto regroupable(Item<V, I> item) -> decltype(V{} == V{}) {
    return item.x == V{} || multiplies_safely<N>(binade(item.x));
  }
};

// x times 2^exponent. For x near 1, two steps span the whole range and only the second can round.
template <class V, class I>
LF_FN V scaled(V x, I exponent) {
  const I limit = splat<I>(2 * (Number<V>::kBias - 1));
  const Bits<V> power = convert<Bits<V>>(smaller(larger(exponent, -limit), limit));
  return x * power_of_two<V>(power >> 1) * power_of_two<V>(power - (power >> 1));
}

// A floating product as fraction x 2^exponent, whose range has no end. `kWidened` says that the
// elements were floats and V is double, so that four of them multiply safely as they are.
template <class V, class I, bool kWidened, class F = V>
struct ScaledProduct {
  using Value = V;
  using Index = I;
  using D = Digits<V, F>;
  struct State {
    F fraction;
    I exponent;
  };
  LF_CONST int kLaws = kCommutative;
  LF_CONST int kTraits = kScaled;

  using Plain = Product<V, I, F>;
  static LF_FN State of_plain(F product) { return normalised(product, I{}); }

  // Scaling by a power of two is exact, and leaves zero, infinity and NaN as they are.
  static LF_FN State normalised(F x, I exponent) {
    const V unit = nearest_unit(binade(D::leading(x)));
    return {x * reciprocal_of_unit(unit), exponent + convert<I>(exponent_of(unit))};
  }

  static LF_FN State identity() { return {D::of(padding()), I{}}; }
  static LF_FN V padding() { return splat<V>(1); }
  static LF_FN State lift(V x, I /*position*/) {
    if (kWidened) return {D::of(x), I{}};
    return normalised(D::of(x), I{});
  }
  static LF_FN State combine(State a, State b) {
    return normalised(a.fraction * b.fraction, a.exponent + b.exponent);
  }

  static LF_FN Results<V> finish(State s, Finish<V> /*how*/) {
    const V result = scaled(D::rounded(s.fraction), s.exponent);
    return {result, result};
  }
};

// Four lifted fractions multiply without leaving the normal range, subnormal elements included.
template <class V, class I, bool kWidened, class F>
struct RunFolder<ScaledProduct<V, I, kWidened, F>> {
  using M = ScaledProduct<V, I, kWidened, F>;

  template <int N>
  static LF_FN typename M::State fold(Run<V, I, N> run) {
    constexpr int kBatch = N < 4 ? N : 4;
    constexpr int kBatches = (N + kBatch - 1) / kBatch;
    Array<typename M::State, kBatches> batches;
    LF_UNROLL
    for (int b = 0; b < kBatches; ++b) {
      typename M::State batch = M::lift(run.value[b * kBatch], I{});
      LF_UNROLL
      for (int k = 1; k < kBatch; ++k) {
        if (b * kBatch + k >= N) continue;
        const typename M::State next = M::lift(run.value[b * kBatch + k], I{});
        batch = {batch.fraction * next.fraction, batch.exponent + next.exponent};
      }
      // On the CPU, the `combine` that follows has the range for one batch that is not normalised.
      if (kBatch > 2 && !(kWidened && b + 1 == kBatches))
        batch = M::normalised(batch.fraction, batch.exponent);
      batches.at[b] = batch;
    }
    if (kWidened && kBatches == 2) {
      return {batches.at[0].fraction * batches.at[kBatches - 1].fraction, batches.at[0].exponent};
    }
    return Tree<M, kBatches>::fold(batches);
  }
};

}  // namespace lanefold
