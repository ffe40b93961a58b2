// Elementary functions that carry twice the digits of V, and round at the end. They err by less
// than a unit in the last place, so that a result which V can hold, such as 10^6, is exact.
#pragma once

#include "monoids/mapped.h"
#include "monoids/twofold.h"

namespace lanefold {

// L is as in functions.h. `kDouble` says that results end as doubles, which takes longer series.
template <class L, class V, bool kDouble>
struct TwofoldMath {
  using S = Scalar<V>;
  using F = Twofold<V>;
  using B = Bits<V>;
  LF_CONST int kExpDegree = kDouble ? 14 : 8;
  LF_CONST int kLogTerms = kDouble ? 12 : 6;

  // A constant is a sum of floats, as Metal reads no wider literal.
  static LF_FN F sum_of(float a, float b, float c) {
    const S high = S(a) + S(b);
    return {splat<V>(high), splat<V>(S(a) - high + S(b) + S(c))};
  }
  static LF_FN F ln2() { return sum_of(0.693147182F, -1.90465421e-09F, -8.78318374e-17F); }
  static LF_FN F log2_of_e() { return sum_of(1.44269502F, 1.92596303e-08F, -4.23733949e-16F); }
  static LF_FN F log10_of_2() { return sum_of(0.30103001F, -1.43209888e-08F, -5.83148766e-17F); }
  static LF_FN F log10_of_e() { return sum_of(0.434294492F, -1.010305e-08F, -1.00039104e-16F); }
  static LF_FN F two_thirds() { return sum_of(0.666666687F, -1.98682155e-08F, 5.92118964e-16F); }

  // a + b, exactly, if a is zero or its exponent is at least that of b (Dekker).
  static LF_FN F plus(V a, V b) { return {a + b, a - (a + b) + b}; }
  static LF_FN F plus(V a, F b) {
    const F sum = plus(a, b.high);
    return {sum.high, sum.low + b.low};
  }

  static LF_FN F times(V a, V b) { return {a * b, L::fused(a, b, -(a * b))}; }
  static LF_FN F times(F a, V b) {
    const F product = times(a.high, b);
    return {product.high, multiply_add(a.low, b, product.low)};
  }
  static LF_FN F times(F a, F b) {
    const F product = times(a, b.high);
    return {product.high, multiply_add(a.high, b.low, product.low)};
  }

  // log(m) for m within a factor of sqrt(2) of 1, as 2 atanh(z) with z = (m - 1) / (m + 1).
  static LF_FN F log_near_one(V m) {
    const V above = m - S(1);
    const F below = plus(splat<V>(1), m);
    const V reciprocal = S(1) / below.high;
    const V quotient = above * reciprocal;
    const V rest = multiply_add(-quotient, below.low, L::fused(-quotient, below.high, above));
    const F z = {quotient, rest * reciprocal};
    const F square = times(z, z);
    V series = splat<V>(S(2) / S(2 * kLogTerms - 1));
    LF_UNROLL
    for (int k = kLogTerms - 2; k >= 2; --k) {
      series = multiply_add(series, square.high, splat<V>(S(2) / S(2 * k + 1)));
    }
    const F second = plus(two_thirds().high, multiply_add(series, square.high, two_thirds().low));
    return times(z, plus(splat<V>(2), times(square, second)));
  }

  // x must be positive and finite.
  static LF_FN F log2(V x) {
    const auto small = x < splat<V>(1);
    const V normal = x * (small ? two_to<V>(64) : splat<V>(0.25F));
    const V unit = nearest_unit(binade(normal * S(1.41421356F)));
    const V power = float_of<V>(exponent_of(unit));
    return plus(power - (small ? splat<V>(64) : splat<V>(-2)),
                times(log_near_one(normal * reciprocal_of_unit(unit)), log2_of_e()));
  }

  // x must not be NaN.
  static LF_FN V exp2(F x) {
    const V limit = splat<V>(2 * Number<V>::kBias);
    const V bounded = smaller(larger(x.high, -limit), limit);
    const V whole = bounded + rounder<V>();
    const F r = times(F{bounded - (whole - rounder<V>()), bounded == x.high ? x.low : V{}}, ln2());

    // The series of (e^r - 1 - r) / r^2.
    S factorial = 1;
    LF_UNROLL
    for (int k = 2; k <= kExpDegree; ++k) factorial *= S(k);
    V series = splat<V>(1 / factorial);
    LF_UNROLL
    for (int k = kExpDegree; k > 2; --k) {
      factorial /= S(k);
      series = multiply_add(series, r.high, splat<V>(1 / factorial));
    }
    const F head = plus(splat<V>(1), r.high);
    const V tail = multiply_add(r.high * r.high, series, head.low);
    return scaled(head.high + multiply_add(r.low, head.high + tail, tail),
                  bit_cast<B>(whole) - bit_cast<B>(rounder<V>()));
  }

  // One step of Newton's method corrects the plain root. Scaling keeps the squares in range.
  static LF_FN V hypot(V a, V b) {
    const V most = larger_size(magnitude(a), magnitude(b));
    const V unit = nearest_unit(binade(most));
    const V x = most * reciprocal_of_unit(unit);
    const V y = smaller_size(magnitude(a), magnitude(b)) * reciprocal_of_unit(unit);
    const F square = plus(x * x, times(y, y));
    const V root = square_root(square.high);
    const V rest = L::fused(-root, root, square.high) + (square.low + times(x, x).low);
    // `reciprocal_of_unit` errs by up to an eighth here, which so small a correction allows.
    const V size = multiply_add(rest * S(0.5F), reciprocal_of_unit(root), root) * unit;
    return magnitude(a) == infinity<V>() || magnitude(b) == infinity<V>() ? infinity<V>() : size;
  }
};

}  // namespace lanefold
