// The operators: what each folds, its rules, and its overloads here and in ATen.
#pragma once

#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/types.h"

namespace lanefold::ops {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Where the type of the elements, and so of the result, comes from.
enum class Typing : u8 {
  kPromoted,  // `dtype=`, else `out=`, else the input's with integers as int64
  kAveraged,  // `dtype=`, else `out=`, else the input's; it must be floating
  kInputs,    // the input's; as for an extreme, there must be an element or an option
  kFloating,  // the input's, which must be floating
  kFloated,   // the input's, with integers as torch's default dtype
  kNormed,    // `dtype=`, which must not be narrower, else the input's; it must be floating
  kGated,     // the input's, which must be floating, promoted with the gain's
  kTruth,     // bool, stored as uint8 if the input or `out=` is
  kCounted,   // bool, with the result as int64
  kOwn,       // the fields of a user's monoid
};

// Which of its monoid's results an operator returns.
enum class Returns : u8 { kFirst, kSecond, kBoth };

enum class Normaliser : u8 { kNone, kCount, kFreedom };

struct Operator {
  const char* name;
  plan::Fold fold;
  Typing typing;
  const char* arguments;           // in the schema of torch.ops.lanefold, without the options
  std::vector<const char*> swaps;  // the ATen overloads that have kernels of their own

  const char* overload = "";
  Returns returns = Returns::kFirst;
  Normaliser normaliser = Normaliser::kNone;
  bool variant = false;  // see `Finish`
  // The results of an empty fold. An infinity stands for that end of an integer dtype's range.
  double of_nothing = 0;
  std::optional<double> second_of_nothing{};  // if it differs, and is no position
  bool takes_complex = false;
  bool takes_initial = false;  // every scan does
  // The names of two results, as fields of a named tuple and as the arguments for `out=`.
  std::vector<const char*> result_names{};
  // If the schema has no `dim`, the operator that gives the same results over chosen dims.
  const char* over_dims = nullptr;
  bool differentiable = true;  // if false, a backward pass through it raises

  std::string key() const { return *overload != 0 ? std::string(name) + "." + overload : name; }
  bool is_public() const { return name[0] != '_'; }
  bool is_scan() const { return plan::job_of(fold) == plan::Job::kScan; }
  // Whether the last result, the state aside, holds positions.
  bool returns_positions() const;
  // Whether its results are integers or truth values for any input, and so have no derivative.
  bool is_discrete() const {
    return returns == Returns::kSecond || typing == Typing::kTruth || typing == Typing::kCounted;
  }
  // Whether the dtype of `out=` counts as `dtype=` where that is not given.
  bool out_sets_dtype() const { return typing == Typing::kPromoted || typing == Typing::kAveraged; }
};

std::span<const Operator> operators();

}  // namespace lanefold::ops
