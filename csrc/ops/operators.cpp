#include "ops/operators.h"

#include <limits>

namespace lanefold::ops {
namespace {

using plan::Fold;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

constexpr double kInfinity = std::numeric_limits<double>::infinity();

constexpr const char* kNamedDims = "*, int[1]? dim=None, bool keepdim=False";
constexpr const char* kNorm =
    "Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None";
constexpr const char* kScan = "int dim";
constexpr const char* kTypedScan = "int dim, *, ScalarType? dtype=None";
constexpr const char* kDims = "int[1]? dim=None, bool keepdim=False";
constexpr const char* kGivenDims = "int[1] dim, bool keepdim=False";
constexpr const char* kTypedDims =
    "int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None";
constexpr const char* kSpread =
    "int[1]? dim=None, bool? unbiased=None, bool keepdim=False, *, Scalar? correction=None";

}  // namespace

std::span<const Operator> operators() {
  using enum Typing;
  // clang-format off
  static const std::vector<Operator>& table = *new std::vector<Operator>{
      {.name = "cumsum", .fold = Fold::kCumsum, .typing = kPromoted, .arguments = kTypedScan,
       .swaps = {"cumsum", "cumsum.out", "cumsum_"}, .takes_complex = true},
      {.name = "cumprod", .fold = Fold::kCumprod, .typing = kPromoted, .arguments = kTypedScan,
       .swaps = {"cumprod", "cumprod.out", "cumprod_"}, .takes_complex = true},
      {.name = "cummax", .fold = Fold::kCummax, .typing = kInputs, .arguments = kScan,
       .swaps = {"cummax", "cummax.out"}, .returns = Returns::kBoth},
      {.name = "cummin", .fold = Fold::kCummin, .typing = kInputs, .arguments = kScan,
       .swaps = {"cummin", "cummin.out"}, .returns = Returns::kBoth},
      {.name = "logcumsumexp", .fold = Fold::kLogcumsumexp, .typing = kFloating, .arguments = kScan,
       .swaps = {"logcumsumexp", "logcumsumexp.out"}},

      {.name = "sum", .fold = Fold::kTotal, .typing = kPromoted, .arguments = kTypedDims,
       .swaps = {"sum.dim_IntList", "sum.IntList_out"}, .of_nothing = 0, .takes_complex = true},
      {.name = "mean", .fold = Fold::kTotal, .typing = kAveraged, .arguments = kTypedDims,
       .swaps = {"mean.dim", "mean.out"}, .divisor = Divisor::kCount, .of_nothing = kNan,
       .takes_complex = true},
      {.name = "prod", .fold = Fold::kProd, .typing = kPromoted, .arguments = kTypedDims,
       .swaps = {"prod", "prod.dim_int", "prod.int_out"}, .of_nothing = 1, .takes_complex = true},

      {.name = "nansum", .fold = Fold::kNansum, .typing = kPromoted, .arguments = kTypedDims,
       .swaps = {"nansum", "nansum.out"}, .of_nothing = 0},
      {.name = "logsumexp", .fold = Fold::kLogsumexp, .typing = kFloated, .arguments = kDims,
       .swaps = {"logsumexp", "logsumexp.out"}, .of_nothing = -kInfinity},
      // `Call` chooses the fold by `ord`.
      {.name = "vector_norm", .fold = Fold::kNorm2, .typing = kNormed, .arguments = kNorm,
       .swaps = {"linalg_vector_norm", "linalg_vector_norm.out"}, .of_nothing = 0,
       .takes_complex = true},

      {.name = "any", .fold = Fold::kMax, .typing = kTruth, .arguments = kDims,
       .swaps = {"any", "any.dim", "any.dims", "any.all_out", "any.out", "any.dims_out"},
       .of_nothing = 0, .takes_complex = true},
      {.name = "all", .fold = Fold::kMin, .typing = kTruth, .arguments = kDims,
       .swaps = {"all", "all.dim", "all.dims", "all.all_out", "all.out", "all.dims_out"},
       .of_nothing = 1, .takes_complex = true},
      {.name = "aminmax", .fold = Fold::kMinMax, .typing = kInputs, .arguments = kNamedDims,
       .swaps = {"aminmax", "aminmax.out"}, .returns = Returns::kBoth},
      {.name = "amax", .fold = Fold::kMax, .typing = kInputs, .arguments = kDims,
       .swaps = {"amax", "amax.out"}},
      {.name = "amin", .fold = Fold::kMin, .typing = kInputs, .arguments = kDims,
       .swaps = {"amin", "amin.out"}},
      {.name = "max", .fold = Fold::kMax, .typing = kInputs, .arguments = "",
       .swaps = {"max", "max.unary_out"}},
      {.name = "min", .fold = Fold::kMin, .typing = kInputs, .arguments = "",
       .swaps = {"min", "min.unary_out"}},
      {.name = "max", .fold = Fold::kArgmax, .typing = kInputs, .arguments = kGivenDims,
       .swaps = {"max.dim", "max.dim_max"}, .overload = "dim", .returns = Returns::kBoth},
      {.name = "min", .fold = Fold::kArgmin, .typing = kInputs, .arguments = kGivenDims,
       .swaps = {"min.dim", "min.dim_min"}, .overload = "dim", .returns = Returns::kBoth},
      {.name = "argmax", .fold = Fold::kArgmax, .typing = kInputs, .arguments = kDims,
       .swaps = {"argmax", "argmax.out"}, .returns = Returns::kSecond},
      {.name = "argmin", .fold = Fold::kArgmin, .typing = kInputs, .arguments = kDims,
       .swaps = {"argmin", "argmin.out"}, .returns = Returns::kSecond},

      {.name = "var", .fold = Fold::kMoments, .typing = kAveraged, .arguments = kSpread,
       .swaps = {"var.correction", "var.correction_out"},
       .divisor = Divisor::kFreedom, .of_nothing = kNan},
      {.name = "std", .fold = Fold::kMoments, .typing = kAveraged, .arguments = kSpread,
       .swaps = {"std.correction", "std.correction_out"},
       .divisor = Divisor::kFreedom, .root = true, .of_nothing = kNan},
      {.name = "var_mean", .fold = Fold::kMoments, .typing = kAveraged, .arguments = kSpread,
       .swaps = {"var_mean.correction"}, .returns = Returns::kBoth,
       .divisor = Divisor::kFreedom, .of_nothing = kNan},
      {.name = "std_mean", .fold = Fold::kMoments, .typing = kAveraged, .arguments = kSpread,
       .swaps = {"std_mean.correction"}, .returns = Returns::kBoth,
       .divisor = Divisor::kFreedom, .root = true, .of_nothing = kNan},
  };
  // clang-format on
  return table;
}

}  // namespace lanefold::ops
