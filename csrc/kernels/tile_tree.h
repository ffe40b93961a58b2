// The tree above a scan's tiles. Level 0 has the tiles' totals, and each node of the next level
// the total of C::kFanout nodes.
//
// At each level a tile's carry is the fold of its ancestor's left siblings. So no tile waits for
// another's prefix, and every schedule finds the same carries.
#pragma once

#include "kernels/collectives.h"
#include "kernels/tile.h"

namespace lanefold {

// C::kTeam adjacent threads look back for one line, even where the tile's teams are strided.
template <class C>
struct TileTree {
  using M = typename C::Monoid;
  using State = typename M::State;
  LF_CONST int kLevels = C::kLevels > 0 ? C::kLevels : 1;
  using Path = Array<State, kLevels>;  // a carry for each level
  LF_CONST u32 kWords = sizeof(State) / 4;
  // kLanes lanes of a team fetch kEach siblings each.
  LF_CONST u32 kLanes = C::kTeam < C::kFanout ? C::kTeam : C::kFanout;
  LF_CONST u32 kEach = C::kFanout / kLanes;

  struct Siblings {
    Array<State, kEach> states;
    u32 ready;
  };

  // The nodes of one line.
  struct Line {
    LF_GLOBAL u64* scratch;
    u32 epoch;
    u32 tiles;
    u32 group;
    u32 line;
    bool real;
  };

  static LF_FN Line line_of(Buffers<C> buffers, LF_CONSTANT Args<C>& args, u32 group, u32 line) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    return {scratch_of<u64>(buffers),
            static_cast<u32>(geometry.epoch),
            static_cast<u32>(geometry.chunks.value),
            group,
            line,
            line < geometry.group_lines.value};
  }

  static LF_FN u32 ancestor(u32 tile, int level) {
    return tile >> (level * Log2<C::kFanout>::kValue);
  }

  // Scratch holds the ticket counter, then each group's families of siblings, level after level.
  // Many blocks poll the same few families, so a polled family is laid out for a warp to read in
  // the fewest sectors. Passes that do not poll keep a node's lines adjacent.
  LF_CONST u32 kWordPitch = Tile<C>::kLines * C::kFanout;
  LF_CONST bool kPolled = C::kSchedule == kSinglePass || C::kSchedule == kStream;
  // The distance in words between the siblings that one lane fetches.
  LF_CONST u32 kSiblingPitch = Tile<C>::kLines * (kPolled ? kLanes : 1);
  static LF_FN LF_GLOBAL u64* node_at(Line line, int level, u32 node) {
    u32 families = 0;
    u32 before = 0;
    LF_UNROLL
    for (int k = 0; k < C::kLevels; ++k) {
      if (k == level) before = families;
      families += ancestor(line.tiles - 1, k + 1) + 1;
    }
    const i64 family = i64{line.group} * families + before + node / C::kFanout;
    const u32 child = node % C::kFanout;
    const u32 place = kPolled
                          ? (child % kEach * Tile<C>::kLines + line.line) * kLanes + child / kEach
                          : child * Tile<C>::kLines + line.line;
    return line.scratch + kTicketWords + family * (kWords * kWordPitch) + place;
  }

  // Each word of a state is stored with the launch's epoch, so a reader needs no fence. A streaming
  // block needs none either, as the lane that writes a node is the lane that fetches it.
  static LF_FN void publish(Line line, int level, u32 node, State total, u32 tid) {
    if (tid % C::kTeam != node % C::kFanout / kEach) return;
    const Words<State> words = bit_cast<Words<State>>(total);
    LF_UNROLL
    for (u32 k = 0; k < kWords; ++k) {
      store_relaxed(node_at(line, level, node) + k * kWordPitch,
                    u64{line.epoch} << 32 | words.at[k]);
    }
  }

