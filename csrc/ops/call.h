// A request that has passed torch's rules, with the shape and types of its results.
#pragma once

#include <bitset>

#include "ops/operators.h"
#include "ops/request.h"

namespace lanefold::ops {

std::optional<plan::Dtype> find_dtype(at::ScalarType type);

// For a type that `Call` has checked.
// NOLINTNEXTLINE(bugprone-unchecked-optional-access)
inline plan::Dtype dtype_of(at::ScalarType type) { return *find_dtype(type); }

at::ScalarType scalar_type_of(plan::Dtype dtype);

// The first of the request's dtypes for which there are no kernels.
std::optional<at::ScalarType> unsupported_dtype(const Operator& op, const Request& request);

// The fold that the request comes to.
plan::Fold fold_for(const Operator& op, const Request& request);

// The dims that the request folds, with a 0-d input as one element. Throws if a dim is out of range
// or repeated.
std::bitset<64> folded_dims(const Operator& op, const Request& request);

// `dtype=`, or else the dtype of `out=` where that counts as it.
std::optional<at::ScalarType> requested_dtype(const Operator& op, const Request& request);

// Throws unless `out` is on the input's device.
void check_out_device(const Operator& op, const at::Tensor& out, const at::Tensor& input);

struct Call {
  // Throws the type of error that stock torch does, and changes nothing.
  Call(const Operator& op, const Request& request);

  bool is_scan() const { return op.is_scan(); }
  const char* flags_name() const { return is_scan() ? "reset" : "where"; }
  // The type that a fold is carried in. The CPU widens float32 in a scan.
  at::ScalarType accumulator(bool widens) const;
  // The dtypes of the states that follow the results.
  c10::SmallVector<at::ScalarType, 2> state_dtypes(bool widens) const;

  // The shape of a reduction's results, and of a scan's initial and final values. `segments`
  // counts only with offsets.
  template <class Size>
  c10::SmallVector<Size, at::kDimVectorStaticSize> end_shape(c10::ArrayRef<Size> sizes,
                                                             const Size& segments) const {
    c10::SmallVector<Size, at::kDimVectorStaticSize> ends;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (has_end_dim(dim))
        ends.push_back(!folded[dim] ? sizes[dim] : request.offsets != nullptr ? segments : 1);
    }
    return ends;
  }
  bool has_end_dim(size_t dim) const {
    return !folded[dim] || request.keepdim ||
           (request.offsets != nullptr && std::cmp_equal(dim, axis));
  }

  template <class Size>
  c10::SmallVector<Size, at::kDimVectorStaticSize> result_shape(c10::ArrayRef<Size> sizes,
                                                                const Size& segments) const {
    if (!is_scan()) return end_shape(sizes, segments);
    c10::SmallVector<Size, at::kDimVectorStaticSize> result(sizes);
    if (request.options.include_initial) result[axis] += 1;
    return result;
  }

  const Operator& op;
  const Request& request;
  plan::Fold fold;
  std::bitset<64> folded;
  int64_t axis = 0;  // the folded dim, if there is just one
  int64_t length = 1;
  int64_t segments = 0;
  at::DimVector shape;
  at::ScalarType element;                      // what the input is cast to
  c10::SmallVector<at::ScalarType, 2> dtypes;  // of each result, without the state

 private:
  void resolve_dims();
  void resolve_dtypes();
  void check_not_empty() const;
  void check_outs() const;
  void check_options() const;
};

}  // namespace lanefold::ops
