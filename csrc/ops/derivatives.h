// The derivatives of torch.ops.lanefold. They are written with differentiable operators and with
// symbolic sizes, so they can be differentiated, batched and traced in their turn. No factor of a
// derivative overflows or underflows on its own; see split.h. On the CPU a backward pass first
// tries plain arithmetic, and keeps that for each line where it is sure to be right. Where slopes
// can leave the range, second derivatives have formulas too; see derivative_operator.h.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/operators.h"
#include "ops/request.h"
#include "ops/shards.h"

namespace lanefold::ops {

template <class T>
struct PerVariable {
  T input;
  T gain;
  T initial;
};
// The value, gradient or tangent of each differentiable argument. Any may be undefined.
using Variables = PerVariable<Tensor>;
using Wanted = PerVariable<bool>;

// The tensors of a call.
struct Point {
  Variables values;
  Tensor flags;
  Tensor offsets;
  Tensor exponents;  // of an unbounded recurrence's input
  at::TensorList results;
};

// The rest of a call, as its derivatives need it.
struct Linearisation {
  Linearisation(const Operator& op, const Request& request);

  // Sums need none of their variables or results, and so must not keep them.
  bool is_linear() const;
  // Whether a slope may leave the range where a derivative does not.
  bool has_any_slopes() const;

  // How many elements a line has.
  c10::SymInt length() const;

  const Operator& op;
  Fold fold;
  c10::SymDimVector sizes;  // with a 0-d input as one element
  at::DimVector dims;       // rising
  bool scalar;
  bool keepdim;
  double correction;
  double order;
  Options options;
  at::ScalarType dtype;  // of the input
  std::optional<at::ScalarType> cast;

  bool is_shard;
  Shards shards;
};

// The formulas. Gradients come from those of the results, any but not all of which may be
// undefined. They may be broadcast and of another dtype, which the caller mends. Tangents are for
// the differentiable results, and come from steps of the variables.
Variables find_gradients(const Linearisation&, const Point&, at::TensorList gradients, Wanted);
Tensors find_tangents(const Linearisation&, const Point&, const Variables& steps);
// How those two change as the variables move `along`, for a call that `has_any_slopes`.
Variables find_gradient_changes(const Linearisation&, const Point&, at::TensorList gradients,
                                Wanted, const Variables& along);
Tensors find_tangent_changes(const Linearisation&, const Point&, const Variables& steps,
                             const Variables& along);

// What the other shards of a reduction must know of this one to find their slopes, given its own
// results. Each tensor has one element for each line.
Tensors summary_of(const Linearisation& call, const Point& point);

// What the formulas share.

using Keywords = std::unordered_map<std::string, c10::IValue>;

// Calls an overload of torch.ops.lanefold. An undefined tensor among the keywords is left out.
Tensors call_op(const std::string& name, const std::string& overload, torch::jit::Stack arguments,
                const Keywords& keywords);

// Throws, for an operator that has been given no case.
Tensor no_derivative(const Linearisation& call);

// Whether nothing will differentiate or batch what is computed from these.
bool are_final(at::TensorList tensors);
// Whether they are also untraced, and so have memory of their own.
bool are_plain(at::TensorList tensors);
// Whether they are also on the host, where their values can be read with no wait.
bool are_readable(at::TensorList tensors);
// Whether the values of x can be read with no wait, even if it has derivatives.
bool has_values(const Tensor& x);

// x, with no derivative. It may be undefined.
Tensor constant(const Tensor& x);
// Whether x `has_values`, and no infinity or NaN among them. It may be false if their sum
// overflows.
bool is_surely_finite(const Tensor& x);
// The results of a linear function whose partial sums are at most a few times `count` changes.
// Those that are not finite are found again from smaller changes, which for the rest could
// underflow.
Tensors despite_overflow(const c10::SymInt& count, at::TensorList changes,
                         c10::function_ref<Tensors(at::TensorList)> linear);

// 16-bit floats are differentiated in float32, and rounded once.
Tensor widened(const Tensor& x);
Tensor conjugate(const Tensor& x);
// x times a factor, which is 1 if undefined. A bool factor is a mask, which stops infinities too.
Tensor masked_product(const Tensor& x, const Tensor& factor);
// An undefined term is 0.
Tensor plus(const Tensor& a, const Tensor& b);
// A slope of zero passes on no NaN: `x` with a 0 for each NaN where one of its factors is 0.
Tensor stopped_by_zeros(const Tensor& x, at::TensorList factors);
// a b, stopped by zeros.
Tensor slope_times(const Tensor& a, const Tensor& b);
// The row-major position of each element within the folded dims, in a shape that broadcasts.
Tensor positions(const Linearisation& call, at::Device device);

}  // namespace lanefold::ops
