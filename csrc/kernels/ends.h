// The ends of a line or segment: its initial value, and the results of folding all of it.
#pragma once

#include "kernels/addressing.h"
#include "kernels/packs.h"
#include "monoids/item.h"

namespace lanefold {

// An operand that has one element for each line, or for each segment of a line.
template <class C, class P>
struct End {
  using T = typename P::Type;
  using Value = typename C::Monoid::Value;
  using Index = typename C::Index;

  static LF_FN i64 offset(LF_CONSTANT Args<C>& args, Index line, Index segment) {
    return line_offset<C>(args, P::kOperand, line) + segment * args.segment_stride[P::kOperand];
  }

  static LF_FN Value load(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                          Index segment) {
    const i64 place = offset(args, line, segment);
    if (P::kAccess == kEnds)
      return element_of<Value, Value>(Pack<T, 1>::load(data_of<P>(buffers) + place), 0);
    // An immediate initial value is one number, but a complex sum has a real line and an imaginary
    // line.
    const Pack<T, 1> number{words_of(args.geometry.initial[0], args.geometry.initial[1])};
    constexpr int kNext = sizeof(T) < 16 ? 1 : 0;
    return choose(place == 0, element_of<Value, Value>(number, 0),
                  element_of<Value, Value>(number, kNext));
  }

  // Stores the values of N adjacent lines.
  template <class X, int N>
  static LF_FN void store(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line, Index segment,
                          Array<X, N> values) {
    if (P::kAccess != kEnds) return;
    constexpr int kPack = P::kAccess == kEnds && N > 1 ? P::kPack : 1;
    LF_GLOBAL T* to = data_of<P>(buffers) + offset(args, line, segment);
    LF_UNROLL
    for (int first = 0; first < N; first += kPack) {
      Array<X, kPack> pack;
      LF_UNROLL
      for (int k = 0; k < kPack; ++k) pack.at[k] = values.at[first + k];
      store_values(to + first * args.kept[C::kKeptRank - 1].stride[P::kOperand], pack);
    }
  }
};

// An operand that carries a fold from one call to another: `kInitial` or `kFinal`. It holds a
// value, which is lifted as if it were the fold's first element.
template <class C, class P>
struct EndState {
  using M = typename C::Monoid;
  using State = typename M::State;
  using Index = typename C::Index;

  static LF_FN State load(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                          Index segment) {
    if (!P::kPresent) return M::identity();
    return Stepper<M>::of_initial(End<C, P>::load(buffers, args, line, segment));
  }

  // Stores the finished values of N adjacent lines.
  template <class X, int N>
  static LF_FN void store(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line, Index segment,
                          Array<State, N> /*totals*/, Array<X, N> values) {
    End<C, P>::store(buffers, args, line, segment, values);
  }
};

// An opaque operand holds the states themselves.
template <class C, class T, Operand kOperand>
struct EndState<C, Port<T, kOperand, kOpaque, 1>> {
  using P = Port<T, kOperand, kOpaque, 1>;
  using M = typename C::Monoid;
  using State = typename M::State;
  using Index = typename C::Index;

  static LF_FN LF_GLOBAL State* at(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                                   Index number) {
    return reinterpret_cast<LF_GLOBAL State*>(data_of<P>(buffers) +
                                              End<C, P>::offset(args, line, number));
  }

  // Appends all of a line's states to `total`, in order.
  static LF_FN State append(State total, Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                            Index line) {
    LF_NO_UNROLL
    for (Index number = 0; number < args.geometry.segments; ++number) {
      total = M::combine(total, *at(buffers, args, line, number));
    }
    return total;
  }

  static LF_FN State load(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                          Index /*segment*/) {
    return append(M::identity(), buffers, args, line);
  }

  template <class X, int N>
  static LF_FN void store(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                          Index /*segment*/, Array<State, N> totals, Array<X, N> /*values*/) {
    LF_UNROLL
    for (int k = 0; k < N; ++k) *at(buffers, args, line + k, 0) = totals.at[k];
  }
};

template <class C>
struct Ends {
  using M = typename C::Monoid;
  using Value = typename M::Value;
  using State = typename M::State;
  using Index = typename C::Index;

  static LF_FN Finish<Value> how(LF_CONSTANT Args<C>& args) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    return {bit_cast<Part<Value>>(static_cast<Bits<Value>>(geometry.parameter)),
            geometry.variant != 0, geometry.counts != 0};
  }

  static LF_FN State initial(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                             Index segment) {
    return EndState<C, typename C::Initial>::load(buffers, args, line, segment);
  }

  // Writes the results of N adjacent lines, from totals that include their initial values.
  template <int N>
  static LF_FN void deliver(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                            Index segment, Array<State, N> totals) {
    using Finished = decltype(M::finish(State{}, how(args)));
    Array<typename Finished::First, N> first;
    Array<typename Finished::Second, N> second;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      const Finished results = M::finish(totals.at[k], how(args));
      first.at[k] = results.first;
      second.at[k] = results.second;
    }
    End<C, typename C::First>::store(buffers, args, line, segment, first);
    End<C, typename C::Second>::store(buffers, args, line, segment, second);
    EndState<C, typename C::Final>::store(buffers, args, line, segment, totals, first);
  }
};

// Merges the opaque states that other calls have folded. Each thread takes one line.
template <class C>
struct MergeStates {
  using Index = typename C::Index;
  struct Shared {};

  static LF_FN void entry(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                          LF_SHARED Shared& /*shared*/, u32 tid, u32 block) {
    const Index line = static_cast<Index>(block) * C::kThreads + static_cast<Index>(tid);
    if (line >= args.geometry.lines) return;
    const Array<typename C::Monoid::State, 1> total{{EndState<C, typename C::Input>::append(
        Ends<C>::initial(buffers, args, line, 0), buffers, args, line)}};
    Ends<C>::deliver(buffers, args, line, 0, total);
  }
};

}  // namespace lanefold
