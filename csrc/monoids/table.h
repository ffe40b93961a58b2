// Every fold that the back ends know, and its monoid for each type of element.
#pragma once

#include "monoids/affine.h"
#include "monoids/extreme.h"
#include "monoids/logsum.h"
#include "monoids/mapped.h"
#include "monoids/product.h"
#include "monoids/scaled_sum.h"
#include "monoids/sum.h"
#include "monoids/tiered_sum.h"
#include "monoids/unbounded.h"
#include "monoids/welford.h"
#include "monoids/wrappers.h"

// X(member of `Monoids`, job, the elements that it takes)
#define LF_FOLDS(X)                     \
  X(Cumsum, Scan, Real)                 \
  X(Cumprod, Scan, Any)                 \
  X(Cummax, Scan, Real)                 \
  X(Cummin, Scan, Real)                 \
  X(Logcumsumexp, Scan, Floating)       \
  X(RunningMax, Scan, Real)             \
  X(RunningMin, Scan, Real)             \
  X(Recurrence, Scan, Inexact)          \
  X(Adjoint, Scan, Inexact)             \
  X(UnboundedRecurrence, Scan, Inexact) \
  X(UnboundedAdjoint, Scan, Inexact)    \
  X(ScaledCumprod, Scan, Floating)      \
  X(ScaledRecurrence, Scan, Inexact)    \
  X(Total, Reduce, Real)                \
  X(Nansum, Reduce, Floating)           \
  X(Prod, Reduce, Any)                  \
  X(Max, Reduce, Real)                  \
  X(Min, Reduce, Real)                  \
  X(MinMax, Reduce, Real)               \
  X(Argmax, Reduce, Real)               \
  X(Argmin, Reduce, Real)               \
  X(Moments, Reduce, Floating)          \
  X(Logsumexp, Reduce, Floating)        \
  X(Norm0, Reduce, Inexact)             \
  X(Norm1, Reduce, Inexact)             \
  X(Norm2, Reduce, Inexact)             \
  X(NormP, Reduce, Inexact)             \
  X(NormMax, Reduce, Inexact)           \
  X(NormMin, Reduce, Inexact)

namespace lanefold {

// A target gives a back end's types. `Value<A>` and `Index<A>` go with an accumulator A,
// `Compared<T>` holds elements that are only compared, and `PreciseFloat` accumulates float32 where
// precision matters.
template <class I>
struct GpuTarget {
  template <class A>
  using Value = A;
  template <class A>
  using Index = I;
  template <class T>
  using Compared = Held<T>;
  using PreciseFloat = float;
  LF_CONST bool kIsCpu = false;
};

// The CPU multiplies at most a vector of gains and checks their range, so it needs no exponent.
template <class Target, class N, class I>
using Gain = Either<Target::kIsCpu, PlainGain<N, I>, ScaledGain<N, I>>;

template <class T, class Target>
struct Monoids {
  LF_CONST bool kFloating = Number<Held<T>>::kFloating;
  using Precise = Either<Same<T, float>::kValue, typename Target::PreciseFloat, Held<T>>;
  using Wide = Either<kFloating, Precise, u64>;
  LF_CONST bool kWidened = sizeof(Wide) > sizeof(Held<T>);

  using V = typename Target::template Value<Held<T>>;
  using I = typename Target::template Index<Held<T>>;
  using TightV = typename Target::template Value<typename Target::template Compared<T>>;
  using TightI = typename Target::template Index<typename Target::template Compared<T>>;
  using WideV = typename Target::template Value<Wide>;
  using WideI = typename Target::template Index<Wide>;

  // Products and variances round at each step, so the CPU accumulates doubles in twice their
  // digits, as it accumulates floats in doubles.
  using Longer = Either<kFloating && sizeof(T) == 8 && Target::kIsCpu, Twofold<WideV>, WideV>;
  // Every sum of float16 numbers, or of their squares, fits a float.
  LF_CONST bool kShortRange = !kFloating || Same<T, f16>::kValue;
  // torch's CPU sums are close to a serial loop, so ours must not overflow where they do not.
  LF_CONST bool kGuardsSums = Target::kIsCpu && !kShortRange;

