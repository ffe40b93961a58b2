#include "ops/autograd.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/derivative_operator.h"
#include "ops/invocation.h"
#include "ops/nodes.h"

namespace lanefold::ops {
namespace {

Tensor or_undefined(const Tensor* x) { return x != nullptr ? *x : Tensor(); }

class FoldNode final : public SavingNode {
 public:
  FoldNode(std::string name, Linearisation call) : name_(std::move(name)), call_(std::move(call)) {}

  std::string name() const override { return name_; }

  // Results must have their tangents by now, as those are saved with them.
  void save(const Point& point) {
    const bool linear = call_.is_linear();
    for (const Tensor& x : {point.values.input, point.values.gain, point.values.initial}) {
      forms_.emplace_back(x);
      saved_.emplace_back(linear ? Tensor() : x, /*is_output=*/false);
    }
    for (const Tensor& x : {point.flags, point.offsets, point.exponents})
      saved_.emplace_back(x, /*is_output=*/false);
    if (linear) return;
    for (const Tensor& result : point.results)
      saved_.emplace_back(result, is_differentiable(result));
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const std::scoped_lock lock(mutex_);
    // The other shards of a scan wait for this one to join their exchange.
    if (call_.is_shard && call_.op.is_scan() && !gradients[0].defined())
      gradients[0] = input_metadata(0).zeros_like();
    if (std::ranges::none_of(gradients, &Tensor::defined)) return variable_list(3);
    TORCH_CHECK_NOT_IMPLEMENTED(!call_.is_shard || !at::GradMode::is_enabled(),
                                "a fold along a sharded dim does not take create_graph=True");
    variable_list saved = unpack();
    const bool by_operator = !call_.is_shard && needs_operator(call_, saved, gradients);
    if (by_operator && call_.is_linear()) stand_in(saved, gradients[0]);
    const Point point{{saved[0], saved[1], saved[2]},
                      saved[3],
                      saved[4],
                      saved[5],
                      at::TensorList(saved).slice(6)};
    const Wanted wanted{task_should_compute_output(0), task_should_compute_output(1),
                        task_should_compute_output(2)};
    const Variables found =
        (by_operator ? gradients_by_operator : find_gradients)(call_, point, gradients, wanted);
    return {conformed(found.input, forms_[0]), conformed(found.gain, forms_[1]),
            conformed(found.initial, forms_[2])};
  }

 private:
  // A sum has kept no variable or result, and the operator takes its shapes from those.
  void stand_in(variable_list& saved, const Tensor& gradient) const {
    const auto zeros = [&](const Form& form) {
      if (form.dtype == at::ScalarType::Undefined) return Tensor();
      return at::zeros({}, gradient.options().dtype(form.dtype)).expand_symint(form.sizes);
    };
    std::ranges::transform(forms_, saved.begin(), zeros);
    saved.push_back(zeros(Form(gradient)));
  }

  std::string name_;
  Linearisation call_;
  c10::SmallVector<Form, 3> forms_;
};

// All tangents are worked out before any is set, or they would be differentiated in their turn.
void set_tangents(const Linearisation& call, Point point, const variable_list& results) {
  TORCH_CHECK_NOT_IMPLEMENTED(!call.is_shard, "a fold along a sharded dim has no jvp");
  const Variables steps{take_tangent(point.values.input), take_tangent(point.values.gain),
                        take_tangent(point.values.initial)};
  const Tensors changes =
      (call.has_any_slopes() ? tangents_by_operator : find_tangents)(call, point, steps);
  const Tensor* change = changes.begin();
  for (const Tensor& result : results) {
    if (!is_differentiable(result)) continue;
    const Tensor tangent =
        change->is_complex() && !result.is_complex() ? at::real(*change) : *change;
    result._set_fw_grad(tangent.to(result.scalar_type()), 0, /*is_inplace_op=*/false);
    ++change;
  }
}

void differentiating_kernel(const Invocation& invoked) {
  const auto& [op, signature, handle, keys, stack] = invoked;
  const auto is_active = [](const c10::IValue& value) {
    return value.isTensor() && (torch::autograd::compute_requires_grad(value.toTensor()) ||
                                has_tangent(value.toTensor()));
  };
  if (std::ranges::none_of(invoked.arguments(), is_active)) return redispatch(handle, keys, stack);

  const Request request = signature.read(stack);
  const Linearisation call(op, request);
  const variable_list variables{request.input, or_undefined(request.gain),
                                or_undefined(request.initial)};
  Point point{{variables[0], variables[1], variables[2]},
              or_undefined(request.flags),
              or_undefined(request.offsets),
              or_undefined(request.third),
              {}};
  redispatch(handle, keys, stack);
  variable_list results;
  for (const c10::IValue& result : torch::jit::last(stack, handle.schema().returns().size())) {
    results.push_back(result.toTensor());
  }
  if (!is_differentiable(results[0])) return;
  point.results = results;

  NodePointer node;
  if (torch::autograd::compute_requires_grad(variables)) {
    node = make_node<FoldNode>(variables, handle.schema().name() + "Backward", call);
    for (const Tensor& result : results) {
      if (is_differentiable(result)) torch::autograd::set_history(result, node);
    }
  }
  if (std::ranges::any_of(variables, has_tangent)) set_tangents(call, point, results);
  if (node) static_cast<FoldNode&>(*node).save(point);
}

}  // namespace

torch::CppFunction autograd_kernel(const Operator& op, const c10::FunctionSchema& schema) {
  if (!op.differentiable) return torch::autograd::autogradNotImplementedFallback();
  return boxed(op, schema, differentiating_kernel);
}

}  // namespace lanefold::ops
