#include "ops/operators.h"

#include "plan/problem.h"

namespace lanefold::ops {
namespace {

using plan::Fold;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

constexpr const char* kPlain = "Tensor self";
constexpr const char* kNamedDims = "Tensor self, *, int[1]? dim=None, bool keepdim=False";
constexpr const char* kNorm =
    "Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None";
constexpr const char* kScan = "Tensor self, int? dim=None";
constexpr const char* kTypedScan = "Tensor self, int? dim=None, *, ScalarType? dtype=None";
constexpr const char* kValuesScan = "Tensor self, int? dim=None, *, bool indices";
constexpr const char* kGatedScan = "Tensor a, Tensor b, int? dim=None";
constexpr const char* kAdjointScan = "Tensor a, Tensor b, Tensor weight, int dim";
constexpr const char* kScaledScan = "Tensor a, Tensor b, int dim, Tensor? weight=None";
constexpr const char* kDims = "Tensor self, int[1]? dim=None, bool keepdim=False";
constexpr const char* kGivenDims = "Tensor self, int[1] dim, bool keepdim=False";
constexpr const char* kTypedDims =
    "Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None";
constexpr const char* kSpread =
    "Tensor self, int[1]? dim=None, bool? unbiased=None, bool keepdim=False, *, "
    "Scalar? correction=None";

}  // namespace

bool Operator::returns_positions() const {
  return returns != Returns::kFirst &&
         (plan::describe(fold, plan::Dtype::kFloat).traits & kIndexed) != 0;
}

std::span<const Operator> operators() {
  using enum Typing;
  // clang-format off
  static const std::vector<Operator>& table = *new std::vector<Operator>{
      {.name = "cumsum", .fold = Fold::kCumsum, .typing = kPromoted, .arguments = kTypedScan,
       .swaps = {"cumsum", "cumsum.out", "cumsum_"}, .takes_complex = true},
      {.name = "cumprod", .fold = Fold::kCumprod, .typing = kPromoted, .arguments = kTypedScan,
       .swaps = {"cumprod", "cumprod.out", "cumprod_"}, .of_nothing = 1, .takes_complex = true},
      {.name = "cummax", .fold = Fold::kCummax, .typing = kInputs, .arguments = kScan,
       .swaps = {"cummax", "cummax.out"}, .returns = Returns::kBoth, .of_nothing = -kInfinity,
       .result_names = {"values", "indices"}},
      {.name = "cummin", .fold = Fold::kCummin, .typing = kInputs, .arguments = kScan,
       .swaps = {"cummin", "cummin.out"}, .returns = Returns::kBoth, .of_nothing = kInfinity,
       .result_names = {"values", "indices"}},
      {.name = "logcumsumexp", .fold = Fold::kLogcumsumexp, .typing = kFloating, .arguments = kScan,
       .swaps = {"logcumsumexp", "logcumsumexp.out"}, .of_nothing = -kInfinity},
      {.name = "cummax", .fold = Fold::kRunningMax, .typing = kInputs, .arguments = kValuesScan,
       .swaps = {}, .overload = "values", .of_nothing = -kInfinity},
      {.name = "cummin", .fold = Fold::kRunningMin, .typing = kInputs, .arguments = kValuesScan,
       .swaps = {}, .overload = "values", .of_nothing = kInfinity},

      {.name = "linear_recurrence", .fold = Fold::kRecurrence, .typing = kGated,
       .arguments = kGatedScan, .swaps = {}, .takes_complex = true},
      // From the gradient of a recurrence's result to that of b and, given the result, that of a.
      {.name = "_adjoint", .fold = Fold::kAdjoint, .typing = kGated, .arguments = kGatedScan,
       .swaps = {}, .takes_complex = true, .differentiable = false},
      {.name = "_adjoint", .fold = Fold::kAdjoint, .typing = kGated, .arguments = kAdjointScan,
       .swaps = {}, .overload = "weighted", .returns = Returns::kBoth, .takes_complex = true,
       .differentiable = false},
      // The same two with exponents apart. See monoids/unbounded.h.
      {.name = "_unbounded_recurrence", .fold = Fold::kUnboundedRecurrence, .typing = kGated,
       .arguments = kScaledScan, .swaps = {}, .returns = Returns::kBoth, .takes_complex = true},
      {.name = "_unbounded_adjoint", .fold = Fold::kUnboundedAdjoint, .typing = kGated,
       .arguments = kScaledScan, .swaps = {}, .returns = Returns::kBoth, .takes_complex = true,
       .differentiable = false},

      {.name = "sum", .fold = Fold::kTotal, .typing = kPromoted, .arguments = kTypedDims,
       .swaps = {"sum.dim_IntList", "sum.IntList_out"}, .takes_complex = true,
       .takes_initial = true},
      {.name = "mean", .fold = Fold::kTotal, .typing = kAveraged, .arguments = kTypedDims,
       .swaps = {"mean.dim", "mean.out"}, .normaliser = Normaliser::kCount, .of_nothing = kNan,
       .takes_complex = true},
      {.name = "prod", .fold = Fold::kProd, .typing = kPromoted, .arguments = kTypedDims,
       .swaps = {"prod", "prod.dim_int", "prod.int_out"}, .of_nothing = 1, .takes_complex = true,
       .takes_initial = true},

      {.name = "nansum", .fold = Fold::kNansum, .typing = kPromoted, .arguments = kTypedDims,
       .swaps = {"nansum", "nansum.out"}, .takes_initial = true},
      {.name = "count_nonzero", .fold = Fold::kTotal, .typing = kCounted, .arguments = kDims,
       .swaps = {"count_nonzero.dim_IntList"}, .takes_complex = true},
      {.name = "logsumexp", .fold = Fold::kLogsumexp, .typing = kFloated, .arguments = kDims,
       .swaps = {"logsumexp", "logsumexp.out"}, .of_nothing = -kInfinity, .takes_initial = true},
      // `Call` chooses the fold by `ord`.
      {.name = "vector_norm", .fold = Fold::kNorm2, .typing = kNormed, .arguments = kNorm,
       .swaps = {"linalg_vector_norm", "linalg_vector_norm.out"}, .takes_complex = true},

      {.name = "any", .fold = Fold::kMax, .typing = kTruth, .arguments = kDims,
       .swaps = {"any", "any.dim", "any.dims", "any.all_out", "any.out", "any.dims_out"},
       .takes_complex = true},
      {.name = "all", .fold = Fold::kMin, .typing = kTruth, .arguments = kDims,
       .swaps = {"all", "all.dim", "all.dims", "all.all_out", "all.out", "all.dims_out"},
       .of_nothing = 1, .takes_complex = true},
      {.name = "aminmax", .fold = Fold::kMinMax, .typing = kInputs, .arguments = kNamedDims,
       .swaps = {"aminmax", "aminmax.out"}, .returns = Returns::kBoth, .of_nothing = kInfinity,
       .second_of_nothing = -kInfinity, .takes_initial = true, .result_names = {"min", "max"}},
      {.name = "amax", .fold = Fold::kMax, .typing = kInputs, .arguments = kDims,
       .swaps = {"amax", "amax.out"}, .of_nothing = -kInfinity, .takes_initial = true},
      {.name = "amin", .fold = Fold::kMin, .typing = kInputs, .arguments = kDims,
       .swaps = {"amin", "amin.out"}, .of_nothing = kInfinity, .takes_initial = true},
      {.name = "max", .fold = Fold::kMax, .typing = kInputs, .arguments = kPlain,
       .swaps = {"max", "max.unary_out"}, .of_nothing = -kInfinity, .takes_initial = true,
       .over_dims = "amax"},
      {.name = "min", .fold = Fold::kMin, .typing = kInputs, .arguments = kPlain,
       .swaps = {"min", "min.unary_out"}, .of_nothing = kInfinity, .takes_initial = true,
       .over_dims = "amin"},
      {.name = "max", .fold = Fold::kArgmax, .typing = kInputs, .arguments = kGivenDims,
       .swaps = {"max.dim", "max.dim_max"}, .overload = "dim", .returns = Returns::kBoth,
       .of_nothing = -kInfinity, .takes_initial = true, .result_names = {"values", "indices"}},
      {.name = "min", .fold = Fold::kArgmin, .typing = kInputs, .arguments = kGivenDims,
       .swaps = {"min.dim", "min.dim_min"}, .overload = "dim", .returns = Returns::kBoth,
       .of_nothing = kInfinity, .takes_initial = true, .result_names = {"values", "indices"}},
      {.name = "argmax", .fold = Fold::kArgmax, .typing = kInputs, .arguments = kDims,
       .swaps = {"argmax", "argmax.out"}, .returns = Returns::kSecond, .of_nothing = -kInfinity,
       .takes_initial = true},
      {.name = "argmin", .fold = Fold::kArgmin, .typing = kInputs, .arguments = kDims,
       .swaps = {"argmin", "argmin.out"}, .returns = Returns::kSecond, .of_nothing = kInfinity,
       .takes_initial = true},

      {.name = "var", .fold = Fold::kMoments, .typing = kAveraged, .arguments = kSpread,
       .swaps = {"var.correction", "var.correction_out"}, .normaliser = Normaliser::kFreedom,
       .of_nothing = kNan},
      {.name = "std", .fold = Fold::kMoments, .typing = kAveraged, .arguments = kSpread,
       .swaps = {"std.correction", "std.correction_out"}, .normaliser = Normaliser::kFreedom,
       .variant = true, .of_nothing = kNan},
      {.name = "var_mean", .fold = Fold::kMoments, .typing = kAveraged, .arguments = kSpread,
       .swaps = {"var_mean.correction"}, .returns = Returns::kBoth,
       .normaliser = Normaliser::kFreedom, .of_nothing = kNan},
      {.name = "std_mean", .fold = Fold::kMoments, .typing = kAveraged, .arguments = kSpread,
       .swaps = {"std_mean.correction"}, .returns = Returns::kBoth,
       .normaliser = Normaliser::kFreedom, .variant = true, .of_nothing = kNan},
  };
  // clang-format on
  return table;
}

}  // namespace lanefold::ops
