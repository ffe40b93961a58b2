#include "ops/shards.h"

#include "ops/autograd.h"
#include "ops/binding.h"
#include "ops/data_checks.h"
#include "ops/derivatives.h"
#include "ops/devices.h"
#include "ops/invocation.h"

namespace lanefold::ops {
namespace {

// With no data there is no back end, so this has room for the state of any monoid on any of them.
Tensor state_without_data(const Call& call) {
  constexpr int64_t kMostWords = 8;
  const Tensor& input = call.request.input;
  at::DimVector shape = call.end_shape(input.sizes(), call.segments);
  shape.push_back(kMostWords);
  return input.new_empty(shape, at::toRealValueType(at::toOpMathType(call.element)));
}

// An infinity does not distribute over a sum. So where the merged carry of any shard of a
// recurrence is not finite, each shard scans on from the one before it, as a serial loop would. A
// GPU would have to wait to find those lines, and keeps the merged carries.
Tensor carry_of_recurrence(const Call& call, const Shards& shards, const Tensor& states) {
  const Request& request = call.request;
  Tensor carry = merge_to_initial(call, states.slice(0, 0, shards.earlier()));
  if (!runs_on_host(carry.device())) return carry;
  // Only a reset makes a carry finite again, so with none the last carry speaks for all.
  const int64_t step = request.flags != nullptr ? 1 : shards.count() - 1;
  Tensor finite = carry.new_ones({}, at::kBool);
  Tensor running;
  Request onward = request;
  for (int64_t turn = 0; turn + 1 < shards.count(); turn += step, onward.initial = &running) {
    running = merge_to_initial(Call(call.op, onward), states.slice(0, turn, turn + step));
    finite = finite.logical_and(running.isfinite());
  }
  if (finite.all().item<bool>()) return carry;

  running = merge_to_initial(call, {});
  for (int64_t turn = 0; turn < shards.count(); ++turn) {
    if (turn == shards.earlier()) {
      carry = carry.where(finite, running);
      running = call_op(call.op.name, "state", {*request.gain, request.input, call.axis, running},
                        {{"reset", request.flags != nullptr ? *request.flags : Tensor()},
                         {"reverse", shards.reverse},
                         {"return_state", true}})[1];
    }
    running = shards.exchange(running)[0][turn];
  }
  return carry;
}

// Returns the merged state, or for the recurrence its carry.
Tensor merge_shards(const Call& call, const Tensors& results) {
  const Shards shards(call.request);
  const Tensor states = shards.in_order(shards.gathered.at(kStates));
  if (!call.is_scan()) {
    const bool reads_length =
        call.op.normaliser != Normaliser::kNone && runs_on_host(states.device());
    return merge_states(call, results, states,
                        reads_length ? shards.gathered.at(kLengths).sum().item<int64_t>() : 0);
  }
  if (call.fold != plan::Fold::kRecurrence) {
    Tensor merged = merge_states(call, results, states.slice(0, 0, shards.earlier()), 0);
    scan_from_state(call, results, merged);
    return merged;
  }
  Request carried = call.request;
  Tensor carry = carry_of_recurrence(call, shards, states);
  carried.initial = &carry;
  if (carried.input.numel() > 0) fold(Call(call.op, carried), results);
  return carry;
}

void shard_kernel(const Invocation& invoked) {
  const auto& [op, signature, handle, keys, stack] = invoked;
  const Request request = signature.read(stack);
  if (request.gathered != nullptr)
    return signature.answer(stack, shard_step(Call(op, request), false));
  const Tensors folded = shard_step(Call(op, request), stack.back().toBool());
  torch::jit::drop(stack, signature.count);
  stack.emplace_back(at::TensorList(folded).vec());
}

}  // namespace

Tensors shard_step(const Call& call, bool summarises) {
  const Request& request = call.request;
  TORCH_CHECK_NOT_IMPLEMENTED(request.offsets == nullptr && !request.options.include_initial,
                              call.op.name,
                              "(): a shard takes neither offsets nor include_initial");
  const bool has_data = !request.input.is_meta();
  if (has_data) check_data(call);
  Tensors results;
  for (const at::ScalarType dtype : call.dtypes) {
    results.push_back(has_data ? allocate(call.shape, dtype, request.input.device())
                               : request.input.new_empty(call.shape, dtype));
  }
  if (request.gathered != nullptr) {
    results.push_back(has_data ? merge_shards(call, results) : state_without_data(call));
    return results;
  }
  const Tensor state = has_data ? fold_to_state(call, results) : state_without_data(call);
  Tensors folded{state, state.new_full({}, call.length, at::kLong)};
  if (summarises && !call.is_scan() && !at::isIntegralType(call.dtypes[0], /*includeBool=*/true)) {
    const Tensor flags = request.flags != nullptr ? *request.flags : Tensor();
    folded.append(summary_of(Linearisation(call.op, request),
                             {{request.input, {}, {}}, flags, {}, {}, results}));
  }
  return folded;
}

Shards::Shards(const Request& request) : reverse(request.options.reverse) {
  if (request.gathered == nullptr) return;
  gathered = request.gathered[0].toTensorVector();
  place = request.gathered[1].toInt();
  groups = request.gathered[2];
}

// lanefold/_sharding/exchange.py defines this operator.
std::vector<Tensor> Shards::exchange(at::TensorList tensors) const {
  torch::jit::Stack stack{tensors, groups};
  c10::Dispatcher::singleton().findSchemaOrThrow("lanefold::_gather", "").callBoxed(stack);
  std::vector<Tensor> stacked = stack[0].toTensorVector();
  for (Tensor& x : stacked) x = in_order(x);
  return stacked;
}

void define_shard_steps(torch::Library& library, const Operator& op,
                        const c10::FunctionSchema& plain) {
  // Extremes that have positions, or are found by them, go through lanefold/_sharding/positions.py.
  if (!op.is_public() || op.returns_positions() || (op.is_scan() && op.typing == Typing::kInputs))
    return;
  const auto define = [&](const char* step, const char* more, const std::string& returns) {
    const std::string name = step + op.key();
    const c10::FunctionSchema ending =
        torch::schema(c10::str(name, "(*, ", more, ") -> ", returns).c_str());
    std::vector<c10::Argument> arguments = plain.arguments();
    arguments.insert(arguments.end(), ending.arguments().begin(), ending.arguments().end());
    const c10::FunctionSchema schema = ending.cloneWithArguments(std::move(arguments));
    library.def(c10::FunctionSchema(schema));
    for (const Backend& backend : kBackends)
      library.impl(name.c_str(), backend.key, boxed(op, schema, shard_kernel));
    library.impl(name.c_str(), c10::DispatchKey::Meta, boxed(op, schema, shard_kernel));
    return std::pair(name, schema);
  };
  define("_fold_", "bool summarises", "Tensor[]");
  const auto [name, schema] =
      define("_merge_", "Tensor[] gathered, int place, str[] groups",
             op.returns == Returns::kBoth ? "(Tensor, Tensor, Tensor)" : "(Tensor, Tensor)");
  library.impl(name.c_str(), c10::DispatchKey::Autograd, autograd_kernel(op, schema));
}

}  // namespace lanefold::ops
