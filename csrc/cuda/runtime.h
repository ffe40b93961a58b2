// One CUDA device, over the driver API.
#pragma once

#include "cuda/compiler.h"

namespace lanefold::cuda {

// Callers hold torch's device guard for the device, and pass torch's stream.
class Runtime final : public gpu::Runtime {
 public:
  // Throws if the GPU is one that the kernels cannot run on.
  Runtime(const std::string& driver_library, Compiler compiler, int ordinal);

  const plan::Device& device() const override { return device_; }
  std::string_view library() const override;
  gpu::Function build(const std::string& source, const std::string& name) override;
  void clear(gpu::Buffer buffer, gpu::Stream stream) override;
  void launch(gpu::Function function, i64 blocks, int threads, gpu::Buffers buffers,
              std::span<const i64> arguments, gpu::Stream stream) override;

  bool is_capturing(gpu::Stream stream) override;
  u64 id_of(gpu::Stream stream) override;
  void wait(gpu::Stream stream) override;
  void beside_captures(const std::function<void()>& work) override;
  std::optional<std::string> recall_verdict(const std::string& source) const override;
  void keep_verdict(const std::string& source, const std::string& verdict) const override;

 private:
  template <class Error = std::runtime_error>
  void check(int status) const;
  void bind_context() const;
  std::string verdict_key(const std::string& source) const;

  Driver driver_;
  Compiler compiler_;
  plan::Device device_;
  int architecture_ = 0;
  int driver_version_ = 0;
  Handle context_ = nullptr;
};

}  // namespace lanefold::cuda
