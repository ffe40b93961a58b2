// The ends of a line or segment: its initial value, and the results of folding all of it.
#pragma once

#include "kernels/addressing.h"
#include "kernels/packs.h"
#include "monoids/item.h"

namespace lanefold {

template <class C>
struct Ends {
  using M = typename C::Monoid;
  using Value = typename M::Value;
  using State = typename M::State;
  using Index = typename C::Index;

  static LF_FN Finish<Value> how(LF_CONSTANT Args<C>& args) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    return {bit_cast<Part<Value>>(static_cast<Bits<Value>>(geometry.parameter)), geometry.root != 0,
            geometry.counts != 0};
  }

  static LF_FN i64 offset(LF_CONSTANT Args<C>& args, Operand operand, Index line, Index segment) {
    return line_offset<C>(args, operand, line) + segment * args.geometry.segment_stride[operand];
  }

  static LF_FN State seed(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Index line,
                          Index segment) {
    if (!C::Seed::kPresent) return M::identity();
    using Single = Pack<typename C::Seed::Type, 1>;
    const i64 place = offset(args, kSeed, line, segment);
    if (C::Seed::kAccess == kEnds)
      return seeded<M>(element_of<Value, Value>(Single::load(buffers.seed + place), 0));
    // A complex sum has a line for each part of the number.
    const Single number{words_of(args.geometry.seed[0], args.geometry.seed[1])};
    constexpr int kNext = sizeof(typename C::Seed::Type) < 16 ? 1 : 0;
    return seeded<M>(choose(place == 0, element_of<Value, Value>(number, 0),
                            element_of<Value, Value>(number, kNext)));
  }

  // Writes the results of N adjacent lines, from totals that include their seeds.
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
    store<typename C::First>(buffers.first, args, line, segment, first);
    store<typename C::Second>(buffers.second, args, line, segment, second);
    store<typename C::State>(buffers.state, args, line, segment, first);
  }

  template <class P, class X, int N>
  static LF_FN void store(LF_GLOBAL typename P::Type* to, LF_CONSTANT Args<C>& args, Index line,
                          Index segment, Array<X, N> values) {
    if (P::kAccess != kEnds) return;
    constexpr int kPack = P::kAccess == kEnds ? P::kPack : 1;
    to += offset(args, P::kOperand, line, segment);
    LF_UNROLL
    for (int first = 0; first < N; first += kPack) {
      Array<X, kPack> pack;
      LF_UNROLL
      for (int k = 0; k < kPack; ++k) pack.at[k] = values.at[first + k];
      store_values(to + first * args.kept[C::kKeptRank - 1].stride[P::kOperand], pack);
    }
  }
};

}  // namespace lanefold
