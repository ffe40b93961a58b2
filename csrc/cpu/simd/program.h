// Lets the loops take a program: `Zip` in scan.cpp, and a user's in cpu/compiled.cpp's source.
#pragma once

#include <cmath>

#define LF_MATH(name) std::name
#define LF_CONSTANT const
#define LF_CALLED_FN __attribute__((noinline))
#define LF_LONG_FN LF_CALLED_FN

#include "cpu/simd/reduce.h"
#include "cpu/simd/scan.h"
#include "monoids/program.h"

#define LF_EXPORT(...)                                                                        \
  extern "C" __attribute__((visibility("default"))) constexpr cpu::Kernels lanefold_kernels = \
      __VA_ARGS__;

namespace lanefold::cpu::LF_ISA {

// All of a program's values have lanes of one width, so that any mask selects any of them.
template <bool kWide>
struct VectorLanes {
  template <class T>
  using Of = Vector<Either<kWide, Either<Number<Held<T>>::kFloating, double, i64>, Held<T>>>;
  // What the loops load and store in T's place.
  template <class T>
  using Stored = Either<kWide && std::is_same_v<Held<T>, float>, float, T>;

  template <class T, class V, class X>
  LF_FN static V through(X x) {
    return widen<V>(convert<Vector<T, kLanes<V>>>(x));
  }
  template <class V>
  LF_FN static V fused(V a, V b, V c) {
#if defined(__FMA__) || defined(__aarch64__)
    return multiply_add(a, b, c);
#else
    for (int lane = 0; lane < kLanes<V>; ++lane) a[lane] = std::fma(a[lane], b[lane], c[lane]);
    return a;
#endif
  }
  template <class F, class V>
  LF_FN static V each(V a, V b) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes<V>; ++lane) a[lane] = F::of(a[lane], b[lane]);
    return a;
  }
};

// A built-in monoid that a program feeds must have lanes of that width too.
struct ProgramTarget : Target {
  template <class T>
  using Compared = Held<T>;
};

// As `Input`, for a program. A built-in monoid gets the mapped value cast to `Cast`. kRepeats has a
// bit for each input that is broadcast along a row, and kOneRow for each broadcast across rows.
template <class P, class L, class Cast, u32 kRepeats, u32 kOneRow, class List = typename P::Inputs,
          class Each = typename List::Each>
struct Inputs;
template <class P, class L, class Cast, u32 kRepeats, u32 kOneRow, class... T, int... k>
struct Inputs<P, L, Cast, kRepeats, kOneRow, Types<T...>, Indices<k...>> {
  using Element = typename L::template Stored<typename Tuple<T...>::Head>;
  using Numbers = typename P::Numbers;
  template <class X>
  using Stored = typename L::template Stored<X>;

  const std::byte* data[sizeof...(T)];
  // The loops of `Zip` are compiled ahead of time, so they look at run time for a broadcast input.
  bool repeats[sizeof...(T)];
  Values<L, Numbers> numbers;

  LF_FN Inputs(const Tile& tile, i64 layer, i64 row)
      : data{reinterpret_cast<std::byte*>(
            row_of<Stored<T>>(tile.plane[plan::input_operand(k)], layer, row))...},
        repeats{tile.plane[plan::input_operand(k)].repeats...},
        numbers(Numbers::template read<L>(tile.problem.numbers.data())) {}
  LF_FN void advance(const Pitches& pitches, i64 times = 1) {
    const auto stays = [&](int input) {
      return (kOneRow >> input & 1) != 0 && pitches.between_rows;
    };
    ((data[k] +=
      stays(k) ? 0 : pitches.of[plan::input_operand(k)] * times * i64{sizeof(Stored<T>)}),
     ...);
  }

  template <class V, class Count>
  LF_FN V load(i64 offset, Count lanes) const {
    constexpr bool kLooks = std::is_same_v<P, Zip>;
    const auto each =
        tuple_of(Source<Stored<T>>{reinterpret_cast<const Stored<T>*>(data[k]),
                                   kLooks ? k > 0 && repeats[k] : (kRepeats >> k & 1) != 0}
                     .template load<typename L::template Of<T>>(offset, lanes)...);
    return Feed<L, Cast, V>::of(P::template map<L>(each, numbers));
  }
  template <int kCount>
  LF_FN void prefetch(i64 offset, i64 ahead) const {
    const auto fetch = [&]<class X>(int input) {
      if (((kRepeats | kOneRow) >> input & 1) != 0) return;
      constexpr i64 kSize = sizeof(X);
      LF_ISA::prefetch<kCount * kSize>(data[input] + offset * kSize,
                                       ahead * kSize / i64{sizeof(Element)});
    };
    (fetch.template operator()<Stored<T>>(k), ...);
  }

  static constexpr void describe(Kernels& table) {
    ((table.dtype[plan::input_operand(k)] = plan::kDtypeOf<Stored<T>>), ...);
  }
};

