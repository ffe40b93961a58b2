// torch's elementwise functions, under their own names, for the programs that users write.
//
// A saved program names them, so none may be renamed or removed.
//
// L says how values are held:
//
//   L::Of<T>              the values of a dtype T, which may be wider than T
//   L::through<T, V>(x)   x converted to the scalar type T, and from there to V
//   L::fused(a, b, c)     a b + c, rounded once on any hardware
//   L::each<F>(a, b)      a scalar function of every lane
#pragma once

#include "monoids/extreme.h"
#include "monoids/mapped.h"
#include "monoids/twofold_math.h"

namespace lanefold {

struct ScalarLanes {
  template <class T>
  using Of = Held<T>;
  template <class T, class V, class X>
  static LF_FN V through(X x) {
    return convert<V>(convert<T>(x));
  }
  template <class V>
  static LF_FN V fused(V a, V b, V c) {
    return multiply_add(a, b, c);
  }
  template <class F, class V>
  static LF_FN V each(V a, V b) {
    return F::of(a, b);
  }
};

// Functions that no vector unit has. The platform defines LF_MATH.
#define LF_SCALAR(Name, value)    \
  struct Name {                   \
    template <class S>            \
    static LF_FN S of(S a, S b) { \
      static_cast<void>(b);       \
      return value;               \
    }                             \
  }
LF_SCALAR(Sine, LF_MATH(sin)(a));
LF_SCALAR(Cosine, LF_MATH(cos)(a));
LF_SCALAR(Angle, LF_MATH(atan2)(a, b));
LF_SCALAR(Leftover, LF_MATH(fmod)(a, b));
#undef LF_SCALAR

// The greatest common divisor of unsigned integers.
struct CommonDivisor {
  template <class S>
  static LF_FN S of(S a, S b) {
    while (b != 0) {
      const S rest = a % b;
      a = b;
      b = rest;
    }
    return a;
  }
};
struct WholePower {
  template <class S>
  static LF_FN S of(S base, S exponent) {
    S power = 1;
    for (; exponent != 0; exponent >>= 1, base *= base) power *= (exponent & 1) != 0 ? base : 1;
    return power;
  }
};

// Integers and bool. Arithmetic is unsigned, so that it wraps.
template <class L, class T, bool kFloating = Number<Held<T>>::kFloating>
struct Math {
  using V = typename L::template Of<T>;
  using U = typename Lanes<V>::Unsigned;
  LF_CONST int kBits = 8 * sizeof(T);
  LF_CONST int kSpare = 8 * sizeof(Scalar<V>) - kBits;

  static LF_FN U bits(V x) { return bit_cast<U>(x); }
  static LF_FN V wrapped(U x) {
    if (Same<T, boolean>::kValue) return x != U{} ? splat<V>(1) : V{};
    if (Same<T, u8>::kValue) return bit_cast<V>(x & 255);
    return bit_cast<V>(x << kSpare) >> kSpare;
  }

  static LF_FN V from_bits(i64 word) { return wrapped(splat<U>(word)); }
  static LF_FN i64 to_bits(Scalar<V> x) { return x; }
  template <class X>
  static LF_FN V to(X x) {
    if (Same<T, boolean>::kValue) return x != X{} ? splat<V>(1) : V{};
    // As in torch, a cast to uint8 keeps the low byte of an int64: zero for a float32 past 2^31.
    using Whole = Either<Same<T, u8>::kValue && sizeof(Scalar<X>) == 8, i64, Held<T>>;
    using Step = Either<Number<X>::kFloating, Whole, Scalar<V>>;
    return wrapped(bits(L::template through<Step, V>(x)));
  }

  static LF_FN V add(V a, V b) { return wrapped(bits(a) + bits(b)); }
  static LF_FN V sub(V a, V b) { return wrapped(bits(a) - bits(b)); }
  static LF_FN V mul(V a, V b) { return wrapped(bits(a) * bits(b)); }
  static LF_FN V neg(V x) { return sub(V{}, x); }
  static LF_FN V abs(V x) { return x < V{} ? neg(x) : x; }

  // Rounds toward zero. Lanes that hold no element divide too, so nothing here may trap.
  static LF_FN V div(V a, V b) {
    const V quotient = a / (b == V{} || b == splat<V>(-1) ? splat<V>(1) : b);
    return b == splat<V>(-1) ? neg(a) : b == V{} ? V{} : quotient;
  }
  static LF_FN V fmod(V a, V b) { return sub(a, mul(div(a, b), b)); }
  static LF_FN V gcd(V a, V b) {
    return wrapped(L::template each<CommonDivisor>(a < V{} ? -bits(a) : bits(a),
                                                   b < V{} ? -bits(b) : bits(b)));
  }
  static LF_FN V pow(V a, V b) {
    const V power = wrapped(L::template each<WholePower>(bits(a), bits(b)));
    return b < V{} && a != splat<V>(1) && a != splat<V>(-1) ? V{} : power;
  }

