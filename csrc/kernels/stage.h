// A stage is one operand's tile in shared memory: the elements as they are stored, in an image so
// like their layout in memory that they are copied 16 bytes at a time and need no registers.
//
//   kPaddedRows   Each run starts at an odd multiple of its widest access, and is read by those.
//   kWideColumns  Lines lie side by side, and a warp reads one position of them.
//   kDense        The tile as a contiguous array would have it. Runs are of odd length, which
//                 spreads them over the banks.
#pragma once

#include "kernels/packs.h"
#include "kernels/tile.h"

namespace lanefold {

// `P` is the port that the stage is laid out for, and T what it holds.
template <class C, class P, class T = typename P::Type>
struct Stage {
  using Index = typename C::Index;
  using Slot = T;
  LF_CONST int kFull = 16 / sizeof(T);
  // The elements in a thread's widest access: the lowest bit of either.
  LF_CONST int kWide = C::kImage == kPaddedRows ? (C::kBatch | kFull) & -(C::kBatch | kFull) : 1;
  LF_CONST u32 kRunPitch = C::kImage == kPaddedRows ? (C::kItems / kWide | 1) * kWide : C::kItems;
  // An operand that is copied along the axis would otherwise meet one bank only.
  LF_CONST u32 kRowPitch = Tile<C>::kLines + (C::kTransposes ? kFull : 0);
  LF_CONST u32 kSlots = !P::kStaged ? 1
                        : C::kImage == kWideColumns
                            ? Tile<C>::kSpan * kRowPitch
                            : C::kStagedLines * C::kTeam * kRunPitch + kFull;

  // Nothing writes a dense image's last slot.
  struct alignas(16) Shared {
    T slots[kSlots];
  };

  // Where a tile that is one stretch of memory begins.
  static LF_FN i64 stretch_start(LF_CONSTANT Geometry& geometry, Tile<C> tile) {
    const i64 first =
        C::kReverse ? geometry.length - tile.position - tile.positions : tile.position;
    return tile.line * geometry.length + first * (C::kColumns ? geometry.inner.value : 1);
  }

  // The stretch's first slot, which aligns the stage as memory is aligned.
  static LF_FN u32 origin(LF_CONSTANT Args<C>& args, Tile<C> tile) {
    if (P::kAccess != kFlat) return 0;
    return static_cast<u32>(stretch_start(args.geometry, tile) + args.phase[P::kOperand]) %
           P::kPack;
  }

  static LF_FN u32 slot(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 line, u32 position) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    if (C::kImage == kWideColumns) return position * kRowPitch + line;
    if (C::kImage == kPaddedRows) {
      if (C::kReverse) position = Tile<C>::kSpan - 1 - position;
      return (line * C::kTeam + position / C::kItems) * kRunPitch + position % C::kItems;
    }
    if (C::kReverse) position = tile.positions - 1 - position;
    if (!C::kColumns) return origin(args, tile) + line * tile.positions + position;
    const Division<u32> slab = divide(line, geometry.inner);
    const u32 row = slab.quotient * tile.positions + position;
    return origin(args, tile) + row * static_cast<u32>(geometry.inner.value) + slab.remainder;
  }

  // From the slot of one position to that of the next, within a run.
  static LF_FN int step(LF_CONSTANT Geometry& geometry) {
    const int inner = C::kColumns ? static_cast<int>(geometry.inner.value) : 1;
    return C::kImage == kWideColumns ? int{kRowPitch} : C::kReverse ? -inner : inner;
  }
};

// Copies an operand's tile between global memory and the stage S.
template <class C, class P, class S>
struct Mover {
  using T = typename P::Type;
  LF_CONST int kPack = P::kPack;
  LF_CONST u32 kElements =
      (P::kAccess == kFlat ? C::kStagedLines : Tile<C>::kLines) * Tile<C>::kSpan;
  LF_CONST u32 kPacks = (kElements - 1) / (C::kThreads * kPack) + 1;  // for each thread

  struct Spot {
    bool real;
    i64 offset;
    u32 slot;
  };

