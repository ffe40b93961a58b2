// The swap-in: kernels registered over ATen's own, which hand back whatever they do not serve.
//
// Registering is not safe beside running calls, so it happens once. After that a flag for each
// operator and back end says whether to serve.
#include <ATen/record_function.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "gpu/runtime.h"
#include "jit/table_mutex.h"
#include "ops/devices.h"
#include "ops/execute.h"
#include "ops/kernel_stack.h"
#include "ops/samples.h"

namespace lanefold::ops {
namespace {

enum Outcome : u8 { kServed, kDtype, kTensorKind, kArguments, kGpu, kBuild, kOutcomes };
constexpr std::array<const char*, kOutcomes> kOutcomeNames{"served",
                                                           "unsupported dtype",
                                                           "named, negated or conjugated tensor",
                                                           "rejected arguments",
                                                           "unsupported GPU",
                                                           "kernel did not build"};

// One for each operator name.
struct Switchboard {
  std::array<std::atomic<bool>, kBackends.size()> serving{};
  std::array<std::atomic<int64_t>, kOutcomes> count{};
};

std::map<std::string, Switchboard>& switchboards() {
  static auto* const boards = [] {
    auto* fresh = new std::map<std::string, Switchboard>;
    for (const Operator& op : operators()) {
      if (!op.swaps.empty()) fresh->try_emplace(op.name);
    }
    return fresh;
  }();
  return *boards;
}

// Not every torch has named tensors.
bool is_plain(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) {
    if (tensor.has_names()) return false;
  }
  return !tensor.is_neg() && !tensor.is_conj();
}

void warn_once(const std::string& cause) {
  std::unique_lock lock(jit::table_mutex());
  static auto& told = *new std::set<std::string>;
  if (!told.insert(cause).second) return;
  lock.unlock();
  TORCH_WARN("lanefold hands calls back to torch: ", cause);
}

class SwappedKernel final : public c10::OperatorKernel {
 public:
  SwappedKernel(const Operator& op, const c10::OperatorHandle& handle, size_t backend)
      : op_(op),
        label_(std::string("lanefold::") + op.name),
        signature_(handle.schema()),
        fallback_(handle.getComputedKernelForDispatchKey(kBackends[backend].key)),
        board_(switchboards().at(op.name)),
        backend_(backend) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    if (board_.serving[backend_].load(std::memory_order_relaxed)) {
      const Outcome outcome = serve(handle, *stack);
      board_.count[outcome].fetch_add(1, std::memory_order_relaxed);
      if (outcome == kServed) return;
    }
    // The kernel that ours displaced may have been another library's, and be gone by now.
    const c10::KernelFunction* under = kernel_under(*entry_, handle, kBackends[backend_].key);
    under != nullptr ? under->callBoxed(handle, keys, stack)
                     : fallback_.callBoxed(handle, keys, stack);
  }

  void set_entry(const c10::KernelFunction& entry) { entry_ = &entry; }

 private:
  Outcome serve(const c10::OperatorHandle& handle, torch::jit::Stack& stack) const {
    const Request request = signature_.read(stack);
    if (const std::string* cause = refusal(request.input.device())) {
      warn_once(*cause);
      return kGpu;
    }
    if (unsupported_dtype(op_, request)) return kDtype;
    if (!is_plain(request.input) ||
        !std::ranges::all_of(request.outs, [](const at::Tensor* out) { return is_plain(*out); })) {
      return kTensorKind;
    }
    // Stock then raises its own error, or is more lenient than we are.
    std::optional<Call> call;
    try {
      call.emplace(op_, request);
    } catch (const c10::Error&) {
      return kArguments;
    }
    if (sampling() && request.outs.empty()) sample(handle, stack);
    try {
      RECORD_FUNCTION(label_.c_str(), c10::ArrayRef<const c10::IValue>());
      signature_.answer(stack, execute(*call));
    } catch (const jit::BuildError& error) {
      warn_once(error.what());
      return kBuild;
    }
    return kServed;
  }

  const Operator& op_;
  std::string label_;  // in a profile
  Signature signature_;
  const c10::KernelFunction* entry_ = nullptr;  // this kernel, as the dispatcher holds it
  c10::SafeKernelFunction fallback_;  // the back end's, if the operator has no kernel for it
  Switchboard& board_;
  size_t backend_;
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

void register_kernels() {
  Silence silence;  // torch warns of overriding a kernel, which is the point
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const Operator& op : operators()) {
    for (const char* name : op.swaps) {
      const c10::OperatorHandle handle = find_aten(name);
      for (size_t backend = 0; backend < kBackends.size(); ++backend) {
        const c10::DispatchKey key = kBackends[backend].key;
        if (!handle.hasComputedKernelForDispatchKey(key)) continue;
        auto owner = std::make_unique<SwappedKernel>(op, handle, backend);
        SwappedKernel& kernel = *owner;
        library->impl(name, key, torch::CppFunction::makeFromBoxedFunctor(std::move(owner)));
        kernel.set_entry(top_kernel(handle, key));
      }
    }
  }
}

using Names = std::vector<std::string>;

// Serves exactly these operators on these back ends.
void select(const Names& ops, const Names& backends) {
  static std::once_flag registered;
  if (!ops.empty()) std::call_once(registered, register_kernels);
  for (auto& [name, board] : switchboards()) {
    for (size_t backend = 0; backend < kBackends.size(); ++backend) {
      board.serving[backend] = std::ranges::count(ops, name) > 0 &&
                               std::ranges::count(backends, kBackends[backend].name) > 0;
    }
  }
}

std::tuple<Names, Names> choices() {
  std::tuple<Names, Names> names;
  for (const auto& entry : switchboards()) std::get<0>(names).push_back(entry.first);
  for (const Backend& backend : kBackends) std::get<1>(names).emplace_back(backend.name);
  return names;
}

// The outcomes that an operator has had, with their counts.
c10::Dict<std::string, int64_t> counts(const std::string& op) {
  const c10::Dict<std::string, int64_t> counts;  // a handle
  for (int outcome = 0; outcome < kOutcomes; ++outcome) {
    const int64_t count = switchboards().at(op).count[outcome];
    if (count > 0) counts.insert(kOutcomeNames[outcome], count);
  }
  return counts;
}

void reset_counts() {
  for (auto& entry : switchboards()) {
    for (std::atomic<int64_t>& count : entry.second.count) count = 0;
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lanefold, library) {
  library.def("_select", select);
  library.def("_choices", choices);
  library.def("_counts", counts);
  library.def("_reset_counts", reset_counts);
}

}  // namespace lanefold::ops
