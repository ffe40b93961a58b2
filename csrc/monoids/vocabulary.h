// What a monoid may use: element types, arithmetic operators, `?:` and the functions below.
//
// A value type `V` is a scalar on a GPU and a SIMD vector on the CPU. Each platform defines the
// functions that are only declared here. Like everything in monoids/ and kernels/, this file keeps
// to the portable subset that docs/architecture.md describes.
#pragma once

#ifndef LF_FN
#define LF_FN inline __attribute__((always_inline))
#define LF_CONST static constexpr
#define LF_THREAD
#define LF_UNROLL _Pragma("GCC unroll 64")
#endif

namespace lanefold {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long;

// Types that are only stored. Arithmetic happens on what `Held` widens them to.
struct boolean {
  u8 bits;
};
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Either = typename Choice<kFirst, A, B>::Type;

template <class A, class B>
struct Same {
  LF_CONST bool kValue = false;
};
template <class A>
struct Same<A, A> {
  LF_CONST bool kValue = true;
};

// The narrowest type of at least 32 bits that holds every value of T.
template <class T>
using Held =
    Either<Same<T, f16>::kValue || Same<T, bf16>::kValue, float, Either<(sizeof(T) < 4), i32, T>>;

template <class T, int N>
struct Array {
  T at[N];
};

// A complex number, or any element of two parts.
template <class V>
struct Pair {
  V x;
  V y;
};

template <class V>
struct Parts {
  using Type = V;
  LF_CONST int kCount = 1;
};
template <class V>
struct Parts<Pair<V>> {
  using Type = V;
  LF_CONST int kCount = 2;
};
template <class V>
using Part = typename Parts<V>::Type;

// The scalar type of V, and the integer types with V's lanes. The CPU specialises this for vectors.
template <class V, class = void>
struct Lanes {
  using Scalar = V;
  using Bits = Either<sizeof(V) == 8, i64, i32>;
  using Unsigned = Either<sizeof(V) == 8, u64, u32>;
};
template <class V>
using Scalar = typename Lanes<Part<V>>::Scalar;
template <class V>
using Bits = typename Lanes<Part<V>>::Bits;

template <class V>
struct Number {
  LF_CONST bool kFloating = Scalar<V>(0.5F) != Scalar<V>(0);
  LF_CONST int kFractionBits = sizeof(Scalar<V>) == 8 ? 52 : 23;
  LF_CONST int kBias = sizeof(Scalar<V>) == 8 ? 1023 : 127;
};

template <class To, class From>
LF_FN To bit_cast(From x);
template <class To, class From>
LF_FN To convert(From x);
// a * b + c, rounded once wherever the hardware can. Nothing else is ever fused.
template <class V>
LF_FN V multiply_add(V a, V b, V c);
template <class V>
LF_FN V square_root(V x);

// `mask ? a : b` for a struct of values.
template <class Mask, class T>
LF_FN T choose(Mask mask, T a, T b);

// Whether a mask is true in every lane. A branch on this must give the same bits either way.
template <class Mask>
LF_FN bool all_lanes(Mask mask);
LF_FN bool all_lanes(bool mask) { return mask; }

// A platform specialises this if it has instructions for exp, log1p, and NaN-keeping max and min.
template <class V>
struct Hardware {
  LF_CONST bool kPresent = false;
};

// Subtracting zero, unlike adding it, keeps the sign of -0.
template <class V, class T>
LF_FN V splat(T x) {
  return Scalar<V>(x) - V{};
}

// The number x, real or complex.
template <class V>
LF_FN V number(int x, V /*type*/) {
  return splat<V>(x);
}
template <class V>
LF_FN Pair<V> number(int x, Pair<V> /*type*/) {
  return {splat<V>(x), V{}};
}

// These two give b if either is NaN.
template <class V>
LF_FN V larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
LF_FN V smaller(V a, V b) {
  return a < b ? a : b;
}

// 2^e for e in the normal range. One past that range gives infinity.
template <class V>
LF_FN V power_of_two(Bits<V> e) {
  return bit_cast<V>((e + Number<V>::kBias) << Number<V>::kFractionBits);
}

// 2^e in every lane.
template <class V>
LF_FN V two_to(int e) {
  return power_of_two<V>(splat<Bits<V>>(e));
}

template <class V>
LF_FN V infinity() {
  return two_to<V>(Number<V>::kBias + 1);
}

// |x| rounded down to a power of two: zero for a subnormal, infinity for infinity and NaN.
template <class V>
LF_FN V binade(V x) {
  return bit_cast<V>(bit_cast<Bits<V>>(x) & bit_cast<Bits<V>>(infinity<V>()));
}

template <class V>
LF_FN V if_finite(V x, V then, V otherwise) {
  return binade(x) < infinity<V>() ? then : otherwise;
}

// Values that are not negative are ordered as their bits are, and integers compare in one step.
template <class V>
LF_FN V larger_size(V a, V b) {
  return bit_cast<V>(larger(bit_cast<Bits<V>>(a), bit_cast<Bits<V>>(b)));
}
template <class V>
LF_FN V smaller_size(V a, V b) {
  return bit_cast<V>(smaller(bit_cast<Bits<V>>(a), bit_cast<Bits<V>>(b)));
}

// The binade nearest to `power` whose reciprocal is a normal number too.
template <class V>
LF_FN V nearest_unit(V power) {
  const Bits<V> limit = splat<Bits<V>>(Number<V>::kBias - 1);
  return smaller_size(larger_size(power, power_of_two<V>(-limit)), power_of_two<V>(limit));
}

template <class V>
LF_FN V reciprocal_of_unit(V unit) {
  const Bits<V> one = bit_cast<Bits<V>>(splat<V>(1));
  return bit_cast<V>(one - bit_cast<Bits<V>>(unit) + one);
}

template <class V>
LF_FN Bits<V> exponent_of(V unit) {
  return (bit_cast<Bits<V>>(unit) >> Number<V>::kFractionBits) - Number<V>::kBias;
}

// Adding this constant rounds a small number to an integer, which lands in the sum's low bits.
template <class V>
LF_FN V rounder() {
  return splat<V>(i64{3} << (Number<V>::kFractionBits - 1));
}

// These convert small integers to and from floats, as not every vector unit has an instruction.
template <class V>
LF_FN Bits<V> integer_of(V x) {
  return bit_cast<Bits<V>>(x + rounder<V>()) - bit_cast<Bits<V>>(rounder<V>());
}
template <class V>
LF_FN V float_of(Bits<V> n) {
  return bit_cast<V>(bit_cast<Bits<V>>(rounder<V>()) + n) - rounder<V>();
}

// The bfloat16 nearest to a float, ties to even, in the low half of each lane.
template <class V>
LF_FN Bits<V> bfloat16_bits(V x) {
  const Bits<V> bits = x == x ? bit_cast<Bits<V>>(x) : splat<Bits<V>>(0x7fc00000);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

}  // namespace lanefold
