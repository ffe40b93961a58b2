// What the scan and reduction loops share: arrays of states, and the way from a state to memory.
#pragma once

#include "cpu/simd/memory.h"

// Inlines a loop's lambdas and helpers into it.
#define LF_LOOP __attribute__((flatten))

namespace lanefold::cpu::LF_ISA {

template <class M, class T>
struct States {
  using V = typename M::Value;
  using State = typename M::State;
  static constexpr int kWidth = kLanes<V>;

  // Integer sums and products, and positions, are stored as int64; all else as the elements are.
  using Result = typename decltype(M::finish(State{}, Finish<typename M::Value>{}))::First;
  using First =
      Either<std::is_same_v<Scalar<V>, u64>, i64, Either<Parts<Result>::kCount == 2, T, Part<T>>>;
  using Second = Either<(M::kLaws & kIndexed) != 0, i64, First>;
  // Seeds and a scan's states are stored unrounded.
  using Lane = Either<std::is_same_v<Scalar<V>, u64>, i64, Scalar<V>>;
  using Carry = Either<Parts<V>::kCount == 2, Pair<Lane>, Lane>;

  static void clear(void* states, i64 count) {
    for (i64 k = 0; k < count; ++k) static_cast<State*>(states)[k] = M::identity();
  }

  LF_LOOP static void merge(void* states, const void* later, i64 count) {
    auto* totals = static_cast<State*>(states);
    for (i64 k = 0; k < count; ++k) {
      totals[k] = M::combine(totals[k], static_cast<const State*>(later)[k]);
    }
  }

  // Calls `visit(state, layer, offset, lanes)` for each of a block's states.
  template <class S, class Visitor>
  LF_FN static void for_each_state(const Block& block, S* states, Visitor visit) {
    for (i64 layer = 0; layer < block.layers; ++layer) {
      for_each_vector<kWidth>(
          block.width, [&](i64 offset, auto lanes) { visit(*states++, layer, offset, lanes); });
    }
  }

  LF_LOOP static void seed(const Block& block, void* states) {
    for_each_state(
        block, static_cast<State*>(states), [&](State& state, i64 layer, i64 offset, auto lanes) {
          state = seeded<M>(load<V>(row_of<Carry>(block.plane[kSeed], layer, 0) + offset, lanes));
        });
  }

  static constexpr Kernels kernels() {
    Kernels table{};
    table.lanes = kWidth;
    table.state_bytes = sizeof(State);
    table.index_bytes = sizeof(Scalar<typename M::Index>);
    table.laws = M::kLaws;
    table.dtype[kInput] = table.dtype[kGain] = table.dtype[kWeight] = plan::kDtypeOf<T>;
    table.dtype[kFirst] = plan::kDtypeOf<First>;
    table.dtype[kSecond] = plan::kDtypeOf<Second>;
    table.dtype[kSeed] = table.dtype[kState] = plan::kDtypeOf<Carry>;
    table.dtype[kFlags] = plan::Dtype::kBool;
    table.seed = seed;
    table.clear = clear;
    table.merge = merge;
    return table;
  }
};

// The table that `Loops<M, T>` makes for a fold of the given job, with its monoid wrapped or bare.
template <template <class, class> class Loops, template <class> class Wrapper, plan::Job kJob>
const Kernels& look_up(plan::Fold fold, plan::Dtype dtype, bool wrapped) {
  return *plan::with_monoid<Target>(
      fold, wrapped ? wrapped_dtype(kJob, dtype) : dtype,
      [=]<class M, class T, plan::Job kItsJob>() {
        const Kernels* found = nullptr;
        if constexpr (kItsJob == kJob) {
          static constexpr Kernels kBare = Loops<M, T>::kernels();
          found = &kBare;
          if constexpr (wrapped_dtype(kJob, plan::kDtypeOf<T>) == plan::kDtypeOf<T>) {
            static constexpr Kernels kWrapped = Loops<Wrapper<M>, T>::kernels();
            if (wrapped) found = &kWrapped;
          }
        }
        return found;
      });
}

}  // namespace lanefold::cpu::LF_ISA
