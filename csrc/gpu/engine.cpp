#include "gpu/engine.h"

#include "gpu/source.h"

namespace lanefold::gpu {

// A build holds up only those who want the same kernel.
Function Engine::function_for(const plan::KernelSpec& spec) {
  std::unique_lock lookup(lookup_);
  Entry& entry = entries_[spec];
  lookup.unlock();

  const std::scoped_lock building(entry.building);
  if (entry.function == nullptr) {
    entry.function =
        runtime_.build(std::string(runtime_.library()) + entry_source(spec), kernel_name(spec));
  }
  return entry.function;
}

void Engine::run(const plan::Problem& problem, const std::function<void*(i64)>& allocate,
                 Stream stream) {
  const plan::Plan plan = plan::make_plan(problem, runtime_.device());
  std::vector<Function> functions;
  functions.reserve(plan.launches.size());
  for (const plan::Launch& launch : plan.launches) functions.push_back(function_for(launch.spec));

  Buffers buffers{};
  for (const Operand operand : {kInput, kFirst, kSecond}) {
    buffers[operand] = {problem.data[operand], problem.extent(operand)};
  }
  if (plan.scratch_bytes > 0)
    buffers[kScratch] = {allocate(plan.scratch_bytes), plan.scratch_bytes};

  if (plan.clear_scratch) runtime_.clear(buffers[kScratch], stream);
  for (size_t k = 0; k < functions.size(); ++k) {
    const plan::Launch& launch = plan.launches[k];
    runtime_.launch(functions[k], launch.blocks, launch.spec.threads, buffers,
                    plan::arguments(problem, plan, launch), stream);
  }
}

}  // namespace lanefold::gpu
