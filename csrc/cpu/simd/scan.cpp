// The scan loops. A row is grouped by lanes (in halves), then vectors, then the driver's chunks; a
// column by chunks alone. Each level's running total goes onto the finished level inside it.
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

  // For the right half of each 2 x kHalf lanes, the left half's last; else the second operand.
  template <int kHalf>
  struct LeftTotal {
    constexpr int operator()(int lane) const {
      return lane & kHalf ? (lane & -kHalf) - 1 : kWidth + lane;
    }
  };

  template <int kHalf = 1>
  static State scan_lanes(State s) {
    if constexpr (kHalf == kWidth) {
      return s;
    } else {
      const State left = shuffle_states<M, LeftTotal<kHalf>>(s, M::identity());
      return scan_lanes<2 * kHalf>(M::combine(left, s));
    }
  }

  static State last_lane(State s) { return shuffle_states<M, Every<kWidth - 1, 0>>(s, s); }

  // Continues `running`, which every lane holds, over one vector.
  static State advance(State& running, V x, I position) {
    if constexpr ((M::kLaws & kSerial) != 0) {
      if (!all_lanes(M::template regroupable<kWidth>(x))) [[unlikely]] {
        State result{};
        for (int lane = 0; lane < kWidth; ++lane) {
          running = M::combine(running, M::lift(splat<V>(x[lane]), position));
          result[lane] = running[0];
        }
        return result;
      }
    }
    const State inner = scan_lanes(M::lift(x, position));
    const State result = M::combine(running, inner);
    running = M::combine(running, last_lane(inner));
    return result;
  }

  template <class Count>
  static void write(const Block& block, i64 row, i64 offset, State carry, State s, Count count) {
    const auto results = M::finish(kChunked ? M::combine(carry, s) : s, Finish<V>{});
    store(row_of<typename Common::First>(block.plane[kFirst], row) + offset, results.first, count);
    if constexpr ((M::kLaws & kIndexed) != 0) {
      store(row_of<i64>(block.plane[kSecond], row) + offset, results.second, count);
    }
  }

  static State state_at(const void* states, i64 index) {
    return states == nullptr ? M::identity() : static_cast<const State*>(states)[index];
  }

  // `states` may be null if the block holds its lines whole.
  template <bool kWrite>
  LF_LOOP static void rows(const Block& shared_block, void* states, const void* carries) {
    const Block block = shared_block;  // which the stores below cannot be taken to change
    for (i64 row = 0; row < block.rows; ++row) {
      const T* from = row_of<T>(block.plane[kInput], row);
      const State carry = state_at(carries, row);
      State running = state_at(states, row);
      I position = splat<I>(block.position) + lane_numbers<I>();
      for_each_vector<kWidth>(block.width, [&](i64 offset, auto lanes) {
        const State result = advance(running, load<V>(from + offset, lanes), position);
        if constexpr (kWrite) write(block, row, offset, carry, result, lanes);
        position += kWidth;
      });
      if (states != nullptr) static_cast<State*>(states)[row] = running;
    }
  }

  template <bool kWrite>
  LF_LOOP static void columns(const Block& shared_block, void* states, const void* carries) {
    const Block block = shared_block;
    const i64 step = block.width <= 2 * kWidth ? 64 * kRowsAtOnce : kRowsAtOnce;
    for (i64 first = 0; first < block.rows; first += step) {
      const i64 end = first + step < block.rows ? first + step : block.rows;
      for_each_vector<kWidth>(block.width, [&](i64 offset, auto lanes) {
        State& total = static_cast<State*>(states)[offset / kWidth];
        const State carry = state_at(carries, offset / kWidth);
        State running = total;
        I position = splat<I>(block.position + first);
        for (i64 row = first; row < end; ++row, position += 1) {
          const V x = load<V>(row_of<T>(block.plane[kInput], row) + offset, lanes);
          running = M::combine(running, M::lift(x, position));
          if constexpr (kWrite) write(block, row, offset, carry, running, lanes);
        }
        total = running;
      });
    }
  }

  static constexpr Kernels kernels() {
    Kernels table = Common::kernels();
    table.scan[0] = rows<true>;
    table.scan[1] = columns<true>;
    if constexpr ((M::kLaws & kSerial) == 0) {
      table.fold[0] = [](const Block& block, void* states) { rows<false>(block, states, nullptr); };
      table.fold[1] = [](const Block& block, void* states) {
        columns<false>(block, states, nullptr);
      };
    }
    return table;
  }
};

}  // namespace

const Kernels& scan_kernels(plan::Fold fold, plan::Dtype dtype) {
  return look_up<Scan, plan::Job::kScan>(fold, dtype);
}

}  // namespace lanefold::cpu::LF_ISA
