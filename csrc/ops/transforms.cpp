#include "ops/transforms.h"

#include <ATen/autocast_mode.h>
#include <ATen/native/Resize.h>
#include <c10/core/GradMode.h>

#include "ops/call.h"
#include "ops/devices.h"

namespace lanefold::ops {
namespace {

using torch::jit::Stack;

// Calls another overload of the same operator, with the arguments that are on the stack.
void call_overload(const Invocation& invoked, const std::string& overload) {
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(invoked.handle.schema().name().c_str(), overload.c_str())
      .callBoxed(invoked.stack);
}

// Lets the rules see tensors that have no data, and sizes that may be symbolic. They then ask of a
// size only whether it is 0, which a symbolic one is taken not to be, and leave the rest until the
// call is run.
void replace_with_small_tensors(Stack& stack, const Signature& signature) {
  for (int index = 0; index < std::ssize(stack); ++index) {
    c10::IValue& value = stack[index];
    if (!value.isTensor()) continue;
    at::DimVector sizes;
    for (const c10::SymInt& size : value.toTensor().sym_sizes()) {
      const int64_t count = size.maybe_as_int().value_or(2);
      sizes.push_back(std::min<int64_t>(count, index == signature.offsets ? 2 : 1));
    }
    value = Tensor(at::detail::empty_meta(sizes, value.toTensor().scalar_type()));
  }
}

bool is_symbolic(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// What `Call` resolves, for tensors that may have no data and sizes that may be symbolic.
struct Resolved {
  // Throws as `Call` does.
  explicit Resolved(const Invocation& invoked) {
    const Request given = invoked.signature.read(invoked.stack);
    for (const Tensor* out : given.outs) check_out_device(invoked.op, *out, given.input);
    Stack stack = invoked.arguments().vec();
    if (!given.outs.empty() || std::ranges::any_of(stack, is_symbolic))
      replace_with_small_tensors(stack, invoked.signature);
    const Request request = invoked.signature.read(stack);
    const Call call(invoked.op, request);

    for (int64_t dim = 0; dim < given.input.dim(); ++dim) {
      if (call.folded[dim]) dims.push_back(dim);
    }
    const c10::SymInt segments = given.offsets != nullptr ? given.offsets->sym_size(0) - 1 : 0;
    shape = call.result_shape(given.input.sym_sizes(), segments);
    end_shape = call.end_shape(given.input.sym_sizes(), segments);
    // A fake tensor passes for a meta one in a kernel, but its keys are those of its device.
    const bool widens = call.is_scan() && runs_on_host(at::kCPU) &&
                        given.input.key_set().has_backend(c10::BackendComponent::CPUBit);
    element = call.element;
    accumulator = call.accumulator(widens);
    dtypes = call.dtypes;
    state_dtypes = call.state_dtypes(widens);
  }

  at::DimVector dims;
  c10::SymDimVector shape;
  c10::SymDimVector end_shape;
  at::ScalarType element;
  at::ScalarType accumulator;
  c10::SmallVector<at::ScalarType, 2> dtypes;
  c10::SmallVector<at::ScalarType, 2> state_dtypes;
};

}  // namespace

void meta_kernel(const Invocation& invoked) {
  const Resolved call(invoked);
  const Tensor& input = invoked.argument(invoked.signature.input).toTensor();
  Tensors results;
  for (const at::ScalarType dtype : call.dtypes)
    results.push_back(input.new_empty_symint(call.shape, dtype));
  for (const at::ScalarType dtype : call.state_dtypes)
    results.push_back(input.new_empty_symint(call.end_shape, dtype));
  invoked.signature.answer(invoked.stack, std::move(results));
}

void resolving_kernel(const Invocation& invoked) {
  const Resolved call(invoked);
  // Python would get a ScalarType as a number.
  const auto name = [](at::ScalarType type) { return std::string(c10::getDtypeNames(type).first); };
  std::vector<std::string> dtypes{name(call.element), name(call.accumulator)};
  for (const at::ScalarType dtype : call.dtypes) dtypes.push_back(name(dtype));
  torch::jit::drop(invoked.stack, invoked.signature.count);
  torch::jit::push(invoked.stack, at::IntArrayRef(call.dims), c10::SymIntArrayRef(call.shape),
                   c10::SymIntArrayRef(call.end_shape), dtypes);
}

void number_kernel(const Invocation& invoked, const std::string& overload,
                   const std::vector<int>& indices) {
  for (const int index : indices) {
    c10::IValue& value = invoked.argument(index);
    value = at::scalar_tensor(value.toScalar(), value.toScalar().type());
  }
  call_overload(invoked, overload);
}

void copying_kernel(const Invocation& invoked) {
  const auto& [op, signature, handle, keys, stack] = invoked;
  const Resolved call(invoked);
  Tensors outs;
  for (const int index : signature.outs) outs.push_back(invoked.argument(index).toTensor());
  if (op.out_sets_dtype() && signature.dtype) {
    invoked.argument(*signature.dtype) = call.dtypes[0];
  } else if (op.out_sets_dtype()) {  // A variance has no `dtype=`, so its input is cast.
    c10::IValue& input = invoked.argument(signature.input);
    input = input.toTensor().to(call.element);
  }
  torch::jit::drop(stack, outs.size());
  call_overload(invoked, op.overload);
  for (size_t k = 0; k < outs.size(); ++k) {
    c10::IValue& result = torch::jit::peek(stack, k, outs.size());
    at::native::resize_output_symint(outs[k], result.toTensor().sym_sizes());
    result = outs[k].copy_(result.toTensor());
  }
}

void no_derivative_kernel(const Invocation& invoked) {
  const auto& [op, signature, handle, keys, stack] = invoked;
  for (const c10::IValue& value : invoked.arguments()) {
    if (op.is_discrete() || !value.isTensor() || !value.toTensor().defined()) continue;
    const Tensor& x = value.toTensor();
    TORCH_CHECK(!x.requires_grad() || !c10::GradMode::is_enabled(), op.name,
                "(): functions with out=... arguments don't support automatic differentiation, "
                "but one of the arguments requires grad.");
    TORCH_CHECK_NOT_IMPLEMENTED(!x._fw_grad(0).defined(), "Trying to use forward AD with ", op.name,
                                " that does not support it because it is an out= function");
  }
  const at::AutoDispatchBelowAutograd guard;
  handle.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
}

void autocast_kernel(const Invocation& invoked, c10::DeviceType device) {
  const c10::impl::ExcludeDispatchKeyGuard guard(
      at::autocast::get_autocast_dispatch_key_from_device_type(device));
  c10::IValue& input = invoked.argument(0);
  if (at::autocast::is_eligible(input.toTensor(), device)) {
    if (!invoked.signature.dtype) {
      input = input.toTensor().to(at::kFloat);
    } else if (c10::IValue& dtype = invoked.argument(*invoked.signature.dtype); dtype.isNone()) {
      dtype = at::kFloat;
    }
  }
  invoked.handle.callBoxed(invoked.stack);
}

}  // namespace lanefold::ops
