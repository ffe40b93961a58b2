// A tile is some lines by some positions, staged in shared memory.
//
// Global memory is read and written in whatever order suits each operand. In the stage, every
// thread has a run of C::kItems positions of one line, so the combining knows nothing of layouts.
// A line belongs to a team of C::kTeam threads, and a team has C::kRounds lines.
#pragma once

#include "kernels/addressing.h"
#include "kernels/packs.h"

namespace lanefold {

template <class C>
struct Tile {
  using Index = typename C::Index;
  LF_CONST u32 kSpan = C::kTeam * C::kItems;
  LF_CONST u32 kTeams = C::kThreads / C::kTeam;
  LF_CONST u32 kLines = kTeams * C::kRounds;
  // Odd pitches spread the runs of a warp, and the lines of a column, over the banks.
  LF_CONST u32 kRunPitch = C::kItems + 1;
  LF_CONST u32 kLinePitch = C::kTeam * kRunPitch | 1;
  LF_CONST u32 kSlots = kLines * kLinePitch;

  // Its first line and position, and how many of each are real.
  Index line;
  Index position;
  u32 lines;
  u32 positions;

  static LF_FN Tile at(LF_CONSTANT Geometry& geometry, Index group, Index position) {
    const Index group_lines = static_cast<Index>(geometry.group_lines);
    const Index line = group * group_lines;
    const Index lines = smaller(static_cast<Index>(geometry.lines) - line, group_lines);
    const Index positions = smaller(static_cast<Index>(geometry.length) - position, Index{kSpan});
    return {line, position, static_cast<u32>(lines), static_cast<u32>(positions)};
  }

  static LF_FN u32 slot(u32 line, u32 position) {
    return line * kLinePitch + position + position / C::kItems;
  }

  // A thread's line in some round, and the first position of its run.
  static LF_FN u32 line_of(u32 tid, u32 round) { return tid / C::kTeam + round * kTeams; }
  static LF_FN u32 run_of(u32 tid) { return tid % C::kTeam * C::kItems; }
};

// Numbers the packs of one operand's tile, and finds each in memory and in the stage.
template <class C, class T, Operand kOperand, Access kAccess, int N>
struct PackMap {
  using Index = typename C::Index;
  LF_CONST u32 kPerRow = (kAccess == kAcross ? Tile<C>::kLines : Tile<C>::kSpan) / N;

  struct Spot {
    bool real;
    i64 offset;
    u32 line;
    u32 position;
  };

  static LF_FN Spot pack(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 number) {
    const u32 line = kAccess == kAcross ? number % kPerRow * N : number / kPerRow;
    const u32 position = kAccess == kAcross ? number / kPerRow : number % kPerRow * N;
    const i64 offset =
        line_offset<C>(args, kOperand, tile.line + static_cast<Index>(line)) +
        position_offset<C>(args, kOperand, tile.position + static_cast<Index>(position));
    return {line < tile.lines && position < tile.positions, offset, line, position};
  }

  // An element that belongs to no pack. Here there is none.
  static LF_FN Spot edge(LF_CONSTANT Args<C>& /*args*/, Tile<C> /*tile*/, u32 /*tid*/) {
    return {false, 0, 0, 0};
  }

  static LF_FN u32 slot(LF_CONSTANT Args<C>& /*args*/, Spot spot, u32 k) {
    return kAccess == kAcross ? Tile<C>::slot(spot.line + k, spot.position)
                              : Tile<C>::slot(spot.line, spot.position + k);
  }
};

// The aligned body goes by packs and the edges by element. Slots follow from positions alone, so
// the address changes no bits.
template <class C, class T, Operand kOperand, int N>
struct PackMap<C, T, kOperand, kFlat, N> {
  struct Spot {
    bool real;
    i64 offset;
    u32 element;  // counted from the start of the tile
  };

  struct Stretch {
    i64 start;
    u32 head;
    u32 body_end;
    u32 count;
  };

  static LF_FN Stretch stretch(LF_CONSTANT Geometry& geometry, Tile<C> tile) {
    const i64 start = tile.line * geometry.length + tile.position * geometry.inner.value;
    const u32 count = tile.lines * tile.positions;
    const u32 head = smaller(static_cast<u32>(-start - geometry.phase[kOperand]) % N, count);
    return {start, head, count - (count - head) % N, count};
  }

