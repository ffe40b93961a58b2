// An Apple GPU, over torch's Metal shim (torch/csrc/inductor/aoti_torch/c/shim_mps.h).
#pragma once

#include <cstdint>
#include <mutex>

#include "gpu/runtime.h"
#include "jit/library.h"

namespace lanefold::mps {

using Handle = void*;

// Every entry point returns a status, which is 0 for success.
struct Shim {
  jit::Library library;
  LF_IMPORT(aoti_torch_mps_create_shader_library, const char* source, Handle* shaders);
  LF_IMPORT(aoti_torch_mps_get_kernel_function, Handle shaders, const char* name, Handle* function);
  LF_IMPORT(aoti_torch_mps_run_command_block, Handle function, void (*block)(Handle, void*),
            void* data);
  LF_IMPORT(aoti_torch_mps_start_encoding, Handle function);
  LF_IMPORT(aoti_torch_mps_set_arg_tensor, Handle function, unsigned slot, const void* tensor);
  LF_IMPORT(aoti_torch_mps_dispatch_array_with_group_size, Handle function, const uint64_t* threads,
            size_t rank, const uint64_t* group_threads, size_t group_rank);
};

// Work goes on torch's current MPS stream, so the `stream` arguments mean nothing.
class Runtime final : public gpu::Runtime {
 public:
  // `torch_minor` is the 11 of torch 2.11.
  Runtime(const std::string& torch_library, int torch_minor);

  const plan::Device& device() const override { return plan::kAppleGpu; }
  std::string_view library() const override;
  gpu::Function build(const std::string& source, const std::string& name) override;
  void clear(gpu::Buffer buffer, gpu::Stream stream) override;
  void launch(gpu::Function function, i64 blocks, int threads, gpu::Buffers buffers,
              std::span<const i64> arguments, gpu::Stream stream) override;

 private:
  std::string last_error() const;

  Shim shim_;
  std::function<int(Handle function, unsigned slot, const void* data, uint64_t bytes)> set_bytes_;
  const char* (*error_text_)() = nullptr;
  std::mutex building_;
  // A function holds the encoder of its command block, so two streams must not run it at once.
  std::mutex encoding_;
};

}  // namespace lanefold::mps
