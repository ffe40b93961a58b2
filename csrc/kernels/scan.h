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
  using Own = ScanRun<C>;
  using Team = TeamScan<M, C::kThreads, C::kTeam, Tile<C>::kStride>;
  using Nodes = TileTree<C>;
  using Path = typename Nodes::Path;
  LF_CONST bool kSeeded = C::Seed::kPresent && !C::Offsets::kPresent;
  LF_CONST int kCarries = Team::kLevels + C::kLevels + (kSeeded ? 1 : 0);
  using Left = Carries<M, (kCarries > 0 ? kCarries : 1)>;

  struct Shared {
    Stages<C> stages;
    typename Team::Shared team;
    State total[C::kLevels > 0 && C::kColumns ? Tile<C>::kLines : 1];
    Path path[C::kLevels > 0 ? Tile<C>::kLines : 1];
    u32 ticket;
  };

  static LF_FN void run(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& shared,
                        u32 tid, u32 block) {
    // Blocks may start in any order. By ticket, each waits only for some that have started.
    if (C::kSchedule == kSinglePass) {
      if (tid == 0) shared.ticket = take_ticket(buffers.scratch);
      block_barrier();
      block = shared.ticket;
    }
    if (C::kSchedule != kStream) {
      const Division<u32> where = divide(block, args.geometry.groups);
      scan_tile(buffers, args, shared, tid, where.remainder, where.quotient);
      return;
    }
    const u32 tiles = C::kLevels == 0 ? 1 : static_cast<u32>(args.geometry.parts.value);
    for (u32 number = 0; number < tiles; ++number) {
      if (number > 0) block_barrier();
      scan_tile(buffers, args, shared, tid, block, number);
    }
  }

  static LF_FN void scan_tile(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                              LF_SHARED Shared& shared, u32 tid, u32 group, u32 number) {
    const Tile<C> tile = Tile<C>::at(args.geometry, static_cast<Index>(group),
                                     static_cast<Index>(number) * Index{Tile<C>::kSpan});
    Stages<C>::load(buffers, args, tile, shared.stages, tid);
    Own own{tile, Tile<C>::seat(tile, tid, 0), {}};
    own.borders = Own::find_borders(buffers, args, Own::position(own));
    await_copies();
    block_barrier();

    LF_NO_UNROLL
    for (u32 round = 0; round < C::kRounds; ++round) {
      own.seat = Tile<C>::seat(tile, tid, round);
      State seed = M::identity();
      if (kSeeded && own.seat.count > 0) seed = Ends<C>::seed(buffers, args, Own::line(own), 0);
      Left left = Left::none();
      const State total =
          Team::scan(Own::total(buffers, args, shared.stages, own), left, shared.team, tid);
      if (C::kLevels > 0) {
        look_back(buffers, args, shared, tid, group, number, total);
        if (C::kSchedule == kSplit) return;
        LF_UNROLL
        for (int k = 0; k < C::kLevels; ++k) {
          Left::push(left, Team::kLevels + k, shared.path[own.seat.line].at[k]);
        }
      }
      if (kSeeded) Left::push(left, kCarries - 1, seed);
      Own::replay(buffers, args, shared.stages, own, left);
    }

    block_barrier();
    Stages<C>::store(buffers, args, tile, shared.stages, tid);
  }

  // Publishes the total of each line of the tile, and leaves its path in shared memory.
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
