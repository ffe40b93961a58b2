// Copies an operand's tile between global memory and its stage. Each thread moves one pack a turn,
// and neighbouring threads move neighbouring packs.
#pragma once

#include "kernels/stage.h"

namespace lanefold {

// Where one pack lies in the operand and in the stage.
struct Spot {
  bool real;
  i64 offset;
  u32 slot;
};

// Finds each of a thread's packs from the pack's number, which works in any layout.
template <class C, class P, class S>
struct NumberedPacks {
  static LF_FN Spot at(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 line, u32 position) {
    return {line < tile.lines && position < positions_in<P>(args, tile),
            offset_in<P>(args, tile, line, position), S::slot(args, tile, line, position)};
  }

  static LF_FN Spot spot(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 tid, u32 turn) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    const u32 later = turn * C::kThreads;
    if (C::kImage == kDense) {
      if (P::kAccess == kAcross) {
        const Division<u32> where = divide(tid + later, geometry.group_lines);
        return at(args, tile, where.remainder, where.quotient);
      }
      const Division<u32> where = divide(tid + later, geometry.span);
      return at(args, tile, where.quotient, where.remainder);
    }
    if (C::kAnyTeam) {
      const u32 n = (tid + later) * P::kPack;
      const u32 span = Tile<C>::span(geometry);
      const u32 line = over_team<C>(geometry, n / C::kItems);
      const u32 start = n - line * span;
      const Spot spot = at(args, tile, line, C::kReverse ? span - 1 - start : start);
      return {spot.real, spot.offset, S::padded_slot(n)};
    }
    // Packs form rows in memory. Dividing `tid` and `later` apart lets all turns share a division.
    constexpr u32 kRow = P::kAccess == kAcross ? Tile<C>::kLines : Tile<C>::kSpan;
    constexpr u32 kPerRow = (kRow + P::kPack - 1) / P::kPack;
    constexpr bool kEven = C::kThreads % kPerRow == 0 || kPerRow % C::kThreads == 0;
    const u32 row = kEven ? tid / kPerRow + later / kPerRow : (tid + later) / kPerRow;
    const u32 start =
        (kEven ? tid % kPerRow + later % kPerRow : (tid + later) % kPerRow) * P::kPack;
    if (P::kAccess == kAcross) return at(args, tile, start, row);
    return at(args, tile, row, C::kReverse ? Tile<C>::kSpan - 1 - start : start);
  }
};

// Finds a thread's packs where they are evenly spaced: along one line, or through a contiguous
// tile. Stepping from pack to pack takes a fraction of the instructions of `NumberedPacks`.
template <class C, class P, class S>
struct SpacedPacks {
  LF_CONST bool kRows = C::kImage == kPaddedRows;
  LF_CONST u32 kPerRow = (Tile<C>::kLines + P::kPack - 1) / P::kPack;  // packs across wide columns
  // A team of this many threads covers a cache line of its row with each turn.
  LF_CONST u32 kLeastTeam = 8;
  // Whether a step passes whole runs, so that every step skips the same amount of padding.
  LF_CONST bool kEvenSlots =
      !kRows || (C::kAnyTeam ? kLeastTeam : C::kTeam) * P::kPack % C::kItems == 0;

  // Where the current pack lies.
  u32 line;
  u32 position;
  u32 slot;
  int rest;  // the positions from the current pack to the end

  // Whether the packs of a tile that is not contiguous are evenly spaced, as `of_line` needs.
  static LF_FN bool suit(LF_CONSTANT Geometry& geometry) {
    if (C::kImage == kDense || C::kAxisRank > 1) return false;
    if (kRows) return team_of<C>(geometry) >= kLeastTeam;
    return P::kAccess == kAcross && C::kThreads % kPerRow == 0;
  }

  static LF_FN SpacedPacks of_line(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 tid) {
    const u32 line = kRows ? over_team<C>(args.geometry, tid) : tid % kPerRow * P::kPack;
    // The position of a row's pack is that of its element with the lowest address.
    const u32 position = kRows ? (tid & (team_of<C>(args.geometry) - 1)) * P::kPack +
                                     (C::kReverse ? P::kPack - 1 : 0)
                               : tid / kPerRow;
    const u32 positions = line < tile.lines ? positions_in<P>(args, tile) : 0;
    return {line, position, S::slot(args, tile, line, position),
            static_cast<int>(positions - position)};
  }

  // Moves to the next pack, and returns the distance to it in global memory, in elements.
  static LF_FN i64 step(LF_CONSTANT Args<C>& args, Tile<C> tile, LF_THREAD SpacedPacks& packs) {
    const bool flat = P::kAccess == kFlat;
    const u32 pace = flat    ? C::kThreads * P::kPack
                     : kRows ? team_of<C>(args.geometry) * P::kPack
                             : C::kThreads / kPerRow;
    packs.rest -= static_cast<int>(pace);
    packs.position += pace;
    const u32 slots = flat ? pace : kRows ? S::padded_slot(pace) : pace * S::kRowPitch;
    packs.slot = !kEvenSlots            ? S::slot(args, tile, packs.line, packs.position)
                 : kRows && C::kReverse ? packs.slot - slots
                                        : packs.slot + slots;
    if (flat) return pace;
    const i64 stride = kRows && P::kPack > 1 ? 1 : args.axis[0].stride[P::kOperand];
    return (C::kReverse ? -stride : stride) * pace;
  }
};

