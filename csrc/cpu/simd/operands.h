// How the loops reach a tile's input and results. simd/program.h does so for a program.
#pragma once

#include "cpu/simd/memory.h"

namespace lanefold::cpu::LF_ISA {

// For each operand, a step from one row or layer to the next.
struct Pitches {
  plan::PerOperand<i64> of;
  bool between_rows;

  LF_FN Pitches(const Tile& tile, i64 Plane::* pitch, i64 way = 1)
      : between_rows(pitch == &Plane::pitch) {
    LF_UNROLL
    for (int operand = 0; operand < kOperands; ++operand)
      of[operand] = tile.plane[operand].*pitch * way;
  }
};

// One row of the input.
template <class T>
struct Input {
  using Element = T;
  const T* data;

  LF_FN Input(const Tile& tile, i64 layer, i64 row)
      : data(row_of<T>(tile.plane[kInput], layer, row)) {}
  LF_FN void advance(const Pitches& pitches, i64 times = 1) { data += pitches.of[kInput] * times; }

  template <class V, class Count>
  LF_FN V load(i64 offset, Count lanes) const {
    return LF_ISA::load<V>(data + offset, lanes);
  }
  // Prefetches kCount elements that lie `ahead` bytes past `offset`.
  template <int kCount>
  LF_FN void prefetch(i64 offset, i64 ahead) const {
    LF_ISA::prefetch<kCount * sizeof(T)>(data + offset, ahead);
  }

  static constexpr void describe(Kernels& table) { table.dtype[kInput] = plan::kDtypeOf<T>; }
};

// One row of the results of folding elements T. It also loads initial values and stores final ones.
template <class M, class T>
struct Output {
  using V = typename M::Value;
  // Integer sums and products, and positions, are stored as int64; all else as the elements are.
  using Result = typename decltype(M::finish(typename M::State{}, Finish<V>{}))::First;
  using First =
      Either<std::is_same_v<Scalar<V>, u64>, i64, Either<Parts<Result>::kCount == 2, T, Part<T>>>;
  using Second = Either<(M::kTraits & kIndexed) != 0, i64, First>;
  // Initial and final values are stored unrounded.
  using Lane = Either<std::is_same_v<Scalar<V>, u64>, i64, Scalar<V>>;
  using Unrounded = Either<Parts<V>::kCount == 2, Pair<Lane>, Lane>;

  First* first;
  Second* second;

  LF_FN Output(const Tile& tile, i64 layer, i64 row)
      : first(row_of<First>(tile.plane[kFirst], layer, row)),
        second(row_of<Second>(tile.plane[kSecond], layer, row)) {}
  LF_FN void advance(const Pitches& pitches, i64 times = 1) {
    first += pitches.of[kFirst] * times;
    second += pitches.of[kSecond] * times;
  }

  LF_FN void store_first(i64 offset, auto x, auto lanes) const { store(first + offset, x, lanes); }
  LF_FN void store_second(i64 offset, auto x, auto lanes) const {
    store(second + offset, x, lanes);
  }

  LF_FN static V load_initial(const Plane& plane, i64 layer, i64 offset, auto lanes) {
    return load<V>(row_of<Unrounded>(plane, layer, 0) + offset, lanes);
  }
  LF_FN static void store_final(const Plane& plane, i64 layer, i64 offset, auto x, auto lanes) {
    store(row_of<Unrounded>(plane, layer, 0) + offset, x, lanes);
  }

  static constexpr void describe(Kernels& table) {
    table.dtype[kFirst] = plan::kDtypeOf<First>;
    table.dtype[kSecond] = plan::kDtypeOf<Second>;
    table.dtype[kInitial] = table.dtype[kFinal] = plan::kDtypeOf<Unrounded>;
  }
};

}  // namespace lanefold::cpu::LF_ISA
