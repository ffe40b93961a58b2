// A call's arguments, read from the dispatcher's stack. Overloads differ only in where they are.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

namespace lanefold::ops {

using Tensors = c10::SmallVector<at::Tensor, 2>;

// The ATen overload with a name such as "sum.dim_IntList".
c10::OperatorHandle find_aten(const std::string& name);

// The tensors stay on the stack.
struct Request {
  const at::Tensor& input;
  c10::SmallVector<const at::Tensor*, 2> outs{};  // the input itself, in place
  at::DimVector dims{};                           // none means all, but see `empty_list`
  bool keepdim = false;
  std::optional<at::ScalarType> dtype{};
  double correction = 1;
  double order = 2;         // of a norm; NaN if it is not real
  bool empty_list = false;  // whether `dims` was given, as ()
};

struct Signature {
  explicit Signature(const c10::FunctionSchema& schema);

  Request read(const torch::jit::Stack& stack) const;
  // Replaces the arguments with the results.
  void answer(torch::jit::Stack& stack, Tensors results) const;

  // Where the arguments are, among the last `count` of the stack.
  size_t count;
  c10::SmallVector<int, 2> outs{};
  std::optional<int> dim;
  std::optional<int> keepdim;
  std::optional<int> dtype;
  std::optional<int> correction;
  std::optional<int> unbiased;
  std::optional<int> order;
};

}  // namespace lanefold::ops