  // Clears `ready` if the node is not yet published.
  static LF_FN State peek(Line line, LF_GLOBAL const u64* node, LF_THREAD u32& ready) {
    Words<State> words;
    LF_UNROLL
    for (u32 k = 0; k < kWords; ++k) {
      const u64 word = load_relaxed(node + k * kWordPitch);
      words.at[k] = static_cast<u32>(word);
      if (static_cast<u32>(word >> 32) != line.epoch) ready = 0;
    }
    return bit_cast<State>(words);
  }

  // This lane's share of the siblings that lie left of a node.
  static LF_FN Siblings fetch(Line line, int level, u32 node, u32 tid) {
    Siblings siblings;
    siblings.ready = 1;
    const u32 first = node - node % C::kFanout + tid % C::kTeam * kEach;
    LF_GLOBAL const u64* place = node_at(line, level, first);
    LF_UNROLL
    for (u32 k = 0; k < kEach; ++k) {
      siblings.states.at[k] = M::identity();
      if (first + k < node && line.real) {
        siblings.states.at[k] = peek(line, place + k * kSiblingPitch, siblings.ready);
      }
    }
    return siblings;
  }

  // Folds the siblings, for the team's first kLanes lanes. Whole warps must call this. A monotone
  // monoid folds from left to right, and any other monoid as a tree.
  static LF_FN State fold(Siblings siblings, u32 tid) {
    if ((M::kLaws & kMonotone) != 0) {
      State total = M::identity();
      LF_UNROLL
      for (u32 k = 0; k < C::kFanout - 1; ++k) {
        const u32 lane = tid - tid % kLanes + k / kEach;
        total = M::combine(total, shuffle(siblings.states.at[k % kEach], lane));
      }
      return total;
    }
    State total = Tree<M, kEach>::fold(siblings.states);
    LF_UNROLL
    for (u32 step = 1; step < kLanes; step *= 2) {
      total = M::combine(shuffle(total, tid & ~step), shuffle(total, tid | step));
    }
    return total;
  }

  // Returns a tile's carry at each level. It fetches all levels at once, as most are ready. A last
  // child publishes its parent before it waits further up, so waits do not chain.
  static LF_FN Path look_back(Line line, u32 tile, State total, u32 tid) {
    bool publishes = C::kSchedule != kRescan;
    if (publishes) publish(line, 0, tile, total, tid);
    Siblings siblings[kLevels];
    LF_UNROLL
    for (int level = 0; level < kLevels; ++level) {
      siblings[level] = fetch(line, level, ancestor(tile, level), tid);
    }
    Path path;
    LF_UNROLL
    for (int level = 0; level < kLevels; ++level) {
      const u32 node = ancestor(tile, level);
      // The whole warp loops together, as lanes that diverged here would make each shuffle slow.
      while (C::kSchedule == kSinglePass && any_lane(siblings[level].ready == 0)) {
        back_off();
        if (siblings[level].ready == 0) siblings[level] = fetch(line, level, node, tid);
      }
      path.at[level] = fold(siblings[level], tid);
      publishes = publishes && level + 1 < kLevels && node % C::kFanout == C::kFanout - 1;
      if (!publishes) continue;
      total = M::combine(path.at[level], total);
      publish(line, level + 1, node / C::kFanout, total, tid);
    }
    return path;
  }
};

// Fills one level of the tree from the level below, between the two passes of a split scan. A block
// does for one node what its last child would do in a single pass.
template <class C>
struct ScanLevel {
  using Nodes = TileTree<C>;
  struct Shared {};

  static LF_FN void entry(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                          LF_SHARED Shared& /*shared*/, u32 tid, u32 block) {
    const int level = static_cast<int>(args.geometry.level);
    const Division<u32> where = divide(block, args.geometry.groups);
    const auto line = Nodes::line_of(buffers, args, where.remainder, tid / C::kTeam);
    const u32 child = (where.quotient + 1) * C::kFanout - 1;
    const auto left = Nodes::fold(Nodes::fetch(line, level - 1, child, tid), tid);
    u32 ready = 1;
    const auto last = Nodes::peek(line, Nodes::node_at(line, level - 1, child), ready);
    Nodes::publish(line, level, where.quotient, C::Monoid::combine(left, last), tid);
  }
};

}  // namespace lanefold
