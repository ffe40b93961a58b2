// Sums whose terms or partial sums may leave the range although the result does not: plain sums,
// and the sums of powers in a norm.
#pragma once

#include "monoids/mapped.h"

namespace lanefold {

// The number sum x 2^exponent. The exponent is whole, but is held as a float because a norm of a
// high order can take it past any integer type.
template <class V>
struct ScaledTotal {
  Twofold<V> sum;
  V exponent;
};

// 2^exponent, or 0 if that is less than a normal number.
template <class V>
LF_FN V power_or_zero(V exponent) {
  return power_of_two<V>(integer_of(larger(exponent, splat<V>(-Number<V>::kBias))));
}

// `Terms` says what an element adds to the sum, and what becomes of the total. Only a run has the
// call's parameter, so there is no `lift`.
template <class Terms, class I>
struct ScaledSum {
  using Value = typename Terms::Element;
  using Index = I;
  using V = Part<Value>;
  using State = ScaledTotal<V>;
  LF_CONST int kLaws = kCommutative;
  LF_CONST int kTraits = 0;

  static LF_FN State identity() { return {{V{}, V{}}, -two_to<V>(Number<V>::kBias - 1)}; }
  static LF_FN Value padding() { return Value{}; }

  // A sum that has cancelled to zero drops its exponent, or small terms that follow would be lost.
  static LF_FN State combine(State a, State b) {
    const V exponent = larger(a.exponent, b.exponent);
    const Twofold<V> sum =
        a.sum * power_or_zero(a.exponent - exponent) + b.sum * power_or_zero(b.exponent - exponent);
    return {sum, sum.high == V{} && sum.low == V{} ? identity().exponent : exponent};
  }

  static LF_FN Results<V> finish(State s, Finish<Value> how) {
    const V result =
        Terms::result(Digits<V, Twofold<V>>::rounded(s.sum), s.exponent, how.parameter);
    return {result, result};
  }
};

template <class Terms, class I>
struct RunFolder<ScaledSum<Terms, I>> {
  template <int N>
  static LF_FN typename ScaledSum<Terms, I>::State fold(Run<typename Terms::Element, I, N> run) {
    return Terms::total(run);
  }
};

// Folds a run without scaling, and again with scaling if it must. `Terms::Unscaled` adds the terms
// as they are, and `suffices` says that their sum is right and far from overflow.
template <class Terms, class I, int N, class X>
LF_FN ScaledTotal<Part<X>> scaled_if_needed(Run<X, I, N> run) {
  const ScaledTotal<Part<X>> unscaled{RunFolder<typename Terms::template Unscaled<I>>::fold(run),
                                      Part<X>{}};
  const auto suffices = Terms::suffices(unscaled.sum);
  if (all_lanes(suffices)) return unscaled;
  return choose(suffices, unscaled, Terms::scaled_total(run));
}

// The terms of a sum or a mean, which are the elements themselves.
template <class V>
struct Elements {
  using Element = V;
  template <class I>
  using Unscaled = CompensatedSum<V, I>;

  static LF_FN auto suffices(Twofold<V> sum) -> decltype(V{} == V{}) {
    return binade(sum.high) < two_to<V>(Number<V>::kBias - kHeadroom);
  }
  template <class I, int N>
  static LF_FN ScaledTotal<V> scaled_total(Run<V, I, N> run) {
    LF_UNROLL
    for (int k = 0; k < N; ++k) run.value[k] *= two_to<V>(-kHeadroom);
    return {RunFolder<Unscaled<I>>::fold(run), splat<V>(int{kHeadroom})};
  }
  template <class I, int N>
  static LF_FN ScaledTotal<V> total(Run<V, I, N> run) {
    return scaled_if_needed<Elements>(run);
  }

