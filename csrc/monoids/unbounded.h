// Linear recurrences that keep a separate exponent for h as well as for the gain, so that neither
// overflows. They serve derivatives, where a huge h often meets a tiny one in a product that fits.
#pragma once

#include "monoids/affine.h"

namespace lanefold {

template <class V, class I>
LF_FN Pair<V> scaled(Pair<V> z, I exponent) {
  return {scaled(z.x, exponent), scaled(z.y, exponent)};
}

// An operand that holds exponents has the type of the elements.
template <class V>
LF_FN V real_part(V x) {
  return x;
}
template <class V>
LF_FN V real_part(Pair<V> z) {
  return z.x;
}

// fraction x 2^exponent, where N is real or a `Pair`.
template <class N, class I>
struct Unbounded {
  using V = Part<N>;
  N fraction;
  I exponent;

  static LF_FN Unbounded of(N x, I exponent) {
    const V unit = nearest_unit(binade(x));
    return {x * reciprocal_of_unit(unit), exponent + convert<I>(exponent_of(unit))};
  }

  // Zero times infinity or NaN is zero, as a zero slope requires. The result is not normalised.
  static LF_FN Unbounded product(Unbounded a, Unbounded b) {
    return {choose(is_zero(a.fraction) || is_zero(b.fraction), N{}, a.fraction * b.fraction),
            a.exponent + b.exponent};
  }

  static LF_FN Unbounded sum(Unbounded a, Unbounded b) {
    a.exponent = is_zero(a.fraction) ? b.exponent : a.exponent;
    b.exponent = is_zero(b.fraction) ? a.exponent : b.exponent;
    const I exponent = larger(a.exponent, b.exponent);
    return of(aligned(a, exponent) + aligned(b, exponent), exponent);
  }

  // x's fraction, rescaled to a larger exponent. The shift is clamped where x is negligible.
  static LF_FN N aligned(Unbounded x, I exponent) {
    const I shift = larger(x.exponent - exponent, splat<I>(1 - Number<V>::kBias));
    return x.fraction * power_of_two<V>(convert<Bits<V>>(shift));
  }
};

// `Affine` with no limit to its range. Its third input is an exponent e. Forwards it is
// h -> gain h + term 2^e, and writes the fraction and the exponent of each h. As an adjoint it
// writes each gradient g, and g 2^e, and takes no segments, as a gain of zero has the same effect.
template <class N, class I, bool kIsAdjoint>
struct UnboundedAffine {
  using Value = N;
  using Index = I;
  using Element = Tuple<N, N, N>;
  using U = Unbounded<N, I>;
  struct State {
    U gain;
    U bias;
  };
  LF_CONST int kLaws = 0;
  LF_CONST int kTraits = kSerial | kScaled | kTwoValues;

  static LF_FN State identity() { return {{number(1, N{}), I{}}, {N{}, I{}}}; }
  static LF_FN State combine(State a, State b) {
    const U gain = U::product(a.gain, b.gain);
    return {U::of(gain.fraction, gain.exponent), U::sum(U::product(b.gain, a.bias), b.bias)};
  }
  static LF_FN Results<N> finish(State s, Finish<N> /*how*/) {
    const N h = scaled(s.bias.fraction, s.bias.exponent);
    return {h, h};
  }

  static LF_FN I exponent_in(Element x) { return convert<I>(real_part(at<kThird>(x))); }
  static LF_FN State settled(State s) { return {identity().gain, s.bias}; }
  template <int kCount>
  static LF_FN auto regroupable(Item<Element, I> /*item*/) -> decltype(I{} == I{}) {
    return I{} == I{};
  }
};

template <class N, class I, bool kIsAdjoint>
struct Stepper<UnboundedAffine<N, I, kIsAdjoint>> {
  using M = UnboundedAffine<N, I, kIsAdjoint>;
  using State = typename M::State;
  using U = typename M::U;
  using Element = typename M::Element;

  static LF_FN State of_initial(N h) { return {M::identity().gain, U::of(h, I{})}; }
  static LF_FN State lift(Item<Element, I> item) {
    const N term = at<kTerm>(item.x);
    if (!kIsAdjoint) return {U::of(at<kGain>(item.x), I{}), U::of(term, M::exponent_in(item.x))};
    const U gain = U::of(conjugate(at<kGain>(item.x)), I{});
    return {gain, U::product(gain, U::of(term, I{}))};
  }
  static LF_FN State append(State s, Item<Element, I> item) { return M::combine(s, lift(item)); }
};

template <class N, class I, bool kIsAdjoint>
struct Display<UnboundedAffine<N, I, kIsAdjoint>> {
  using M = UnboundedAffine<N, I, kIsAdjoint>;
  using State = typename M::State;
  using U = Unbounded<N, I>;
  using V = Part<N>;

  static LF_FN State before(State s, ItemOf<M> /*item*/) { return s; }
  static LF_FN Results<N> results(State s, ItemOf<M> item) {
    if (kIsAdjoint) {
      const U g = U::sum(s.bias, U::of(at<kTerm>(item.x), I{}));
      return {scaled(g.fraction, g.exponent),
              scaled(g.fraction, g.exponent + M::exponent_in(item.x))};
    }
    // Zero is written with an exponent of 0 in any grouping. Infinity and NaN get an exponent so
    // large that no small factor underflows before it is multiplied by them.
    const U h = U::of(s.bias.fraction, s.bias.exponent);
    const V exponent = is_zero(h.fraction) ? V{} : convert<V>(h.exponent);
    return {h.fraction, number(1, N{}) * if_finite(binade(h.fraction), exponent, two_to<V>(24))};
  }
};

}  // namespace lanefold
