// Every fold that the back ends know, and its monoid for each type of element.
#pragma once

#include "monoids/extreme.h"
#include "monoids/product.h"
#include "monoids/sum.h"
#include "monoids/welford.h"

// X(member of `Monoids`, job, the elements that it takes)
#define LF_FOLDS(X)      \
  X(Cumsum, Scan, Any)   \
  X(Cumprod, Scan, Any)  \
  X(Cummax, Scan, Any)   \
  X(Cummin, Scan, Any)   \
  X(Total, Reduce, Any)  \
  X(Prod, Reduce, Any)   \
  X(Max, Reduce, Any)    \
  X(Min, Reduce, Any)    \
  X(Argmax, Reduce, Any) \
  X(Argmin, Reduce, Any) \
  X(Moments, Reduce, Floating)

namespace lanefold {

// A target says how a back end computes: `Value<A>` and `Index<A>` for an accumulator A, the
// accumulator of float32 where precision matters, and whether one thread may walk a whole axis.
template <class I>
struct GpuTarget {
  template <class A>
  using Value = A;
  template <class A>
  using Index = I;
  using PreciseFloat = float;
  LF_CONST bool kWalksSerially = false;
};

template <class T, class Target>
struct Monoids {
  LF_CONST bool kFloating = Number<Held<T>>::kFloating;
  using Precise = Either<Same<T, float>::kValue, typename Target::PreciseFloat, Held<T>>;
  using Wide = Either<kFloating, Precise, u64>;
  LF_CONST bool kWidened = sizeof(Wide) > sizeof(Held<T>);

  using V = typename Target::template Value<Held<T>>;
  using I = typename Target::template Index<Held<T>>;
  using WideV = typename Target::template Value<Wide>;
  using WideI = typename Target::template Index<Wide>;

  using Total = Either<kFloating, CompensatedSum<V, I>, Sum<WideV, WideI>>;
  using Prod = Either<kFloating, ScaledProduct<WideV, WideI, kWidened>, Product<WideV, WideI>>;
  using Max = Extreme<V, I, Greatest<V>>;
  using Min = Extreme<V, I, Least<V>>;
  using Argmax = FirstExtreme<V, I, Greatest<V>>;
  using Argmin = FirstExtreme<V, I, Least<V>>;
  using Moments = Welford<WideV, WideI, kWidened>;

  using Cumsum = Sum<WideV, WideI>;
  using Cumprod = Either<Target::kWalksSerially, Product<WideV, WideI>, Prod>;
  using Cummax = LastExtreme<V, I, Greatest<V>>;
  using Cummin = LastExtreme<V, I, Least<V>>;
};

}  // namespace lanefold
