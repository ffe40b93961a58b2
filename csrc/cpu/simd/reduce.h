// The reduction loops. Rows are grouped by position modulo the vector width, columns in order.
#pragma once

#include <algorithm>
#include <bit>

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
  static constexpr bool kMasks = (M::kLaws & kMasked) != 0;
  // Vectors folded before they meet the running state. A costly `combine` is worth a longer run.
  static constexpr int kRun = kMasks || sizeof(V) > 2 * kVectorBytes ? 4
                              : sizeof(State) > 3 * kVectorBytes     ? 16
                                                                     : 8;

  // Whether a vector of rows can go in step, with their states in registers. A user's has a second
  // field, which says that it holds something and is mostly a constant.
  using Quick = typename Brief<M>::Monoid;
  static constexpr bool kLight = !kMasks && kWidth <= 16 &&
                                 sizeof(typename Quick::State) == sizeof(V) &&
                                 sizeof(V) <= 2 * kVectorBytes;
  static constexpr int kBriefVectors = 8;

  struct Row {
    In input;
    Source<boolean> flags;

    explicit Row(const Block& block)
        : input(block, 0, 0), flags(source_of<boolean>(block.plane[kFlags], 0, 0)) {}

    Row moved(const Pitches& pitches, i64 times) const {
      Row row = *this;
      row.input.advance(pitches, times);
      row.flags.data += pitches.of[kFlags] * times;
      return row;
    }
  };

  Part<V> parameter;
  bool ignores_nan;

  explicit Reduce(const Block& block)
      : parameter(splat<Part<V>>(block.problem.parameter)),
        ignores_nan(block.problem.ignores_nan) {}

  template <class Count>
  I kept(const Row& row, i64 offset, V x, Count count) const {
    if constexpr (!kMasks) return I{};
    return unless_ignored(row.flags.template load<I>(offset, count), x, ignores_nan);
  }

  // N vectors, `step` positions apart. From one to the next is down a row, if there are pitches,
  // and `stride` along it.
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
    return RunFolder<M>::fold(run);
  }

  // The last elements of a row, fewer than a vector.
  State fold_edge(const Row& row, i64 offset, I position, int count) const {
    const I real = lane_numbers<I>() < splat<I>(count);
    const V x = choose(real, row.input.template load<V>(offset, count), M::padding());
    return RunFolder<M>::fold(Run<V, I, 1>{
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

  // How a row is cut into vectors. With interleaved lines, each takes whole positions and may have
  // lanes to spare.
  struct Cut {
    int positions;  // in a vector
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

  // Lane k of the result folds the lanes of state k. All rows share each step, so a row pays for
  // one `combine` here and not for one a level.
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

  template <class Full>
  __attribute__((noinline)) LF_LOOP static void short_rows(const Block& block,
                                                           typename Full::State* totals) {
    const Reduce self(block);
    const Cut cut(block.width, 1);
    const Pitches pitches(block, &Plane::pitch);
    const I position = lane_numbers<I>() + splat<I>(block.position);
    Row row(block);
    for (i64 rest = block.rows; rest > 0;
         rest -= kWidth, row = row.moved(pitches, kWidth), ++totals) {
      const State folded = self.fold_short_rows(
          row, pitches, static_cast<int>(std::min<i64>(rest, kWidth)), cut, position);
      *totals = Full::combine(*totals, Brief<Full>::promoted(folded));
    }
  }

  // Rows; or layers of few columns, each of which is read as one row.
  __attribute__((noinline)) LF_LOOP static void along(const Block& block, int inner,
                                                      State* totals) {
    const Reduce self(block);
    const Cut cut(inner == 1 ? block.width : block.rows * inner, inner);
    const i64 rows = inner == 1 ? block.rows : block.layers;
    const Pitches pitches(block, inner == 1 ? &Plane::pitch : &Plane::layer_pitch);
    I position = lane_numbers<I>();
    if ((M::kLaws & kIndexed) != 0 && inner > 1) position /= splat<I>(inner);
    position += splat<I>(block.position);
    const int batch = inner == 1 ? kWidth : 1;

    Row row(block);
    for (i64 first = 0; first < rows; first += batch, ++totals) {
      const int count = static_cast<int>(std::min<i64>(batch, rows - first));
      State partial[kWidth];
      for (int k = 0; k < count; ++k, row = row.moved(pitches, 1))
        partial[k] = self.fold_row(row, cut, position);
      *totals = M::combine(*totals, kMasks || inner == 1
                                        ? fold_lanes(partial, count)
                                        : fold_positions(partial[0], cut.positions, inner));
    }
  }

  static void rows(const Block& block, void* states, const void* /*carries*/) {
    if constexpr (kLight) {
      if (block.width <= kBriefVectors * kWidth) {
        return Reduce<Quick, In, Out>::template short_rows<M>(block, static_cast<State*>(states));
      }
    }
    along(block, 1, static_cast<State*>(states));
  }
  static void narrow(const Block& block, void* states, const void* /*carries*/) {
    along(block, static_cast<int>(block.width), static_cast<State*>(states));
  }

  LF_LOOP static void columns(const Block& block, void* states, const void* /*carries*/) {
    // The stores below could be taken to change the block.
    const Reduce self(block);
    const Row top(block);
    const Pitches down(block, &Plane::pitch);
    const Pitches next_layer(block, &Plane::layer_pitch);
    const i64 layers = block.layers;
    const i64 rows = block.rows;
    const i64 width = block.width;
    const i64 first_position = block.position;
    const i64 whole_runs = rows / kRun * kRun;
    const i64 ahead = prefetch_distance<typename In::Element>(block, kRun);
    for (i64 layer = 0; layer < layers; ++layer) {
      State* totals = static_cast<State*>(states) + layer * ((width + kWidth - 1) / kWidth);
      const auto append = [&]<int N>(State& total, i64 row, i64 offset, auto lanes) {
        const Row from = top.moved(next_layer, layer).moved(down, row);
        LF_UNROLL
        for (int k = 0; k < N; ++k) from.moved(down, k).input.template prefetch<1>(offset, ahead);
        const I position = splat<I>(first_position + row);
        total = M::combine(
            total, self.template fold_run<N>(from, offset, &down, 0, position, splat<I>(1), lanes));
      };
      for (i64 row = 0; row < whole_runs; row += kRun) {
        for_each_vector<kWidth>(width, [&](i64 offset, auto lanes) {
          append.template operator()<kRun>(totals[offset / kWidth], row, offset, lanes);
        });
      }
      if (whole_runs == rows) continue;
      for_each_vector<kWidth>(width, [&](i64 offset, auto lanes) {
        State total = totals[offset / kWidth];
        for_each_short_run<kRun / 2>(rows, rows - whole_runs, [&]<int N>(i64 row) {
          append.template operator()<N>(total, row, offset, lanes);
        });
        totals[offset / kWidth] = total;
      });
    }
  }

  static constexpr Kernels kernels() {
    Kernels table = Common::kernels();
    table.fold[kRows] = rows;
    table.fold[kColumns] = columns;
    table.fold[kNarrow] = narrow;
    table.narrow_columns = kMasks ? 0 : kWidth / 2;
    // What a row costs whatever its length is one `combine`.
    table.short_row = kLight                             ? 6
                      : sizeof(State) == kVectorBytes    ? kWidth / 2
                      : sizeof(State) > 3 * kVectorBytes ? 96
                                                         : 32;
    table.finish = Common::finish_reduction;
    return table;
  }
};

}  // namespace lanefold::cpu::LF_ISA
