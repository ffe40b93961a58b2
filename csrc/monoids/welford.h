// Variance and mean, by merging the moments of runs (Welford; Chan, Golub and LeVeque).
#pragma once

#include "monoids/complex.h"
#include "monoids/sum.h"

namespace lanefold {

// `kWidened` says that the elements were floats and V is double, so that the unit can stay 1. F is
// as for `Digits`.
template <class V, class I, bool kWidened, class F = V>
struct Welford {
  using Value = V;
  using Index = I;
  using D = Digits<V, F>;
  // The moments are scaled by `unit`, a power of two near the largest element, so that squares
  // neither overflow nor underflow. The mean is pivot + offset, which keeps the digits that
  // neighbouring values differ in.
  struct State {
    V unit;
    V pivot;
    V offset;
    F squares;  // of the deviations from the mean
    V count;
  };
  LF_CONST int kLaws = kCommutative;
  LF_CONST int kTraits = 0;

  static LF_FN State identity() { return {unit_for(V{}), V{}, V{}, F{}, V{}}; }
  static LF_FN V padding() { return V{}; }

  // Makes two passes over a run in registers. The second also corrects the rounding of the mean.
  template <int N>
  static LF_FN State fold(Run<V, I, N> run) {
    const V unit = unit_for(largest_binade(run));
    const V scale = reciprocal_of_unit(unit);

    // Two independent sums hide the latency of an addition.
    Array<V, 2> sums{};
    LF_UNROLL
    for (int k = 0; k < N; ++k) sums.at[k % 2] = multiply_add(run.value[k], scale, sums.at[k % 2]);
    const V count = convert<V>(run.count);
    const V divisor = larger_size(count, splat<V>(1));
    const V pivot = (sums.at[0] + sums.at[1]) / divisor;

    Array<V, N> terms;
    Array<V, 2> squares{};
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      terms.at[k] = is_real(run, k) ? multiply_add(run.value[k], scale, -pivot) : V{};
      squares.at[k % 2] = multiply_add(terms.at[k], terms.at[k], squares.at[k % 2]);
    }
    const V excess = Tree<Sum<V, I>, N>::fold(terms);
    const V offset = excess / divisor;
    return {unit, pivot, offset,
            D::of(multiply_add(-excess, offset, squares.at[0] + squares.at[1])), count};
  }

  // The new mean is a step from the mean with the larger count, so the identity changes nothing.
  static LF_FN State combine(State a, State b) {
    const V unit = kWidened ? splat<V>(1) : larger_size(a.unit, b.unit);
    a = in_unit(a, unit);
    b = in_unit(b, unit);
    const V count = a.count + b.count;
    const V gap = (b.pivot - a.pivot) + (b.offset - a.offset);
    const V shift = gap * (smaller_size(a.count, b.count) / larger_size(count, splat<V>(1)));
    const F squares = a.squares + D::of(multiply_add(gap * shift, larger_size(a.count, b.count),
                                                     D::rounded(b.squares)));

    const auto from_b = a.count < b.count;
    const V pivot = from_b ? b.pivot : a.pivot;
    const V offset = from_b ? b.offset - shift : a.offset + shift;
    const V mean = pivot + offset;
    return {unit, if_finite(gap, mean, a.pivot + b.pivot), offset - (mean - pivot), squares, count};
  }

  static LF_FN Results<V> finish(State s, Finish<V> how) {
    const V spread = D::rounded(s.squares) / how.parameter;
    return {(how.variant ? square_root(spread) : spread * s.unit) * s.unit,
            s.count > V{} ? if_finite(s.pivot, s.pivot + s.offset, s.pivot) * s.unit : spread};
  }

  static LF_FN V unit_for(V power) { return kWidened ? splat<V>(1) : nearest_unit(power); }

  static LF_FN State in_unit(State s, V unit) {
    if (kWidened) return s;
    const V ratio = s.unit * reciprocal_of_unit(unit);
    return {unit, s.pivot * ratio, s.offset * ratio, s.squares * ratio * ratio, s.count};
  }
};

template <class V, class I, bool kWidened, class F>
struct RunFolder<Welford<V, I, kWidened, F>> {
  template <int N>
  static LF_FN typename Welford<V, I, kWidened, F>::State fold(Run<V, I, N> run) {
    return Welford<V, I, kWidened, F>::fold(run);
  }
};

}  // namespace lanefold
