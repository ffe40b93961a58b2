// Monoids made from others: one that skips elements, and one that starts afresh at each segment.
#pragma once

#include "monoids/item.h"

namespace lanefold {

// Skips masked elements, and counts the kept ones for a mean or a variance to divide by.
template <class M>
struct Masked {
  using Value = typename M::Value;
  using Index = typename M::Index;
  struct State {
    typename M::State inner;
    Index count;
  };
  LF_CONST int kLaws = M::kLaws;
  LF_CONST int kTraits = M::kTraits | kMasked;

  static LF_FN State identity() { return {M::identity(), Index{}}; }
  static LF_FN Value padding() { return M::padding(); }
  static LF_FN State combine(State a, State b) {
    return {M::combine(a.inner, b.inner), a.count + b.count};
  }
  static LF_FN auto finish(State s, Finish<Value> how) -> decltype(M::finish(s.inner, how)) {
    using V = Part<Value>;
    const V count = convert<V>(s.count);
    if (how.counts) how.parameter = count > V{} ? larger(count - how.parameter, V{}) : V{};
    return M::finish(s.inner, how);
  }
};

// The caller sets `kept`, and this replaces the masked elements by padding.
template <class M>
struct RunFolder<Masked<M>> {
  template <int N>
  static LF_FN typename Masked<M>::State fold(Run<typename M::Value, typename M::Index, N> run) {
    run.gaps = true;
    run.count = typename M::Index{};
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      run.value[k] = choose(is_real(run, k), run.value[k], M::padding());
      run.count += run.kept[k];
    }
    return {RunFolder<M>::fold(run), run.count};
  }
};

// `kept`, or 0 for a NaN that is to be ignored. Pairs and tuples have no such option.
template <class V, class I>
LF_FN I unless_ignored(I kept, V x, bool ignore_nan) {
  if (!ignore_nan) return kept;
  return x == x ? kept : I{};
}
template <class V, class I>
LF_FN I unless_ignored(I kept, Pair<V> /*x*/, bool /*ignore_nan*/) {
  return kept;
}
template <class I, class... X>
LF_FN I unless_ignored(I kept, Tuple<X...> /*x*/, bool /*ignore_nan*/) {
  return kept;
}

// The state folds the elements since the last head flag. `headed` says whether it has met a head.
template <class M>
struct Segmented {
  using Inner = M;
  using Value = typename M::Value;
  using Index = typename M::Index;
  struct State {
    typename M::State inner;
    Index headed;
  };
  LF_CONST int kLaws = M::kLaws & ~kCommutative;
  LF_CONST int kTraits = M::kTraits | kSegmented;

  static LF_FN State identity() { return {M::identity(), Index{}}; }
  static LF_FN State combine(State a, State b) {
    return {choose(b.headed != 0, b.inner, M::combine(a.inner, b.inner)), a.headed | b.headed};
  }
  static LF_FN auto finish(State s, Finish<Value> how) -> decltype(M::finish(s.inner, how)) {
    return M::finish(s.inner, how);
  }
};

template <class M>
struct Stepper<Segmented<M>> {
  using State = typename Segmented<M>::State;
  using Element = typename Stepper<M>::Element;

  static LF_FN State of_initial(typename M::Value x) {
    return {Stepper<M>::of_initial(x), typename M::Index{}};
  }
  static LF_FN State lift(ItemOf<M> item) { return {Stepper<M>::lift(item), item.head}; }
  static LF_FN State append(State s, ItemOf<M> item) {
    return {choose(item.head != 0, Stepper<M>::lift(item), Stepper<M>::append(s.inner, item)),
            s.headed | item.head};
  }
};

template <class M>
struct Display<Segmented<M>> {
  using State = typename Segmented<M>::State;

  static LF_FN State before(State s, ItemOf<M> item) {
    if ((M::kTraits & kHeadLast) != 0) return s;
    return {Display<M>::before(choose(item.head != 0, M::identity(), s.inner), item),
            s.headed | item.head};
  }
  static LF_FN auto results(State s, ItemOf<M> item)
      -> decltype(Display<M>::results(s.inner, item)) {
    return Display<M>::results(s.inner, item);
  }
};

template <class M, bool kIsMasked>
using MaybeMasked = Either<kIsMasked, Masked<M>, M>;
template <class M, bool kIsMasked, bool kIsSegmented>
using Wrapped =
    Either<kIsSegmented, Segmented<MaybeMasked<M, kIsMasked>>, MaybeMasked<M, kIsMasked>>;

}  // namespace lanefold
