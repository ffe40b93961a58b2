// Lets the kernels take a program. Its tensors act as one operand whose element is a tuple, so
// each template that reaches an operand is specialised here to reach every tensor.
#pragma once

#include "kernels/reduce.h"
#include "kernels/scan.h"
#include "monoids/program.h"

#define LF_LONG_FN LF_FN
#ifdef __CUDACC_RTC__
#define LF_CALLED_FN __device__ __attribute__((noinline))
#else
#define LF_CALLED_FN __attribute__((noinline))
#endif

namespace lanefold {

// Which of a program's inputs or results a port is for.
template <class P>
struct Ordinal {
  LF_CONST int kValue = P::kOperand >= kMoreResults  ? P::kOperand - kMoreResults + 2
                        : P::kOperand >= kMoreInputs ? P::kOperand - kMoreInputs + 1
                        : P::kOperand == kSecond     ? 1
                                                     : 0;
};

// The ports of a program's inputs or results. An empty list stands for an absent operand.
template <class... P>
struct Ports {
  using Type = u8;
  using Head = typename Tuple<P..., Port<u8, kInput, kAbsent, 1>>::Head;
  LF_CONST Access kAccess = Head::kAccess;
  LF_CONST int kPack = Head::kPack;
};

// The port of a user's initial or final value, which has one 64-bit word for each field.
template <class P>
struct Packed {
  LF_CONST bool kPresent = P::kPresent;
};

// Evaluates a parameter pack of calls, as C++14 has no fold expressions.
template <class... X>
LF_FN void in_any_order(X... /*done*/) {}

template <int k, class T>
struct SharedField {
  using Type = typename Field<k, T>::Type;
  static LF_FN LF_SHARED Type& of(LF_SHARED const T& tuple) {
    return SharedField<k - 1, typename T::Tail>::of(tuple.tail);
  }
};
template <class T>
struct SharedField<0, T> {
  static LF_FN LF_SHARED typename T::Head& of(LF_SHARED const T& tuple) {
    return const_cast<LF_SHARED typename T::Head&>(tuple.head);
  }
};

template <class C, class Element, class Value, class... X>
LF_FN Value mapped(LF_CONSTANT Args<C>& args, X... inputs) {
  const auto numbers = C::Program::Numbers::template read<ScalarLanes>(args.numbers.at);
  return Feed<ScalarLanes, Element, Value>::of(
      C::Program::template map<ScalarLanes>(tuple_of(inputs...), numbers));
}

// The field of each tuple that is P's result.
template <class P, class X, int N>
LF_FN Array<typename Field<Ordinal<P>::kValue, X>::Type, N> column_of(Array<X, N> tuples) {
  Array<typename Field<Ordinal<P>::kValue, X>::Type, N> column;
  LF_UNROLL
  for (int k = 0; k < N; ++k) column.at[k] = at<Ordinal<P>::kValue>(tuples.at[k]);
  return column;
}

// A scan's result k overwrites the stage of input k.
template <class C, class T, class... Q>
struct Stage<C, Ports<Q...>, T> {
  using Shared = Tuple<typename Stage<C, Q>::Shared...>;
  template <class P>
  using Of = Stage<C, typename Field<Ordinal<P>::kValue, Tuple<Q...>>::Type>;
  template <class P>
  using Member = SharedField<Ordinal<P>::kValue, Shared>;
};

template <class C, class T, Operand kResult, Access kAccess, int N, class... Q>
struct Lender<C, Ports<Q...>, Port<T, kResult, kAccess, N>> {
  LF_CONST int kIndex = kResult == kSecond && sizeof...(Q) > 1 ? 1 : 0;
  using Shared = typename Stage<C, Ports<Q...>>::Shared;
  using Type = Stage<C, typename Field<kIndex, Tuple<Q...>>::Type>;
  static LF_FN LF_SHARED typename Type::Shared& of(LF_SHARED Shared& stages) {
    return SharedField<kIndex, Shared>::of(stages);
  }
};

template <class C, class S, class... P>
struct Mover<C, Ports<P...>, S> {
  static LF_FN void load(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                         LF_SHARED typename S::Shared& stage, u32 tid) {
    in_any_order(
        (Loader<C, P>::load(buffers, args, tile, S::template Member<P>::of(stage), tid), 0)...);
  }

