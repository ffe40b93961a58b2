// The scan loops. A row is grouped by lanes, then vectors, then the driver's chunks; a column by
// chunks alone. Each level's running total goes onto the finished level inside it.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/simd/lane_scan.h"
#include "cpu/simd/serial_rows.h"
#include "cpu/simd/states.h"

namespace lanefold::cpu::LF_ISA {

template <class M, class In, class Out>
struct Scan {
  using T = typename In::Element;
  using V = typename M::Value;
  using I = typename M::Index;
  using State = typename M::State;
  using Step = ItemOf<M>;
  using Common = States<M, In, Out>;
  static constexpr int kWidth = kLanes<V>;
  // Whether each chunk is scanned from the identity, with the carry combined into every result.
  static constexpr bool kChunked = (M::kLaws & kExact) == 0 && (M::kTraits & kSerial) == 0;
  static constexpr int kNarrowColumns =
      (M::kTraits & (kSerial | kSegmented)) != 0 ? 0 : std::min(kWidth / 2, 4);
  // Columns advance this many rows for each load and store of their states.
  static constexpr int kRowsAtOnce = 4;

  static constexpr i64 kSerialRow = OneLane<M, T>::kLongestRow;
  // The longest row that is quicker to transpose. Costly shuffles across lanes make it longer.
  static constexpr int kShortRow = kSerialRow > 0                             ? 0
                                   : (M::kTraits & (kSerial | kIndexed)) != 0 ? 12
                                                                              : 6;

  // The loops test these options at run time, which costs little and saves many copies of them.
  struct Options {
    bool writes;
    bool writes_second;
    bool reverse;
    bool exclusive;
    I length;

    explicit Options(const Tile& tile)
        : writes(tile.plane[kFirst].data != nullptr),
          writes_second(tile.plane[kSecond].data != nullptr),
          reverse(tile.problem.reverse),
          exclusive(tile.problem.exclusive),
          length(splat<I>((M::kTraits & kIndexed) != 0 && reverse ? tile.problem.length() : 0)) {}
  };

  // Where one row of a tile is read and written.
  struct Row {
    In input;
    Source<boolean> head;
    Out output;

    Row(const Tile& tile, i64 layer, i64 row)
        : input(tile, layer, row),
          head(source_of<boolean>(tile.plane[kFlags], layer, row)),
          output(tile, layer, row) {}

    void advance(const Pitches& pitches) {
      input.advance(pitches);
      head.data += pitches.of[kFlags];
      output.advance(pitches);
    }

    // `ahead` is in bytes of the input. The other operands are prefetched as many elements ahead.
    void prefetch_all(i64 offset, i64 ahead) const {
      input.template prefetch<1>(offset, ahead);
      if constexpr ((M::kTraits & kSegmented) != 0)
        prefetch<1>(head.data + offset, ahead / i64{sizeof(T)});
    }

    // `arrange` takes lanes from the order of memory to that of travel, and back.
    template <class Count, class Arrange>
    Step read(i64 offset, Count lanes, I position, Arrange arrange) const {
      Step item{};
      item.x = arrange(input.template load<typename Stepper<M>::Element>(offset, lanes));
      item.position = position;
      if constexpr ((M::kTraits & kSegmented) != 0)
        item.head = arrange(head.template load<I>(offset, lanes));
      return item;
    }

    template <class Count, class Arrange>
    void write(const Options& options, i64 offset, Count lanes, State carry, State s, Step item,
               Arrange arrange) const {
      const auto results = Display<M>::results(kChunked ? M::combine(carry, s) : s, item);
      output.store_first(offset, arrange(results.first), lanes);
      if constexpr ((M::kTraits & kIndexed) != 0) {
        I position = results.second;
        if (options.reverse) [[unlikely]]
          position = mirrored(position, options.length);
        output.store_second(offset, arrange(position), lanes);
      } else if constexpr ((M::kTraits & kTwoValues) != 0) {
        if (options.writes_second) output.store_second(offset, arrange(results.second), lanes);
      }
    }
  };

