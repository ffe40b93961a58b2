// A call's arguments, read from the dispatcher's stack. Overloads differ only in where they are.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

namespace lanefold::ops {

using Tensors = c10::SmallVector<at::Tensor, 2>;

// The tensors stay on the stack.
struct Request {
  const at::Tensor& input;
  c10::SmallVector<const at::Tensor*, 2> outs{};  // the input itself, in place
  at::DimVector dims{};                           // none means all
  bool keepdim = false;
  std::optional<at::ScalarType> dtype{};
  double correction = 1;
};

class Signature {
 public:
  explicit Signature(const c10::FunctionSchema& schema);

  Request read(const torch::jit::Stack& stack) const;
  // Replaces the arguments with the results.
  void answer(torch::jit::Stack& stack, Tensors results) const;

 private:
  size_t count_;
  c10::SmallVector<int, 2> outs_;
  std::optional<int> dim_;
  std::optional<int> keepdim_;
  std::optional<int> dtype_;
  std::optional<int> correction_;
  std::optional<int> unbiased_;
};

}  // namespace lanefold::ops
