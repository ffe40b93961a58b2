// What the derivatives of all reductions share: the dims, the selection and the ends of a call.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/where.h>

#include "cpu/host.h"
#include "ops/split.h"

namespace lanefold::ops {

using at::Tensor;
using plan::Fold;

// The derivatives of result k, from the slopes that a subclass applies. What belongs to a result is
// held with all the input's dims, as `keepdim` would leave it.
class Reduction {
 public:
  // `gradients` are empty in forward mode.
  Reduction(const Linearisation& call, const Point& point, at::TensorList gradients, size_t k)
      : call_(call), point_(point), k_(k), kept_(point.flags) {
    if (call.is_linear()) return;
    const Tensor& input = point.values.input;
    const auto all_are = [&](auto kind) {
      return !gradients.empty() && kind(gradients) && kind(input) && kind(point.results);
    };
    overwrites_ = !input.is_complex() && all_are(are_plain);
    reads_ = all_are(are_readable);
    const bool is_cast = call.cast || call.op.typing == Typing::kFloated;
    x_ = widened(
        as_input(is_cast ? input.to(call.cast.value_or(point.results[0].scalar_type())) : input));
    if (call.options.ignore_nan) kept_ = kept_.defined() ? (x_ == x_).logical_and(kept_) : x_ == x_;
    // With a mask, even an extreme of no elements has a result.
    if (x_.sym_numel().maybe_as_int() == 0) kept_ = x_ == x_;
    // A harmless value stands in for those that are left out.
    if (kept_.defined()) x_ = at::where(kept_, x_, 1);
    if (point.values.initial.defined()) initial_ = as_initial(point.values.initial);
  }
  virtual ~Reduction() = default;

  Variables gradients(const Tensor& gradient, Wanted wanted) const {
    const bool copies = call_.is_linear() && call_.op.divisor == Divisor::kNone;
    const Tensor g = with_dims(copies ? gradient : widened(gradient));
    Variables result;
    if (wanted.input) {
      result.input = weighted(input_gradient(g), kept_).expand_symint(call_.sizes);
      if (call_.scalar) result.input = result.input.squeeze(0);
    }
    if (wanted.initial)
      result.initial = times_initial_slope(g.conj()).conj().reshape_symint(gradient.sym_sizes());
    return result;
  }

  Tensor tangent(const Variables& tangents) const {
    Tensor change;
    if (const Tensor& step = tangents.input; step.defined()) {
      const at::ScalarType dtype = at::promoteTypes(call_.dtype, call_.cast.value_or(call_.dtype));
      change = input_tangent(as_input(step.to(at::toOpMathType(dtype))));
    }
    if (tangents.initial.defined())
      change = plus(change, times_initial_slope(as_initial(tangents.initial)));
    return change.reshape_symint(point_.results[k_].sym_sizes());
  }

 protected:
  virtual Tensor input_gradient(const Tensor& g) const = 0;
  virtual Tensor input_tangent(const Tensor& step) const = 0;
  virtual Tensor times_initial_slope(const Tensor& change) const = 0;

  bool selects() const { return kept_.defined() || point_.offsets.defined(); }
  Tensor as_input(const Tensor& x) const { return call_.scalar ? x.unsqueeze(0) : x; }
  Tensor y(size_t k) const { return widened(with_dims(point_.results[k])); }

  Tensor as_initial(const Tensor& x) const {
    const Tensor& result = point_.results[0];
    const bool rounds = call_.op.typing == Typing::kInputs;
    return with_dims(widened(x.to(rounds ? result : widened(result))).expand_as(result));
  }

  Tensor with_dims(Tensor y) const {
    if (call_.scalar || call_.keepdim || point_.offsets.defined()) return as_input(y);
    for (const int64_t dim : call_.dims) y = y.unsqueeze(dim);
    return y;
  }

  // From each result to its elements.
  Tensor spread(const Tensor& y) const {
    if (!point_.offsets.defined()) return y;
    const Tensor ends = point_.offsets.slice(0, 1).to(at::kLong).contiguous();
    const Tensor segment =
        at::searchsorted(ends, positions(call_, y.device()).view(-1), false, /*right=*/true);
    return y.index_select(call_.dims[0], segment);
  }
  Split spread(const Split& y) const {
    return y.map([&](const Tensor& part) { return spread(part); });
  }

  Tensors reduce_all(const char* op, const Tensor& x, Keywords keywords) const {
    keywords.insert({{"dim", at::IntArrayRef(call_.dims)},
                     {"keepdim", true},
                     {"where", kept_},
                     {"offsets", point_.offsets}});
    return call_op(op, "", {x}, keywords);
  }
  Tensor reduce(const char* op, const Tensor& x, Keywords keywords = {}) const {
    return reduce_all(op, x, std::move(keywords))[0];
  }

  Tensor count(const Tensor& like) const {
    const at::TensorOptions options =
        like.options().dtype(at::toRealValueType(at::toOpMathType(like.scalar_type())));
    if (selects())
      return reduce("sum", at::ones({}, options.dtype(at::kBool)).expand_symint(call_.sizes))
          .to(options);
    c10::SymInt count = 1;
    for (const int64_t dim : call_.dims) count *= call_.sizes[dim];
    return at::scalar_tensor(count, options);
  }

  // Each new tensor of the input's size costs more in page faults than a pass over it does. Where
  // nothing is traced, there is one, and these three overwrite it.
  Tensor fresh(const Tensor& like) const {
    Tensor x = at::empty_like(as_input(point_.values.input), like.options());
    if (x.is_cpu()) cpu::prefer_huge_pages(x.mutable_data_ptr(), static_cast<int64_t>(x.nbytes()));
    return x;
  }

  Tensor difference(const Tensor& x, const Tensor& y) const {
    if (!overwrites_ || x.scalar_type() != y.scalar_type()) return x - y;
    if (!is_own(x)) own_ = fresh(x);
    return at::sub_out(own_, x, y);
  }

  Tensor product(const Tensor& g, const Tensor& weight) const {
    if (!overwrites_ || !weight.defined() || g.is_complex()) return weighted(g, weight);
    const bool selects = weight.scalar_type() == at::kBool;
    if (!selects && weight.scalar_type() != g.scalar_type()) return weighted(g, weight);
    Tensor result = is_own(weight) ? std::move(own_) : fresh(g);
    return selects ? at::where_out(result, weight, g, g.new_zeros({}))
                   : at::mul_out(result, weight, g);
  }

  const Linearisation& call_;
  const Point& point_;
  size_t k_;
  Tensor kept_;
  Tensor x_;
  Tensor initial_;
  bool overwrites_ = false;
  bool reads_ = false;  // whether values can be looked at

 private:
  bool is_own(const Tensor& x) const { return x.defined() && x.is_same(own_); }

  mutable Tensor own_;
};

}  // namespace lanefold::ops
