// The scan loops. A row is grouped by lanes (in halves), then vectors, then the driver's chunks; a
// column by chunks alone. Each level's running total goes onto the finished level inside it.
#include <bit>

#include "cpu/simd/states.h"

namespace lanefold::cpu::LF_ISA {
namespace {

template <class M, class T>
struct Scan {
  using V = typename M::Value;
  using I = typename M::Index;
  using State = typename M::State;
  using Common = States<M, T>;
  static constexpr int kWidth = kLanes<V>;
  // Other monoids carry on from their running total when the driver starts a chunk.
  static constexpr bool kChunked = (M::kLaws & (kExact | kSerial)) == 0;
  // Columns advance this many rows for each trip of their states to memory.
  static constexpr int kRowsAtOnce = 4;

  // With kInner lines side by side, a vector holds this many positions.
  template <int kInner>
  static constexpr int kPositions = std::bit_floor(unsigned{kWidth / kInner});

  // For the right half of each 2 x kHalf positions, the left half's last; else the second operand.
  template <int kInner, int kHalf>
  struct LeftTotal {
    constexpr int operator()(int lane) const {
      const int position = lane / kInner;
      return position & kHalf ? ((position & -kHalf) - 1) * kInner + lane % kInner : kWidth + lane;
    }
  };

  template <int kInner, int kPosition>
  struct Repeat {
    constexpr int operator()(int lane) const { return kPosition * kInner + lane % kInner; }
  };

  // The lines' states at one position, in every position.
  template <int kInner, int kPosition>
  static State repeat(State s) {
    return shuffle_states<M, Repeat<kInner, kPosition>>(s, s);
  }

  template <int kInner, int kHalf = 1>
  static State scan_lanes(State s) {
    if constexpr (kHalf == kPositions<kInner>) {
      return s;
    } else {
      const State left = shuffle_states<M, LeftTotal<kInner, kHalf>>(s, M::identity());
      return scan_lanes<kInner, 2 * kHalf>(M::combine(left, s));
    }
  }

  // Continues `running`, which every position holds, over one vector.
  template <int kInner>
  static State advance(State& running, V x, I position) {
    if constexpr (requires { M::absorbs(running, x); }) {
      if (all_lanes(M::absorbs(running, x))) return running;
    }
    if constexpr (requires { M::weighable(x, x); }) {
      // A line's first element is its first reference.
      const V reference = running.sum == 0 ? shuffle<Every<0, 0>, kWidth>(x, x) : running.reference;
      if (all_lanes(M::weighable(x, reference))) {
        using Sums = Scan<Sum<V, I>, T>;
        const V sums = Sums::template advance<1>(running.sum, M::weight(x, reference), position);
        running.reference = reference;
        return {reference, sums};
      }
    }
    if constexpr (requires { M::template regroupable<kWidth>(x); } && (M::kLaws & kSerial) != 0) {
      if (!all_lanes(M::template regroupable<kWidth>(x))) [[unlikely]] {
        State result{};
        for (int lane = 0; lane < kWidth; ++lane) {
          running = M::combine(running, M::lift(splat<V>(x[lane]), position));
          result = M::D::choose(lane_numbers<I>() == lane, running, result);
        }
        return result;
      }
    }
    const State inner = scan_lanes<kInner>(M::lift(x, position));
    const State result = M::combine(running, inner);
    running = M::combine(running, repeat<kInner, kPositions<kInner> - 1>(inner));
    return result;
  }

  // Where one row of a block is read and written.
  struct Row {
    const T* input;
    typename Common::First* first;
    typename Common::Second* second;

    Row(const Block& block, i64 layer, i64 row)
        : input(row_of<T>(block.plane[kInput], layer, row)),
          first(row_of<typename Common::First>(block.plane[kFirst], layer, row)),
          second(row_of<typename Common::Second>(block.plane[kSecond], layer, row)) {}

    template <class Count>
    void write(i64 offset, State carry, State s, Count count) const {
      const auto results = M::finish(kChunked ? M::combine(carry, s) : s, Finish<V>{});
      store(first + offset, results.first, count);
      if constexpr ((M::kLaws & kIndexed) != 0) store(second + offset, results.second, count);
    }
  };