// `Zip` loads each input T as the monoid's Value V.
template <class V>
struct ZipLanes {
  template <class T>
  using Of = V;
  template <class T>
  using Stored = T;
};
template <class T, class Element>
struct InputOf {
  using Type = Input<T>;
};
template <class T, class V, class... More>
struct InputOf<T, Tuple<V, More...>> {
  template <class Field>
  using Each = T;
  using Type = Inputs<Zip, ZipLanes<V>, T, 0, 0, Types<T, Each<More>...>>;
};

// As `Output`, for the fields of a user's monoid.
template <class P, class L, class List = typename P::Fields, class Each = typename List::Each>
struct Outputs;
template <class P, class L, class... T, int... k>
struct Outputs<P, L, Types<T...>, Indices<k...>> {
  using V = Values<L, Types<T...>>;
  template <class X>
  using Stored = typename L::template Stored<X>;

  std::byte* data[P::kResults];

  // Calls `visit.operator()<stored type, field>()` for each result.
  LF_FN static constexpr void for_each_result(auto visit) {
    const auto if_result = [&]<class X, int kField>() {
      if constexpr (kField < P::kResults) visit.template operator()<Stored<X>, kField>();
    };
    (if_result.template operator()<T, k>(), ...);
  }

  LF_FN Outputs(const Tile& tile, i64 layer, i64 row) {
    for_each_result([&]<class X, int kField>() {
      data[kField] = reinterpret_cast<std::byte*>(
          row_of<X>(tile.plane[plan::result_operand(kField)], layer, row));
    });
  }
  LF_FN void advance(const Pitches& pitches, i64 times = 1) {
    for_each_result([&]<class X, int kField>() {
      data[kField] += pitches.of[plan::result_operand(kField)] * times * i64{sizeof(X)};
    });
  }

  LF_FN void store_first(i64 offset, V x, auto lanes) const {
    for_each_result([&]<class X, int kField>() {
      store(reinterpret_cast<X*>(data[kField]) + offset, at<kField>(x), lanes);
    });
  }
  LF_FN void store_second(i64 /*offset*/, V /*x*/, auto /*lanes*/) const {}

  static int count_of(Whole /*all*/) { return kLanes<V>; }
  static int count_of(int lanes) { return lanes; }

  static V load_initial(const Plane& plane, i64 layer, i64 offset, auto lanes) {
    V initials{};
    for (int lane = 0; lane < count_of(lanes); ++lane) {
      const i64* words = row_of<i64>(plane, layer, offset + lane);
      initials = choose(lane_numbers<Bits<V>>() == lane,
                        tuple_of(Math<L, T>::from_bits(words[k])...), initials);
    }
    return initials;
  }
  static void store_final(const Plane& plane, i64 layer, i64 offset, V x, auto lanes) {
    for (int lane = 0; lane < count_of(lanes); ++lane) {
      i64* words = row_of<i64>(plane, layer, offset + lane);
      ((words[k] = Math<L, T>::to_bits(at<k>(x)[lane])), ...);
    }
  }

  static constexpr void describe(Kernels& table) {
    for_each_result([&]<class X, int kField>() {
      table.dtype[plan::result_operand(kField)] = plan::kDtypeOf<X>;
    });
  }
};

// The masks say which inputs are broadcast along the axis, and which across the lines.
template <template <class, class, class> class Loops, class M, class Out, class P, class L,
          class Cast, u32 kAlongAxis, u32 kAcrossLines>
constexpr Kernels kernels_for() {
  Kernels table = Loops<M, Inputs<P, L, Cast, kAlongAxis, kAcrossLines>, Out>::kernels();
  table.fold[kColumns] = Loops<M, Inputs<P, L, Cast, kAcrossLines, kAlongAxis>, Out>::columns;
  if (kAlongAxis != 0 || kAcrossLines != 0) {
    table.fold[kNarrow] = nullptr;
    table.narrow_columns = 0;
  }
  return table;
}

template <class P, bool kScans, bool kIsSegmented, u32... kMasks>
constexpr Kernels own_kernels() {
  using L = VectorLanes<P::kWide>;
  using M = Wrapped<Own<P, L, typename L::template Of<i32>>, false, kIsSegmented>;
  if constexpr (!kScans && P::kCommutes) {
    return kernels_for<Reduce, M, Outputs<P, L>, P, L, void, kMasks...>();
  } else {
    Kernels table = kernels_for<Scan, M, Outputs<P, L>, P, L, void, kMasks...>();
    if (!kScans) table.finish = States<M, void, Outputs<P, L>>::finish_reduction;
    return table;
  }
}

// The loops of a built-in monoid M that a program feeds. T is Element or a wider type.
template <class P, class M, class T, class Element, bool kIsMasked, u32... kMasks>
constexpr Kernels mapping_kernels() {
  using L = VectorLanes<sizeof(Scalar<typename M::Value>) == 8>;
  return kernels_for<Reduce, MaybeMasked<M, kIsMasked>, Output<M, T>, P, L, Element, kMasks...>();
}

}  // namespace lanefold::cpu::LF_ISA
