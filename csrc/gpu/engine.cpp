#include "gpu/engine.h"

#include <algorithm>

#include "gpu/source.h"
#include "plan/probe.h"
#include "plan/signature.h"

namespace lanefold::gpu {
namespace {

// Past this many signatures all plans are forgotten. A plan takes about a microsecond to remake.
constexpr size_t kMostPlans = 2048;
// Cleared scratch has epoch 0.
constexpr i64 kFirstEpoch = 1;

}  // namespace

void Engine::set_device(const plan::Device& device) {
  device_ = device;
  prepared_.clear();
}

KernelSet& Engine::build(const plan::KernelSpecs& specs) {
  return *kernel_sets_.get(specs, [&] {
    std::vector<Function> functions;
    functions.reserve(specs.size());
    for (const plan::KernelSpec& spec : specs) {
      functions.push_back(functions_.get(spec, [&] {
        return runtime_.build(std::string(runtime_.library()) + entry_source(spec),
                              kernel_name(spec));
      }));
    }
    return std::make_unique<KernelSet>(specs, std::move(functions));
  });
}

Engine::Prepared Engine::prepare(KernelSet& kernels, const plan::Problem& problem,
                                 const plan::Device& device) {
  Prepared prepared{kernels, plan::make_plan(kernels.specs, problem, device)};
  for (const Operand operand : problem.operands())
    prepared.extent[operand] = problem.extent(operand);
  return prepared;
}

std::shared_ptr<const Engine::Prepared> Engine::find_or_prepare(const plan::Problem& problem) {
  std::unique_lock lock(lookup_);
  plan::write_signature(problem, signature_);
  if (const auto known = prepared_.find(signature_); known != prepared_.end()) return known->second;
  std::string signature = signature_;
  lock.unlock();

  plan::check_rank(problem);
  auto prepared = std::make_shared<const Prepared>(
      prepare(build(plan::choose_kernels(problem, device_)), problem, device_));
  lock.lock();
  if (prepared_.size() == kMostPlans) prepared_.clear();
  prepared_.emplace(std::move(signature), prepared);
  return prepared;
}

void Engine::solve(const plan::Problem& problem, Host& host) {
  const std::shared_ptr<const Prepared> prepared = find_or_prepare(problem);
  KernelSet& kernels = prepared->kernels;
  if (device_.checks_kernels && !kernels.is_admitted()) {
    kernels.vet(runtime_, host.stream(),
                [&](const plan::KernelSpecs& specs) { return check(specs, problem, host); });
  }

  const plan::Plan& plan = prepared->plan;
  if (plan.scratch_bytes > 0 && !plan.scratch_spans_launches) {
    const bool scans = plan::main_kernel(kernels.specs).kernel == plan::Kernel::kScan;
    const plan::Job job = scans ? plan::Job::kScan : plan::Job::kReduce;
    if (const auto lease = kept_scratch_.lease(runtime_, host, device_, job, plan.scratch_bytes)) {
      return launch(*prepared, problem, host.stream(), lease->buffer, lease->epoch);
    }
  }
  launch(*prepared, problem, host.stream(), fresh_scratch(plan, host), kFirstEpoch);
}

// A faulty kernel could corrupt a stream's kept scratch, so a probe gets fresh scratch.
Verdict Engine::check(const plan::KernelSpecs& specs, const plan::Problem& problem, Host& host) {
  return host.check(specs, problem, [&](const plan::Problem& probe) {
    const Prepared prepared = prepare(build(specs), probe, plan::for_probes(device_));
    const Buffer scratch = fresh_scratch(prepared.plan, host);
    launch(prepared, probe, host.stream(), scratch, kFirstEpoch);
    return Buffer{scratch.data, prepared.plan.counter_bytes, scratch.tensor};
  });
}

Buffer Engine::fresh_scratch(const plan::Plan& plan, Host& host) {
  if (plan.scratch_bytes == 0) return {};
  const Buffer scratch = host.allocate(plan.scratch_bytes);
  if (plan.clean_bytes > 0)
    runtime_.clear({scratch.data, plan.clean_bytes, scratch.tensor}, host.stream());
  return scratch;
}

void Engine::launch(const Prepared& prepared, const plan::Problem& problem, Stream stream,
                    Buffer scratch, i64 epoch) {
  std::array<Buffer, kOperands + 1> room;
  const std::span<Buffer> buffers(room.data(), problem.operands().size() + 1);
  for (const Operand operand : problem.operands()) {
    const void* tensor = problem.tensor[operand];
    buffers[operand] = tensor == nullptr
                           ? Buffer{}
                           : Buffer{problem.data[operand], prepared.extent[operand], tensor};
  }
  buffers.back() = scratch;

  const KernelSet& kernels = prepared.kernels;
  for (const plan::Launch& launch : prepared.plan.launches) {
    std::array<i64, plan::kParameterWords> arguments;
    std::ranges::copy(launch.arguments, arguments.begin());
    arguments[offsetof(Geometry, epoch) / sizeof(i64)] = epoch;
    runtime_.launch(kernels.functions[launch.kernel], launch.blocks,
                    kernels.specs[launch.kernel].threads, buffers,
                    {arguments.data(), launch.arguments.size()}, stream);
  }
}

}  // namespace lanefold::gpu
