#include "ops/autograd.h"

#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/derivatives.h"

namespace lanefold::ops {
namespace {

using at::Tensor;
using torch::autograd::Node;
using torch::autograd::variable_list;

// From the saved tensors, which are the inputs and then the results, and the results' gradients.
using Backward = std::function<variable_list(const variable_list&, const variable_list&)>;

bool is_differentiable(const Tensor& x) { return x.is_floating_point() || x.is_complex(); }

class FoldNode final : public Node {
 public:
  FoldNode(std::string name, Backward backward)
      : name_(std::move(name)), backward_(std::move(backward)) {}

  std::string name() const override { return name_; }

  // Results must have their tangents by now, as those are saved with them.
  void save(const variable_list& inputs, const variable_list& results) {
    for (const Tensor& input : inputs) saved_.emplace_back(input, /*is_output=*/false);
    for (const Tensor& result : results) saved_.emplace_back(result, is_differentiable(result));
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& tensor : saved_) tensor.reset_data();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const std::scoped_lock lock(mutex_);
    variable_list tensors;
    for (const auto& tensor : saved_) tensors.push_back(tensor.unpack(getptr()));
    return backward_(tensors, gradients);
  }

 private:
  std::string name_;
  Backward backward_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

// Nodes were held by std::shared_ptr before they were by c10::intrusive_ptr.
template <class Pointer = decltype(torch::autograd::Edge::function), class N = FoldNode>
Pointer make_node(std::string name, Backward backward) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>) {
    return std::shared_ptr<N>(new N(std::move(name), std::move(backward)),
                              [](N* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<N>(std::move(name), std::move(backward));
  }
}

// Replaces the arguments with the results, and returns those.
variable_list run_below(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  handle.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  variable_list results;
  for (const c10::IValue& result : torch::jit::last(*stack, handle.schema().returns().size())) {
    results.push_back(result.toTensor());
  }
  return results;
}

// Gives the results a history if the inputs need one, and returns its node.
FoldNode* record(const c10::OperatorHandle& handle, const variable_list& inputs,
                 const variable_list& results, Backward backward) {
  if (!torch::autograd::compute_requires_grad(inputs) || !is_differentiable(results[0]))
    return nullptr;
  const auto node = make_node(handle.schema().name() + "Backward", std::move(backward));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  for (const Tensor& result : results) {
    if (is_differentiable(result)) torch::autograd::set_history(result, node);
  }
  return static_cast<FoldNode*>(node.get());
}

bool has_tangent(const Tensor& x) { return x._fw_grad(0).defined(); }

class FoldAutograd final : public c10::OperatorKernel {
 public:
  FoldAutograd(const Operator& op, const c10::FunctionSchema& schema)
      : op_(op), signature_(schema) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const Tensor input = torch::jit::peek(*stack, 0, signature_.count).toTensor();
    if (!torch::autograd::compute_requires_grad(input) && !has_tangent(input)) {
      const at::AutoDispatchBelowADInplaceOrView guard;
      return handle.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    const Linearisation call(op_, signature_.read(*stack));
    const variable_list results = run_below(handle, keys, stack);
    FoldNode* node = record(
        handle, {input}, results,
        [call](const variable_list& saved, const variable_list& gradients) {
          if (saved.empty()) return variable_list{call.backward({}, {}, gradients)};
          return variable_list{call.backward(saved[0], at::TensorList(saved).slice(1), gradients)};
        });

    // All tangents are worked out before any is set, or they would be differentiated in their turn.
    variable_list tangents;
    for (size_t k = 0; has_tangent(input) && k < results.size() && is_differentiable(results[k]);
         ++k) {
      tangents.push_back(call.tangent(input._fw_primal(0), results, k, input._fw_grad(0)));
    }
    for (size_t k = 0; k < tangents.size(); ++k)
      results[k]._set_fw_grad(tangents[k], 0, /*is_inplace_op=*/false);
    if (node != nullptr && !call.is_linear()) node->save({input}, results);
  }

 private:
  const Operator& op_;
  Signature signature_;
};

void recurrence_autograd(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  const Tensor gain = torch::jit::peek(*stack, 0, 3).toTensor();
  const Tensor bias = torch::jit::peek(*stack, 1, 3).toTensor();
  const int64_t dim = stack->back().toInt();
  const Tensor h = run_below(handle, keys, stack)[0];
  FoldNode* node = record(handle, {gain, bias}, {h},
                          [dim](const variable_list& saved, const variable_list& gradients) {
                            if (!gradients[0].defined()) return variable_list(2);
                            const Tensor of_bias = reverse_recurrence(saved[0], gradients[0], dim);
                            return variable_list{of_bias * delayed(saved[2], dim, 0), of_bias};
                          });

  if (has_tangent(gain) || has_tangent(bias)) {
    Tensor push = has_tangent(bias) ? bias._fw_grad(0) : at::zeros_like(h);
    if (has_tangent(gain)) push = push + gain._fw_grad(0) * delayed(h, dim, 0);
    h._set_fw_grad(recurrence(has_tangent(gain) ? gain._fw_primal(0) : gain, push, dim), 0,
                   /*is_inplace_op=*/false);
  }
  if (node != nullptr) node->save({gain, bias}, {h});
}

}  // namespace

torch::CppFunction autograd_kernel(const Operator& op, const c10::FunctionSchema& schema) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<FoldAutograd>(op, schema));
}

torch::CppFunction recurrence_autograd_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<recurrence_autograd>();
}

}  // namespace lanefold::ops
