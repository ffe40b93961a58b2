// A stage is one operand's tile in shared memory, in the operand's dtype. Its layout, the image, is
// so close to that of global memory that it is copied 16 bytes at a time, through no registers.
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
  // The elements in a thread's widest access: the largest power of two dividing kBatch and kFull.
  LF_CONST int kWide = C::kImage == kPaddedRows ? (C::kBatch | kFull) & -(C::kBatch | kFull) : 1;
  LF_CONST u32 kRunPitch = C::kImage == kPaddedRows ? (C::kItems / kWide | 1) * kWide : C::kItems;
  // Without padding, an operand that is copied along the axis would hit one bank only.
  LF_CONST u32 kRowPitch = Tile<C>::kLines + (C::kTransposes ? kFull : 0);
  LF_CONST u32 kSlots = !P::kStaged ? 1
                        : C::kImage == kWideColumns
                            ? Tile<C>::kSpan * kRowPitch
                            : C::kStagedLines * C::kTeam * kRunPitch + kFull;

  // Nothing writes a dense image's last slot, so reads past the end of a line go there.
  struct alignas(16) Shared {
    T slots[kSlots];
  };

  // The offset in global memory of a contiguous tile.
  static LF_FN i64 stretch_start(LF_CONSTANT Geometry& geometry, Tile<C> tile) {
    const i64 first =
        C::kReverse ? geometry.length - tile.position - tile.positions : tile.position;
    return tile.line * geometry.length + first * (C::kColumns ? geometry.inner.value : 1);
  }

  // The slot of a contiguous tile's first element, which gives the stage the tile's alignment.
  static LF_FN u32 origin(LF_CONSTANT Args<C>& args, Tile<C> tile) {
    if (P::kAccess != kFlat) return 0;
    return static_cast<u32>(stretch_start(args.geometry, tile) + args.phase[P::kOperand]) %
           P::kPack;
  }

  // The slot of a padded image's element n, counted in the order of memory through all its lines.
  static LF_FN u32 padded_slot(u32 n) { return n + n / C::kItems * (kRunPitch - C::kItems); }

  static LF_FN u32 slot(LF_CONSTANT Args<C>& args, Tile<C> tile, u32 line, u32 position) {
    LF_CONSTANT Geometry& geometry = args.geometry;
    if (C::kImage == kWideColumns) return position * kRowPitch + line;
    if (C::kImage == kPaddedRows) {
      const u32 span = Tile<C>::span(geometry);
      return padded_slot(line * span + (C::kReverse ? span - 1 - position : position));
    }
    if (C::kReverse) position = tile.positions - 1 - position;
    if (!C::kColumns) return origin(args, tile) + line * tile.positions + position;
    const Division<u32> slab = divide(line, geometry.inner);
    const u32 row = slab.quotient * tile.positions + position;
    return origin(args, tile) + row * static_cast<u32>(geometry.inner.value) + slab.remainder;
  }

  // The distance in slots from one position of a run to the next.
  static LF_FN int step(LF_CONSTANT Geometry& geometry) {
    const int inner = C::kColumns ? static_cast<int>(geometry.inner.value) : 1;
    return C::kImage == kWideColumns ? int{kRowPitch} : C::kReverse ? -inner : inner;
  }
};

// The stage that the input P may lend to the result R.
template <class C, class P, class R>
struct Lender {
  using Type = Stage<C, P>;
  static LF_FN LF_SHARED typename Type::Shared& of(LF_SHARED typename Type::Shared& stage) {
    return stage;
  }
};

// Reads and writes a thread's run of one operand, N elements at a time. The stage S holds T.
template <class C, class P, class S, class T = typename P::Type>
struct Strand {
  LF_CONST int kWide = P::kStaged ? S::kWide : 1;

  // Element j of a pack, counted in the direction of travel.
  static LF_FN int lane(int j) { return C::kReverse ? kWide - 1 - j : j; }

  // Where the pack that begins with element k lies, in the stage and in global memory. `kDirect`
  // access needs only one stride, as its axis always has one dim.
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
            step, offset_in<P>(args, tile, seat.line, seat.first + k),
            C::kReverse ? -stride : stride};
  }

  // Reads N elements from k, cast to Element and then to Value. Only the first `count` are valid.
  template <class Element, class Value, int N>
  static LF_FN Array<Value, N> read(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile,
                                    Seat seat, int k, int count,
                                    LF_SHARED const typename S::Shared& stage) {
    Array<Value, N> values{};
    if (!P::kPresent) return values;
    LF_GLOBAL const T* from = data_of<P>(buffers);
    Pack<T, kWide> pack{};
    if (P::kAccess == kImmediate)
      pack.words = words_of(args.geometry.input[0], args.geometry.input[1]);
    if (P::kAccess == kConstant && seat.count > 0) {
      pack = Pack<T, kWide>::load(from + offset_in<P>(args, tile, seat.line, 0));
    }
    const Places at = places(args, tile, seat, k);
    LF_UNROLL
    for (int b = 0; b < N; b += kWide) {
      // Past the end of a line, a dense image has another thread's elements or none. A branch here
      // would cost several times the load.
      if (P::kStaged) {
        const bool exists = C::kImage != kDense || b < count;
        const int slot = exists ? at.slot + b * at.slot_step : int{S::kSlots - 1};
        pack = Pack<T, kWide>::load_shared(stage.slots + slot);
      }
      if (P::kAccess == kDirect) {
        pack = Pack<T, kWide>::load(from + (b < count ? at.offset + b * at.offset_step : 0));
      }
      LF_UNROLL
      for (int j = 0; j < kWide; ++j) values.at[b + j] = element_of<Element, Value>(pack, lane(j));
    }
    return values;
  }

  // Writes N elements from k. Only a padded image has room for elements past the end of a line.
  template <class X, int N>
  static LF_FN void write(Buffers<C> buffers, LF_CONSTANT Args<C>& args, Tile<C> tile, Seat seat,
                          int k, Array<X, N> values, LF_SHARED typename S::Shared& stage) {
    const Places at = places(args, tile, seat, k);
    LF_UNROLL
    for (int b = 0; b < N; b += kWide) {
      Array<X, kWide> pack;
      LF_UNROLL
      for (int j = 0; j < kWide; ++j) pack.at[lane(j)] = values.at[b + j];
      const Array<u32, 4> words = Encoder<T>::pack(pack).words;
      if (P::kStaged) {
        SharedTransfer<kWide * sizeof(T)>::store(stage.slots + (at.slot + b * at.slot_step), words);
      }
      if (P::kAccess == kDirect)
        store_values(data_of<P>(buffers) + at.offset + b * at.offset_step, pack);
    }
  }
};

template <class C, class P>
using Reader = Strand<C, P, Stage<C, P>>;

}  // namespace lanefold
