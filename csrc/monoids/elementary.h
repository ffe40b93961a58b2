// exp and log from arithmetic alone, so that they vectorise and every schedule gets the same bits.
#pragma once

#include "monoids/product.h"

namespace lanefold {

// `kWidened` says that results end as floats though V is double, so that the series can be shorter.
template <class V, bool kWidened>
struct Elementary {
  using T = Scalar<V>;
  LF_CONST bool kDouble = sizeof(T) == 8 && !kWidened;
  LF_CONST int kExpTerms = kDouble ? 14 : kWidened ? 10 : 8;
  LF_CONST int kLogTerms = kDouble ? 11 : kWidened ? 7 : 5;

  // x + n ln 2. ln 2 is a sum of floats, the first with so few digits that n times it is exact.
  static LF_FN V add_ln2(V x, V n) {
    const V rest = splat<V>(T(-0.000212194442F) + T(1.64659497e-12F));
    return multiply_add(n, rest, multiply_add(n, splat<V>(0.693359375F), x));
  }

  // (e^x - 1) / x, for x within half of ln 2 of zero.
  static LF_FN V exp_slope(V x) {
    T factorial = 1;
    LF_UNROLL
    for (int k = 2; k < kExpTerms; ++k) factorial *= T(k);
    V series = splat<V>(1 / factorial);
    LF_UNROLL
    for (int k = kExpTerms - 1; k > 1; --k) {
      factorial /= T(k);
      series = multiply_add(series, x, splat<V>(1 / factorial));
    }
    return series;
  }

  // e^x as series x 2^n, with n in the low bits of `shifted`.
  struct Exponential {
    V series;
    V shifted;
  };
  static LF_FN Exponential exponential(V x) {
    const V shifted = multiply_add(x, splat<V>(1.44269504F), rounder<V>());
    const V rest = add_ln2(x, rounder<V>() - shifted);
    return {multiply_add(exp_slope(rest), rest, splat<V>(1)), shifted};
  }

  // e^x times 2^kLift, for x too small to overflow. Zero stands in for subnormal results.
  template <int kLift = 0>
  static LF_FN V exp(V x) {
    const Exponential e = exponential(x);
    const V lowest = splat<V>(T(1 - Number<V>::kBias - kLift) * T(0.69F));
    // The mask keeps the exponent in range where the result is discarded. Clamping `shifted` would
    // too, but CUDA 13.0 miscompiles a float64 maximum of which only the low word is used.
    const Bits<V> mask = splat<Bits<V>>(2 * Number<V>::kBias + 1);
    const Bits<V> biased =
        ((bit_cast<Bits<V>>(e.shifted) & mask) + (Number<V>::kBias + kLift)) & mask;
    const Bits<V> power = biased - Number<V>::kBias;
    return x < lowest ? V{} : e.series * power_of_two<V>(power);
  }

  // The log of fraction x 2^power, with the fraction near 1. The number must be normal, or NaN.
  struct Split {
    V log_of_fraction;
    V power;
  };

  // The log of 1 + x is 2 atanh(x / (x + 2)). This is for 1 + x within a factor of root 2 of 1.
  static LF_FN V log1p_of_small(V x) {
    const V z = x / (x + T(2));
    V series = splat<V>(T(2) / T(2 * kLogTerms - 1));
    LF_UNROLL
    for (int k = kLogTerms - 2; k >= 0; --k) {
      series = multiply_add(series, z * z, splat<V>(T(2) / T(2 * k + 1)));
    }
    return series * z;
  }

  // The log of x + offset, where the offset is 0 or 1 and that sum is never rounded.
  static LF_FN Split split(V x, V offset) {
    const V unit = nearest_unit(binade((x + offset) * T(1.41421356F)));
    const V scale = reciprocal_of_unit(unit);
    return {log1p_of_small(multiply_add(x, scale, multiply_add(offset, scale, splat<V>(-1)))),
            float_of<V>(exponent_of(unit))};
  }

  // log(1 + x), for x that is NaN or lies between 0 and far below the largest number.
  static LF_FN V log1p(V x) {
    const Split parts = split(x, splat<V>(1));
    return add_ln2(parts.log_of_fraction, parts.power);
  }

  // The log of any x that is positive and finite, subnormal numbers included.
  static LF_FN Split split_any(V x) {
    const auto small = x < splat<V>(1);
    Split parts = split(x * (small ? two_to<V>(64) : splat<V>(0.25F)), V{});
    parts.power -= small ? splat<V>(64) : splat<V>(-2);
    return parts;
  }

  // The log to base 2. The exponent is added last, so that the log of a power of two is exact.
  static LF_FN V in_twos(Split log) {
    const T log2_of_e = T(1.44269502F) + T(1.92596303e-08F);
    return multiply_add(log.log_of_fraction, splat<V>(log2_of_e + T(-4.23733949e-16F)), log.power);
  }
};

}  // namespace lanefold
