// The reduction loops. Rows are grouped by position modulo the vector width, columns in order.
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/simd/moderate.h"
#include "cpu/simd/shortcuts.h"
#include "cpu/simd/states.h"

namespace lanefold::cpu::LF_ISA {

template <class M, class In, class Out>
struct Reduce {
  static_assert(M::kLaws & kCommutative);
  using V = typename M::Value;
  using I = typename M::Index;
  using State = typename M::State;
  using Common = States<M, In, Out>;
  static constexpr int kWidth = kLanes<V>;
  static constexpr bool kMasks = (M::kTraits & kMasked) != 0;
  // The vectors in a run. Each run costs one `combine`, so a heavy state takes a longer run.
  static constexpr int kRun = kMasks || sizeof(V) > 2 * kVectorBytes ? 4
                              : sizeof(State) > 3 * kVectorBytes     ? 16
                                                                     : 8;

  // Rows are folded with this cheaper monoid first, and again with M only if it does not suffice.
  using Usual = typename Moderate<M>::Monoid;
  // kLight says that a vector of rows can be folded in step, with their states in registers. It
  // allows a second field, as a user's monoid has a non-empty flag, which is mostly a constant.
  using Quick = typename Brief<Usual>::Monoid;
  static constexpr bool kLight = !kMasks && kWidth <= 16 &&
                                 sizeof(typename Quick::State) == sizeof(V) &&
                                 sizeof(V) <= 2 * kVectorBytes;
  static constexpr int kBriefVectors = 8;

  struct Row {
    In input;
    Source<boolean> flags;

    explicit Row(const Tile& tile)
        : input(tile, 0, 0), flags(source_of<boolean>(tile.plane[kFlags], 0, 0)) {}

    Row moved(const Pitches& pitches, i64 times) const {
      Row row = *this;
      row.input.advance(pitches, times);
      row.flags.data += pitches.of[kFlags] * times;
      return row;
    }
  };

  Part<V> parameter;
  bool ignores_nan;

  explicit Reduce(const Tile& tile)
      : parameter(splat<Part<V>>(tile.problem.parameter)), ignores_nan(tile.problem.ignores_nan) {}

  template <class Count>
  I kept(const Row& row, i64 offset, V x, Count count) const {
    if constexpr (!kMasks) return I{};
    return unless_ignored(row.flags.template load<I>(offset, count), x, ignores_nan);
  }

  // Folds N vectors that are `step` positions apart. Each lies `stride` elements after the last,
  // and one row further down if `down` is not null.
  template <int N, class Count>
  State fold_run(const Row& first, i64 offset, const Pitches* down, i64 stride, I position, I step,
                 Count count) const {
    Run<V, I, N> run;
    LF_UNROLL
    for (int k = 0; k < N; ++k, offset += stride, position += step) {
      const Row row = down != nullptr ? first.moved(*down, k) : first;
      run.value[k] = row.input.template load<V>(offset, count);
      run.position[k] = position;
      if constexpr (kMasks) run.kept[k] = kept(row, offset, run.value[k], count);
    }
    run.count = splat<I>(N);
    run.parameter = parameter;
    run.gaps = false;
    if constexpr (Attempt<M>::kExists && N >= 4) {
      if (State state; Attempt<M>::fold(run, state)) [[likely]]
        return state;
    }
    return fold(run);
  }

  static State fold(const auto& run) {
    if constexpr (kIsBulky<M>) {
      return fold_out_of_line<M>(run);
    } else {
      return RunFolder<M>::fold(run);
    }
  }

  // Folds the last elements of a row, which do not fill a vector.
  State fold_edge(const Row& row, i64 offset, I position, int count) const {
    const I real = lane_numbers<I>() < splat<I>(count);
    const V x = choose(real, row.input.template load<V>(offset, count), M::padding());
    return fold(Run<V, I, 1>{
        {x}, {position}, -real, parameter, false, {kept(row, offset, x, count) & real}});
  }

  // Calls `visit.operator()<n>(start)` for runs that cover the last `count` < 2N of `end` items.
  template <int N, class Visitor>
  static void for_each_short_run(i64 end, i64 count, Visitor visit) {
    if constexpr (kMasks) {
      for (; count > 0; --count) visit.template operator()<1>(end - count);
    } else {
      if (count & N) visit.template operator()<N>(end - (count & (2 * N - 1)));
      if constexpr (N > 1) for_each_short_run<N / 2>(end, count, visit);
    }
  }

