// What a scan has at one position, and how it takes a step.
#pragma once

#include "monoids/monoid.h"
#include "monoids/tuple.h"

namespace lanefold {

// What a scan reads at one position.
template <class X, class I>
struct Item {
  X x;
  I position;
  I kept;             // 0 if the element is masked
  I head;             // 1 if a segment begins here
  Part<X> parameter;  // see `Finish`
};

// A monoid specialises this if it knows a cheaper way to append, or if it takes several tensors.
// Its element is then a tuple with a Value for each, which the program `Zip` makes.
template <class M>
struct Stepper {
  using V = typename M::Value;
  using I = typename M::Index;
  using Element = V;

  static LF_FN typename M::State lift(Item<V, I> item) {
    return RunFolder<M>::fold(
        Run<V, I, 1>{{item.x}, {item.position}, I{} + 1, item.parameter, false, {item.kept}});
  }
  static LF_FN typename M::State append(typename M::State s, Item<V, I> item) {
    return M::combine(s, lift(item));
  }
  // An initial value is an element that comes before all others.
  static LF_FN typename M::State of_initial(V x) {
    return lift({x, I{} - 1, I{} + 1, I{}, Part<V>{}});
  }
};

template <class M>
using ItemOf = Item<typename Stepper<M>::Element, typename M::Index>;

// What a scan writes at a position. An inclusive scan writes the `results` of the state after the
// item. An exclusive scan passes the state before the item through `before` first.
template <class M>
struct Display {
  using V = typename M::Value;
  using State = typename M::State;

  static LF_FN State before(State s, ItemOf<M> /*item*/) { return s; }
  static LF_FN auto results(State s, ItemOf<M> /*item*/) -> decltype(M::finish(s, Finish<V>{})) {
    return M::finish(s, Finish<V>{});
  }
};

// Turns a position in the direction of travel into an index of the tensor. -1 stays -1.
template <class I>
LF_FN I mirrored(I position, I length) {
  return position < 0 ? position : length - 1 - position;
}

}  // namespace lanefold