  static LF_FN Spot pack(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 number) {
    const Stretch s = stretch(args.geometry, tile);
    const u32 element = s.head + number * N;
    return {element < s.body_end, s.start + s.head + i64{number} * N, element};
  }

  static LF_FN Spot edge(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 tid) {
    const Stretch s = stretch(args.geometry, tile);
    const u32 element = tid < s.head ? tid : s.body_end + tid - s.head;
    return {element < s.count, s.start + element, element};
  }

  static LF_FN u32 slot(LF_CONSTANT Args<C>& args, Spot spot, u32 k) {
    Division<u32> slab{0, spot.element + k};
    if (C::kSeveralSlabs) slab = divide(slab.remainder, args.geometry.slab);
    if (!C::kColumns) return Tile<C>::slot(slab.quotient, slab.remainder);
    const Division<u32> row = divide(slab.remainder, args.geometry.inner);
    const u32 inner = static_cast<u32>(args.geometry.inner.value);
    return Tile<C>::slot(slab.quotient * inner + row.remainder, row.quotient);
  }
};

// Moves one operand of a tile between global memory and the stage.
template <class C, class T, Operand kOperand, Access kAccess, int N>
struct TileMover {
  using Map = PackMap<C, T, kOperand, kAccess, N>;
  using Spot = typename Map::Spot;
  LF_CONST u32 kPacks = (C::kItems * C::kRounds + N - 1) / N;  // for each thread
  LF_CONST u32 kBatch = kPacks < 16 ? kPacks : 16;

  // All loads of a batch are in flight before the first is needed.
  static LF_FN void load(LF_CONSTANT Args<C>& args, Tile<C> tile, LF_GLOBAL const T* from,
                         LF_SHARED typename C::Monoid::Value* stage, u32 tid) {
    const Spot edge = Map::edge(args, tile, tid);
    Pack<T, 1> single{};
    if (edge.real) single = Pack<T, 1>::load(from + edge.offset);
    for (u32 first = 0; first < kPacks; first += kBatch) {
      Pack<T, N> packs[kBatch] = {};
      LF_UNROLL
      for (u32 p = 0; p < kBatch; ++p) {
        const Spot spot = Map::pack(args, tile, tid + (first + p) * C::kThreads);
        if (spot.real) packs[p] = Pack<T, N>::load(from + spot.offset);
      }
      LF_UNROLL
      for (u32 p = 0; p < kBatch; ++p) {
        const Spot spot = Map::pack(args, tile, tid + (first + p) * C::kThreads);
        if (!spot.real) continue;
        LF_UNROLL
        for (int k = 0; k < N; ++k) stage[Map::slot(args, spot, k)] = value_of<C>(packs[p], k);
      }
    }
    if (edge.real) stage[Map::slot(args, edge, 0)] = value_of<C>(single, 0);
  }

  template <class X>
  static LF_FN void store(LF_CONSTANT Args<C>& args, Tile<C> tile, LF_GLOBAL T* to,
                          LF_SHARED const X* stage, u32 tid) {
    if (kAccess == kAbsent) return;
    LF_UNROLL
    for (u32 p = 0; p < kPacks; ++p) {
      const Spot spot = Map::pack(args, tile, tid + p * C::kThreads);
      if (!spot.real) continue;
      Array<X, N> values;
      LF_UNROLL
      for (int k = 0; k < N; ++k) values.at[k] = stage[Map::slot(args, spot, k)];
      store_values(to + spot.offset, values);
    }
    const Spot edge = Map::edge(args, tile, tid);
    if (edge.real) store_values(to + edge.offset, Array<X, 1>{{stage[Map::slot(args, edge, 0)]}});
  }
};

template <class C>
using InputMover = TileMover<C, typename C::Input, kInput, C::kInputAccess, C::kInputPack>;
template <class C>
using FirstMover = TileMover<C, typename C::First, kFirst, C::kFirstAccess, C::kFirstPack>;
template <class C>
using SecondMover = TileMover<C, typename C::Second, kSecond, C::kSecondAccess, C::kSecondPack>;

}  // namespace lanefold
