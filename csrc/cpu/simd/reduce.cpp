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
  // Vectors folded before they meet the running state. A costly `combine` is worth a longer run.
  static constexpr int kRun = sizeof(State) > 3 * kVectorBytes ? 16 : 8;

  Part<V> parameter;

  // N vectors, `pitch` elements and `step` positions apart.
  template <int N, class Count>
  State fold_run(const T* from, i64 pitch, I position, int step, Count count) const {
    Run<V, I, N> run;
    LF_UNROLL
    for (int k = 0; k < N; ++k) {
      run.value[k] = load<V>(from + k * pitch, count);
      run.position[k] = position + k * step;
    }
    run.count = splat<I>(N);
    run.parameter = parameter;
    return RunFolder<M>::fold(run);
  }

  // The last elements of a row, fewer than a vector.
  State fold_edge(const T* from, I position, int count) const {
    const I real = lane_numbers<I>() < count;
    V x = load<V>(from, count);
    if constexpr (Parts<V>::kCount == 2) {
      x = {real ? x.x : M::padding().x, real ? x.y : M::padding().y};
    } else {
      x = real ? x : M::padding();
    }
    return RunFolder<M>::fold(Run<V, I, 1>{{x}, {position}, -real, parameter});
  }

  // Calls `visit.operator()<n>(start)` for runs that cover the last `count` < 2N of `end` items.
  template <int N, class Visitor>
  static void for_each_short_run(i64 end, i64 count, Visitor visit) {
    if (count & N) visit.template operator()<N>(end - (count & (2 * N - 1)));
    if constexpr (N > 1) for_each_short_run<N / 2>(end, count, visit);
  }

  // Lane k of the result folds the row's elements k, k + kWidth, ... A vector spans `step`
  // positions.
  State fold_row(const T* row, i64 width, I position, int step) const {
    prefetch<2 * kWidth * sizeof(T)>(row);
    if (width < kWidth) return fold_edge(row, position, static_cast<int>(width));
    const auto at = [&](i64 vector) { return position + static_cast<Scalar<I>>(vector * step); };
    State state = fold_run<1>(row, 0, position, 0, Whole{});
    const auto append = [&]<int N>(i64 v) {
      state = M::combine(state, fold_run<N>(row + v * kWidth, kWidth, at(v), step, Whole{}));
    };
    const i64 vectors = width / kWidth;
    i64 v = 1;
    for (; v + kRun <= vectors; v += kRun) {
      prefetch<kRun * kWidth * sizeof(T)>(row + v * kWidth);
      append.template operator()<kRun>(v);
    }
    for_each_short_run<kRun / 2>(vectors, vectors - v, append);
    const int rest = static_cast<int>(width % kWidth);
    if (rest == 0) return state;
    return M::combine(state, fold_edge(row + vectors * kWidth, at(vectors), rest));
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
    const Reduce self{splat<Part<V>>(block.parameter)};
    const Plane input = block.plane[kInput];
    const i64 width = inner == 1 ? block.width : block.rows * inner;
    const i64 rows = inner == 1 ? block.rows : block.layers;
    const i64 pitch = inner == 1 ? input.pitch : input.layer_pitch;
    // Such rows lie in whole groups of lanes as they are.
    const bool packed = inner == 1 && width < kWidth && pitch == width &&
                        std::has_single_bit(static_cast<u64>(width));
    const int span = packed ? static_cast<int>(width) : kWidth;
    const I position = splat<I>(block.position) + ((lane_numbers<I>() & (span - 1)) >> (inner / 2));
    const int batch = inner == 1 ? kWidth : 1;
    const int step = kWidth / inner;

    auto* total = static_cast<State*>(states);
    for (i64 first = 0; first < rows; first += batch, ++total) {
      const i64 count = std::min<i64>(batch, rows - first);
      const T* from = row_of<T>(input, 0, 0) + first * pitch;
      State partial[kWidth];
      int vectors = 0;
      if (packed) {
        for_each_vector<kWidth>(count * width, [&](i64 offset, auto lanes) {
          partial[vectors++] = self.template fold_run<1>(from + offset, 0, position, 0, lanes);
        });
      } else {
        for (; vectors < count; ++vectors) {
          partial[vectors] = self.fold_row(from + vectors * pitch, width, position, step);
        }
      }
      *total = M::combine(
          *total, inner == 1 ? fold_lanes(partial, vectors, span) : fold_halves(partial[0], inner));
    }
  }

  template <int kInner>
  static void interleaved(const Block& block, void* states) {
    along(block, states, kInner);
  }

  LF_LOOP static void columns(const Block& shared_block, void* states) {
    const Block block = shared_block;  // which the stores below cannot be taken to change
    const Reduce self{splat<Part<V>>(block.parameter)};
    const Plane& input = block.plane[kInput];
    const i64 whole_runs = block.rows / kRun * kRun;
    const i64 ahead = prefetch_distance<T>(block, kRun);
    for (i64 layer = 0; layer < block.layers; ++layer) {
      State* totals = static_cast<State*>(states) + layer * ((block.width + kWidth - 1) / kWidth);
      const auto append = [&]<int N>(State& total, i64 row, i64 offset, auto lanes) {
        const T* from = row_of<T>(input, layer, row) + offset;
        LF_UNROLL
        for (int k = 0; k < N; ++k) prefetch<1>(from + k * input.pitch, ahead);
        const I position = splat<I>(block.position + row);
        total = M::combine(total, self.template fold_run<N>(from, input.pitch, position, 1, lanes));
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

  LF_LOOP static void finish(const Block& block, const void* states, bool root) {
    const Finish<V> how{splat<Part<V>>(block.parameter), root};
    const auto* state = static_cast<const State*>(states);
    const bool wants_first = block.plane[kFirst].data != nullptr;
    const bool wants_second = block.plane[kSecond].data != nullptr;
    for (i64 layer = 0; layer < block.layers; ++layer) {
      auto* first = row_of<typename Common::First>(block.plane[kFirst], layer, 0);
      auto* second = row_of<typename Common::Second>(block.plane[kSecond], layer, 0);
      for_each_vector<kWidth>(block.width, [&](i64 offset, auto lanes) {
        const auto results = M::finish(*state++, how);
        if (wants_first) store(first + offset, results.first, lanes);
        if (wants_second) store(second + offset, results.second, lanes);
      });
    }
  }

  static constexpr Kernels kernels() {
    Kernels table = Common::kernels();
    table.fold[kRows] = interleaved<1>;
    if (kWidth > 2) table.fold[kTwoColumns] = interleaved<2>;
    if (kWidth > 4) table.fold[kFourColumns] = interleaved<4>;
    table.fold[kColumns] = columns;
    table.finish = finish;
    return table;
  }
};

}  // namespace

const Kernels& reduce_kernels(plan::Fold fold, plan::Dtype dtype) {
  return look_up<Reduce, plan::Job::kReduce>(fold, dtype);
}

}  // namespace lanefold::cpu::LF_ISA
