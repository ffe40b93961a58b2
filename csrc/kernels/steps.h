// Ways for a thread of a scan to go through a batch of its run, one `append` for each item.
#pragma once

#include "monoids/product.h"

namespace lanefold {

// The monoid's own steps, which suit any items.
template <class M>
struct SureSteps {
  using State = typename M::State;

  static LF_FN State append(State state, ItemOf<M> item) { return Stepper<M>::append(state, item); }
  // Whether a state is right, in a batch that began at `start`. If not, the batch is redone.
  static LF_FN bool is_sound(State /*state*/, State /*start*/) { return true; }
  // The state to pass to the next batch.
  static LF_FN State settled(State state) { return state; }
};

// A product that is normalised once for each batch, and not twice for each factor. Scaling by a
// power of two moves no rounding, so the bits are those of the sure steps while the fraction stays
// in a range where `scaled` rounds only once.
template <class V, class I>
struct UnscaledSteps {
  using M = ScaledProduct<V, I, false>;
  using State = typename M::State;
  using Word = typename Lanes<V>::Unsigned;

  // With its sign shifted out, a number is ordered as its bits are, and NaN comes last.
  static LF_FN Word size_of(V x) { return bit_cast<Word>(x) * 2; }

  static LF_FN State append(State state, Item<V, I> item) {
    return {state.fraction * item.x, state.exponent};
  }
  static LF_FN bool is_sound(State state, State start) {
    const int reach = Number<V>::kBias * 3 / 4;
    const Word least = start.fraction == 0 ? 0 : size_of(power_of_two<V>(-reach));
    return size_of(state.fraction) - least < size_of(power_of_two<V>(reach)) - least;
  }
  static LF_FN State settled(State state) { return M::normalised(state.fraction, state.exponent); }
};

// The steps that a scan tries on a batch before it falls back on `SureSteps`.
template <class M>
struct QuickSteps {
  using Type = SureSteps<M>;
};
template <class V, class I>
struct QuickSteps<ScaledProduct<V, I, false>> {
  using Type = UnscaledSteps<V, I>;
};

}  // namespace lanefold