  using Unscaled = CompensatedSum<V, I>;
  using Total = Either<kGuardsSums, ScaledSum<Elements<V>, I>,
                       Either<kFloating, Unscaled, Sum<WideV, WideI>>>;
  using Prod =
      Either<kFloating, ScaledProduct<WideV, WideI, kWidened, Longer>, Product<WideV, WideI>>;
  using Max = Extreme<TightV, TightI, Greatest<TightV, T>>;
  using Min = Extreme<TightV, TightI, Least<TightV, T>>;
  using Argmax = FirstExtreme<V, I, Greatest<V, T>>;
  using Argmin = FirstExtreme<V, I, Least<V, T>>;
  using MinMax = Extremes<TightV, TightI, T>;
  using Moments = Welford<WideV, WideI, kWidened, Longer>;
  using Logsumexp = LogSum<V, I, false>;
  using Nansum = Mapped<V, Total, NanAsZero>;
  using Norm0 = Mapped<V, Unscaled, IsNonzero>;
  using Norm1 = Mapped<V, Unscaled, Magnitude>;
  using Norm2 = Either<kShortRange, Mapped<V, Unscaled, Square>, ScaledSum<Squares<V>, I>>;
  using NormP = ScaledSum<Powers<WideV>, WideI>;
  using NormMax = Mapped<V, Max, Magnitude>;
  using NormMin = Mapped<V, Min, Magnitude>;

  using Cumsum = Either<kGuardsSums && !kWidened, TieredSum<V, I>, Sum<WideV, WideI>>;
  using Cumprod = Either<Target::kIsCpu, Product<WideV, WideI, Longer>, Prod>;
  using Cummax = LastExtreme<V, I, Greatest<V, T>>;
  using Cummin = LastExtreme<V, I, Least<V, T>>;
  using RunningMax = Extreme<V, I, Greatest<V, T>>;
  using RunningMin = Extreme<V, I, Least<V, T>>;
  using Logcumsumexp = LogSum<WideV, WideI, kWidened>;
  using Recurrence = Affine<WideV, WideI, Gain<Target, WideV, WideI>, false>;
  using Adjoint = Affine<WideV, WideI, Gain<Target, WideV, WideI>, true>;
  using UnboundedRecurrence = UnboundedAffine<WideV, WideI, false>;
  using UnboundedAdjoint = UnboundedAffine<WideV, WideI, true>;
  // The CPU scans a shard with these, as a shard's product may overflow although no result does.
  using ScaledCumprod = Prod;
  using ScaledRecurrence = Affine<WideV, WideI, ScaledGain<WideV, WideI>, false>;
};

// A complex sum needs no monoid: it is a real one with twice the lines.
template <class T, class Target>
struct Monoids<Pair<T>, Target> {
  using V = typename Monoids<T, Target>::WideV;
  using I = typename Monoids<T, Target>::WideI;

  using Prod = ComplexProduct<V, I, typename Monoids<T, Target>::Longer>;
  using Cumprod = Prod;
  using Recurrence = Affine<Pair<V>, I, Gain<Target, Pair<V>, I>, false>;
  using Adjoint = Affine<Pair<V>, I, Gain<Target, Pair<V>, I>, true>;
  using UnboundedRecurrence = UnboundedAffine<Pair<V>, I, false>;
  using UnboundedAdjoint = UnboundedAffine<Pair<V>, I, true>;
  using ScaledRecurrence = Affine<Pair<V>, I, ScaledGain<Pair<V>, I>, false>;

  using Unscaled = CompensatedSum<V, I>;
  using Norm0 = Mapped<Pair<V>, Unscaled, IsNonzero>;
  using Norm1 = Mapped<Pair<V>, Unscaled, Magnitude>;
  using Norm2 = Either<Monoids<T, Target>::kWidened, Mapped<Pair<V>, Unscaled, Square>,
                       ScaledSum<Squares<Pair<V>>, I>>;
  using NormP = ScaledSum<Powers<Pair<V>>, I>;
  using NormMax = Mapped<Pair<V>, Extreme<V, I, Greatest<V>>, Magnitude>;
  using NormMin = Mapped<Pair<V>, Extreme<V, I, Least<V>>, Magnitude>;
};

}  // namespace lanefold
