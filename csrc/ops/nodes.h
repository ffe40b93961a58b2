// What the autograd kernels share.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/derivatives.h"

namespace lanefold::ops {

using torch::autograd::Node;
using torch::autograd::variable_list;

inline bool is_differentiable(const Tensor& x) { return x.is_floating_point() || x.is_complex(); }
inline bool has_tangent(const Tensor& x) { return x.defined() && x._fw_grad(0).defined(); }

// Leaves x with no tangent, and returns the one that it had, if any.
inline Tensor take_tangent(Tensor& x) {
  return has_tangent(x) ? std::exchange(x, x._fw_primal(0))._fw_grad(0) : Tensor();
}

// Runs the call that is on the stack with the kernels that come after autograd's.
inline void redispatch(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  handle.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
}

// What a derivative must be brought to.
struct Form {
  explicit Form(const Tensor& x)
      : sizes(x.defined() ? x.sym_sizes() : c10::SymIntArrayRef()),
        dtype(x.defined() ? x.scalar_type() : at::ScalarType::Undefined) {}

  c10::SymDimVector sizes;
  at::ScalarType dtype;
};

// Autograd would sum over the broadcast dims too, but in an order that follows the thread count.
inline Tensor conformed(Tensor x, const Form& form) {
  if (!x.defined()) return x;
  if (x.is_complex() && !at::isComplexType(form.dtype)) x = at::real(x);
  const int64_t added = x.dim() - std::ssize(form.sizes);
  at::DimVector dims;
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    const bool single = dim < added || form.sizes[dim - added].maybe_as_int() == 1;
    if (single && x.sym_size(dim).maybe_as_int() != 1) dims.push_back(dim);
  }
  if (!dims.empty()) x = call_op("sum", "", {widened(x), at::IntArrayRef(dims), true}, {})[0];
  return added == 0 ? x : x.reshape_symint(form.sizes);
}

// A node that keeps tensors for its backward pass.
class SavingNode : public Node {
 public:
  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& tensor : saved_) tensor.reset_data();
  }

 protected:
  variable_list unpack() {
    variable_list tensors;
    tensors.reserve(saved_.size());
    for (const auto& tensor : saved_) tensors.push_back(tensor.unpack(getptr()));
    return tensors;
  }

  std::vector<torch::autograd::SavedVariable> saved_;
};

// Nodes were held by std::shared_ptr before they were by c10::intrusive_ptr.
using NodePointer = decltype(torch::autograd::Edge::function);

template <class N, class Pointer = NodePointer>
Pointer make_node(const variable_list& inputs, const auto&... arguments) {
  Pointer node;
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>) {
    node = std::shared_ptr<N>(new N(arguments...), [](N* node) { deleteNode(node); });
  } else {
    node = c10::make_intrusive<N>(arguments...);
  }
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  return node;
}

}  // namespace lanefold::ops
