// One CUDA device, over the driver API.
#pragma once

#include "cuda/compiler.h"

namespace lanefold::cuda {

// Callers hold torch's device guard for the device, and pass torch's stream.
class Runtime final : public gpu::Runtime {
 public:
  Runtime(const std::string& driver_library, Compiler compiler, int ordinal);

  const plan::Device& device() const override { return device_; }
  plan::Device& tunable_device() { return device_; }
  std::string_view library() const override;
  gpu::Function build(const std::string& source, const std::string& name) override;
  void clear(gpu::Buffer buffer, gpu::Stream stream) override;
  void launch(gpu::Function function, i64 blocks, int threads, gpu::Buffers buffers,
              std::span<const i64> arguments, gpu::Stream stream) override;

 private:
  template <class Error = std::runtime_error>
  void check(int status) const;
  void bind_context() const;

  Driver driver_;
  Compiler compiler_;
  plan::Device device_;
  int architecture_ = 0;
  Handle context_ = nullptr;
};

}  // namespace lanefold::cuda
