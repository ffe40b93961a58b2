#include "ops/samples.h"

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>

namespace lanefold::ops {
namespace {

// Past either of these, calls of new shapes are not kept.
constexpr int64_t kMostBytes = int64_t{1} << 30;
constexpr size_t kMostSamples = 2000;

struct Sample {
  std::string op;
  std::vector<c10::IValue> arguments;  // with a copy of the input, in host memory
  std::string device;
  int64_t calls = 0;
};

struct Collection {
  std::mutex mutex;
  std::map<std::string, Sample> samples;
  int64_t bytes = 0;
};

std::atomic<bool> active = false;

Collection& collection() {
  static auto* const instance = new Collection;
  return *instance;
}

// Stops sampling, and gives up the samples as (operator, arguments, device, calls).
void take_samples(const c10::OperatorHandle& /*handle*/, torch::jit::Stack* stack) {
  active = false;
  const std::scoped_lock lock(collection().mutex);
  const c10::impl::GenericList taken(c10::AnyType::get());
  for (auto& [key, sample] : std::exchange(collection().samples, {})) {
    taken.push_back(c10::ivalue::Tuple::create(
        {sample.op, c10::ivalue::Tuple::create(std::move(sample.arguments)), sample.device,
         sample.calls}));
  }
  collection().bytes = 0;
  stack->emplace_back(taken);
}

}  // namespace

bool sampling() { return active.load(std::memory_order_relaxed); }

void sample(const c10::OperatorHandle& handle, const torch::jit::Stack& stack) {
  std::vector<c10::IValue> arguments =
      torch::jit::last(stack, handle.schema().arguments().size()).vec();
  const at::Tensor input = arguments[0].toTensor();
  const std::string name = c10::toString(handle.operator_name());
  const std::string key = c10::str(name, input.sizes(), input.strides(), input.scalar_type(),
                                   input.device(), at::ArrayRef(arguments).slice(1));

  const std::scoped_lock lock(collection().mutex);
  auto& samples = collection().samples;
  if (!samples.contains(key)) {
    const auto extent =
        static_cast<int64_t>(at::detail::computeStorageNbytes(input.sizes(), input.strides(), 1));
    const int64_t bytes = extent * input.element_size();
    if (samples.size() == kMostSamples || collection().bytes + bytes > kMostBytes) return;
    collection().bytes += bytes;
    const at::Tensor copy =
        input.as_strided({extent}, {1}).to(at::kCPU, input.scalar_type(), false, true);
    arguments[0] = copy.as_strided(input.sizes(), input.strides());
    samples[key] = {name, std::move(arguments), input.device().str()};
  }
  ++samples[key].calls;
}

TORCH_LIBRARY_FRAGMENT(lanefold, library) {
  library.def("_start_sampling", [] { active = true; });
  library.def("_take_samples() -> Any[]",
              torch::CppFunction::makeFromBoxedFunction<take_samples>());
}

}  // namespace lanefold::ops
