// A tile is some lines by some positions. A line belongs to a team of threads, each of which has a
// run of positions. A team of one thread may take several lines, in rounds.
//
// The configuration gives a tile's capacity: C::kItems positions in a run, and C::kRounds rounds. A
// dense image takes its run length and its number of lines from the geometry, up to that capacity.
#pragma once

#include "kernels/addressing.h"

namespace lanefold {

// A thread's run: its line and first position within the tile, and its number of valid elements.
struct Seat {
  u32 line;
  u32 first;
  int count;
};

template <class C>
struct Tile {
  using Index = typename C::Index;
  LF_CONST u32 kSpan = C::kTeam * C::kItems;
  LF_CONST u32 kTeams = C::kThreads / C::kTeam;
  LF_CONST u32 kLines = kTeams * C::kRounds;
  // The distance between a team's threads, such that adjacent threads take adjacent memory.
  LF_CONST u32 kStride = C::kColumns ? kTeams : 1;
  LF_CONST bool kHasRounds = C::kImage == kDense ? C::kTeam == 1 || C::kAnyTeam : C::kRounds > 1;

  // The tile's first line and position, and how many of its lines and positions are valid.
  Index line;
  Index position;
  u32 lines;
  u32 positions;

  static LF_FN int items(LF_CONSTANT Geometry& geometry) {
    return C::kImage == kDense ? static_cast<int>(geometry.items) : C::kItems;
  }
  static LF_FN u32 span(LF_CONSTANT Geometry& geometry) {
    return team_of<C>(geometry) * items(geometry);
  }

  static LF_FN Tile at(LF_CONSTANT Geometry& geometry, Index group, Index position) {
    const Index group_lines = static_cast<Index>(geometry.group_lines.value);
    const Index line = group * group_lines;
    const Index lines = smaller(static_cast<Index>(geometry.lines) - line, group_lines);
    const Index positions =
        smaller(static_cast<Index>(geometry.length) - position, static_cast<Index>(span(geometry)));
    return {line, position, static_cast<u32>(lines), static_cast<u32>(positions)};
  }

  static LF_FN u32 rounds(LF_CONSTANT Geometry& geometry, Tile tile) {
    const bool alone = kHasRounds && team_of<C>(geometry) == 1;
    return alone ? (tile.lines - 1) / C::kThreads + 1 : 1;
  }

  static LF_FN Seat seat(LF_CONSTANT Geometry& geometry, Tile tile, u32 tid, u32 round) {
    const u32 line =
        (C::kColumns ? tid % kTeams : over_team<C>(geometry, tid)) + round * C::kThreads;
    const u32 first = (tid / kStride & (team_of<C>(geometry) - 1)) * items(geometry);
    const int rest = static_cast<int>(tile.positions - first);
    return {line, first, line < tile.lines ? smaller(larger(rest, 0), items(geometry)) : 0};
  }
};

// Where the operand of port P has the element at this line and position of a tile.
template <class P, class C>
LF_FN i64 offset_in(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 line, u32 position) {
  using Index = typename C::Index;
  return line_offset<C>(args, P::kOperand, tile.line + static_cast<Index>(line)) +
         position_offset<C>(args, P::kOperand,
                            tile.position + static_cast<Index>(position + (P::kAhead ? 1 : 0)));
}

// How many of a tile's positions the operand of port P has.
template <class P, class C>
LF_FN u32 positions_in(LF_CONSTANT Args<C>& args, Tile<C> tile) {
  const auto end = tile.position + static_cast<typename C::Index>(tile.positions);
  return tile.positions - (P::kAhead && end == args.geometry.length ? 1 : 0);
}

}  // namespace lanefold
