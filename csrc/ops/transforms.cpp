#include "ops/transforms.h"

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>

#include "ops/call.h"
#include "ops/devices.h"

namespace lanefold::ops {
namespace {

using at::Tensor;
using torch::jit::Stack;

// A boxed kernel from a function of the operator and the stack.
template <class Function>
torch::CppFunction boxed(Function function) {
  struct Kernel final : c10::OperatorKernel {
    explicit Kernel(Function function) : function(std::move(function)) {}
    void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/,
                    Stack* stack) const {
      function(handle, *stack);
    }
    Function function;
  };
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(function)));
}

c10::IValue& argument(Stack& stack, const Signature& signature, size_t index) {
  return torch::jit::peek(stack, index, signature.count);
}

c10::OperatorHandle find(const std::string& name, const std::string& overload) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
}

// Lets the rules see tensors that have no data, and sizes that may be symbolic. They then ask of a
// size only whether it is 0, which a symbolic one is taken not to be, and leave the rest until the
// call is run.
void replace_with_small_tensors(Stack& stack, const Signature& signature) {
  for (int index = 0; std::cmp_less(index, signature.count); ++index) {
    c10::IValue& value = argument(stack, signature, index);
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
  Resolved(const Operator& op, const Signature& signature, const Stack& given_stack) {
    const Request given = signature.read(given_stack);
    for (const Tensor* out : given.outs) check_out_device(op, *out, given.input);
    Stack stack = torch::jit::last(given_stack, signature.count).vec();
    if (!given.outs.empty() || std::ranges::any_of(stack, is_symbolic))
      replace_with_small_tensors(stack, signature);
    const Request request = signature.read(stack);
    const Call call(op, request);

    for (int64_t dim = 0; dim < given.input.dim(); ++dim) {
      if (call.folded[dim]) dims.push_back(dim);
    }
    const c10::SymInt segments = given.offsets != nullptr ? given.offsets->sym_size(0) - 1 : 0;
    shape = call.result_shape(given.input.sym_sizes(), segments);
    end_shape = call.end_shape(given.input.sym_sizes(), segments);
    // A fake tensor passes for a meta one in a kernel, but its keys are those of its device.
    const bool widens = op.is_scan() && runs_on_host(at::kCPU) &&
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

class NoDerivative final : public c10::OperatorKernel {
 public:
  NoDerivative(const Operator& op, const c10::FunctionSchema& schema)
      : op_(op), count_(schema.arguments().size()) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) const {
    if (!op_.is_discrete()) {
      for (const c10::IValue& value : torch::jit::last(*stack, count_)) {
        if (value.isTensor() && value.toTensor().defined()) check(value.toTensor());
      }
    }
    const at::AutoDispatchBelowAutograd guard;
    handle.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

 private:
  void check(const Tensor& x) const {
    TORCH_CHECK(!x.requires_grad() || !c10::GradMode::is_enabled(), op_.name,
                "(): functions with out=... arguments don't support automatic differentiation, "
                "but one of the arguments requires grad.");
    TORCH_CHECK_NOT_IMPLEMENTED(!x._fw_grad(0).defined(), "Trying to use forward AD with ",
                                op_.name,
                                " that does not support it because it is an out= function");
  }

  const Operator& op_;
  size_t count_;
};

}  // namespace

torch::CppFunction meta_kernel(const Operator& op, const c10::FunctionSchema& schema) {
  return boxed([&op, signature = Signature(schema)](const c10::OperatorHandle&, Stack& stack) {
    const Resolved call(op, signature, stack);
    const Tensor& input = argument(stack, signature, signature.input).toTensor();
    Tensors results;
    for (const at::ScalarType dtype : call.dtypes)
      results.push_back(input.new_empty_symint(call.shape, dtype));
    for (const at::ScalarType dtype : call.state_dtypes)
      results.push_back(input.new_empty_symint(call.end_shape, dtype));
    signature.answer(stack, std::move(results));
  });
}

torch::CppFunction resolving_kernel(const Operator& op, const c10::FunctionSchema& schema) {
  return boxed([&op, signature = Signature(schema)](const c10::OperatorHandle&, Stack& stack) {
    const Resolved call(op, signature, stack);
    // Python would get a ScalarType as a number.
    const auto name = [](at::ScalarType type) {
      return std::string(c10::getDtypeNames(type).first);
    };
    std::vector<std::string> dtypes{name(call.element), name(call.accumulator)};
    for (const at::ScalarType dtype : call.dtypes) dtypes.push_back(name(dtype));
    torch::jit::drop(stack, signature.count);
    torch::jit::push(stack, at::IntArrayRef(call.dims), c10::SymIntArrayRef(call.shape),
                     c10::SymIntArrayRef(call.end_shape), dtypes);
  });
}

torch::CppFunction number_kernel(const std::string& overload, const std::vector<int>& indices) {
  return boxed([=](const c10::OperatorHandle& handle, Stack& stack) {
    for (const int index : indices) {
      c10::IValue& value = torch::jit::peek(stack, index, handle.schema().arguments().size());
      value = at::scalar_tensor(value.toScalar(), value.toScalar().type());
    }
    find(handle.schema().name(), overload).callBoxed(stack);
  });
}

torch::CppFunction copying_kernel(const Operator& op, const c10::FunctionSchema& schema) {
  return boxed(
      [&op, signature = Signature(schema)](const c10::OperatorHandle& handle, Stack& stack) {
        const Resolved call(op, signature, stack);
        Tensors outs;
        for (const int index : signature.outs)
          outs.push_back(argument(stack, signature, index).toTensor());
        if (op.out_sets_dtype() && signature.dtype) {
          argument(stack, signature, *signature.dtype) = call.dtypes[0];
        } else if (op.out_sets_dtype()) {  // A variance has no `dtype=`, so its input is cast.
          c10::IValue& input = argument(stack, signature, signature.input);
          input = input.toTensor().to(call.element);
        }
        torch::jit::drop(stack, outs.size());
        find(handle.schema().name(), op.overload).callBoxed(stack);
        for (size_t k = 0; k < outs.size(); ++k) {
          c10::IValue& result = torch::jit::peek(stack, k, outs.size());
          at::native::resize_output_symint(outs[k], result.toTensor().sym_sizes());
          result = outs[k].copy_(result.toTensor());
        }
      });
}

torch::CppFunction no_derivative_kernel(const Operator& op, const c10::FunctionSchema& schema) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<NoDerivative>(op, schema));
}

torch::CppFunction autocast_kernel(const c10::FunctionSchema& schema, c10::DeviceType device) {
  return boxed(
      [device, signature = Signature(schema)](const c10::OperatorHandle& handle, Stack& stack) {
        const c10::impl::ExcludeDispatchKeyGuard guard(
            at::autocast::get_autocast_dispatch_key_from_device_type(device));
        c10::IValue& input = argument(stack, signature, 0);
        if (at::autocast::is_eligible(input.toTensor(), device)) {
          if (!signature.dtype) {
            input = input.toTensor().to(at::kFloat);
          } else if (c10::IValue& dtype = argument(stack, signature, *signature.dtype);
                     dtype.isNone()) {
            dtype = at::kFloat;
          }
        }
        handle.callBoxed(stack);
      });
}

}  // namespace lanefold::ops
