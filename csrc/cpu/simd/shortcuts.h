// Cheaper ways to reduce, which only the CPU has a use for.
#pragma once

#include "cpu/simd/intrinsics.h"
#include "monoids/table.h"

namespace lanefold::cpu::LF_ISA {

// A monoid that does for a few vectors of elements, and the way from its state to M's.
template <class M>
struct Brief {
  using Monoid = M;
  static typename M::State promoted(typename M::State state) { return state; }
};
// A tree of so few levels needs no compensation.
template <class V, class I>
struct Brief<CompensatedSum<V, I>> {
  using Monoid = Sum<V, I>;
  static Twofold<V> promoted(V sum) { return CompensatedSum<V, I>::lift(sum, I{}); }
};
template <class X, class M, class Function>
struct Brief<Mapped<X, M, Function>> : Brief<M> {
  using Monoid = Mapped<X, typename Brief<M>::Monoid, Function>;
};

// A monoid that does for elements of a moderate size, and the ways between its state and M's. A
// state can be `demoted` if it `is_unscaled`, and is right if it then `suffices`.
template <class M>
struct Moderate {
  using Monoid = M;
};
template <class Terms, class I>
  requires requires { typename Terms::template Unscaled<I>; }
struct Moderate<ScaledSum<Terms, I>> {
  using Monoid = typename Terms::template Unscaled<I>;
  using V = Part<typename Terms::Element>;

  static ScaledTotal<V> promoted(Twofold<V> sum) { return {sum, V{}}; }
  static Twofold<V> demoted(ScaledTotal<V> total) { return total.sum; }
  static I is_unscaled(ScaledTotal<V> total) {
    return total.exponent == 0 || total.exponent == ScaledSum<Terms, I>::identity().exponent;
  }
  static I suffices(Twofold<V> sum) { return Terms::suffices(sum); }
};
template <class X, class M, class Function>
struct Moderate<Mapped<X, M, Function>> : Moderate<M> {
  using Monoid = Mapped<X, typename Moderate<M>::Monoid, Function>;
};
template <class M>
struct Moderate<Masked<M>> {
  using Inner = Moderate<M>;
  using Monoid = Masked<typename Inner::Monoid>;
  using Scaled = typename Masked<M>::State;
  using Unscaled = typename Monoid::State;

  static Scaled promoted(Unscaled s) { return {Inner::promoted(s.inner), s.count}; }
  static Unscaled demoted(Scaled s) { return {Inner::demoted(s.inner), s.count}; }
  static typename M::Index is_unscaled(Scaled s) { return Inner::is_unscaled(s.inner); }
  static typename M::Index suffices(Unscaled s) { return Inner::suffices(s.inner); }
};

// `fold` gives the state of a run, if it returns true.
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
    // N exponents within half of this sum to one that leaves room for the low part.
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