  // How a row is cut into vectors. With interleaved lines, a vector takes whole positions and may
  // have lanes to spare.
  struct Cut {
    int positions;  // positions in a vector
    int stride;
    i64 vectors;
    int rest;

    Cut(i64 width, int inner)
        : positions(kWidth / inner),
          stride(positions * inner),
          vectors(width < kWidth ? 0
                  : inner == 1   ? width / kWidth
                                 : (width - kWidth) / stride + 1),
          rest(static_cast<int>(width - vectors * stride)) {}
  };

  // Lane k of the result folds the row's elements k, k + stride, ...
  State fold_row(const Row& row, Cut cut, I position) const {
    row.input.template prefetch<2 * kWidth>(0, kPrefetchBytes);
    const auto at = [&](i64 vector) { return position + splat<I>(vector * cut.positions); };
    State state = M::identity();
    const auto append = [&]<int N>(i64 v) {
      state = M::combine(state, fold_run<N>(row, v * cut.stride, nullptr, cut.stride, at(v),
                                            splat<I>(cut.positions), Whole{}));
    };
    i64 v = 0;
    for (; v + kRun <= cut.vectors; v += kRun) {
      row.input.template prefetch<kRun * kWidth>(v * cut.stride, kPrefetchBytes);
      append.template operator()<kRun>(v);
    }
    for_each_short_run<kRun / 2>(cut.vectors, cut.vectors - v, append);
    if (cut.rest == 0) return state;
    return M::combine(state, fold_edge(row, cut.vectors * cut.stride, at(cut.vectors), cut.rest));
  }

  static State fold_neighbours(State a, State b) {
    return M::combine(shuffle_states<M, Every<0, 2>>(a, b), shuffle_states<M, Every<1, 2>>(a, b));
  }

  // Lane k of the result folds the lanes of state k. All rows share each step, so a row costs one
  // `combine` and not one for each level of the tree.
  static State fold_lanes(State* states, int count) {
    for (int span = kWidth; span > 1; span /= 2, count = (count + 1) / 2) {
      if (count % 2 != 0) states[count] = states[count - 1];
      for (int k = 0; k < count; k += 2) {
        states[k / 2] = fold_neighbours(states[k], states[k + 1]);
      }
    }
    return states[0];
  }

  // For each of `inner` interleaved lines, the fold of its lanes.
  static State fold_positions(State state, int positions, int inner) {
    const I lane = lane_numbers<I>();
    while (positions > 1) {
      const int upper = positions / 2;
      positions -= upper;
      const State moved = permute_fields(state, lane + splat<I>(positions * inner));
      state = choose(lane < splat<I>(upper * inner), M::combine(state, moved), state);
    }
    return state;
  }

  // As `fold_lanes`, for N states that stay in registers.
  template <int N>
  static State fold_lanes(Array<State, N> states) {
    if constexpr (N == 1) {
      return states.at[0];
    } else {
      Array<State, N / 2> halves;
      LF_UNROLL
      for (int k = 0; k < N / 2; ++k)
        halves.at[k] = fold_neighbours(states.at[2 * k], states.at[2 * k + 1]);
      return fold_lanes(halves);
    }
  }

  // Lane k of the result folds row k. The rows go in step, so they share one loop and its tests.
  State fold_short_rows(const Row& top, const Pitches& pitches, int count, Cut cut,
                        I position) const {
    Array<State, kWidth> states;
    const auto fold_all = [&](auto present) {
      const auto for_each_row = [&](auto visit) {
        Row row = top;
        LF_UNROLL
        for (int k = 0; k < kWidth; ++k, row = row.moved(pitches, 1)) {
          if (present(k)) visit(states.at[k], row);
        }
      };
      LF_UNROLL
      for (State& state : states.at) state = M::identity();
      for (i64 offset = 0; offset < cut.vectors * kWidth;
           offset += kWidth, position += splat<I>(kWidth)) {
        for_each_row([&](State& state, const Row& row) {
          row.input.template prefetch<1>(offset, 2 * kPrefetchBytes);
          state = M::combine(state, fold_run<1>(row, offset, nullptr, 0, position, I{}, Whole{}));
        });
      }
      if (cut.rest == 0) return;
      for_each_row([&](State& state, const Row& row) {
        row.input.template prefetch<1>(cut.vectors * kWidth, 2 * kPrefetchBytes);
        state = M::combine(state, fold_edge(row, cut.vectors * kWidth, position, cut.rest));
      });
    };
    count == kWidth ? fold_all([](int) { return true; })
                    : fold_all([=](int k) { return k < count; });
    return fold_lanes(states);
  }

