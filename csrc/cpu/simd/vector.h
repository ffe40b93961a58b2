// The monoids' vocabulary over the compiler's vector extensions, and moves between lanes.
// setup.py compiles this folder once for each instruction set, which it names in LF_ISA.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "monoids/wrappers.h"

namespace lanefold::cpu::LF_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));  // NOLINT(modernize-use-using)
};
template <class T, int N = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, N>::Type;

template <class V>
inline constexpr int kLanes = sizeof(Part<V>) / sizeof(Part<V>{}[0]);

template <class T>
using SignedLike = Either<sizeof(T) == 1, i8, Either<sizeof(T) == 2, i16, Bits<T>>>;

// See monoids/table.h. An index is as wide as its value, so one mask selects both.
struct Target {
  template <class A>
  using Value = Vector<A>;
  template <class A>
  using Index = Vector<SignedLike<A>>;
  template <class T>
  using Compared = Either<std::is_same_v<T, boolean>, u8, Either<std::is_class_v<T>, Held<T>, T>>;
  using PreciseFloat = double;
  static constexpr bool kIsCpu = true;
};

}  // namespace lanefold::cpu::LF_ISA

namespace lanefold {

template <class V>
struct Lanes<V, std::void_t<decltype(V{}[0])>> {
  using Scalar = std::remove_cvref_t<decltype(V{}[0])>;
  using Bits = cpu::LF_ISA::Vector<cpu::LF_ISA::SignedLike<Scalar>, cpu::LF_ISA::kLanes<V>>;
  using Unsigned = cpu::LF_ISA::Vector<typename Lanes<Scalar>::Unsigned, cpu::LF_ISA::kLanes<V>>;
};

template <class To, class From>
LF_FN To bit_cast(From x) {
  return __builtin_bit_cast(To, x);
}

template <class To, class From>
LF_FN To convert(From x) {
  return __builtin_convertvector(x, To);
}

}  // namespace lanefold

namespace lanefold::cpu::LF_ISA {

// 0, 1, 2 ...
template <class I>
LF_FN I lane_numbers() {
  return []<int... k>(std::integer_sequence<int, k...>) {
    return I{k...};
  }(std::make_integer_sequence<int, kLanes<I>>{});
}

// Lane k of the result is lane `Source{}(k)` of a followed by b.
template <class Source, int N, class V>
LF_FN auto shuffle(V a, V b) {
  return [&]<int... k>(std::integer_sequence<int, k...>) {
    return __builtin_shufflevector(a, b, Source{}(k)...);
  }(std::make_integer_sequence<int, N>{});
}

// Lane k of the result is lane `source[k]` of x, modulo their number.
template <class V>
LF_FN V permute(V x, Bits<V> source) {
#ifdef __clang__
  return __builtin_shufflevector(x, source);
#else
  return __builtin_shuffle(x, source);
#endif
}

// Applies `function` to each pair of fields of a and b, which are structs of vectors like `Word`.
template <class Word, class T, class Function>
LF_FN T map_fields(T a, T b, Function function) {
  constexpr int kFields = sizeof(T) / sizeof(Word);  // NOLINT(bugprone-sizeof-expression): may be 1
  auto result = bit_cast<Array<Word, kFields>>(a);
  const auto other = bit_cast<Array<Word, kFields>>(b);
  LF_UNROLL
  for (int field = 0; field < kFields; ++field) {
    result.at[field] = function(result.at[field], other.at[field]);
  }
  return bit_cast<T>(result);
}

template <class M, class Source>
LF_FN typename M::State shuffle_states(typename M::State a, typename M::State b) {
  using Word = Bits<typename M::Value>;
  return map_fields<Word>(a, b, [](Word x, Word y) { return shuffle<Source, kLanes<Word>>(x, y); });
}

template <class T, class I>
LF_FN T permute_fields(T fields, I source) {
  return map_fields<I>(fields, fields, [=](I x, I /*same*/) { return permute(x, source); });
}

template <int kFrom, int kStep>
struct Every {
  constexpr int operator()(int lane) const { return kFrom + lane * kStep; }
};

}  // namespace lanefold::cpu::LF_ISA

namespace lanefold {

template <class Mask, class T>
LF_FN T choose(Mask mask, T a, T b) {
  return cpu::LF_ISA::map_fields<Mask>(a, b, [=](Mask x, Mask y) { return mask ? x : y; });
}

}  // namespace lanefold