  // A stretch has an aligned body, which goes by packs, and edges, which go by element.
  struct Stretch {
    i64 start;
    u32 origin;
    u32 head;
    u32 body_end;
    u32 count;
  };

  static LF_FN Stretch stretch(LF_CONSTANT Args<C>& args, Tile<C> tile) {
    const u32 origin = S::origin(args, tile);
    const u32 count = tile.lines * tile.positions;
    const u32 head = smaller((kPack - origin) % kPack, count);
    return {S::stretch_start(args.geometry, tile), origin, head, count - (count - head) % kPack,
            count};
  }

  static LF_FN Spot edge(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 tid) {
    if (P::kAccess != kFlat || kPack == 1) return {false, 0, 0};
    const Stretch s = stretch(args, tile);
    const u32 element = tid < s.head ? tid : s.body_end + tid - s.head;
    return {element < s.count, s.start + element, s.origin + element};
  }

  static LF_FN Spot pack(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 tid, u32 turn) {
    if (P::kAccess == kFlat) {
      const Stretch s = stretch(args, tile);
      const u32 first = s.head + tid * kPack;
      const u32 later = turn * C::kThreads * kPack;
      return {first + later < s.body_end, s.start + first + later, s.origin + first + later};
    }
    // A row of packs lies along memory. Splitting the number so shows what each turn repeats.
    constexpr u32 kRow = P::kAccess == kAcross ? Tile<C>::kLines : Tile<C>::kSpan;
    constexpr u32 kPerRow = (kRow + kPack - 1) / kPack;
    constexpr bool kEven = C::kThreads % kPerRow == 0 || kPerRow % C::kThreads == 0;
    const u32 later = turn * C::kThreads;
    const u32 row = kEven ? tid / kPerRow + later / kPerRow : (tid + later) / kPerRow;
    const u32 start = (kEven ? tid % kPerRow + later % kPerRow : (tid + later) % kPerRow) * kPack;
    const u32 line = P::kAccess == kAcross ? start : row;
    const u32 position = P::kAccess == kAcross ? row
                         : C::kReverse         ? Tile<C>::kSpan - 1 - start
                                               : start;
    return {line < tile.lines && position < Tile<C>::positions_of(args, tile, P::kOperand),
            Tile<C>::offset(args, tile, P::kOperand, line, position),
            S::slot(args, tile, line, position)};
  }

  // The tile is there after `await_copies` and a barrier.
  static LF_FN void load(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                         LF_SHARED typename S::Shared& stage, u32 tid) {
    if (!P::kStaged) return;
    LF_GLOBAL const T* from = data_of<P>(buffers);
    LF_UNROLL
    for (u32 turn = 0; turn < kPacks; ++turn) {
      const Spot spot = pack(args, tile, tid, turn);
      if (spot.real) Pack<T, kPack>::copy(stage.slots + spot.slot, from + spot.offset);
    }
    const Spot spot = edge(args, tile, tid);
    if (spot.real) Pack<T, 1>::copy(stage.slots + spot.slot, from + spot.offset);
  }

  static LF_FN void store(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                          LF_SHARED const typename S::Shared& stage, u32 tid) {
    if (!P::kStaged) return;
    LF_GLOBAL T* to = data_of<P>(buffers);
    LF_UNROLL
    for (u32 turn = 0; turn < kPacks; ++turn) put<kPack>(to, stage, pack(args, tile, tid, turn));
    put<1>(to, stage, edge(args, tile, tid));
  }

  // Only positions are staged narrower than they are stored.
  template <int N>
  static LF_FN void put(LF_GLOBAL T* to, LF_SHARED const typename S::Shared& stage, Spot spot) {
    if (!spot.real) return;
    const auto staged = Pack<typename S::Slot, N>::load_shared(stage.slots + spot.slot);
    Array<u32, 4> words = staged.words;
    if (sizeof(T) > sizeof(typename S::Slot)) {
      words = words_of(i64{static_cast<i32>(words.at[0])}, i64{static_cast<i32>(words.at[1])});
    }
    Pack<T, N>::store(to + spot.offset, {words});
  }
};

