// A call's arguments, read from the dispatcher's stack. Overloads differ only in where they are.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include "plan/program.h"

namespace lanefold::ops {

using at::Tensor;
using plan::Fold;
using Tensors = c10::SmallVector<at::Tensor, 3>;

// The ATen overload with a name such as "sum.dim_IntList".
c10::OperatorHandle find_aten(const std::string& name);

// What lanefold adds to torch's arguments, besides tensors.
struct Options {
  bool reverse = false;
  bool exclusive = false;
  bool include_initial = false;
  bool return_state = false;
  bool ignore_nan = false;
};
inline constexpr std::pair<const char*, bool Options::*> kOptions[] = {
    {"reverse", &Options::reverse},
    {"exclusive", &Options::exclusive},
    {"include_initial", &Options::include_initial},
    {"return_state", &Options::return_state},
    {"ignore_nan", &Options::ignore_nan}};

// A user's program, and what it is applied to.
struct Application {
  const plan::Program& program;
  at::TensorList inputs;
  at::ArrayRef<at::Scalar> numbers;
  // For a monoid of its own, these have an entry for each result. There may be no initial values.
  at::ArrayRef<at::Scalar> identities;
  at::TensorList initials;
};

// The tensors stay on the stack. Those that were not given are null.
struct Request {
  const at::Tensor& input;
  c10::SmallVector<const at::Tensor*, 2> outs{};  // the input itself, in place
  at::DimVector dims{};                           // none means all, but see `empty_list`
  bool keepdim = false;
  std::optional<at::ScalarType> dtype{};
  double correction = 1;
  double order = 2;         // of a norm; NaN if it is not real
  bool empty_list = false;  // whether `dims` was given, as ()

  Options options{};
  const at::Tensor* gain = nullptr;
  const at::Tensor* third = nullptr;  // of the recurrences that serve derivatives
  const at::Tensor* flags = nullptr;  // `reset` or `where`
  const at::Tensor* initial = nullptr;
  const at::Tensor* offsets = nullptr;

  // With this, `input` has only the shape and the dtype of the mapped tensor.
  const Application* application = nullptr;

  // Whether the input is one shard of longer lines, and so may be empty. See ops/shards.h.
  bool is_shard = false;
  const c10::IValue* gathered = nullptr;  // which the other arguments of a merge follow

  // For result k.
  const at::Tensor* initial_of(size_t k) const {
    return application == nullptr || application->initials.empty() ? initial
                                                                   : &application->initials[k];
  }
  std::array<const at::Tensor*, 5> extras() const { return {gain, third, flags, initial, offsets}; }
  // Whether some of a reduction's elements may be left out of a result.
  bool selects() const { return flags != nullptr || offsets != nullptr || options.ignore_nan; }
};

// As in torch, a 0-d tensor on the CPU stands for a number on any device.
inline bool is_number(const at::Tensor& x) { return x.dim() == 0 && x.is_cpu(); }

struct Signature {
  explicit Signature(c10::FunctionSchema given);

  Request read(const torch::jit::Stack& stack) const;
  // Replaces the arguments with the results.
  void answer(torch::jit::Stack& stack, Tensors results) const;
  std::optional<int> find(const char* name) const { return schema.argumentIndexWithName(name); }

  c10::FunctionSchema schema;
  // Where the arguments are, among the last `count` of the stack.
  size_t count = schema.arguments().size();
  c10::SmallVector<int, 2> outs{};
  std::optional<int> dim = find("dim");
  std::optional<int> keepdim = find("keepdim");
  std::optional<int> dtype = find("dtype");
  std::optional<int> correction = find("correction");
  std::optional<int> unbiased = find("unbiased");
  std::optional<int> order = find("ord");
  int input = find("b").value_or(0);
  std::optional<int> gain = find("a");
  std::optional<int> third = find("weight");
  std::optional<int> flags = find("reset") ? find("reset") : find("where");
  std::optional<int> initial = find("initial");
  std::optional<int> offsets = find("offsets");
  std::optional<int> indices = find("indices");
  std::optional<int> gathered = find("gathered");
  bool is_shard = find("summarises") || gathered;
  c10::SmallVector<std::pair<int, bool Options::*>, 4> options{};
};

}  // namespace lanefold::ops
