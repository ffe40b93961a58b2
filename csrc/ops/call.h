// A request that has passed torch's rules, with the shape and types of its results.
#pragma once

#include <bitset>

#include "ops/operators.h"
#include "ops/request.h"

namespace lanefold::ops {

std::optional<plan::Dtype> find_dtype(at::ScalarType type);

// The first of the request's dtypes for which there are no kernels.
std::optional<at::ScalarType> unsupported_dtype(const Operator& op, const Request& request);

// The fold that the request comes to.
plan::Fold fold_for(const Operator& op, const Request& request);

struct Call {
  // Throws the type of error that stock torch does, and changes nothing.
  Call(const Operator& op, const Request& request);

  bool is_scan() const { return plan::job_of(op.fold) == plan::Job::kScan; }

  const Operator& op;
  const Request& request;
  plan::Fold fold;
  std::bitset<64> folded;
  int64_t length = 1;
  at::DimVector shape;
  at::ScalarType element;
  c10::SmallVector<at::ScalarType, 2> dtypes;  // of each result

 private:
  void resolve_dims();
  void resolve_dtypes();
  void check_not_empty() const;
  void check_outs() const;
};

}  // namespace lanefold::ops
