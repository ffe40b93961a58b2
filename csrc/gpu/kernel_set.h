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

  // Runs `check` on the kernels to examine unless there is a verdict, here or on disk, and throws
  // jit::BuildError if that is against them. During a capture nothing can wait for the device, so
  // the check is put off.
  void vet(Runtime& runtime, Stream stream,
           const std::function<Verdict(const plan::KernelSpecs&)>& check);
  // Whether the kernels have passed, or no right answer can be had to hold them to.
  bool is_admitted() const { return admitted_.load(std::memory_order_relaxed); }

  const plan::KernelSpecs specs;
  const std::vector<Function> functions;

 private:
  std::mutex mutex_;
  Verdict verdict_;
  std::atomic<bool> admitted_ = false;
};

}  // namespace lanefold::gpu
