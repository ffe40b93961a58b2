// The reduction loops. Rows are grouped by position modulo the vector width, columns in order.
#include <algorithm>
#include <bit>

#include "cpu/simd/states.h"

namespace lanefold::cpu::LF_ISA {
namespace {

template <class M, class T>
struct Reduce {
  static_assert(M::kLaws & kCommutative);
  using V = typename M::Value;
  using I = typename M::Index;
  using State = typename M::State;
  using Common = States<M, T>;
  static constexpr int kWidth = kLanes<V>;
  static constexpr bool kMasks = (M::kLaws & kMasked) != 0;
  // Vectors folded before they meet the running state. A costly `combine` is worth a longer run.
  static constexpr int kRun = kMasks ? 4 : sizeof(State) > 3 * kVectorBytes ? 16 : 8;

  // A place in a block, or a step from one to another.
  struct Place {
    i64 input;
    i64 flags;
    Place operator+(Place step) const { return {input + step.input, flags + step.flags}; }
    Place operator*(i64 times) const { return {input * times, flags * times}; }
  };

  const T* input;
  Source<boolean> flags;
  i64 flag_step;  // from one column to the next
  Place next_row;
  Place next_layer;
  Part<V> parameter;
  bool ignores_nan;

  explicit Reduce(const Block& block)
      : input(row_of<T>(block.plane[kInput], 0, 0)),
        flags(source_of<boolean>(block.plane[kFlags], 0, 0)),
        flag_step(flags.repeats ? 0 : 1),
        next_row{block.plane[kInput].pitch, block.plane[kFlags].pitch},
        next_layer{block.plane[kInput].layer_pitch, block.plane[kFlags].layer_pitch},
        parameter(splat<Part<V>>(block.problem.parameter)),
        ignores_nan(block.problem.ignores_nan) {}

  template <class Count>
  I kept(Place at, V x, Count count) const {
    if constexpr (!kMasks) return I{};
    const Source<boolean> row{flags.data + at.flags, flags.repeats};
    return unless_ignored(row.template load<I>(0, count), x, ignores_nan);
  }

  // N vectors, `pitch` and `step` positions apart.
  template <int N, class Count>
  State fold_run(Place from, Place pitch, I position, int step, Count count) const {
    Run<V, I, N> run;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      const Place at = from + pitch * k;
      run.value[k] = load<V>(input + at.input, count);
      run.position[k] = position + k * step;
      if constexpr (kMasks) run.kept[k] = kept(at, run.value[k], count);
    }
    run.count = splat<I>(N);
    run.parameter = parameter;
    run.gaps = false;
    return RunFolder<M>::fold(run);
  }