  static LF_FN V bitwise_and(V a, V b) { return a & b; }
  static LF_FN V bitwise_or(V a, V b) { return a | b; }
  static LF_FN V bitwise_xor(V a, V b) { return a ^ b; }
  static LF_FN V bitwise_left_shift(V a, V b) {
    return bits(b) < splat<U>(kBits) ? wrapped(bits(a) << (bits(b) & (kBits - 1))) : V{};
  }
  static LF_FN V bitwise_right_shift(V a, V b) {
    return a >> (bits(b) < splat<U>(kBits) ? b : splat<V>(kBits + kSpare - 1));
  }
};

// A 16-bit float computes as a float32, and is rounded only by a cast.
template <class L, class T>
struct Math<L, T, true> {
  using V = typename L::template Of<T>;
  using S = Scalar<V>;
  using B = Bits<V>;
  using E = Elementary<V, (sizeof(S) > sizeof(Held<T>))>;
  using Precise = TwofoldMath<L, V, sizeof(T) == 8>;
  LF_CONST int kFractionBits = Number<V>::kFractionBits;

  template <class X>
  static LF_FN V rounded(X x) {
    return L::template through<Held<T>, V>(x);
  }
  static LF_FN V one() { return splat<V>(1); }
  static LF_FN V nan() {
    return bit_cast<V>(bit_cast<B>(infinity<V>()) | bit_cast<B>(one() + S(0.5F)));
  }

  static LF_FN V from_bits(i64 word) {
    return splat<V>(bit_cast<Held<T>>(static_cast<Bits<Held<T>>>(word)));
  }
  static LF_FN i64 to_bits(S x) { return bit_cast<Bits<Held<T>>>(static_cast<Held<T>>(x)); }
  template <class X>
  static LF_FN V to(X x) {
    const V y = rounded(x);
    if (sizeof(T) > 2) return y;
    // Adding `step`, whose last place is that of T, rounds to T. Scaling keeps the sum finite.
    constexpr bool kHalf = Same<T, f16>::kValue;
    const V scale = kHalf ? one() : abs(y) > one() ? two_to<V>(-64) : two_to<V>(64);
    const V size = abs(y) * scale;
    const V least = kHalf ? two_to<V>(-14) : abs(y) > one() ? V{} : two_to<V>(-62);
    const V step = larger(binade(size), least) * two_to<V>(kFractionBits - (kHalf ? 10 : 7));
    const V near = rounded((size + step - step) / scale);
    return y == y
               ? copysign(abs(y) < (kHalf ? splat<V>(65520) : infinity<V>()) ? near : infinity<V>(),
                          y)
               : y;
  }

  static LF_FN V add(V a, V b) { return rounded(a + b); }
  static LF_FN V sub(V a, V b) { return rounded(a - b); }
  static LF_FN V mul(V a, V b) { return rounded(a * b); }
  static LF_FN V div(V a, V b) { return rounded(a / b); }
  static LF_FN V addcmul(V sum, V a, V b) { return rounded(L::fused(a, b, sum)); }
  static LF_FN V inverse_square(V x) { return div(one(), mul(x, x)); }
  static LF_FN V neg(V x) { return -x; }
  static LF_FN V abs(V x) { return magnitude(x); }
  static LF_FN V sqrt(V x) { return rounded(square_root(x)); }
  static LF_FN V hypot(V a, V b) { return rounded(Precise::hypot(a, b)); }
  static LF_FN V copysign(V a, V b) {
    return bit_cast<V>(bit_cast<B>(abs(a)) | (bit_cast<B>(b) ^ bit_cast<B>(abs(b))));
  }

  static LF_FN V round(V x) {
    const V whole = two_to<V>(kFractionBits);
    return abs(x) < whole ? copysign(abs(x) + whole - whole, x) : x;
  }
  static LF_FN V floor(V x) { return round(x) > x ? round(x) - one() : round(x); }

