// The element of a fold that takes several tensors.
#pragma once

#include "monoids/vocabulary.h"

namespace lanefold {

// The last field has no tail, as even an empty struct would take room.
template <class... X>
struct Tuple {};
template <class X>
struct Tuple<X> {
  using Head = X;
  X head;
};
template <class X, class Y, class... Rest>
struct Tuple<X, Y, Rest...> {
  using Head = X;
  using Tail = Tuple<Y, Rest...>;
  X head;
  Tail tail;
};

template <int k, class T>
struct Field {
  using Next = Field<k - 1, typename T::Tail>;
  using Type = typename Next::Type;
  static LF_FN Type of(T tuple) { return Next::of(tuple.tail); }
};
template <class T>
struct Field<0, T> {
  using Type = typename T::Head;
  static LF_FN Type of(T tuple) { return tuple.head; }
};

template <int k, class T>
LF_FN typename Field<k, T>::Type at(T tuple) {
  return Field<k, T>::of(tuple);
}

LF_FN Tuple<> tuple_of() { return {}; }
template <class X>
LF_FN Tuple<X> tuple_of(X x) {
  return {x};
}
template <class X, class Y, class... Rest>
LF_FN Tuple<X, Y, Rest...> tuple_of(X x, Y y, Rest... rest) {
  return {x, tuple_of(y, rest...)};
}

// A tuple's part is that of its first field, which on the CPU gives the number of lanes.
template <class X, class... Rest>
struct Parts<Tuple<X, Rest...>> {
  using Type = Part<X>;
  LF_CONST int kCount = 1;
};

}  // namespace lanefold
