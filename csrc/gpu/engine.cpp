#include "gpu/engine.h"

#include "gpu/source.h"
#include "plan/launch.h"

namespace lanefold::gpu {

template <class Key, class Value>
template <class Make>
Value Engine::Once<Key, Value>::get(const Key& key, Make make) {
  std::unique_lock lookup(lookup_);
  Entry& entry = entries_[key];
  lookup.unlock();
  const std::scoped_lock making(entry.making);
  return entry.value ? *entry.value : entry.value.emplace(make());
}

void Engine::run(const plan::KernelSpecs& specs, const plan::Problem& problem,
                 const std::function<Buffer(i64)>& allocate, Stream stream) {
  const plan::Plan plan = plan::make_plan(specs, problem, device().grouping);
  std::vector<Function> functions;
  functions.reserve(specs.size());
  for (const plan::KernelSpec& spec : specs) {
    functions.push_back(functions_.get(spec, [&] {
      return runtime_.build(std::string(runtime_.library()) + entry_source(spec),
                            kernel_name(spec));
    }));
  }

  Buffers buffers{};
  for (const Operand operand : plan::kAllOperands) {
    if (problem.tensor[operand] == nullptr) continue;
    buffers[operand] = {problem.data[operand], problem.extent(operand), problem.tensor[operand]};
  }
  if (plan.scratch_bytes > 0) buffers[kScratch] = allocate(plan.scratch_bytes);

  if (plan.clear_scratch) runtime_.clear(buffers[kScratch], stream);
  for (const plan::Launch& launch : plan.launches) {
    runtime_.launch(functions[launch.kernel], launch.blocks, specs[launch.kernel].threads, buffers,
                    plan::arguments(problem, plan, launch), stream);
  }
}

void Engine::check_once(const plan::KernelSpecs& specs, const std::function<void()>& check) {
  const std::exception_ptr failure = verdicts_.get(specs, [&]() -> std::exception_ptr {
    try {
      check();
      return nullptr;
    } catch (const BuildError&) {
      return std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lanefold::gpu
