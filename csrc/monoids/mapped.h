// Reductions of a function of each element: sums that skip NaN, and the norms that need no
// scaling.
#pragma once

#include "monoids/complex.h"
#include "monoids/elementary.h"
#include "monoids/sum.h"

namespace lanefold {

template <class V>
LF_FN V magnitude(V x) {
  return bit_cast<V>(bit_cast<Bits<V>>(x) & ~bit_cast<Bits<V>>(splat<V>(-0.0F)));
}

template <class V>
LF_FN V square(V x) {
  return x * x;
}
template <class V>
LF_FN V square(Pair<V> z) {
  return multiply_add(z.x, z.x, z.y * z.y);
}

template <class V>
LF_FN V magnitude(Pair<V> z) {
  const V unit = nearest_unit(binade(z));
  const V result = square_root(square(z * reciprocal_of_unit(unit))) * unit;
  return magnitude(z.x) == infinity<V>() || magnitude(z.y) == infinity<V>() ? infinity<V>()
                                                                            : result;
}

// `of` maps each element, and `undo` maps the total to the result, as a 2-norm's root does.
#define LF_FUNCTION(Name, of_x, of_result) \
  struct Name {                            \
    template <class X, class V = Part<X>>  \
    static LF_FN V of(X x) {               \
      return of_x;                         \
    }                                      \
    template <class V>                     \
    static LF_FN V undo(V result) {        \
      return of_result;                    \
    }                                      \
  }
LF_FUNCTION(NanAsZero, x == x ? x : V{}, result);
LF_FUNCTION(IsNonzero, magnitude(x) != V{} ? splat<V>(1) : V{}, result);
LF_FUNCTION(Magnitude, magnitude(x), result < V{} ? V{} : result);  // the largest of none is 0
LF_FUNCTION(Square, square(x), square_root(result));
#undef LF_FUNCTION

// Folds `Function::of` of each element with M. X is M's Value, or a `Pair` if it is complex.
template <class X, class M, class Function>
struct Mapped {
  using Value = X;
  using Index = typename M::Index;
  using State = typename M::State;
  LF_CONST int kLaws = M::kLaws;
  LF_CONST int kTraits = M::kTraits;

  static LF_FN State identity() { return M::identity(); }
  static LF_FN X padding() { return X{}; }
  static LF_FN State combine(State a, State b) { return M::combine(a, b); }
  static LF_FN Results<Part<X>> finish(State s, Finish<X> /*how*/) {
    const Part<X> result =
        Function::undo(M::finish(s, Finish<Part<X>>{splat<Part<X>>(1), false, false}).first);
    return {result, result};
  }
};

template <class X, class M, class Function>
struct RunFolder<Mapped<X, M, Function>> {
  template <int N>
  static LF_FN typename M::State fold(Run<X, typename M::Index, N> run) {
    Run<Part<X>, typename M::Index, N> mapped;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      mapped.value[k] = is_real(run, k) ? Function::of(run.value[k]) : M::padding();
      mapped.position[k] = run.position[k];
    }
    mapped.count = run.count;
    mapped.parameter = run.parameter;
    mapped.gaps = false;  // masked elements are now padding, which M may fold
    return RunFolder<M>::fold(mapped);
  }
};

}  // namespace lanefold
