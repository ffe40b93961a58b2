// Boxed kernels for the overloads of the table, each of which is a function of one `Invocation`.
#pragma once

#include <torch/library.h>

#include "ops/operators.h"
#include "ops/request.h"

namespace lanefold::ops {

// A call of one overload of a row, as the dispatcher hands it over.
struct Invocation {
  const Operator& op;
  const Signature& signature;
  const c10::OperatorHandle& handle;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;

  c10::ArrayRef<c10::IValue> arguments() const { return torch::jit::last(stack, signature.count); }
  c10::IValue& argument(size_t k) const { return torch::jit::peek(stack, k, signature.count); }
};

template <class Function>
torch::CppFunction boxed(const Operator& op, const c10::FunctionSchema& schema, Function function) {
  struct Kernel final : c10::OperatorKernel {
    Kernel(const Operator& op, const c10::FunctionSchema& schema, Function function)
        : op(op), signature(schema), function(std::move(function)) {}
    void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) const {
      function(Invocation{op, signature, handle, keys, *stack});
    }
    const Operator& op;
    Signature signature;
    Function function;
  };
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<Kernel>(op, schema, std::move(function)));
}

}  // namespace lanefold::ops
