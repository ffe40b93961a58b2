// Run-time names for the element types and the folds, and the way back to their C++ types.
#pragma once

#include <type_traits>

#include "monoids/table.h"

// X(name, C++ type)
#define LF_DTYPES(X)           \
  X(Bool, boolean)             \
  X(Byte, u8)                  \
  X(Char, i8)                  \
  X(Short, i16)                \
  X(Int, i32)                  \
  X(Long, i64)                 \
  X(Half, f16)                 \
  X(BFloat16, bf16)            \
  X(Float, float)              \
  X(Double, double)            \
  X(ComplexFloat, Pair<float>) \
  X(ComplexDouble, Pair<double>)

namespace lanefold::plan {

#define LF_ENUMERATOR(name, ...) k##name,
enum class Dtype : u8 { LF_DTYPES(LF_ENUMERATOR) };
// The last two folds take their monoid from a user's program.
enum class Fold : u8 { LF_FOLDS(LF_ENUMERATOR) kOwnScan, kOwnReduce };
#undef LF_ENUMERATOR

enum class Job : u8 { kScan, kReduce };
enum class Takes : u8 { kAny, kReal, kFloating, kInexact };

// Calls `visit.template operator()<T>()` with the C++ type of `dtype`.
template <class Visitor>
LF_FN constexpr auto with_type(Dtype dtype, Visitor visit) {
  switch (dtype) {
#define LF_CASE(name, type) \
  case Dtype::k##name: return visit.template operator()<type>();
    LF_DTYPES(LF_CASE)
#undef LF_CASE
  }
  __builtin_unreachable();
}

template <class T>
inline constexpr Dtype kDtypeOf{};
#define LF_DTYPE_OF(name, type) \
  template <>                   \
  inline constexpr Dtype kDtypeOf<type> = Dtype::k##name;
LF_DTYPES(LF_DTYPE_OF)
#undef LF_DTYPE_OF

constexpr int size_of(Dtype dtype) {
  return with_type(dtype, []<class T>() { return int{sizeof(T)}; });
}

constexpr bool is_floating(Dtype dtype) {
  return with_type(dtype, []<class T>() { return Number<Held<T>>::kFloating; });
}

// The least and the greatest value of an integer dtype.
inline Pair<i64> range_of(Dtype dtype) {
  return with_type(dtype, []<class T>() {
    using Ends = Range<i64, Either<(sizeof(T) > 8), i64, T>, false>;
    return Pair<i64>{Ends::lowest(), Ends::highest()};
  });
}

// The real dtype of a complex one. Any other dtype is returned as it is.
constexpr Dtype part_of(Dtype dtype) {
  return with_type(dtype, []<class T>() { return kDtypeOf<Part<T>>; });
}

// The type of `bytes` bytes that is floating if `element` is.
constexpr Dtype word_dtype(Dtype element, int bytes) {
  if (is_floating(part_of(element))) return bytes == 8 ? Dtype::kDouble : Dtype::kFloat;
  return bytes == 8   ? Dtype::kLong
         : bytes == 4 ? Dtype::kInt
         : bytes == 2 ? Dtype::kShort
                      : Dtype::kChar;
}

constexpr bool accepts(Takes takes, Dtype dtype) {
  if (part_of(dtype) != dtype) return takes != Takes::kReal && takes != Takes::kFloating;
  return takes == Takes::kAny || takes == Takes::kReal || is_floating(dtype);
}

// The names that generated source uses for a fold and for a dtype.
constexpr const char* name_of(Fold fold) {
#define LF_NAME(name, ...) #name,
  constexpr const char* kNames[] = {LF_FOLDS(LF_NAME) "OwnScan", "OwnReduce"};
#undef LF_NAME
  return kNames[static_cast<int>(fold)];
}
constexpr const char* name_of(Dtype dtype) {
#define LF_NAME(name, type) #type,
  constexpr const char* kNames[] = {LF_DTYPES(LF_NAME)};
#undef LF_NAME
  return kNames[static_cast<int>(dtype)];
}

constexpr bool is_own(Fold fold) { return fold >= Fold::kOwnScan; }

constexpr Job job_of(Fold fold) {
#define LF_JOB(name, job, takes) Job::k##job,
  constexpr Job kJobs[] = {LF_FOLDS(LF_JOB) Job::kScan, Job::kReduce};
#undef LF_JOB
  return kJobs[static_cast<int>(fold)];
}

// The number of tensors that a built-in monoid takes.
template <class M>  // NOLINTNEXTLINE(bugprone-sizeof-expression): most monoids take one
inline constexpr int kInputsOf = sizeof(typename Stepper<M>::Element) / sizeof(typename M::Value);

// Calls `visit.template operator()<M, T, fold>()` with the monoid that folds elements of `dtype` on
// `Target`. The fold must take that dtype.
template <class Target, class Visitor>
LF_FN auto with_monoid(Fold fold, Dtype dtype, Visitor visit) {
  return with_type(dtype, [&]<class T>() {
    using Table = Monoids<T, Target>;
    switch (fold) {
#define LF_CASE(name, job, takes)                                                 \
  case Fold::k##name:                                                             \
    if constexpr (accepts(Takes::k##takes, kDtypeOf<T>)) {                        \
      return visit.template operator()<typename Table::name, T, Fold::k##name>(); \
    }                                                                             \
    break;
      LF_FOLDS(LF_CASE)
#undef LF_CASE
      default: break;
    }
    __builtin_trap();
  });
}

// The longest axis for which a monoid with these traits can keep its Index in 32 bits, with room
// for padding. A float adds less than 2^8 to a sum of exponents, and a double less than 2^11.
constexpr i64 narrow_index_reach(int traits = 0, int scalar_bytes = 4) {
  return i64{1} << (!(traits & kScaled) ? 30 : scalar_bytes == 4 ? 22 : 19);
}

}  // namespace lanefold::plan
