// What the scan and reduction loops share: clearing, merging, initialising and finishing their
// states.
#pragma once

#include "cpu/simd/operands.h"

// Inlines a loop's lambdas and helpers into it.
#define LF_LOOP __attribute__((flatten))

namespace lanefold::cpu::LF_ISA {

template <class M, class In, class Out>
struct States {
  using V = typename M::Value;
  using State = typename M::State;
  static constexpr int kWidth = kLanes<V>;

  static void clear(void* states, i64 count) {
    for (i64 k = 0; k < count; ++k) static_cast<State*>(states)[k] = M::identity();
  }

  LF_LOOP static void merge(void* states, const void* later, i64 count) {
    auto* totals = static_cast<State*>(states);
    for (i64 k = 0; k < count; ++k) {
      totals[k] = M::combine(totals[k], static_cast<const State*>(later)[k]);
    }
  }

  // Calls `visit(state, layer, offset, lanes)` for each of a tile's states.
  template <class S, class Visitor>
  LF_FN static void for_each_state(const Tile& tile, S* states, Visitor visit) {
    for (i64 layer = 0; layer < tile.layers; ++layer) {
      for_each_vector<kWidth>(
          tile.width, [&](i64 offset, auto lanes) { visit(*states++, layer, offset, lanes); });
    }
  }

  LF_LOOP static void initialise(const Tile& tile, void* states) {
    for_each_state(
        tile, static_cast<State*>(states), [&](State& state, i64 layer, i64 offset, auto lanes) {
          state =
              Stepper<M>::of_initial(Out::load_initial(tile.plane[kInitial], layer, offset, lanes));
        });
  }

  LF_LOOP static void finish_scan(const Tile& tile, const void* states) {
    for_each_state(tile, static_cast<const State*>(states),
                   [&](State state, i64 layer, i64 offset, auto lanes) {
                     Out::store_final(tile.plane[kFinal], layer, offset,
                                      M::finish(state, Finish<V>{}).first, lanes);
                   });
  }

  LF_LOOP static void finish_reduction(const Tile& tile, const void* states) {
    const plan::Problem& problem = tile.problem;
    const Finish<V> how{splat<Part<V>>(problem.parameter), problem.variant, problem.counts};
    const bool has_first = tile.plane[kFirst].data != nullptr;
    const bool has_second = tile.plane[kSecond].data != nullptr;
    const Pitches pitches(tile, &Plane::layer_pitch);
    const Out top(tile, 0, 0);
    for_each_state(tile, static_cast<const State*>(states),
                   [&](State state, i64 layer, i64 offset, auto lanes) {
                     const auto results = M::finish(state, how);
                     Out out = top;
                     out.advance(pitches, layer);
                     if (has_first) out.store_first(offset, results.first, lanes);
                     if (has_second) out.store_second(offset, results.second, lanes);
                   });
  }

  static constexpr Kernels kernels() {
    Kernels table{};
    table.lanes = kWidth;
    table.state_bytes = sizeof(State);
    table.index_bytes = sizeof(Scalar<typename M::Index>);
    table.laws = M::kLaws;
    table.traits = M::kTraits;
    In::describe(table);
    Out::describe(table);
    table.dtype[kFlags] = plan::Dtype::kBool;
    table.initialise = initialise;
    table.clear = clear;
    table.merge = merge;
    return table;
  }
};

// The table that `Loops` makes for a fold of the given job, with its monoid wrapped or bare.
template <template <class, class, class> class Loops, template <class> class Wrapper,
          plan::Job kJob>
const Kernels& look_up(plan::Fold fold, plan::Dtype dtype, bool wrapped) {
  return *plan::with_monoid<Target>(
      fold, loop_dtype(fold, dtype, wrapped), [=]<class M, class T, plan::Fold kFold>() {
        constexpr auto kHasLoops = [](bool is_wrapped) {
          return plan::job_of(kFold) == kJob &&
                 loop_dtype(kFold, plan::kDtypeOf<T>, is_wrapped) == plan::kDtypeOf<T>;
        };
        const Kernels* found = nullptr;
        if constexpr (kHasLoops(false)) {
          static constexpr Kernels kBare = Loops<M, Input<T>, Output<M, T>>::kernels();
          found = &kBare;
        }
        if constexpr (kHasLoops(true)) {
          static constexpr Kernels kWrapped = Loops<Wrapper<M>, Input<T>, Output<M, T>>::kernels();
          if (wrapped) found = &kWrapped;
        }
        return found;
      });
}

}  // namespace lanefold::cpu::LF_ISA