// Copies between the operand of port P and the stage S.
template <class C, class P, class S>
struct Mover {
  using T = typename P::Type;
  using Spaced = SpacedPacks<C, P, S>;
  LF_CONST int kPack = P::kPack;
  LF_CONST u32 kElements =
      (C::kImage == kDense ? C::kStagedLines : Tile<C>::kLines) * Tile<C>::kSpan;
  LF_CONST u32 kTurns = (kElements - 1) / (C::kThreads * kPack) + 1;

  struct Loading {
    LF_CONST bool kWaits = !copies_in_background(kPack * sizeof(T));

    template <int N>
    static LF_FN void move(LF_GLOBAL const T* from, LF_SHARED T* to) {
      Pack<T, N>::copy(to, from);
    }
  };

  struct Storing {
    LF_CONST bool kWaits = false;

    // Only indices are staged narrower than they are stored: as int32, for an int64 result.
    template <int N>
    static LF_FN void move(LF_GLOBAL T* to, LF_SHARED const typename S::Slot* from) {
      Array<u32, 4> words = Pack<typename S::Slot, N>::load_shared(from).words;
      if (sizeof(T) > sizeof(typename S::Slot)) {
        words = words_of(i64{static_cast<i32>(words.at[0])}, i64{static_cast<i32>(words.at[1])});
      }
      Pack<T, N>::store(to, {words});
    }
  };

  // A loop takes the fewest instructions. But without asynchronous copies a thread waits for each
  // load, so the loop is unrolled to put all of its loads in flight together.
  template <class Way, class Slots>
  static LF_FN void move_spaced(LF_CONSTANT Args<C>& args, Tile<C> tile, LF_GLOBAL T* first,
                                Slots slots, Spaced packs) {
    LF_UNROLL
    for (u32 turn = 0; turn < (Way::kWaits ? kTurns : 0); ++turn) {
      if (packs.rest > 0) Way::template move<kPack>(first, slots + packs.slot);
      first += Spaced::step(args, tile, packs);
    }
    LF_NO_UNROLL
    while (!Way::kWaits && packs.rest > 0) {
      Way::template move<kPack>(first, slots + packs.slot);
      first += Spaced::step(args, tile, packs);
    }
  }

  // A contiguous tile has an aligned body, which moves by packs, and edges, which move by element.
  template <class Way, class Slots>
  static LF_FN void move_stretch(LF_CONSTANT Args<C>& args, Tile<C> tile, LF_GLOBAL T* data,
                                 Slots slots, u32 tid) {
    LF_GLOBAL T* start = data + S::stretch_start(args.geometry, tile);
    const u32 origin = S::origin(args, tile);
    const u32 count = tile.lines * tile.positions;
    const u32 head = smaller((kPack - origin) % kPack, count);
    const u32 body_end = count - (count - head) % kPack;
    const u32 first = head + tid * kPack;
    move_spaced<Way>(args, tile, start + first, slots,
                     Spaced{0, 0, origin + first, static_cast<int>(body_end - first)});
    const u32 edge = tid < head ? tid : body_end + tid - head;
    if (kPack > 1 && edge < count) Way::template move<1>(start + edge, slots + origin + edge);
  }

  template <class Way, class Slots>
  static LF_FN void move_tile(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                              Slots slots, u32 tid) {
    if (!P::kStaged) return;
    LF_GLOBAL T* data = data_of<P>(buffers);
    if (P::kAccess == kFlat) return move_stretch<Way>(args, tile, data, slots, tid);
    if (Spaced::suit(args.geometry)) {
      const Spaced packs = Spaced::of_line(args, tile, tid);
      const i64 offset = offset_in<P>(args, tile, packs.line, packs.position);
      return move_spaced<Way>(args, tile, data + offset, slots, packs);
    }
    LF_UNROLL
    for (u32 turn = 0; turn < kTurns; ++turn) {
      const Spot spot = NumberedPacks<C, P, S>::spot(args, tile, tid, turn);
      if (spot.real) Way::template move<kPack>(data + spot.offset, slots + spot.slot);
    }
  }

  // The stage may be read after `await_copies` and a barrier.
  static LF_FN void load(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                         LF_SHARED typename S::Shared& stage, u32 tid) {
    // An input that is read ahead has no element for a line's last position, which gets zero.
    const u32 lines = P::kAhead && positions_in<P>(args, tile) < tile.positions ? tile.lines : 0;
    LF_NO_UNROLL
    for (u32 line = tid; line < lines; line += C::kThreads)
      Pack<T, 1>::store_shared(stage.slots + S::slot(args, tile, line, tile.positions - 1), {});
    move_tile<Loading>(buffers, args, tile, &stage.slots[0], tid);
  }

  static LF_FN void store(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                          LF_SHARED const typename S::Shared& stage, u32 tid) {
    move_tile<Storing>(buffers, args, tile, &stage.slots[0], tid);
  }
};

template <class C, class P>
using Loader = Mover<C, P, Stage<C, P>>;

}  // namespace lanefold
