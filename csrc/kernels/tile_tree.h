// The tree above a scan's tiles. Level 0 has the tiles' totals, and each node of the next level
// the total of C::kFanout nodes, folded from left to right.
//
// At each level a tile's carry is the fold of its ancestor's left siblings. So no tile waits for
// another's prefix, and every schedule finds the same carries.
#pragma once

#include "kernels/collectives.h"
#include "kernels/tile.h"

namespace lanefold {

template <class C>
struct TileTree {
  using M = typename C::Monoid;
  using State = typename M::State;
  using Path = Array<State, (C::kLevels > 0 ? C::kLevels : 1)>;  // a carry for each level
  LF_CONST u32 kWords = sizeof(State) / 4;
  // The lanes of a team that fetch siblings.
  LF_CONST u32 kLanes = C::kTeam < C::kFanout ? C::kTeam : C::kFanout;

  static LF_FN u32 ancestor(u32 tile, int level) {
    return tile >> (level * Log2<C::kFanout>::kValue);
  }
  static LF_FN bool is_last_child(u32 node) { return node % C::kFanout == C::kFanout - 1; }

  static LF_FN Path empty_path() {
    Path path;
    LF_UNROLL
    for (int level = 0; level < C::kLevels; ++level) path.at[level] = M::identity();
    return path;
  }

  // The next tile's path, for a block that walks the line itself.
  static LF_FN Path advance(Path path, u32 tile, State total) {
    bool complete = true;
    LF_UNROLL
    for (int level = 0; level < C::kLevels; ++level) {
      if (!complete) continue;
      total = M::combine(path.at[level], total);
      complete = is_last_child(ancestor(tile, level));
      path.at[level] = total;
      if (complete) path.at[level] = M::identity();
    }
    return path;
  }

  // Scratch has the ticket counter, then each group's complete nodes, level after level.
  static LF_FN LF_GLOBAL u64* node_at(LF_GLOBAL u64* scratch, LF_CONSTANT Geometry& geometry,
                                      u32 group, u32 line, int level, u32 node) {
    i64 nodes = 0;
    i64 before = 0;
    LF_UNROLL
    for (int k = 0; k < C::kLevels; ++k) {
      if (k == level) before = nodes;
      nodes += ancestor(static_cast<u32>(geometry.parts.value), k);
    }
    return scratch + 4 + ((group * nodes + before + node) * Tile<C>::kLines + line) * kWords;
  }

  // Each word of a state travels with a flag of its own, so a reader needs no fence.
  static LF_FN void publish(LF_GLOBAL u64* node, State total) {
    const Words<State> words = bit_cast<Words<State>>(total);
    LF_UNROLL
    for (u32 k = 0; k < kWords; ++k) store_relaxed(node + k, u64{1} << 32 | words.at[k]);
  }

  // Clears `ready` if the node is not yet published.
  static LF_FN State peek(LF_GLOBAL const u64* node, LF_THREAD u32& ready) {
    Words<State> words;
    LF_UNROLL
    for (u32 k = 0; k < kWords; ++k) {
      const u64 word = load_relaxed(node + k);
      words.at[k] = static_cast<u32>(word);
      ready &= static_cast<u32>(word >> 32);
    }
    return bit_cast<State>(words);
  }

  // The fold of `count` siblings, in every lane of the team. Whole warps call this.
  static LF_FN State fold_siblings(LF_GLOBAL const u64* eldest, u32 count, u32 tid) {
    const u32 lane = tid % kLanes;
    State siblings[C::kFanout / kLanes];
    for (;;) {
      u32 ready = 1;
      LF_UNROLL
      for (u32 k = 0; k < C::kFanout / kLanes; ++k) {
        const u32 node = k * kLanes + lane;
        siblings[k] = M::identity();
        if (node < count) siblings[k] = peek(eldest + node * (Tile<C>::kLines * kWords), ready);
      }
      if (C::kSchedule != kSinglePass || ready != 0) break;
      back_off();
    }
    State total = M::identity();
    LF_UNROLL
    for (u32 node = 0; node < C::kFanout - 1; ++node) {
      total = M::combine(total, shuffle(siblings[node / kLanes], tid - lane + node % kLanes));
    }
    return total;
  }

  // Finds a tile's path. In a single pass, the last child publishes its parent before it looks
  // further up, so waits do not chain from group to group.
  static LF_FN Path look_back(LF_GLOBAL u64* scratch, LF_CONSTANT Geometry& geometry, u32 group,
                              u32 tile, State total, u32 tid) {
    const u32 line = Tile<C>::line_of(tid, 0);
    bool publishes = C::kSchedule == kSinglePass && tid % C::kTeam == 0;
    Path path;
    LF_UNROLL
    for (int level = 0; level < C::kLevels; ++level) {
      const u32 node = ancestor(tile, level);
      const u32 elder = node % C::kFanout;
      if (publishes) publish(node_at(scratch, geometry, group, line, level, node), total);
      path.at[level] =
          fold_siblings(node_at(scratch, geometry, group, line, level, node - elder), elder, tid);
      total = M::combine(path.at[level], total);
      publishes = publishes && is_last_child(node);
    }
    return path;
  }
};

// Fills one level of the tree from the level below, between the two passes of a split scan.
template <class C>
struct ScanLevel {
  using Tree = TileTree<C>;
  using M = typename C::Monoid;
  struct Shared {};

  static LF_FN void run(Buffers<C> buffers, LF_CONSTANT Args<C>& args, LF_SHARED Shared& /*shared*/,
                        u32 tid, u32 block) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    const int level = static_cast<int>(geometry.level);
    const i64 task = i64{block} * C::kThreads + tid;
    const u32 line = static_cast<u32>(task % Tile<C>::kLines);
    const Division<u32> where = divide(static_cast<u32>(task / Tile<C>::kLines), geometry.groups);
    const u32 node = where.quotient;
    if (node >= Tree::ancestor(static_cast<u32>(geometry.parts.value), level)) return;

    LF_GLOBAL const u64* child = Tree::node_at(buffers.scratch, geometry, where.remainder, line,
                                               level - 1, node * C::kFanout);
    typename M::State total = M::identity();
    u32 ready = 1;
    LF_UNROLL
    for (u32 k = 0; k < C::kFanout; ++k) {
      total = M::combine(total, Tree::peek(child + k * (Tile<C>::kLines * Tree::kWords), ready));
    }
    Tree::publish(Tree::node_at(buffers.scratch, geometry, where.remainder, line, level, node),
                  total);
  }
};

}  // namespace lanefold