  // Cuts a tile's rows into batches whose lines fit one state. With `inner` > 1, each layer of
  // narrow columns is read as one row.
  struct Batches {
    int inner;
    Cut cut;
    i64 rows;
    int size;
    Pitches pitches;
    I position = lane_numbers<I>();

    Batches(const Tile& tile, int inner)
        : inner(inner),
          cut(inner == 1 ? tile.width : tile.rows * inner, inner),
          rows(inner == 1 ? tile.rows : tile.layers),
          size(inner == 1 ? kWidth : 1),
          pitches(tile, inner == 1 ? &Plane::pitch : &Plane::layer_pitch) {
      if ((M::kTraits & kIndexed) != 0 && inner > 1) position /= splat<I>(inner);
      position += splat<I>(tile.position);
    }

    int count_from(i64 first) const { return static_cast<int>(std::min<i64>(size, rows - first)); }
  };

  // Lane k of the result folds line k of the batch. A row is left out unless it is `wanted`.
  State fold_batch(const Batches& batches, Row row, int count, auto wanted) const {
    State partial[kWidth];
    for (int k = 0; k < count; ++k, row = row.moved(batches.pitches, 1))
      partial[k] = wanted(k) ? fold_row(row, batches.cut, batches.position) : M::identity();
    return kMasks || batches.inner == 1
               ? fold_lanes(partial, count)
               : fold_positions(partial[0], batches.cut.positions, batches.inner);
  }

  __attribute__((noinline)) LF_LOOP static void append_batch_again(const Tile& tile, int inner,
                                                                   i64 first, State& total,
                                                                   State state, I done) {
    const Batches batches(tile, inner);
    const State batch = Reduce(tile).fold_batch(batches, Row(tile).moved(batches.pitches, first),
                                                batches.count_from(first),
                                                [&](int k) { return inner > 1 || done[k] == 0; });
    total = choose(done, state, M::combine(total, batch));
  }

  // The lanes that hold no line.
  static I unused(int lanes) { return lane_numbers<I>() >= splat<I>(lanes); }
  static I unused(Whole /*all*/) { return I{}; }

  // Appends the batch of `count` rows from `first`, whose total under `Usual` is `usual`.
  static void append_batch(State& total, typename Usual::State usual, const Tile& tile, int inner,
                           i64 first, int count) {
    append_moderately<M>(
        total, unused(count * inner), [&](auto before) { return Usual::combine(before, usual); },
        [&](auto state, I done) { append_batch_again(tile, inner, first, total, state, done); });
  }

  // These two loops fold with a cheaper monoid, and append to the states of the `Reduce` in `Full`.
  template <class Full>
  __attribute__((noinline)) LF_LOOP static void short_rows(const Tile& tile,
                                                           typename Full::State* totals) {
    const Reduce self(tile);
    const Batches batches(tile, 1);
    Row row(tile);
    for (i64 first = 0; first < batches.rows;
         first += kWidth, row = row.moved(batches.pitches, kWidth), ++totals) {
      const int count = batches.count_from(first);
      const State folded =
          self.fold_short_rows(row, batches.pitches, count, batches.cut, batches.position);
      Full::append_batch(*totals, Brief<typename Full::Usual>::promoted(folded), tile, 1, first,
                         count);
    }
  }

  template <class Full>
  __attribute__((noinline)) LF_LOOP static void along(const Tile& tile, int inner,
                                                      typename Full::State* totals) {
    const Reduce self(tile);
    const Batches batches(tile, inner);
    Row row(tile);
    for (i64 first = 0; first < batches.rows;
         first += batches.size, row = row.moved(batches.pitches, batches.size), ++totals) {
      const int count = batches.count_from(first);
      const State folded = self.fold_batch(batches, row, count, [](int) { return true; });
      Full::append_batch(*totals, folded, tile, inner, first, count);
    }
  }

