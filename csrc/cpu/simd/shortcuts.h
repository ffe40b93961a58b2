// Cheaper ways to reduce, which only the CPU has a use for.
#pragma once

#include "cpu/simd/states.h"
#include "monoids/table.h"

namespace lanefold::cpu::LF_ISA {

// A cheaper monoid that is right for a few vectors of elements. `promoted` gives M's state.
template <class M>
struct Brief {
  using Monoid = M;
  static typename M::State promoted(typename M::State state) { return state; }
};
// A sum of a few vectors is accurate without compensation.
template <class V, class I>
struct Brief<CompensatedSum<V, I>> {
  using Monoid = Sum<V, I>;
  static Twofold<V> promoted(V sum) { return CompensatedSum<V, I>::lift(sum, I{}); }
};
template <class X, class M, class Function>
struct Brief<Mapped<X, M, Function>> : Brief<M> {
  using Monoid = Mapped<X, typename Brief<M>::Monoid, Function>;
};

// Whether a run takes so much code that the loops should call one copy of it.
template <class M>
inline constexpr bool kIsBulky = false;
template <class X, class I>
inline constexpr bool kIsBulky<ScaledSum<Powers<X>, I>> = true;
template <class V, class I, class F>
inline constexpr bool kIsBulky<ComplexProduct<V, I, F>> = true;
template <class V, class M>
inline constexpr bool kIsBulky<Mapped<Pair<V>, M, Magnitude>> = true;
template <class M>
inline constexpr bool kIsBulky<Masked<M>> = kIsBulky<M>;

template <class M, class R>
__attribute__((noinline)) LF_LOOP typename M::State fold_out_of_line(const R& run) {
  return RunFolder<M>::fold(run);
}

// A specialisation has a quick `fold` of a run. If that returns false, `RunFolder` redoes the run.
template <class M>
struct Attempt {
  static constexpr bool kExists = false;
};

// Doubles of a moderate size need no scaling. They are grouped as `RunFolder` groups them, and its
// scaling is exact, so a line's bits do not depend on what the other lanes hold.
template <class V, class I>
struct Attempt<ScaledProduct<V, I, false, Twofold<V>>> {
  static constexpr bool kExists = true;
  using Plain = Product<V, I, Twofold<V>>;

  template <int N>
  LF_FN static bool fold(const Run<V, I, N>& run, auto& state) {
    constexpr int kBatch = 4;
    // N exponents within kSpan / 2 of zero have a sum that leaves room for the low part's digits.
    constexpr int kSpan = 1024 / N;
    const I least = bit_cast<I>(power_of_two<V>(splat<I>(-kSpan / 2)));
    I above_least{};
    Array<Twofold<V>, N / kBatch> batches;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      const V x = run.value[k];
      above_least |= x == V{} ? I{} : bit_cast<I>(x) - least;
      Twofold<V>& batch = batches.at[k / kBatch];
      batch = k % kBatch == 0 ? Plain::lift(x, I{}) : batch * Plain::lift(x, I{});
    }
    state = {Tree<Plain, N / kBatch>::fold(batches), I{}};
    return all_lanes((above_least & (i64{2048 - kSpan} << Number<V>::kFractionBits)) == 0);
  }
};

}  // namespace lanefold::cpu::LF_ISA
