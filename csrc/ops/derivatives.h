// The derivatives of torch.ops.lanefold. They are written with differentiable operators and with
// symbolic sizes, so they can be differentiated, batched and traced in their turn.
#pragma once

#include "ops/operators.h"
#include "ops/request.h"

namespace lanefold::ops {

// A call, as its derivatives need it.
struct Linearisation {
  Linearisation(const Operator& op, const Request& request);

  // Sums need neither their input nor their results, and so must not keep them.
  bool is_linear() const;

  // The input's gradient from those of the results, any of which may be undefined.
  at::Tensor backward(const at::Tensor& input, at::TensorList results,
                      at::TensorList gradients) const;
  at::Tensor tangent(const at::Tensor& input, at::TensorList results, size_t result,
                     const at::Tensor& direction) const;

  const Operator& op;
  plan::Fold fold;
  c10::SymDimVector sizes;  // with a 0-d input as one element
  at::DimVector dims;       // rising
  bool scalar;
  bool keepdim;
  double correction;
  double order;
  at::ScalarType input_dtype;
  std::optional<at::ScalarType> cast;
};

// h[t] = gain[t] h[t - 1] + bias[t] along `dim`, from zero; and the same from the other end, where
// the gain between two positions is that of the later one.
at::Tensor recurrence(const at::Tensor& gain, const at::Tensor& bias, int64_t dim);
at::Tensor reverse_recurrence(const at::Tensor& gain, const at::Tensor& bias, int64_t dim);

// x moved one place along `dim`, with `first` in the place that opens.
at::Tensor delayed(const at::Tensor& x, int64_t dim, double first);

}  // namespace lanefold::ops