  static void rows(const Tile& tile, void* states, const void* /*carries*/) {
    auto* const totals = static_cast<State*>(states);
    if constexpr (kLight) {
      if (tile.width <= kBriefVectors * kWidth)
        return Reduce<Quick, In, Out>::template short_rows<Reduce>(tile, totals);
    }
    Reduce<Usual, In, Out>::template along<Reduce>(tile, 1, totals);
  }
  static void narrow(const Tile& tile, void* states, const void* /*carries*/) {
    Reduce<Usual, In, Out>::template along<Reduce>(tile, static_cast<int>(tile.width),
                                                   static_cast<State*>(states));
  }

  // One vector of columns, over a whole run of rows or else over the `rows` that remain.
  template <class Count>
  struct Strip {
    i64 layer;
    i64 row;
    i64 rows;
    i64 offset;
    Count lanes;
  };

  // A copy of the tile's geometry, which the compiler would reload after each store to a state.
  struct Columns {
    Reduce reduce;
    Row top;
    Pitches down;
    Pitches next_layer;
    i64 first_position;
    Lookahead<typename In::Element> lookahead;

    explicit Columns(const Tile& tile)
        : reduce(tile),
          top(tile),
          down(tile, &Plane::pitch),
          next_layer(tile, &Plane::layer_pitch),
          first_position(tile.position),
          lookahead(tile, kRun) {}

    template <bool kWhole>
    State append(State total, auto strip) const {
      const i64 ahead = lookahead.from(strip.offset);
      const auto append_run = [&]<int N>(i64 row) {
        const Row from = top.moved(next_layer, strip.layer).moved(down, row);
        LF_UNROLL
        for (int k = 0; k < N; ++k)
          from.moved(down, k).input.template prefetch<1>(strip.offset, ahead);
        const I position = splat<I>(first_position + row);
        total = M::combine(total, reduce.template fold_run<N>(from, strip.offset, &down, 0,
                                                              position, splat<I>(1), strip.lanes));
      };
      if constexpr (kWhole) {
        append_run.template operator()<kRun>(strip.row);
      } else {
        for_each_short_run<kRun / 2>(strip.row + strip.rows, strip.rows, append_run);
      }
      return total;
    }
  };

  template <bool kWhole, class Count>
  __attribute__((noinline)) LF_LOOP static void append_strip_again(const Tile& tile, State& total,
                                                                   Strip<Count> strip, State state,
                                                                   I done) {
    total = choose(done, state, Columns(tile).template append<kWhole>(total, strip));
  }

  template <bool kWhole, class Count>
  static void append_strip(const Tile& tile, const auto& columns, State& total,
                           Strip<Count> strip) {
    append_moderately<M>(
        total, unused(strip.lanes),
        [&](auto before) { return columns.template append<kWhole>(before, strip); },
        [&](auto state, I done) { append_strip_again<kWhole>(tile, total, strip, state, done); });
  }

  LF_LOOP static void columns(const Tile& tile, void* states, const void* /*carries*/) {
    const typename Reduce<Usual, In, Out>::Columns columns(tile);
    const i64 layers = tile.layers;
    const i64 width = tile.width;
    const i64 rest = tile.rows % kRun;
    const i64 whole_runs = tile.rows - rest;
    for (i64 layer = 0; layer < layers; ++layer) {
      State* totals = static_cast<State*>(states) + layer * ((width + kWidth - 1) / kWidth);
      const auto append = [&]<bool kWhole>(i64 row) {
        for_each_vector<kWidth>(width, [&]<class Count>(i64 offset, Count lanes) {
          append_strip<kWhole>(tile, columns, totals[offset / kWidth],
                               Strip<Count>{layer, row, rest, offset, lanes});
        });
      };
      for (i64 row = 0; row < whole_runs; row += kRun) append.template operator()<true>(row);
      if (rest > 0) append.template operator()<false>(whole_runs);
    }
  }

  static constexpr Kernels kernels() {
    Kernels table = Common::kernels();
    table.fold[kRows] = rows;
    table.fold[kColumns] = columns;
    table.fold[kNarrow] = narrow;
    table.narrow_columns = kMasks ? 0 : kWidth / 2;
    // Each row costs one `combine` however short it is, so heavy states transpose longer rows.
    constexpr int kBytes = sizeof(typename Usual::State);
    table.short_row = kLight                      ? 6
                      : kBytes == kVectorBytes    ? kWidth / 2
                      : kBytes > 3 * kVectorBytes ? 96
                                                  : 32;
    table.finish = Common::finish_reduction;
    return table;
  }
};

}  // namespace lanefold::cpu::LF_ISA