// A thread's run of one operand, C::kBatch elements at a time. T is what the stage S holds.
template <class C, class P, class S, class T = typename P::Type>
struct Strand {
  LF_CONST int kWide = P::kStaged ? S::kWide : 1;

  // Past the end of a line, a padded image has garbage, and any other has someone else's.
  static LF_FN bool exists(Seat seat, int k) {
    return (P::kStaged && C::kImage != kDense) || k < seat.count;
  }
  // Element j of a pack, counted in the direction of travel.
  static LF_FN int lane(int j) { return C::kReverse ? kWide - 1 - j : j; }

  // Where the pack is that begins with element k, in the stage and in memory. Only a line of one
  // dim is ever reached directly.
  struct Places {
    int slot;
    int slot_step;
    i64 offset;
    i64 offset_step;
  };

  static LF_FN Places places(LF_CONSTANT Args<C>& args, Tile<C> tile, Seat seat, int k) {
    const int step = S::step(args.geometry);
    const i64 stride = args.axis[0].stride[P::kOperand];
    return {static_cast<int>(S::slot(args, tile, seat.line, seat.first)) + (k + lane(0)) * step,
            step, Tile<C>::offset(args, tile, P::kOperand, seat.line, seat.first + k),
            C::kReverse ? -stride : stride};
  }

  // Elements k and on, cast to Element and then to Value.
  template <class Element, class Value>
  static LF_FN Array<Value, C::kBatch> read(Buffers<C> buffers, LF_CONSTANT Args<C>& args,
                                            Tile<C> tile, Seat seat, int k,
                                            LF_SHARED const typename S::Shared& stage) {
    Array<Value, C::kBatch> values{};
    if (!P::kPresent) return values;
    LF_GLOBAL const T* from = data_of<P>(buffers);
    Pack<T, kWide> pack{};
    if (P::kAccess == kImmediate)
      pack.words = words_of(args.geometry.gain[0], args.geometry.gain[1]);
    if (P::kAccess == kConstant && seat.count > 0) {
      pack = Pack<T, kWide>::load(from + Tile<C>::offset(args, tile, P::kOperand, seat.line, 0));
    }
    const Places at = places(args, tile, seat, k);
    LF_UNROLL
    for (int b = 0; b < C::kBatch; b += kWide) {
      // A branch here would cost several times the load.
      if (P::kStaged) {
        const int slot = exists(seat, k + b) ? at.slot + b * at.slot_step : int{S::kSlots - 1};
        pack = Pack<T, kWide>::load_shared(stage.slots + slot);
      }
      if (P::kAccess == kDirect) {
        pack =
            Pack<T, kWide>::load(from + (exists(seat, k + b) ? at.offset + b * at.offset_step : 0));
      }
      LF_UNROLL
      for (int j = 0; j < kWide; ++j) values.at[b + j] = element_of<Element, Value>(pack, lane(j));
    }
    return values;
  }

  template <class X>
  static LF_FN void write(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile, Seat seat,
                          int k, Array<X, C::kBatch> values, LF_SHARED typename S::Shared& stage) {
    const Places at = places(args, tile, seat, k);
    LF_UNROLL
    for (int b = 0; b < C::kBatch; b += kWide) {
      Array<X, kWide> part;
      LF_UNROLL
      for (int j = 0; j < kWide; ++j) part.at[lane(j)] = values.at[b + j];
      const Array<u32, 4> words = Encoder<T>::pack(part).words;
      if (P::kStaged && exists(seat, k + b)) {
        SharedTransfer<kWide * sizeof(T)>::store(stage.slots + (at.slot + b * at.slot_step), words);
      }
      if (P::kAccess == kDirect && exists(seat, k + b))
        store_values(data_of<P>(buffers) + at.offset + b * at.offset_step, part);
    }
  }
};

// An input with a stage of its own.
template <class C, class P>
using Loader = Mover<C, P, Stage<C, P>>;
template <class C, class P>
using Reader = Strand<C, P, Stage<C, P>>;

}  // namespace lanefold
