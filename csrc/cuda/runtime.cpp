#include "cuda/runtime.h"

#include <algorithm>

namespace lanefold::cuda {

template <class Error>
void Runtime::check(int status) const {
  if (status == 0) return;
  const char* text = nullptr;
  driver_.cuGetErrorString(status, &text);
  throw Error("CUDA error " + std::to_string(status) + ": " + (text != nullptr ? text : "unknown"));
}

Runtime::Runtime(const std::string& driver_library, Compiler compiler, int ordinal)
    : driver_{Library(driver_library)}, compiler_(std::move(compiler)) {
  int device = 0;
  check(driver_.cuInit(0));
  check(driver_.cuDeviceGet(&device, ordinal));
  check(driver_.cuDevicePrimaryCtxRetain(&context_, device));
  const auto attribute = [&](int which) {
    int value = 0;
    check(driver_.cuDeviceGetAttribute(&value, which, device));
    return value;
  };
  device_.multiprocessors = attribute(Driver::kMultiprocessorCount);
  architecture_ =
      10 * attribute(Driver::kComputeCapabilityMajor) + attribute(Driver::kComputeCapabilityMinor);
}

std::string_view Runtime::library() const {
  return
#include "cuda_library.inc"  // written by setup.py
      ;
}

// The device guard does nothing on a thread that is already on this device by default, so such a
// thread may have no context yet. The CUDA runtime would bind the primary one, as this does.
void Runtime::bind_context() const {
  Handle current = nullptr;
  check(driver_.cuCtxGetCurrent(&current));
  if (current == nullptr) check(driver_.cuCtxSetCurrent(context_));
}

// The module belongs to this device's context, and stays loaded.
gpu::Function Runtime::build(const std::string& source, const std::string& name) {
  const std::string image = compiler_.compile(source, name, architecture_);
  bind_context();
  // Loading allocates, which a graph capture would otherwise forbid.
  int mode = Driver::kCaptureModeRelaxed;
  check(driver_.cuThreadExchangeStreamCaptureMode(&mode));
  Handle module = nullptr;
  Handle function = nullptr;
  int status = driver_.cuModuleLoadData(&module, image.c_str());
  if (status == 0) status = driver_.cuModuleGetFunction(&function, module, name.c_str());
  check(driver_.cuThreadExchangeStreamCaptureMode(&mode));
  check<jit::BuildError>(status);
  return function;
}

void Runtime::clear(gpu::Buffer buffer, gpu::Stream stream) {
  bind_context();
  check(driver_.cuMemsetD8Async(buffer.data, 0, buffer.bytes, stream));
}

void Runtime::launch(gpu::Function function, i64 blocks, int threads, gpu::Buffers buffers,
                     std::span<const i64> arguments, gpu::Stream stream) {
  bind_context();
  // The driver copies each parameter from where these point.
  std::array<void*, kOperands + 1> pointers{};
  std::ranges::transform(buffers, pointers.begin(), &gpu::Buffer::data);
  std::array<void*, 2> parameters{static_cast<void*>(pointers.data()),
                                  const_cast<i64*>(arguments.data())};
  check(driver_.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters.data(),
                               nullptr));
}

}  // namespace lanefold::cuda
