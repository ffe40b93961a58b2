// The scan, for every layout and schedule: load a tile, total each run, find the carries, replay
// the runs, store.
#pragma once

#include "kernels/tile_tree.h"

namespace lanefold {

template <class C>
struct Scan {
  using M = typename C::Monoid;
  using State = typename M::State;
  using Index = typename C::Index;
  using Team = TeamScan<M, C::kThreads, C::kTeam>;
  using Tree = TileTree<C>;
  using Path = typename Tree::Path;
  using Left = Carries<M, Team::kLevels + C::kLevels + (Team::kLevels + C::kLevels == 0 ? 1 : 0)>;
  LF_CONST bool kTwoResults = C::kSecondAccess != kAbsent;
  LF_CONST bool kLooksBack = C::kSchedule == kRescan || C::kSchedule == kSinglePass;

  struct Shared {
    typename M::Value values[Tile<C>::kSlots];  // the elements, then the first results
    typename decltype(M::finish(
        State{}, Finish<typename M::Value>{}))::Second second[kTwoResults ? Tile<C>::kSlots : 1];
    typename Team::Shared team;
    Path path[kLooksBack && C::kTeam > kWarpSize ? Tile<C>::kTeams : 1];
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
    Path path = Tree::empty_path();
    if (C::kSchedule != kStream) {
      const Division<u32> where = divide(block, args.geometry.groups);
      scan_tile(buffers, args, shared, tid, where.remainder, where.quotient, path);
      return;
    }
    const u32 tiles = C::kLevels == 0 ? 1 : static_cast<u32>(args.geometry.parts.value);
    for (u32 number = 0; number < tiles; ++number) {
      if (number > 0) block_barrier();
      scan_tile(buffers, args, shared, tid, block, number, path);
    }
  }

  // Slots past the end of the lines hold garbage, which can only flow further past the end.
  static LF_FN void scan_tile(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                              LF_SHARED Shared& shared, u32 tid, u32 group, u32 number,
                              LF_THREAD Path& path) {
    const Tile<C> tile = Tile<C>::at(args.geometry, static_cast<Index>(group),
                                     static_cast<Index>(number) * Index{Tile<C>::kSpan});
    InputMover<C>::load(args, tile, buffers.input, shared.values, tid);
    block_barrier();

    const Index position = tile.position + static_cast<Index>(Tile<C>::run_of(tid));
    for (u32 round = 0; round < C::kRounds; ++round) {
      const u32 line = Tile<C>::line_of(tid, round);
      const u32 slot = Tile<C>::slot(line, Tile<C>::run_of(tid));
      Left left = Left::none();
      const State total = Team::scan(run_total(shared, slot, position), left, shared.team, tid);

      if (C::kSchedule == kSplit) {
        LF_GLOBAL u64* node = Tree::node_at(buffers.scratch, args.geometry, group, line, 0, number);
        if (tid % C::kTeam == 0) Tree::publish(node, total);
        return;
      }
      if (kLooksBack) path = look_back(buffers, args, shared, tid, group, number, total);
      LF_UNROLL
      for (int k = 0; k < C::kLevels; ++k) Left::push(left, Team::kLevels + k, path.at[k]);
      if (C::kSchedule == kStream) path = Tree::advance(path, number, total);
      replay(shared, slot, position, left);
    }

    block_barrier();
    FirstMover<C>::store(args, tile, buffers.first, shared.values, tid);
    SecondMover<C>::store(args, tile, buffers.second, shared.second, tid);
  }

  static LF_FN State run_total(LF_SHARED const Shared& shared, u32 slot, Index position) {
    State total = M::lift(shared.values[slot], position);
    LF_UNROLL
    for (int k = 1; k < C::kItems; ++k) {
      total = M::combine(total, M::lift(shared.values[slot + k], position + k));
    }
    return total;
  }

  static LF_FN void replay(LF_SHARED Shared& shared, u32 slot, Index position, Left left) {
    State state = Left::start(left);
    LF_UNROLL
    for (int k = 0; k < C::kItems; ++k) {
      state = M::combine(state, M::lift(shared.values[slot + k], position + k));
      const auto results = M::finish(Left::apply(left, state), Finish<typename M::Value>{});
      shared.values[slot + k] = results.first;
      if (kTwoResults) shared.second[slot + k] = results.second;
    }
  }

  // One warp of each team looks back for all of it.
  static LF_FN Path look_back(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                              LF_SHARED Shared& shared, u32 tid, u32 group, u32 number,
                              State total) {
    if (C::kTeam <= kWarpSize) {
      return Tree::look_back(buffers.scratch, args.geometry, group, number, total, tid);
    }
    if (tid % C::kTeam < kWarpSize) {
      const Path path = Tree::look_back(buffers.scratch, args.geometry, group, number, total, tid);
      if (tid % C::kTeam == 0) shared.path[tid / C::kTeam] = path;
    }
    block_barrier();
    return shared.path[tid / C::kTeam];
  }
};

}  // namespace lanefold
