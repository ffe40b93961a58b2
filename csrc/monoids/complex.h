// The product of complex numbers. Like `ScaledProduct`, it keeps an exponent apart.
#pragma once

#include "monoids/product.h"

namespace lanefold {

template <class V>
LF_FN V binade(Pair<V> z) {
  return larger_size(binade(z.x), binade(z.y));
}

template <class V>
LF_FN Pair<V> operator*(Pair<V> z, V scale) {
  return {z.x * scale, z.y * scale};
}

template <class X, class I, int N>
LF_FN Part<X> largest_binade(Run<X, I, N> run) {
  Part<X> largest = binade(run.value[0]);
  LF_UNROLL
  for (int k = 1; k < N; ++k) largest = larger_size(largest, binade(run.value[k]));
  return largest;
}

template <class V, class I, class F>
struct ComplexProduct {
  using Value = Pair<V>;
  using Index = I;
  using D = Digits<V, F>;
  struct State {
    F real;
    F imaginary;
    I exponent;
  };
  LF_CONST int kLaws = kCommutative;
  LF_CONST int kTraits = kScaled;

  static LF_FN State normalised(F real, F imaginary, I exponent) {
    const V unit = nearest_unit(binade(Value{D::leading(real), D::leading(imaginary)}));
    const V scale = reciprocal_of_unit(unit);
    return {real * scale, imaginary * scale, exponent + convert<I>(exponent_of(unit))};
  }

  static LF_FN State identity() { return {D::of(splat<V>(1)), D::of(V{}), I{}}; }
  static LF_FN Value padding() { return {splat<V>(1), V{}}; }
  static LF_FN State lift(Value z, I /*position*/) {
    return normalised(D::of(z.x), D::of(z.y), I{});
  }

  // Schedules append the identity more or less often, so it must not turn infinity into NaN.
  static LF_FN State combine(State a, State b) {
    const auto one = D::rounded(b.real) == splat<V>(1) && D::rounded(b.imaginary) == V{};
    return normalised(choose(one, a.real, a.real * b.real - a.imaginary * b.imaginary),
                      choose(one, a.imaginary, a.real * b.imaginary + a.imaginary * b.real),
                      a.exponent + b.exponent);
  }

  static LF_FN Results<Value> finish(State s, Finish<Value> /*how*/) {
    const Value result{scaled(D::rounded(s.real), s.exponent),
                       scaled(D::rounded(s.imaginary), s.exponent)};
    return {result, result};
  }
};

}  // namespace lanefold
