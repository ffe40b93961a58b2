// `_run_program`: a fold with a user's program, which Python has traced and will differentiate.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <sstream>

#include "jit/table_mutex.h"
#include "ops/devices.h"
#include "ops/execute.h"
#include "ops/shards.h"

namespace lanefold::ops {
namespace {

constexpr const char* kRunArguments =
    "(str op, str source, str form, Tensor[] inputs, Scalar[] numbers, int[]? dim, bool keepdim, "
    "Tensor[] initial, Tensor? flags, Tensor? offsets, Scalar[] identity, *, "
    "bool reverse=False, bool exclusive=False, bool include_initial=False, "
    "bool return_state=False, bool ignore_nan=False, ScalarType? dtype=None, float correction=1, "
    "float ord=2";

// "scan", "reduce", or a built-in reduction such as "sum" or "max.dim".
const Operator& find_operator(const std::string& name) {
  static const auto& table = *[] {
    auto* rows = new std::map<std::string, Operator>{
        {"scan", {"scan", Fold::kOwnScan, Typing::kOwn, "", {}}},
        {"reduce", {"reduce", Fold::kOwnReduce, Typing::kOwn, "", {}}}};
    for (const Operator& op : operators()) {
      if (!op.is_scan()) rows->emplace(op.key(), op);
    }
    return rows;
  }();
  return table.at(name);
}

// `form` has the other members in their order, as in "f16 float / / float boolean / 1 true false".
// They share one argument because each list in a schema would add 4% to a small call.
plan::Program program_of(const std::string& source, const std::string& form) {
#define LF_NAMED(name, type) {#type, plan::Dtype::k##name},
  const std::map<std::string, plan::Dtype> dtypes{LF_DTYPES(LF_NAMED)};
#undef LF_NAMED
  plan::Program program{source, {}, {}, {}, 0, false, false};
  std::istringstream words(form);
  for (std::vector<plan::Dtype>* list : {&program.inputs, &program.numbers, &program.fields}) {
    for (std::string word; words >> word && word != "/";) list->push_back(dtypes.at(word));
  }
  words >> std::boolalpha >> program.results >> program.commutes >> program.wide;
  TORCH_CHECK_VALUE(words && !program.fields.empty(), "no program has the form ", form);
  return program;
}

// The lock keeps a fork from catching another thread inside the table of programs.
const plan::Program& find_program(const std::string& source, const std::string& form) {
  const std::scoped_lock lock(jit::table_mutex());
  return plan::Program::of(source, [&] { return program_of(source, form); });
}

// A tensor with the shape that the inputs broadcast to, and one element that nothing reads.
Tensor stand_in(const Operator& op, const plan::Program& program, at::TensorList inputs) {
  TORCH_CHECK(inputs.size() == program.inputs.size() && std::ssize(inputs) <= plan::kMostInputs,
              op.name, "(): a kernel reads at most ", plan::kMostInputs, " tensors");
  at::DimVector shape;
  for (size_t k = 0; k < inputs.size(); ++k) {
    const Tensor& x = inputs[k];
    TORCH_CHECK(x.device() == inputs[0].device(), op.name, "(): the inputs are on both ",
                inputs[0].device(), " and ", x.device());
    TORCH_CHECK(x.scalar_type() == scalar_type_of(program.inputs[k]), op.name,
                "(): the function was traced for another dtype than ", x.scalar_type());
    shape = at::infer_size_dimvector(shape, x.sizes());
  }
  Tensor one = allocate({1}, scalar_type_of(program.fields[0]), inputs[0].device());
  one.unsafeGetTensorImpl()->set_sizes_and_strides(shape, at::DimVector(shape.size(), 0));
  return one;
}

void program_kernel(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const size_t count = handle.schema().arguments().size();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, count);
  const c10::IValue* next = arguments.begin();
  const auto tensor = [&] { return (next++)->isNone() ? nullptr : &next[-1].toTensor(); };
  const auto scalars = [&] {
    c10::SmallVector<at::Scalar, 8> list;
    for (const c10::IValue& value : (next++)->toListRef()) list.push_back(value.toScalar());
    return list;
  };

  const Operator& op = find_operator((next++)->toStringRef());
  const std::string& source = (next++)->toStringRef();
  const plan::Program& program = find_program(source, (next++)->toStringRef());
  const std::vector<Tensor> inputs = (next++)->toTensorVector();
  const auto numbers = scalars();
  const Tensor mapped = stand_in(op, program, inputs);
  Request request{mapped};
  if (const c10::IValue& dims = *next++; !dims.isNone()) {
    request.dims = dims.toDimVector();
    request.empty_list = request.dims.empty();
  }
  request.keepdim = (next++)->toBool();
  const std::vector<Tensor> initials = (next++)->toTensorVector();
  request.flags = tensor();
  request.offsets = tensor();
  const auto identities = scalars();
  for (const auto& [name, option] : kOptions) request.options.*option = (next++)->toBool();
  request.dtype = (next++)->toOptional<at::ScalarType>();
  request.correction = (next++)->toDouble();
  request.order = (next++)->toDouble();
  request.is_shard = handle.schema().overload_name() == "shard";
  if (request.is_shard && !next->isNone()) request.gathered = next;
  const bool has_outs = !request.is_shard && next != arguments.end();
  const std::vector<Tensor> outs = has_outs ? next->toTensorVector() : std::vector<Tensor>();
  for (const Tensor& out : outs) request.outs.push_back(&out);

  const bool own = op.typing == Typing::kOwn;
  TORCH_CHECK(numbers.size() == program.numbers.size() &&
                  std::cmp_equal(identities.size(), program.results) &&
                  own == (program.results > 0) && !(own && request.is_shard) &&
                  (initials.empty() || initials.size() == std::max<size_t>(program.results, 1)),
              op.name, "(): the arguments do not fit the program");
  if (!own && !initials.empty()) request.initial = initials.data();
  const Application application{program, inputs, numbers, identities,
                                own ? initials : at::TensorList()};
  request.application = &application;

  const Call call(op, request);
  const Tensors results = request.is_shard ? shard_step(call, /*summarises=*/false) : execute(call);
  torch::jit::drop(*stack, count);
  // The overload `out` returns only the states.
  stack->emplace_back(at::TensorList(results).slice(outs.size()).vec());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lanefold, library) {
  const auto schema = [](const char* overload, const char* more) {
    return c10::str("_run_program", overload, kRunArguments, more, ") -> Tensor[]");
  };
  library.def(schema("", "").c_str(), {at::Tag::pt2_compliant_tag});
  library.def(schema(".out", ", Tensor(a!)[] out").c_str());
  library.def(schema(".shard", ", Tensor[]? gathered, int place=0, str[]? groups=None").c_str());
  for (const char* name : {"_run_program", "_run_program.out", "_run_program.shard"}) {
    for (const Backend& backend : kBackends)
      library.impl(name, backend.key, torch::CppFunction::makeFromBoxedFunction<program_kernel>());
    library.impl(name, c10::DispatchKey::Autograd,
                 torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace lanefold::ops