  static LF_FN void store(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                          LF_SHARED const typename S::Shared& stage, u32 tid) {
    in_any_order((Mover<C, P, typename S::template Of<P>>::store(
                      buffers, args, tile, S::template Member<P>::of(stage), tid),
                  0)...);
  }
};

template <class C, class S, class T, class... P>
struct Strand<C, Ports<P...>, S, T> {
  template <class Element, class Value, int N>
  static LF_FN Array<Value, N> zip(LF_CONSTANT Args<C>& /*args*/) {
    return {};
  }
  template <class Element, class Value, int N, class Column, class... More>
  static LF_FN Array<Value, N> zip(LF_CONSTANT Args<C>& args, Column column, More... more) {
    Array<Value, N> values;
    LF_UNROLL
    for (int b = 0; b < N; ++b) {
      values.at[b] = mapped<C, Element, Value>(args, column.at[b], more.at[b]...);
    }
    return values;
  }

  template <class Element, class Value, int N>
  static LF_FN Array<Value, N> read(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                                    Seat seat, int k, int count,
                                    LF_SHARED const typename S::Shared& stage) {
    // A user's map takes each input in its own dtype.
    constexpr bool kCasts = Same<typename C::Program, Zip>::kValue;
    return zip<Element, Value, N>(
        args, Reader<C, P>::template read<
                  Either<kCasts, Element, typename P::Type>,
                  Either<kCasts, typename C::Monoid::Value, Held<typename P::Type>>, N>(
                  buffers, args, tile, seat, k, count, S::template Member<P>::of(stage))...);
  }

  template <class X, int N>
  static LF_FN void write(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile, Seat seat,
                          int k, Array<X, N> values, LF_SHARED typename S::Shared& stage) {
    in_any_order(
        (Strand<C, P, typename S::template Of<P>>::write(
             buffers, args, tile, seat, k, column_of<P>(values), S::template Member<P>::of(stage)),
         0)...);
  }
};

template <class C, class... P>
struct Trip<C, Ports<P...>> {
  using Packs = Tuple<typename Trip<C, P>::Packs...>;
  using Line = Tuple<typename Trip<C, P>::Line...>;

  static LF_FN Line line(Buffers<C> buffers, LF_CONSTANT Args<C>& args, typename C::Index line) {
    return tuple_of(Trip<C, P>::line(buffers, args, line)...);
  }

  static LF_FN Packs load(LF_CONSTANT Args<C>& args, Line line, typename C::Index position,
                          int step, int count) {
    return tuple_of(Trip<C, P>::load(args, at<Ordinal<P>::kValue>(line), position, step, count)...);
  }

  template <class Element, class Value>
  static LF_FN Value element(LF_CONSTANT Args<C>& args, Packs packs, int p, int j) {
    return mapped<C, Element, Value>(
        args, Trip<C, P>::template element<typename P::Type, Held<typename P::Type>>(
                  args, at<Ordinal<P>::kValue>(packs), p, j)...);
  }
};

template <class C, class... P>
struct End<C, Ports<P...>> {
  template <class X, int N>
  static LF_FN void store(Buffers<C> buffers, LF_CONSTANT Args<C>& args, typename C::Index line,
                          typename C::Index segment, Array<X, N> values) {
    in_any_order((End<C, P>::store(buffers, args, line, segment, column_of<P>(values)), 0)...);
  }
};

template <class C, class P>
struct End<C, Packed<P>> {
  using Fields = typename C::Program::Fields;
  using Value = Values<ScalarLanes, Fields>;
  using Index = typename C::Index;

  static LF_FN Value load(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                          Index segment) {
    LF_GLOBAL const i64* from = data_of<P>(buffers) + End<C, P>::offset(args, line, segment);
    typename Fields::Words words;
    LF_UNROLL
    for (int k = 0; k < Fields::kCount; ++k) words.at[k] = from[k];
    return Fields::template from_words<ScalarLanes>(words, typename Fields::Each{});
  }

  // Only a scan has a state, and it delivers one line at a time.
  template <int N>
  static LF_FN void store(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line, Index segment,
                          Array<Value, N> values) {
    if (!P::kPresent) return;
    LF_GLOBAL i64* to = data_of<P>(buffers) + End<C, P>::offset(args, line, segment);
    const auto words = Fields::to_words(values.at[0], typename Fields::Each{});
    LF_UNROLL
    for (int k = 0; k < Fields::kCount; ++k) to[k] = words.at[k];
  }
};

}  // namespace lanefold
