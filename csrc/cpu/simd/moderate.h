// Lets the CPU fold a scaled sum as a plain one, and scale only the lines that need it.
#pragma once

#include "cpu/simd/intrinsics.h"
#include "monoids/table.h"

namespace lanefold::cpu::LF_ISA {

// A cheaper monoid that is right for elements of moderate size, and its conversions. M's state can
// be `demoted` if it `is_unscaled`. The cheaper total is right if it `suffices`.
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

// Calls `append` on `total` as a state of the moderate monoid. If the result does not suffice in
// some used lane, it calls `again(state, done)`, which must redo the fold with M and keep `state`
// in the `done` lanes. This function is not LF_FN, as GCC stops flattening a loop at those.
template <class M>
void append_moderately(typename M::State& total, typename M::Index unused, auto append,
                       auto again) {
  using Way = Moderate<M>;
  if constexpr (std::is_same_v<typename Way::Monoid, M>) {
    total = append(total);
  } else {
    const auto appended = append(Way::demoted(total));
    const auto done = (Way::is_unscaled(total) & Way::suffices(appended)) | unused;
    if (!all_lanes(done)) [[unlikely]]
      return again(Way::promoted(appended), done);
    total = Way::promoted(appended);
  }
}

}  // namespace lanefold::cpu::LF_ISA
