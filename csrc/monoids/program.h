// A program makes one element of several tensors. `Zip` is built in. Python writes a user's
// functions as a program, which is a struct that has:
//
//   Inputs, Numbers, Fields   `Types`: of the tensors, of the kernel's arguments, and of an element
//   map<L>(inputs, numbers)   the fields of one element
//   kWide                     whether any value takes 64 bits
//
// A program with one field can feed a built-in monoid. A program that is a monoid also has:
//
//   identity<L>(), combine<L>(a, b)
//   kResults                  how many of the fields are results
//   kCommutes
//
// A program with many numbers lists them as a `Table`, not as `Types`. A kernel has dozens of
// copies of an inlined function, so a long function is marked LF_LONG_FN, which a platform may
// leave out of line, and a longer one LF_CALLED_FN, which every platform leaves out of line.
#pragma once

#include "monoids/functions.h"
#include "monoids/wrappers.h"

namespace lanefold {

template <int... k>
struct Indices {};
template <int N, int... k>
struct CountTo {
  using Type = typename CountTo<N - 1, N - 1, k...>::Type;
};
template <int... k>
struct CountTo<0, k...> {
  using Type = Indices<k...>;
};

// Numbers, and initial and final values, travel as one 64-bit word for each field.
template <class... T>
struct Types {
  LF_CONST int kCount = sizeof...(T);
  using Each = typename CountTo<kCount>::Type;
  using Words = Array<i64, (kCount > 0 ? kCount : 1)>;
  template <class L>
  using Values = Tuple<typename L::template Of<T>...>;

  template <class L, int... k>
  static LF_FN Values<L> from_words(Words words, Indices<k...> /*each*/) {
    return tuple_of(Math<L, T>::from_bits(words.at[k])...);
  }
  template <class L>
  static LF_FN Values<L> read(LF_CONSTANT i64* from) {
    Words words;
    LF_UNROLL
    for (int k = 0; k < kCount; ++k) words.at[k] = from[k];
    return from_words<L>(words, Each{});
  }
  template <class X, int... k>
  static LF_FN Words to_words(X scalars, Indices<k...> /*each*/) {
    return {{Math<ScalarLanes, T>::to_bits(at<k>(scalars))...}};
  }
};

// Numbers that stay words until the map uses them. The time to compile a tuple grows with the cube
// of its length.
template <class... T>
struct Table {
  template <class L>
  using Values = LF_CONSTANT i64*;

  template <class L>
  static LF_FN Values<L> read(LF_CONSTANT i64* from) {
    return from;
  }
};

template <class L, class List>
using Values = typename List::template Values<L>;

// The program of a built-in monoid that takes several tensors, such as a recurrence. Each input is
// cast to the monoid's Value, and the element is the tuple of them.
struct Zip {
  using Numbers = Types<>;
  template <class L, class Inputs>
  static LF_FN Inputs map(Inputs inputs, Tuple<> /*numbers*/) {
    return inputs;
  }
};

template <class P, class L, class I>
struct Own {
  using Value = Values<L, typename P::Fields>;
  using Index = I;
  using State = Value;
  LF_CONST int kLaws = P::kCommutes ? kCommutative : 0;
  LF_CONST int kTraits = 0;

  static LF_FN State identity() { return P::template identity<L>(); }
  static LF_FN Value padding() { return identity(); }
  static LF_FN State lift(Value x, I /*position*/) { return x; }
  static LF_FN State combine(State a, State b) { return P::template combine<L>(a, b); }
  static LF_FN Results<Value> finish(State s, Finish<Value> /*how*/) { return {s, s}; }
};

// Turns mapped fields into a monoid's Value. For a built-in monoid it casts to Element first.
template <class L, class Element, class Value>
struct Feed {
  template <class X>
  static LF_FN Value of(Tuple<X> mapped) {
    return convert<Value>(Math<L, Element>::to(mapped.head));
  }
};
template <class L, class Element, class... X>
struct Feed<L, Element, Tuple<X...>> {
  static LF_FN Tuple<X...> of(Tuple<X...> mapped) { return mapped; }
};

}  // namespace lanefold
