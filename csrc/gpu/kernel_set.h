// The kernels of one class of call, built, with the verdict of their known-answer check.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "gpu/host.h"

namespace lanefold::gpu {

class KernelSet {
 public:
  KernelSet(plan::KernelSpecs specs, std::vector<Function> functions)
      : specs(std::move(specs)), functions(std::move(functions)) {}

  // Runs `check` unless there is a verdict in memory or on disk, and throws jit::BuildError if the
  // kernels failed. During a capture nothing can wait for the device, so the check is put off.
  void vet(Runtime& runtime, Stream stream,
           const std::function<Verdict(const plan::KernelSpecs&)>& check);
  // Whether the kernels have passed, or there is no right answer to compare them with.
  bool is_admitted() const { return admitted_.load(std::memory_order_relaxed); }

  const plan::KernelSpecs specs;
  const std::vector<Function> functions;

 private:
  std::mutex mutex_;
  Verdict verdict_;
  std::atomic<bool> admitted_ = false;
};

}  // namespace lanefold::gpu
