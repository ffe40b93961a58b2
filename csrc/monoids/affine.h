// Linear recurrences, h -> gain h + term from h = 0, as the composition of affine maps. A number N
// is real or a `Pair`.
#pragma once

#include "monoids/complex.h"

namespace lanefold {

template <class V>
LF_FN V times_plus(V a, V b, V c) {
  return multiply_add(a, b, c);
}
template <class V>
LF_FN Pair<V> times_plus(Pair<V> a, Pair<V> b, Pair<V> c) {
  return {multiply_add(a.x, b.x, multiply_add(-a.y, b.y, c.x)),
          multiply_add(a.x, b.y, multiply_add(a.y, b.x, c.y))};
}

template <class V>
LF_FN Pair<V> operator*(Pair<V> a, Pair<V> b) {
  return {multiply_add(a.x, b.x, -(a.y * b.y)), multiply_add(a.x, b.y, a.y * b.x)};
}

template <class V>
LF_FN Pair<V> operator+(Pair<V> a, Pair<V> b) {
  return {a.x + b.x, a.y + b.y};
}

template <class V>
LF_FN auto is_zero(V x) -> decltype(x == x) {
  return x == V{};
}
template <class V>
LF_FN auto is_zero(Pair<V> z) -> decltype(z.x == z.x) {
  return z.x == V{} && z.y == V{};
}

template <class V>
LF_FN V conjugate(V x) {
  return x;
}
template <class V>
LF_FN Pair<V> conjugate(Pair<V> z) {
  return {z.x, -z.y};
}

// The fields of a recurrence's element. Only the monoids that serve derivatives have a third.
enum : int { kTerm, kGain, kThird };

// Two ways to hold a product of gains. A plain product could overflow along a line, so the CPU's
// running state drops it. A scaled product is kept, and can be handed to another shard.
template <class N, class I>
struct PlainGain {
  using State = N;
  LF_CONST int kTraits = kSerial;
  static LF_FN N lift(N gain) { return gain; }
  static LF_FN N combine(N a, N b) { return a * b; }
  static LF_FN N apply(N gain, N h, N bias) { return times_plus(gain, h, bias); }
  static LF_FN N settled(N /*gain*/) { return number(1, N{}); }
};

template <class N, class I>
struct ScaledGain {
  using V = Part<N>;
  using Product = Either<Same<N, V>::kValue, ScaledProduct<V, I, false>, ComplexProduct<V, I, V>>;
  using State = typename Product::State;
  LF_CONST int kTraits = kScaled | kSerial;
  static LF_FN State settled(State gain) { return gain; }
  static LF_FN State lift(N gain) { return Product::lift(gain, I{}); }
  static LF_FN State combine(State a, State b) { return Product::combine(a, b); }
  static LF_FN V apply(State gain, V h, V bias) {
    const State lifted = lift(h);
    return scaled(gain.fraction * lifted.fraction, gain.exponent + lifted.exponent) + bias;
  }
  static LF_FN Pair<V> apply(State gain, Pair<V> h, Pair<V> bias) {
    return Product::finish(combine(lift(h), gain), Finish<Pair<V>>{}).first + bias;
  }
};

// With `kIsAdjoint` this is a recurrence's backward pass. It carries u = conj(gain) g, where
// g = u + term is the gradient of h, and so needs no gain but the one at its own position.
template <class N, class I, class Gain, bool kIsAdjoint>
struct Affine {
  using Value = N;
  using Index = I;
  struct State {
    typename Gain::State gain;
    N bias;
  };
  LF_CONST int kLaws = 0;
  LF_CONST int kTraits = Gain::kTraits | (kIsAdjoint ? kTwoValues | kHeadLast : 0);

  static LF_FN State identity() { return {Gain::lift(number(1, N{})), N{}}; }
  static LF_FN State combine(State a, State b) {
    return {Gain::combine(a.gain, b.gain), Gain::apply(b.gain, a.bias, b.bias)};
  }
  static LF_FN Results<N> finish(State s, Finish<N> /*how*/) { return {s.bias, s.bias}; }

  using Plain = Affine<N, I, PlainGain<N, I>, kIsAdjoint>;
  template <class PlainState>
  static LF_FN State of_plain(PlainState s) {
    return {Gain::lift(s.gain), s.bias};
  }
  static LF_FN State settled(State s) { return {Gain::settled(s.gain), s.bias}; }
  // No product of a vector's gains may underflow. Half of the exponent range is left for those
  // products to grow in, and half for the elements that they multiply.
  template <int kCount, class Element>
  static LF_FN auto regroupable(Item<Element, I> item) -> decltype(I{} == I{}) {
    constexpr int kHalf = Number<N>::kBias / 2;
    constexpr int kShare = (kHalf - 8) / (kCount * Parts<N>::kCount);
    constexpr int kLeast = (Number<N>::kBias - 1) / (kCount * Parts<N>::kCount);
    const Part<N> gain = binade(at<kGain>(item.x));
    const auto moderate = gain >= two_to<Part<N>>(-kLeast) && gain < two_to<Part<N>>(kShare);
    return (moderate || is_zero(at<kGain>(item.x))) &&
           binade(at<kTerm>(item.x)) < two_to<Part<N>>(kHalf);
  }
};

// Appending one element is the serial loop's own step.
template <class N, class I, class Gain, bool kIsAdjoint>
struct Stepper<Affine<N, I, Gain, kIsAdjoint>> {
  using State = typename Affine<N, I, Gain, kIsAdjoint>::State;
  using Element = Either<kIsAdjoint, Tuple<N, N, N>, Tuple<N, N>>;

  static LF_FN N gain_of(Item<Element, I> item) {
    if (kIsAdjoint) return conjugate(at<kGain>(item.x));
    return at<kGain>(item.x);
  }
  static LF_FN State of_initial(N h) { return {Gain::lift(number(1, N{})), h}; }
  static LF_FN State lift(Item<Element, I> item) {
    const N term = at<kTerm>(item.x);
    if (!kIsAdjoint) return {Gain::lift(gain_of(item)), term};
    return {Gain::lift(gain_of(item)), choose(item.head != 0, N{}, gain_of(item) * term)};
  }
  static LF_FN State append(State s, Item<Element, I> item) {
    const State next = lift(item);
    return {Gain::combine(s.gain, next.gain), times_plus(gain_of(item), s.bias, next.bias)};
  }
};

// An adjoint writes the gradients of the term and of the gain. Its third input is the h that the
// gain multiplied.
template <class N, class I, class Gain>
struct Display<Affine<N, I, Gain, true>> {
  using M = Affine<N, I, Gain, true>;

  static LF_FN typename M::State before(typename M::State s, ItemOf<M> /*item*/) { return s; }
  static LF_FN Results<N> results(typename M::State s, ItemOf<M> item) {
    const N gradient = s.bias + at<kTerm>(item.x);
    return {gradient, choose(item.head != 0, N{}, gradient * conjugate(at<kThird>(item.x)))};
  }
};

}  // namespace lanefold
