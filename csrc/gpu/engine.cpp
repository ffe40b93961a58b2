#include "gpu/engine.h"

#include "gpu/source.h"
#include "plan/launch.h"

namespace lanefold::gpu {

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

  std::array<Buffer, kOperands + 1> room;
  const std::span<Buffer> buffers(room.data(), problem.operands().size() + 1);
  for (const Operand operand : problem.operands()) {
    const void* tensor = problem.tensor[operand];
    buffers[operand] = tensor == nullptr
                           ? Buffer{}
                           : Buffer{problem.data[operand], problem.extent(operand), tensor};
  }
  buffers.back() = plan.scratch_bytes > 0 ? allocate(plan.scratch_bytes) : Buffer{};

  if (plan.clear_scratch) runtime_.clear(buffers.back(), stream);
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
    } catch (const jit::BuildError&) {
      return std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lanefold::gpu
