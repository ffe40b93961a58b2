// Scans rows one element at a time, several rows in step. Where a step is one instruction, that
// beats a scan across lanes on short rows, and it rounds as torch's own loop does.
#pragma once

#include "cpu/simd/states.h"

namespace lanefold::cpu::LF_ISA {

template <class T>
concept Arithmetic = std::is_arithmetic_v<T>;

// M's scalar form, and the longest row of T that is quicker to scan one element at a time.
template <class M, class T>
struct OneLane {
  static constexpr i64 kLongestRow = 0;
};
// Widening and rounding one float at a time costs more than a scan across lanes.
template <class V, class I, Arithmetic T>
struct OneLane<Sum<V, I>, T> {
  using Monoid = Sum<Scalar<V>, Scalar<I>>;
  static constexpr i64 kLongestRow = std::is_integral_v<T> ? 6 : sizeof(T) == 8 ? 20 : 0;
};
template <class V, class I, Arithmetic T>
struct OneLane<TieredSum<V, I>, T> : OneLane<Sum<V, I>, T> {};
// Across lanes, a floating product must check each factor's range, and a double needs more digits.
template <class V, class I, class F, Arithmetic T>
struct OneLane<Product<V, I, F>, T> {
  using Monoid = Product<Scalar<V>, Scalar<I>>;
  static constexpr i64 kLongestRow = std::is_integral_v<T> ? 6 : sizeof(T) == 8 ? 4096 : 512;
};

template <class M, class T>
struct SerialRows {
  using V = typename M::Value;
  using State = typename M::State;
  using One = typename OneLane<M, T>::Monoid;
  using Lane = Scalar<V>;
  using Result = typename Output<M, T>::First;
  static constexpr int kInStep = 4;

  template <int N>
  LF_FN static void scan(const T* from, Result* to, const Pitches& pitches, i64 width, i64 way,
                         bool exclusive, Array<Lane, N>& running) {
    for (i64 rest = width; rest > 0; --rest, from += way, to += way) {
      const Array<Lane, N> before = running;
      LF_UNROLL
      for (int k = 0; k < N; ++k)
        running.at[k] = One::combine(before.at[k], static_cast<Lane>(from[k * pitches.of[kInput]]));
      LF_UNROLL
      for (int k = 0; k < N; ++k) {
        to[k * pitches.of[kFirst]] =
            static_cast<Result>(exclusive ? Display<One>::before(before.at[k], {}) : running.at[k]);
      }
    }
  }

  // A row is never more than one chunk and has no opaque initial state, so it has no carry, and no
  // pass that only finds its total.
  template <bool kExclusive>
  __attribute__((noinline)) LF_LOOP static void rows(const Tile& tile, State* states) {
    const Pitches pitches(tile, &Plane::pitch);
    const i64 rows = tile.rows;
    const i64 width = tile.width;
    const i64 way = tile.problem.reverse ? -1 : 1;
    const i64 start = tile.problem.reverse ? width - 1 : 0;
    const T* from = row_of<T>(tile.plane[kInput], 0, 0) + start;
    Result* to = row_of<Result>(tile.plane[kFirst], 0, 0) + start;
    i64 row = 0;
    const auto take = [&]<int N>() {
      for (; row + N <= rows; row += N) {
        Array<Lane, N> running;
        LF_UNROLL
        for (Lane& lane : running.at) lane = One::identity();
        if (states != nullptr) [[unlikely]] {
          LF_UNROLL
          for (int k = 0; k < N; ++k)
            running.at[k] = M::finish(states[row + k], Finish<V>{}).first[0];
        }
        scan(from, to, pitches, width, way, kExclusive, running);
        if (states != nullptr) [[unlikely]] {
          LF_UNROLL
          for (int k = 0; k < N; ++k) states[row + k] = M::lift(splat<V>(running.at[k]), Bits<V>{});
        }
        from += N * pitches.of[kInput];
        to += N * pitches.of[kFirst];
      }
    };
    take.template operator()<kInStep>();
    take.template operator()<1>();
  }
};

}  // namespace lanefold::cpu::LF_ISA