  // The last elements of a row, fewer than a vector.
  State fold_edge(Place from, I position, int count) const {
    const I real = lane_numbers<I>() < count;
    const V x = choose(real, load<V>(input + from.input, count), M::padding());
    return RunFolder<M>::fold(
        Run<V, I, 1>{{x}, {position}, -real, parameter, false, {kept(from, x, count) & real}});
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

  // Lane k of the result folds the row's elements k, k + kWidth, ... A vector spans `step`
  // positions.
  State fold_row(Place row, i64 width, I position, int step) const {
    prefetch<2 * kWidth * sizeof(T)>(input + row.input);
    if (width < kWidth) return fold_edge(row, position, static_cast<int>(width));
    const auto at = [&](i64 vector) { return position + static_cast<Scalar<I>>(vector * step); };
    const Place next{kWidth, flag_step * kWidth};
    State state = fold_run<1>(row, next, position, 0, Whole{});
    const auto append = [&]<int N>(i64 v) {
      state = M::combine(state, fold_run<N>(row + next * v, next, at(v), step, Whole{}));
    };
    const i64 vectors = width / kWidth;
    i64 v = 1;
    for (; v + kRun <= vectors; v += kRun) {
      prefetch<kRun * kWidth * sizeof(T)>(input + row.input + v * kWidth);
      append.template operator()<kRun>(v);
    }
    for_each_short_run<kRun / 2>(vectors, vectors - v, append);
    const int rest = static_cast<int>(width % kWidth);
    if (rest == 0) return state;
    return M::combine(state, fold_edge(row + next * vectors, at(vectors), rest));
  }

  // Folds each `span` adjacent lanes of `count` states into one lane. All rows share each step, so
  // a row pays for one `combine` here and not for one a level.
  static State fold_lanes(State* states, int count, int span) {
    for (; span > 1; span /= 2, count = (count + 1) / 2) {
      for (int k = 0; k < count; k += 2) {
        const State a = states[k];
        const State b = states[std::min(k + 1, count - 1)];
        states[k / 2] =
            M::combine(shuffle_states<M, Every<0, 2>>(a, b), shuffle_states<M, Every<1, 2>>(a, b));
      }
    }
    return states[0];
  }

  // For each of `inner` interleaved lines, the fold of all its lanes.
  template <int kHalf = kWidth / 2>
  static State fold_halves(State state, int inner) {
    if constexpr (kHalf > 1) {
      if (kHalf >= inner) {
        const State upper = shuffle_states<M, Every<kHalf, 1>>(state, state);
        return fold_halves<kHalf / 2>(M::combine(state, upper), inner);
      }
    }
    return state;
  }

  // Rows; or layers of two or four columns, each of which is read as one row.
  __attribute__((noinline)) LF_LOOP static void along(const Block& block, void* states, int inner) {
    const Reduce self(block);
    const i64 width = inner == 1 ? block.width : block.rows * inner;
    const i64 rows = inner == 1 ? block.rows : block.layers;
    const Place pitch = inner == 1 ? self.next_row : self.next_layer;
    // Such rows lie in whole groups of lanes as they are.
    const bool packed = !kMasks && inner == 1 && width < kWidth && pitch.input == width &&
                        std::has_single_bit(static_cast<u64>(width));
    const int span = packed ? static_cast<int>(width) : kWidth;
    const I position = splat<I>(block.position) + ((lane_numbers<I>() & (span - 1)) >> (inner / 2));
    const int batch = inner == 1 ? kWidth : 1;
    const int step = kWidth / inner;

    auto* total = static_cast<State*>(states);
    for (i64 first = 0; first < rows; first += batch, ++total) {
      const i64 count = std::min<i64>(batch, rows - first);
      const Place from = pitch * first;
      State partial[kWidth];
      int vectors = 0;
      if (packed) {
        for_each_vector<kWidth>(count * width, [&](i64 offset, auto lanes) {
          partial[vectors++] =
              self.template fold_run<1>(from + Place{offset, 0}, {}, position, 0, lanes);
        });
      } else {
        for (; vectors < count; ++vectors) {
          partial[vectors] = self.fold_row(from + pitch * vectors, width, position, step);
        }
      }
      *total = M::combine(*total, kMasks || inner == 1 ? fold_lanes(partial, vectors, span)
                                                       : fold_halves(partial[0], inner));
    }
  }

  template <int kInner>
  static void interleaved(const Block& block, void* states, const void* /*carries*/) {
    along(block, states, kInner);
  }

  LF_LOOP static void columns(const Block& shared_block, void* states, const void* /*carries*/) {
    const Block block = shared_block;  // which the stores below cannot be taken to change
    const Reduce self(block);
    const i64 whole_runs = block.rows / kRun * kRun;
    const i64 ahead = prefetch_distance<T>(block, kRun);
    for (i64 layer = 0; layer < block.layers; ++layer) {
      State* totals = static_cast<State*>(states) + layer * ((block.width + kWidth - 1) / kWidth);
      const auto append = [&]<int N>(State& total, i64 row, i64 offset, auto lanes) {
        const Place from =
            self.next_layer * layer + self.next_row * row + Place{offset, self.flag_step * offset};
        LF_UNROLL
        for (int k = 0; k < N; ++k)
          prefetch<1>(self.input + (from + self.next_row * k).input, ahead);
        const I position = splat<I>(block.position + row);
        total =
            M::combine(total, self.template fold_run<N>(from, self.next_row, position, 1, lanes));
      };
      for (i64 row = 0; row < whole_runs; row += kRun) {
        for_each_vector<kWidth>(block.width, [&](i64 offset, auto lanes) {
          append.template operator()<kRun>(totals[offset / kWidth], row, offset, lanes);
        });
      }
      if (whole_runs == block.rows) continue;
      for_each_vector<kWidth>(block.width, [&](i64 offset, auto lanes) {
        State total = totals[offset / kWidth];
        for_each_short_run<kRun / 2>(block.rows, block.rows - whole_runs, [&]<int N>(i64 row) {
          append.template operator()<N>(total, row, offset, lanes);
        });
        totals[offset / kWidth] = total;
      });
    }
  }

  LF_LOOP static void finish(const Block& block, const void* states) {
    const plan::Problem& problem = block.problem;
    const Finish<V> how{splat<Part<V>>(problem.parameter), problem.root, problem.counts};
    const Plane first = block.plane[kFirst];
    const Plane second = block.plane[kSecond];
    Common::for_each_state(block, static_cast<const State*>(states),
                           [&](State state, i64 layer, i64 offset, auto lanes) {
                             const auto results = M::finish(state, how);
                             if (first.data != nullptr)
                               store(row_of<typename Common::First>(first, layer, 0) + offset,
                                     results.first, lanes);
                             if (second.data != nullptr)
                               store(row_of<typename Common::Second>(second, layer, 0) + offset,
                                     results.second, lanes);
                           });
  }

  static constexpr Kernels kernels() {
    Kernels table = Common::kernels();
    table.fold[kRows] = interleaved<1>;
    if (!kMasks && kWidth > 2) table.fold[kTwoColumns] = interleaved<2>;
    if (!kMasks && kWidth > 4) table.fold[kFourColumns] = interleaved<4>;
    table.fold[kColumns] = columns;
    table.finish = finish;
    return table;
  }
};

}  // namespace

const Kernels& reduce_kernels(plan::Fold fold, plan::Dtype dtype, bool masked) {
  return look_up<Reduce, Masked, plan::Job::kReduce>(fold, dtype, masked);
}

}  // namespace lanefold::cpu::LF_ISA