  static State state_at(const void* states, i64 index) {
    return states == nullptr ? M::identity() : static_cast<const State*>(states)[index];
  }

  // Rows, or layers of kInner columns. `states` may be null if the block holds its lines whole.
  template <bool kWrite, int kInner>
  LF_LOOP static void along(const Block& shared_block, void* states, const void* carries) {
    const Block block = shared_block;  // which the stores below cannot be taken to change
    constexpr int kStep = kPositions<kInner> * kInner;
    const i64 count = kInner == 1 ? block.width : block.rows * kInner;
    for (i64 k = 0; k < (kInner == 1 ? block.rows : block.layers); ++k) {
      const Row row = kInner == 1 ? Row(block, 0, k) : Row(block, k, 0);
      const State carry = repeat<kInner, 0>(state_at(carries, k));
      State running = repeat<kInner, 0>(state_at(states, k));
      I position = splat<I>(block.position) + lane_numbers<I>() / kInner;
      const auto step = [&](i64 offset, auto lanes) {
        prefetch<1>(row.input + offset);
        const State result = advance<kInner>(running, load<V>(row.input + offset, lanes), position);
        if constexpr (kWrite) row.write(offset, carry, result, lanes);
        position += kPositions<kInner>;
      };
      i64 offset = 0;
      for (; offset + kStep <= count; offset += kStep) {
        kStep == kWidth ? step(offset, Whole{}) : step(offset, kStep);
      }
      if (offset < count) step(offset, static_cast<int>(count - offset));
      if (states != nullptr) static_cast<State*>(states)[k] = running;
    }
  }

  template <bool kWrite>
  LF_LOOP static void columns(const Block& shared_block, void* states, const void* carries) {
    const Block block = shared_block;
    const i64 vectors = (block.width + kWidth - 1) / kWidth;
    const i64 step = vectors <= 2 ? 16 * kRowsAtOnce : kRowsAtOnce;
    const i64 ahead = prefetch_distance<T>(block, kRowsAtOnce);
    for (i64 layer = 0; layer < block.layers; ++layer) {
      for (i64 first = 0; first < block.rows; first += step) {
        const i64 end = first + step < block.rows ? first + step : block.rows;
        for_each_vector<kWidth>(block.width, [&](i64 offset, auto lanes) {
          const i64 index = layer * vectors + offset / kWidth;
          const State carry = state_at(carries, index);
          State running = static_cast<State*>(states)[index];
          I position = splat<I>(block.position + first);
          for (i64 k = first; k < end; ++k, position += 1) {
            const Row row(block, layer, k);
            prefetch<1>(row.input + offset, ahead);
            running = M::combine(running, M::lift(load<V>(row.input + offset, lanes), position));
            if constexpr (kWrite) row.write(offset, carry, running, lanes);
          }
          static_cast<State*>(states)[index] = running;
        });
      }
    }
  }

  template <auto kLoop>
  static void total(const Block& block, void* states) {
    kLoop(block, states, nullptr);
  }

  template <int kInner>
  static constexpr void add_along(Kernels& table, Layout layout) {
    if constexpr (2 * kInner <= kWidth) {
      table.scan[layout] = along<true, kInner>;
      table.fold[layout] = total<along<false, kInner>>;
    }
  }

  static constexpr Kernels kernels() {
    Kernels table = Common::kernels();
    table.scan[kColumns] = columns<true>;
    table.scan[kRows] = along<true, 1>;
    if constexpr ((M::kLaws & kSerial) == 0) {
      table.fold[kColumns] = total<columns<false>>;
      add_along<1>(table, kRows);
      add_along<2>(table, kTwoColumns);
      add_along<3>(table, kThreeColumns);
      add_along<4>(table, kFourColumns);
    }
    return table;
  }
};

}  // namespace

const Kernels& scan_kernels(plan::Fold fold, plan::Dtype dtype) {
  return look_up<Scan, plan::Job::kScan>(fold, dtype);
}

}  // namespace lanefold::cpu::LF_ISA
