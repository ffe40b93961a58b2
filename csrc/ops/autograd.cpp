#include "ops/autograd.h"

#include <ATen/ops/real.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/derivatives.h"

namespace lanefold::ops {
namespace {

using at::Tensor;
using torch::autograd::Node;
using torch::autograd::variable_list;

bool is_differentiable(const Tensor& x) { return x.is_floating_point() || x.is_complex(); }
bool has_tangent(const Tensor& x) { return x.defined() && x._fw_grad(0).defined(); }
Tensor or_undefined(const Tensor* x) { return x != nullptr ? *x : Tensor(); }

// What a gradient must be brought to.
struct Form {
  c10::SymDimVector sizes;
  bool is_complex = false;
};

// Autograd would sum over the broadcast dims too, but in an order that follows the thread count.
Tensor conformed(Tensor gradient, const Form& form) {
  if (!gradient.defined()) return gradient;
  if (gradient.is_complex() && !form.is_complex) gradient = at::real(gradient);
  const int64_t added = gradient.dim() - std::ssize(form.sizes);
  at::DimVector dims;
  for (int64_t dim = 0; dim < gradient.dim(); ++dim) {
    const bool single = dim < added || form.sizes[dim - added].maybe_as_int() == 1;
    if (single && gradient.sym_size(dim).maybe_as_int() != 1) dims.push_back(dim);
  }
  if (dims.empty()) return gradient;
  return call_op("sum", "", {widened(gradient), at::IntArrayRef(dims), true}, {})[0].reshape_symint(
      form.sizes);
}

class FoldNode final : public Node {
 public:
  FoldNode(std::string name, Linearisation call) : name_(std::move(name)), call_(std::move(call)) {}

  std::string name() const override { return name_; }

  // Results must have their tangents by now, as those are saved with them.
  void save(const Point& point) {
    const bool linear = call_.is_linear();
    for (const Tensor& x : {point.values.input, point.values.gain, point.values.initial}) {
      forms_.push_back(x.defined() ? Form{c10::SymDimVector(x.sym_sizes()), x.is_complex()}
                                   : Form{});
      saved_.emplace_back(linear ? Tensor() : x, /*is_output=*/false);
    }
    for (const Tensor& x : {point.flags, point.offsets, point.exponents})
      saved_.emplace_back(x, /*is_output=*/false);
    if (linear) return;
    for (const Tensor& result : point.results)
      saved_.emplace_back(result, is_differentiable(result));
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& tensor : saved_) tensor.reset_data();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::none_of(gradients, &Tensor::defined)) return variable_list(3);
    variable_list saved;
    for (const auto& tensor : saved_) saved.push_back(tensor.unpack(getptr()));
    const Point point{{saved[0], saved[1], saved[2]},
                      saved[3],
                      saved[4],
                      saved[5],
                      at::TensorList(saved).slice(6)};
    const Wanted wanted{task_should_compute_output(0), task_should_compute_output(1),
                        task_should_compute_output(2)};
    const Variables found = (call_.op.is_scan() ? scan_gradients : reduction_gradients)(
        call_, point, gradients, wanted);
    return {conformed(found.input, forms_[0]), conformed(found.gain, forms_[1]),
            conformed(found.initial, forms_[2])};
  }

 private:
  std::string name_;
  Linearisation call_;
  std::vector<torch::autograd::SavedVariable> saved_;
  c10::SmallVector<Form, 3> forms_;
};

// Nodes were held by std::shared_ptr before they were by c10::intrusive_ptr.
template <class Pointer = decltype(torch::autograd::Edge::function), class N = FoldNode>
Pointer make_node(std::string name, const Linearisation& call) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>) {
    return std::shared_ptr<N>(new N(std::move(name), call), [](N* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<N>(std::move(name), call);
  }
}

// All tangents are worked out before any is set, or they would be differentiated in their turn.
void set_tangents(const Linearisation& call, Point point, const variable_list& results) {
  const auto split = [](Tensor& x) {
    if (!has_tangent(x)) return Tensor();
    return std::exchange(x, x._fw_primal(0))._fw_grad(0);
  };
  const Variables tangents{split(point.values.input), split(point.values.gain),
                           split(point.values.initial)};
  const Tensors changes =
      (call.op.is_scan() ? scan_tangents : reduction_tangents)(call, point, tangents);
  const Tensor* change = changes.begin();
  for (const Tensor& result : results) {
    if (!is_differentiable(result)) continue;
    const Tensor tangent =
        change->is_complex() && !result.is_complex() ? at::real(*change) : *change;
    result._set_fw_grad(tangent.to(result.scalar_type()), 0, /*is_inplace_op=*/false);
    ++change;
  }
}

class FoldAutograd final : public c10::OperatorKernel {
 public:
  FoldAutograd(const Operator& op, const c10::FunctionSchema& schema)
      : op_(op), signature_(schema) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const auto run_below = [&] {
      const at::AutoDispatchBelowADInplaceOrView guard;
      handle.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    };
    const auto is_active = [](const c10::IValue& value) {
      return value.isTensor() && (torch::autograd::compute_requires_grad(value.toTensor()) ||
                                  has_tangent(value.toTensor()));
    };
    if (std::ranges::none_of(torch::jit::last(*stack, signature_.count), is_active))
      return run_below();

    const Request request = signature_.read(*stack);
    const Linearisation call(op_, request);
    const variable_list variables{request.input, or_undefined(request.gain),
                                  or_undefined(request.initial)};
    Point point{{variables[0], variables[1], variables[2]},
                or_undefined(request.flags),
                or_undefined(request.offsets),
                or_undefined(request.weight),
                {}};
    run_below();
    variable_list results;
    for (const c10::IValue& result : torch::jit::last(*stack, handle.schema().returns().size())) {
      results.push_back(result.toTensor());
    }
    if (!is_differentiable(results[0])) return;
    point.results = results;

    decltype(make_node("", call)) node;
    if (torch::autograd::compute_requires_grad(variables)) {
      node = make_node(handle.schema().name() + "Backward", call);
      node->set_next_edges(torch::autograd::collect_next_edges(variables));
      for (const Tensor& result : results) {
        if (is_differentiable(result)) torch::autograd::set_history(result, node);
      }
    }
    if (std::ranges::any_of(variables, has_tangent)) set_tangents(call, point, results);
    if (node) static_cast<FoldNode&>(*node).save(point);
  }

 private:
  const Operator& op_;
  Signature signature_;
};

}  // namespace

torch::CppFunction autograd_kernel(const Operator& op, const c10::FunctionSchema& schema) {
  if (op.fold == plan::Fold::kAdjoint || op.fold == plan::Fold::kUnboundedAdjoint ||
      (op.fold == plan::Fold::kProd && op.variant))
    return torch::autograd::autogradNotImplementedFallback();
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<FoldAutograd>(op, schema));
}

}  // namespace lanefold::ops
