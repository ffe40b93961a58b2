// The scan, for every layout and schedule: stage a tile, total each run, find the carries, replay
// the runs, store.
#pragma once

#include "kernels/scan_run.h"
#include "kernels/tile_tree.h"

namespace lanefold {

template <class C>
struct Scan {
  using M = typename C::Monoid;
  using State = typename M::State;
  using Index = typename C::Index;
  using Passage = ScanRun<C>;
  using Team = TeamScan<M, C::kThreads, C::kTeam, Tile<C>::kStride>;
  using Nodes = TileTree<C>;
  using Path = typename Nodes::Path;
  LF_CONST bool kInitialPerLine = C::Initial::kPresent && !C::Offsets::kPresent;
  LF_CONST int kCarries = Team::kLevels + C::kLevels + (kInitialPerLine ? 1 : 0);
  using Left = Carries<M, (kCarries > 0 ? kCarries : 1)>;

  struct Shared {
    Stages<C> stages;
    typename Team::Shared team;
    State total[C::kLevels > 0 && C::kColumns ? Tile<C>::kLines : 1];
    Path path[C::kLevels > 0 ? Tile<C>::kLines : 1];
    u32 ticket;
  };

  static LF_FN void entry(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                          u32 tid, u32 block) {
    // Blocks may start in any order. Numbered by ticket, a block waits only for running blocks.
    if (C::kSchedule == kSinglePass) {
      const i64 blocks = args.geometry.groups.value * args.geometry.chunks.value;
      if (tid == 0) shared.ticket = take_ticket(scratch_of<u32>(buffers), static_cast<u32>(blocks));
      block_barrier();
      block = shared.ticket;
    }
    if (C::kSchedule != kStream) {
      const Division<u32> where = divide(block, args.geometry.groups);
      scan_tile(buffers, args, shared, tid, where.remainder, where.quotient);
      return;
    }
    const u32 tiles = C::kLevels == 0 ? 1 : static_cast<u32>(args.geometry.chunks.value);
    for (u32 number = 0; number < tiles; ++number) {
      if (number > 0) block_barrier();
      scan_tile(buffers, args, shared, tid, block, number);
    }
  }

  static LF_FN void scan_tile(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                              LF_SHARED Shared& shared, u32 tid, u32 group, u32 number) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    const Index position = static_cast<Index>(number) * static_cast<Index>(Tile<C>::span(geometry));
    const Tile<C> tile = Tile<C>::at(geometry, static_cast<Index>(group), position);
    Stages<C>::load(buffers, args, tile, shared.stages, tid);
    Passage passage{tile, Tile<C>::seat(geometry, tile, tid, 0), {}};
    passage.borders = Passage::find_borders(buffers, args, Passage::position(passage));
    await_copies();
    block_barrier();

    LF_NO_UNROLL
    for (u32 round = 0; round < Tile<C>::rounds(geometry, tile); ++round) {
      passage.seat = Tile<C>::seat(geometry, tile, tid, round);
      State initial = M::identity();
      if (kInitialPerLine && passage.seat.count > 0)
        initial = Ends<C>::initial(buffers, args, Passage::line(passage), 0);
      Left left = Left::none();
      const State total = Team::scan(Passage::total(buffers, args, shared.stages, passage), left,
                                     shared.team, tid, team_of<C>(geometry));
      if (C::kLevels > 0) {
        look_back(buffers, args, shared, tid, group, number, total);
        const bool shows =
            !Passage::kReduces || Passage::kByOffsets || number + 1 == geometry.chunks.value;
        if (C::kSchedule == kSplit || !shows) return;
        LF_UNROLL
        for (int k = 0; k < C::kLevels; ++k) {
          Left::push(left, Team::kLevels + k, shared.path[passage.seat.line].at[k]);
        }
      }
      if (kInitialPerLine) Left::push(left, kCarries - 1, initial);
      Passage::replay(buffers, args, shared.stages, passage, left);
    }

    block_barrier();
    Stages<C>::store(buffers, args, tile, shared.stages, tid);
  }

  // Publishes each line's tile total, and leaves the carries from earlier tiles in `shared.path`.
  static LF_FN void look_back(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                              LF_SHARED Shared& shared, u32 tid, u32 group, u32 number,
                              State total) {
    const u32 line = tid / C::kTeam;
    if (C::kColumns) {
      if (tid < Tile<C>::kLines) shared.total[tid] = total;
      block_barrier();
      total = shared.total[line];
    }
    const auto nodes = Nodes::line_of(buffers, args, group, line);
    if (C::kSchedule == kSplit) return Nodes::publish(nodes, 0, number, total, tid);
    // The shuffle shows the compiler that whole warps take this branch.
    if (C::kTeam <= kWarpSize || shuffle_word(tid % C::kTeam, 0) == 0) {
      const Path path = Nodes::look_back(nodes, number, total, tid);
      if (tid % C::kTeam == 0) shared.path[line] = path;
    }
    block_barrier();
  }
};

}  // namespace lanefold
