// Runs problems on one GPU, from any thread. It builds and checks each kernel on its first use.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "gpu/kept_scratch.h"
#include "gpu/kernel_set.h"
#include "jit/once.h"
#include "plan/launch.h"

namespace lanefold::gpu {

class Engine {
 public:
  explicit Engine(Runtime& runtime) : runtime_(runtime), device_(runtime.device()) {}

  Runtime& runtime() const { return runtime_; }
  const plan::Device& device() const { return device_; }
  // Tuning and tests call this. No other call may be running.
  void set_device(const plan::Device& device);

  // Any error in planning, compiling or checking is thrown before the call's first launch.
  void solve(const plan::Problem& problem, Host& host);

 private:
  // All that calls with one signature share.
  struct Prepared {
    KernelSet& kernels;
    plan::Plan plan;
    plan::PerOperand<i64> extent{};
  };

  KernelSet& build(const plan::KernelSpecs& specs);
  static Prepared prepare(KernelSet& kernels, const plan::Problem& problem,
                          const plan::Device& device);
  std::shared_ptr<const Prepared> find_or_prepare(const plan::Problem& problem);
  Buffer fresh_scratch(const plan::Plan& plan, Host& host);
  void launch(const Prepared& prepared, const plan::Problem& problem, Stream stream, Buffer scratch,
              i64 epoch);
  Verdict check(const plan::KernelSpecs& specs, const plan::Problem& problem, Host& host);

  Runtime& runtime_;
  plan::Device device_;
  jit::Once<plan::KernelSpec, Function> functions_;
  jit::Once<plan::KernelSpecs, std::unique_ptr<KernelSet>> kernel_sets_;
  KeptScratch kept_scratch_;

  std::mutex lookup_;
  std::string signature_;
  std::unordered_map<std::string, std::shared_ptr<const Prepared>> prepared_;
};

}  // namespace lanefold::gpu
