#include "ops/transforms.h"

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/Resize.h>

#include "ops/call.h"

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

}  // namespace

torch::CppFunction meta_kernel(const Operator& op, const c10::FunctionSchema& schema) {
  return boxed([&op, signature = Signature(schema)](const c10::OperatorHandle&, Stack& stack) {
    // The rules ask of a size only whether it is 0, which a symbolic one is taken not to be.
    const Tensor input = argument(stack, signature, 0).toTensor();
    at::DimVector sizes;
    for (const c10::SymInt& size : input.sym_sizes())
      sizes.push_back(size.maybe_as_int() == 0 ? 0 : 1);
    argument(stack, signature, 0) = Tensor(at::detail::empty_meta(sizes, input.scalar_type()));
    const Request request = signature.read(stack);
    const Call call(op, request);

    c10::SymDimVector shape;
    for (int64_t dim = 0; dim < input.dim(); ++dim) {
      if (!call.folded[dim] || call.is_scan()) {
        shape.push_back(input.sym_size(dim));
      } else if (request.keepdim) {
        shape.emplace_back(1);
      }
    }
    Tensors results;
    for (const at::ScalarType dtype : call.dtypes)
      results.push_back(input.new_empty_symint(shape, dtype));
    signature.answer(stack, std::move(results));
  });
}

torch::CppFunction copying_kernel(const c10::FunctionSchema& schema,
                                  const std::string& plain_overload) {
  return boxed([=, signature = Signature(schema)](const c10::OperatorHandle& handle, Stack& stack) {
    Tensors outs;
    for (const int index : signature.outs)
      outs.push_back(argument(stack, signature, index).toTensor());
    // `out=` stands in for `dtype=`, except in a norm.
    if (signature.dtype && !signature.order &&
        argument(stack, signature, *signature.dtype).isNone()) {
      argument(stack, signature, *signature.dtype) = outs[0].scalar_type();
    }
    torch::jit::drop(stack, outs.size());
    find(handle.schema().name(), plain_overload).callBoxed(stack);
    for (size_t k = 0; k < outs.size(); ++k) {
      c10::IValue& result = torch::jit::peek(stack, k, outs.size());
      at::native::resize_output_symint(outs[k], result.toTensor().sym_sizes());
      result = outs[k].copy_(result.toTensor());
    }
  });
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