  static LF_FN V exp(V x) {
    const V limit = splat<V>(Number<V>::kBias);
    const auto e = E::exponential(abs(x) < limit ? x : copysign(limit, x));
    return x == x ? rounded(scaled(e.series, bit_cast<B>(e.shifted) - bit_cast<B>(rounder<V>())))
                  : x;
  }
  static LF_FN V exp2(V x) { return x == x ? rounded(Precise::exp2({x, V{}})) : x; }
  static LF_FN V expm1(V x) {
    return rounded(abs(x) < S(0.34F) ? x * E::exp_slope(x) : exp(x) - one());
  }

  // Extends a logarithm to any x. `inside` is its value where x is positive and finite.
  static LF_FN V logarithm(V x, V inside) {
    return x == V{} ? -infinity<V>() : x < V{} ? nan() : if_finite(x, rounded(inside), x);
  }
  static LF_FN V log(V x) {
    const auto parts = E::split_any(x);
    return logarithm(x, E::add_ln2(parts.log_of_fraction, parts.power));
  }
  static LF_FN V log2(V x) { return logarithm(x, E::in_twos(E::split_any(x))); }
  // The exponent's term is added last, as in `Elementary::in_twos`.
  static LF_FN V log10(V x) {
    const auto parts = E::split_any(x);
    const V rest = multiply_add(parts.log_of_fraction, Precise::log10_of_e().high,
                                parts.power * Precise::log10_of_2().low);
    return logarithm(x, L::fused(parts.power, Precise::log10_of_2().high, rest));
  }
  static LF_FN V xlogy(V a, V b) { return a == V{} && b == b ? V{} : mul(a, log(b)); }
  // The quotient makes up for what the sum rounded away (Kahan).
  static LF_FN V log1p(V x) {
    const V sum = one() + x;
    return sum == one() || x == infinity<V>() ? x : rounded(log(sum) * (x / (sum - one())));
  }
  static LF_FN V tanh(V x) {
    const V fall = expm1(S(-2) * abs(x));
    return copysign(rounded(fall / (fall + S(2))), x);
  }
  static LF_FN V sigmoid(V x) {
    const V fall = exp(-abs(x));
    return rounded((x < V{} ? fall : one()) / (one() + fall));
  }
  static LF_FN V logaddexp(V a, V b) {
    return add(Compare<V>::max(a, b), log1p(exp(a == b ? V{} : -abs(a - b))));
  }

  static LF_FN V pow(V a, V b) {
    const V vast = two_to<V>(kFractionBits + 12);
    const V exponent = abs(b) < vast ? b : copysign(vast, b);
    const V inside = rounded(Precise::exp2(Precise::times(Precise::log2(abs(a)), exponent)));
    const V at_ends = (a == V{}) == (b < V{}) ? infinity<V>() : V{};
    const V size = a == V{} || abs(a) == infinity<V>() ? at_ends : a == a ? inside : a;
    const V halved = b * S(0.5F);
    const V with_sign = round(b) == b && round(halved) != halved ? copysign(size, a) : size;
    const V real = b != b || (a < V{} && a > -infinity<V>() && round(b) != b) ? nan() : with_sign;
    return b == V{} || a == one() ? one() : b == S(2) ? mul(a, a) : real;
  }

  static LF_FN V sin(V x) { return rounded(L::template each<Sine>(x, x)); }
  static LF_FN V cos(V x) { return rounded(L::template each<Cosine>(x, x)); }
  static LF_FN V atan2(V a, V b) { return rounded(L::template each<Angle>(a, b)); }
  static LF_FN V fmod(V a, V b) { return L::template each<Leftover>(a, b); }
};

// Comparisons and selections, which are the same for every dtype. A bool is 0 or 1.
template <class L, class T>
struct Logic {
  using V = typename L::template Of<T>;
  using Truth = typename L::template Of<boolean>;

  static LF_FN Truth lt(V a, V b) { return a < b ? splat<Truth>(1) : Truth{}; }
  static LF_FN Truth le(V a, V b) { return a <= b ? splat<Truth>(1) : Truth{}; }
  static LF_FN Truth eq(V a, V b) { return a == b ? splat<Truth>(1) : Truth{}; }
  static LF_FN Truth ne(V a, V b) { return a != b ? splat<Truth>(1) : Truth{}; }
  static LF_FN V where(Truth c, V a, V b) { return c != Truth{} ? a : b; }
  static LF_FN V maximum(V a, V b) { return Compare<V>::max(a, b); }
  static LF_FN V minimum(V a, V b) { return Compare<V>::min(a, b); }
  static LF_FN V relu(V x) { return x < V{} ? V{} : x; }
  static LF_FN V clamp(V x, V least, V most) { return minimum(most, maximum(least, x)); }
};

}  // namespace lanefold