  // As in torch, a sum of zeros is +0.
  static LF_FN V result(V sum, V exponent, V divisor) {
    sum += V{};
    if (!all_lanes(divisor == splat<V>(1))) sum /= divisor;
    return exponent > V{} ? sum * two_to<V>(kHeadroom) : sum;
  }
};

// The squares of a 2-norm. Elements are real, or pairs.
template <class X>
struct Squares {
  using Element = X;
  using V = Part<X>;
  template <class I>
  using Unscaled = Mapped<X, CompensatedSum<V, I>, Square>;

  // The sum is finite, and so large that any square that underflowed would not have changed it.
  static LF_FN auto suffices(Twofold<V> sum) -> decltype(V{} == V{}) {
    return multiplies_safely<2>(sum.high);
  }
  template <class I, int N>
  static LF_FN ScaledTotal<V> scaled_total(Run<X, I, N> run) {
    const V unit = nearest_unit(largest_binade(run));
    LF_UNROLL
    for (int k = 0; k < N; ++k) run.value[k] = run.value[k] * reciprocal_of_unit(unit);
    return {RunFolder<Unscaled<I>>::fold(run), float_of<V>(2 * exponent_of(unit))};
  }
  template <class I, int N>
  static LF_FN ScaledTotal<V> total(Run<X, I, N> run) {
    return scaled_if_needed<Squares>(run);
  }

  static LF_FN V result(V sum, V exponent, V /*order*/) {
    return square_root(sum) * power_or_zero(exponent * Scalar<V>(0.5F));
  }
};

// The powers |x|^order of any other norm. Each term is exp(its log - the run's largest log). The
// log's exponent is kept apart from its fraction, whose digits it would swamp.
template <class X>
struct Powers {
  using Element = X;
  using V = Part<X>;
  using E = Elementary<V, false>;
  using Log = typename E::Split;

  // Zero and infinity count as powers of two that are far out of range.
  static LF_FN Log log_of(V x) {
    const auto at_end = x == V{} || x == infinity<V>();
    const Log log = E::split_any(at_end ? splat<V>(1) : x);
    return {log.log_of_fraction, at_end ? (x == V{} ? -two_to<V>(62) : two_to<V>(62)) : log.power};
  }

  // A whole number within a half, or a few units in the last place, of x.
  static LF_FN V whole(V x) {
    const V shift =
        x < V{} ? -two_to<V>(Number<V>::kFractionBits) : two_to<V>(Number<V>::kFractionBits);
    return x + shift - shift;
  }

  template <class I, int N>
  static LF_FN ScaledTotal<V> total(Run<X, I, N> run) {
    const V order = run.parameter;
    Array<Log, N> logs;
    V largest = ScaledSum<Powers, I>::identity().exponent;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      logs.at[k] = log_of(magnitude(run.value[k]));
      largest = is_real(run, k) ? larger(E::in_twos(logs.at[k]) * order, largest) : largest;
    }
    const V exponent = whole(largest);
    Array<V, N> terms;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      const V log = E::add_ln2(logs.at[k].log_of_fraction * order,
                               multiply_add(logs.at[k].power, order, -exponent));
      // Only with an order of millions can rounding put the largest term far from 1.
      terms.at[k] = is_real(run, k) ? E::exp(smaller(splat<V>(30), log)) : V{};
    }
    return {{larger(two_to<V>(-40), Tree<Sum<V, I>, N>::fold(terms)), V{}}, exponent};
  }

  static LF_FN V result(V sum, V exponent, V order) {
    const Log log = E::split_any(larger(two_to<V>(-40), sum));
    const V reach = splat<V>(2 * Number<V>::kBias);
    const V twos = whole(smaller(larger((exponent + E::in_twos(log)) / order, -reach), reach));
    const V rest =
        E::add_ln2(log.log_of_fraction, multiply_add(-twos, order, exponent) + log.power);
    return scaled(E::exp(smaller(splat<V>(2), rest / order)), integer_of(twos));
  }
};

}  // namespace lanefold