  // Scans rows, or layers of kInner columns. `states` may be null if the tile holds whole lines.
  template <int kInner>
  __attribute__((noinline)) LF_LOOP static void along(const Tile& tile, void* states,
                                                      const void* carries) {
    using Lanes = LaneScan<M, kInner>;
    constexpr int kStep = Lanes::kPositions * kInner;
    const Options options(tile);
    const i64 count = kInner == 1 ? tile.width : tile.rows * kInner;
    const i64 lines = kInner == 1 ? tile.rows : tile.layers;
    const i64 vectors = count / kStep;
    const int rest = static_cast<int>(count % kStep);
    const I lane = lane_numbers<I>();
    const I first_position = splat<I>(tile.position) + lane / kInner;
    const I backwards = lane % kInner - (lane - lane % kInner) - kInner;

    // Memory is swept one way, or each new row would surprise the prefetcher.
    const i64 way = options.reverse ? -1 : 1;
    const i64 first_offset = options.reverse ? count - kStep : 0;
    const i64 last_offset = options.reverse ? 0 : count - rest;
    const Pitches pitches(tile, kInner == 1 ? &Plane::pitch : &Plane::layer_pitch, way);
    i64 k = options.reverse ? lines - 1 : 0;
    Row row = kInner == 1 ? Row(tile, 0, k) : Row(tile, k, 0);

    for (i64 turn = 0; turn < lines; ++turn, k += way, row.advance(pitches)) {
      State carry = M::identity();
      State running = M::identity();
      if (carries != nullptr) [[unlikely]]
        carry = Lanes::template repeat<0>(static_cast<const State*>(carries)[k]);
      if (states != nullptr) [[unlikely]]
        running = Lanes::template repeat<0>(static_cast<State*>(states)[k]);
      I position = first_position;
      const auto step = [&](i64 offset, int taken, auto lanes) {
        const auto arrange = [&](auto x) {
          if (options.reverse) [[unlikely]]
            x = permute_fields(x, backwards + taken);
          return x;
        };
        row.prefetch_all(offset, way * kPrefetchBytes);
        const Step item = row.read(offset, lanes, position, arrange);
        const State before = running;
        const State after = Lanes::advance(running, item);
        position += Lanes::kPositions;
        if (!options.writes) [[unlikely]]
          return after;
        State shown = after;
        if (options.exclusive) [[unlikely]]
          shown = Display<M>::before(Lanes::delayed(after, before), item);
        row.write(options, offset, lanes, carry, shown, item, arrange);
        return after;
      };
      const i64 end = first_offset + vectors * way * kStep;
      for (i64 offset = first_offset; offset != end; offset += way * kStep) {
        if constexpr (kStep == kWidth) {
          step(offset, kStep, Whole{});
        } else {
          step(offset, kStep, kStep);
        }
      }
      if (rest > 0) running = step(last_offset, rest, rest);
      if (states != nullptr) [[unlikely]] {
        static_cast<State*>(states)[k] =
            rest > 0 ? Lanes::repeat(running, rest / kInner - 1) : running;
      }
    }
  }

  static void rows(const Tile& tile, void* states, const void* carries) {
    if constexpr (kSerialRow > 0) {
      if (tile.problem.length() <= kSerialRow && tile.problem.opaque == 0) {
        using Serial = SerialRows<M, T>;
        const auto loop =
            tile.problem.exclusive ? Serial::template rows<true> : Serial::template rows<false>;
        return loop(tile, static_cast<State*>(states));
      }
    }
    along<1>(tile, states, carries);
  }

  LF_LOOP static void columns(const Tile& tile, void* states, const void* carries) {
    const Options options(tile);
    const auto as_is = [](auto x) { return x; };
    const i64 width = tile.width;
    const i64 vectors = (width + kWidth - 1) / kWidth;
    const i64 sweep = vectors <= 2 ? 16 * kRowsAtOnce : kRowsAtOnce;
    const i64 way = options.reverse ? -1 : 1;
    const Lookahead<T> lookahead(tile, kRowsAtOnce, way);
    const Pitches pitches(tile, &Plane::pitch, way);
    for (i64 layer = 0; layer < tile.layers; ++layer) {
      for (i64 done = 0; done < tile.rows; done += sweep) {
        const i64 rows = std::min(sweep, tile.rows - done);
        const Row top(tile, layer, options.reverse ? tile.rows - 1 - done : done);
        const I first_position = splat<I>(tile.position + done);
        i64 index = layer * vectors;
        for_each_vector<kWidth>(width, [&](i64 offset, auto lanes) {
          const State carry = kChunked && carries != nullptr
                                  ? static_cast<const State*>(carries)[index]
                                  : M::identity();
          State running = static_cast<State*>(states)[index];
          I position = first_position;
          Row row = top;
          const i64 ahead = lookahead.from(offset);
          for (i64 k = rows; k > 0; --k, position += 1, row.advance(pitches)) {
            row.prefetch_all(offset, ahead);
            const Step item = row.read(offset, lanes, position, as_is);
            State shown = running;
            running = LaneScan<M, 1>::append(running, item);
            if (!options.writes) [[unlikely]]
              continue;
            if (options.exclusive) [[unlikely]] {
              shown = Display<M>::before(shown, item);
            } else {
              shown = running;
            }
            row.write(options, offset, lanes, carry, shown, item, as_is);
          }
          static_cast<State*>(states)[index++] = running;
        });
      }
    }
  }

  template <int kMost>
  static void narrow(const Tile& tile, void* states, const void* carries) {
    if constexpr (kMost > 2) {
      if (tile.width < kMost) return narrow<kMost - 1>(tile, states, carries);
    }
    along<kMost>(tile, states, carries);
  }

  LF_LOOP static void merge(void* states, const void* later, i64 count) {
    Common::merge(states, later, count);
    for (State& total : std::span(static_cast<State*>(states), count))
      total = LaneScan<M, 1>::settled(total);
  }

  static constexpr Kernels kernels() {
    Kernels table = Common::kernels();
    if constexpr (kChunked) table.merge = merge;
    table.finish = Common::finish_scan;
    table.fold[kColumns] = columns;
    table.fold[kRows] = rows;
    if constexpr (kNarrowColumns > 1) table.fold[kNarrow] = narrow<kNarrowColumns>;
    table.narrow_columns = kNarrowColumns;
    table.short_row = kShortRow;
    return table;
  }
};

}  // namespace lanefold::cpu::LF_ISA
