// What a scan has at one position, and how it takes a step.
#pragma once

#include "monoids/monoid.h"

namespace lanefold {

// A scan's inputs at one position. A monoid's `kLaws` say which fields it reads.
template <class V, class I>
struct Item {
  V x;
  I position;
  V gain;
  V weight;
  I kept;             // 0 if the element is masked
  I head;             // 1 if a segment begins here
  Part<V> parameter;  // see `Finish`
};

// A monoid specialises this if it takes more than an element, or knows a cheaper way to append.
template <class M>
struct Stepper {
  using V = typename M::Value;
  using I = typename M::Index;

  static LF_FN typename M::State lift(Item<V, I> item) {
    return RunFolder<M>::fold(
        Run<V, I, 1>{{item.x}, {item.position}, I{} + 1, item.parameter, false, {item.kept}});
  }
  static LF_FN typename M::State append(typename M::State s, Item<V, I> item) {
    return M::combine(s, lift(item));
  }
};

// An initial value is an element that comes before all others.
template <class M>
LF_FN typename M::State seeded(typename M::Value x) {
  using V = typename M::Value;
  using I = typename M::Index;
  return Stepper<M>::lift({x, I{} - 1, number(1, V{}), V{}, I{} + 1, I{}, Part<V>{}});
}

// What a scan writes at a position. An inclusive scan writes the `results` of the state after the
// item. An exclusive scan passes the state before the item through `before` first.
template <class M>
struct Display {
  using V = typename M::Value;
  using State = typename M::State;

  static LF_FN State before(State s, Item<V, typename M::Index> /*item*/) { return s; }
  static LF_FN auto results(State s, Item<V, typename M::Index> /*item*/)
      -> decltype(M::finish(s, Finish<V>{})) {
    return M::finish(s, Finish<V>{});
  }
};

// Turns a position in the direction of travel into an index of the tensor. -1 stays -1.
template <class I>
LF_FN I mirrored(I position, I length) {
  return position < 0 ? position : length - 1 - position;
}

}  // namespace lanefold
