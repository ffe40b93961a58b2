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

  static void clear(void* states, i64 count) {
    for (i64 k = 0; k < count; ++k) static_cast<State*>(states)[k] = M::identity();
  }

  LF_LOOP static void merge(void* states, const void* later, i64 count) {
    auto* totals = static_cast<State*>(states);
    for (i64 k = 0; k < count; ++k) {
      totals[k] = M::combine(totals[k], static_cast<const State*>(later)[k]);
    }
  }

  static constexpr Kernels kernels() {
    Kernels table{};
    table.lanes = kWidth;
    table.state_bytes = sizeof(State);
    table.index_bytes = sizeof(Scalar<typename M::Index>);
    table.laws = M::kLaws;
    table.dtype = {plan::kDtypeOf<T>, plan::kDtypeOf<First>, plan::kDtypeOf<Second>};
    table.clear = clear;
    table.merge = merge;
    return table;
  }
};

// The table that `Loops<M, T>` makes for a fold of the given job.
template <template <class, class> class Loops, plan::Job kJob>
const Kernels& look_up(plan::Fold fold, plan::Dtype dtype) {
  return *plan::with_monoid<Target>(fold, dtype, []<class M, class T, plan::Job kItsJob>() {
    const Kernels* found = nullptr;
    if constexpr (kItsJob == kJob) {
      static constexpr Kernels kTable = Loops<M, T>::kernels();
      found = &kTable;
    }
    return found;
  });
}

}  // namespace lanefold::cpu::LF_ISA
