// Numbers with twice the digits of V, for products that have no wider type to accumulate in.
#pragma once

#include "monoids/vocabulary.h"

namespace lanefold {

// a b - product, exactly. Only a platform that uses `Twofold` defines it.
template <class V>
LF_FN V product_error(V a, V b, V product);

// a + b - sum, exactly (Knuth).
template <class V>
LF_FN V sum_error(V a, V b, V sum) {
  const V from_b = sum - a;
  return (a - (sum - from_b)) + (b - from_b);
}

// `high` is what plain arithmetic gives, and `low` what that has rounded away.
template <class V>
struct Twofold {
  V high;
  V low;
};

template <class V>
LF_FN Twofold<V> operator+(Twofold<V> a, Twofold<V> b) {
  const V sum = a.high + b.high;
  return {sum, a.low + b.low + sum_error(a.high, b.high, sum)};
}

template <class V>
LF_FN Twofold<V> operator-(Twofold<V> a, Twofold<V> b) {
  return a + Twofold<V>{-b.high, -b.low};
}

template <class V>
LF_FN Twofold<V> operator*(Twofold<V> a, Twofold<V> b) {
  const V product = a.high * b.high;
  const V error = multiply_add(a.high, b.low, product_error(a.high, b.high, product));
  return {product, multiply_add(a.low, b.high, error)};
}

// `scale` must be a power of two, so that both products are exact.
template <class V>
LF_FN Twofold<V> operator*(Twofold<V> a, V scale) {
  return {a.high * scale, a.low * scale};
}

// Lets a monoid accumulate in F, which is V or Twofold<V>.
template <class V, class F>
struct Digits {
  static LF_FN F of(V x) { return x; }
  static LF_FN V leading(F x) { return x; }
  static LF_FN V rounded(F x) { return x; }
};
template <class V>
struct Digits<V, Twofold<V>> {
  using F = Twofold<V>;
  static LF_FN F of(V x) { return {x, V{}}; }
  static LF_FN V leading(F x) { return x.high; }
  // If `high` is infinite, `low` is NaN. Adding a `low` of +0 would turn a `high` of -0 into +0.
  static LF_FN V rounded(F x) {
    return x.low != V{} ? if_finite(x.low, x.high + x.low, x.high) : x.high;
  }
};

}  // namespace lanefold
