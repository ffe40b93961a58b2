// Monoids whose elements are pairs. Like `ScaledProduct`, they keep an exponent apart.
#pragma once

#include "monoids/product.h"

namespace lanefold {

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
  LF_CONST int kLaws = kCommutative | kScaled;

  static LF_FN State normalised(F real, F imaginary, I exponent) {
    const V unit =
        nearest_unit(larger_size(binade(D::leading(real)), binade(D::leading(imaginary))));
    const V scale = reciprocal_of_unit(unit);
    return {real * scale, imaginary * scale, exponent + convert<I>(exponent_of(unit))};
  }

  static LF_FN State identity() { return {D::of(splat<V>(1)), D::of(V{}), I{}}; }
  static LF_FN Value padding() { return {splat<V>(1), V{}}; }
  static LF_FN State lift(Value z, I /*position*/) {
    return normalised(D::of(z.x), D::of(z.y), I{});
  }

  // Schedules differ in how often they append the identity, so it must not turn infinity into NaN.
  static LF_FN State combine(State a, State b) {
    const auto one = D::rounded(b.real) == splat<V>(1) && D::rounded(b.imaginary) == V{};
    return normalised(D::choose(one, a.real, a.real * b.real - a.imaginary * b.imaginary),
                      D::choose(one, a.imaginary, a.real * b.imaginary + a.imaginary * b.real),
                      a.exponent + b.exponent);
  }

  static LF_FN Results<Value> finish(State s, Finish<Value> /*how*/) {
    const Value result{scaled(D::rounded(s.real), s.exponent),
                       scaled(D::rounded(s.imaginary), s.exponent)};
    return {result, result};
  }
};

// Maps h -> x h + y, applied from left to right to h = 0. A result is the pair (h, 0).
template <class V, class I>
struct Affine {
  using Value = Pair<V>;
  using Index = I;
  using Gain = ScaledProduct<V, I, false>;
  struct State {
    typename Gain::State gain;
    V bias;
  };
  LF_CONST int kLaws = kScaled;

  static LF_FN State identity() { return {Gain::identity(), splat<V>(-0.0F)}; }
  static LF_FN State lift(Value map, I position) { return {Gain::lift(map.x, position), map.y}; }
  static LF_FN State combine(State a, State b) {
    return {Gain::combine(a.gain, b.gain),
            scaled(a.bias * b.gain.fraction, b.gain.exponent) + b.bias};
  }
  static LF_FN Results<Value> finish(State s, Finish<Value> /*how*/) {
    return {{s.bias, V{}}, {s.bias, V{}}};
  }
};

}  // namespace lanefold
