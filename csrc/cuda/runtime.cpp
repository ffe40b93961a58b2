#include "cuda/runtime.h"

#include <algorithm>
#include <memory>

namespace lanefold::cuda {
namespace {

// The kernels need the memory model and the scheduling of threads that came with Volta.
constexpr int kOldestArchitecture = 70;

}  // namespace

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
  architecture_ =
      10 * attribute(Driver::kComputeCapabilityMajor) + attribute(Driver::kComputeCapabilityMinor);
  if (architecture_ < kOldestArchitecture) {
    throw std::runtime_error("it is sm_" + std::to_string(architecture_) +
                             ", and the kernels need sm_" + std::to_string(kOldestArchitecture) +
                             " or later");
  }
  compiler_.target(architecture_);
  check(driver_.cuDriverGetVersion(&driver_version_));
  device_.multiprocessors = attribute(Driver::kMultiprocessorCount);
  device_.multiprocessor_threads = attribute(Driver::kMaxThreadsPerMultiprocessor);
  device_.multiprocessor_shared_bytes = attribute(Driver::kMaxSharedMemoryPerMultiprocessor);
  device_.reserved_shared_bytes = attribute(Driver::kReservedSharedMemoryPerBlock);
  plan::fit_tiles(device_);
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
  Handle module = nullptr;
  Handle function = nullptr;
  int status = 0;
  beside_captures([&] {
    status = driver_.cuModuleLoadData(&module, image.c_str());
    if (status == 0) status = driver_.cuModuleGetFunction(&function, module, name.c_str());
  });
  status == Driver::kOutOfMemory ? check<jit::BuildError>(status)
                                 : check<jit::LastingError>(status);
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

bool Runtime::is_capturing(gpu::Stream stream) {
  bind_context();
  int status = 0;
  check(driver_.cuStreamIsCapturing(stream, &status));
  return status != 0;
}

u64 Runtime::id_of(gpu::Stream stream) {
  unsigned long long id = 0;
  check(driver_.cuStreamGetId(stream, &id));
  return id;
}

void Runtime::wait(gpu::Stream stream) { check(driver_.cuStreamSynchronize(stream)); }

// While any thread captures a graph, the default mode forbids every thread to allocate or to wait.
void Runtime::beside_captures(const std::function<void()>& work) {
  int mode = Driver::kCaptureModeRelaxed;
  check(driver_.cuThreadExchangeStreamCaptureMode(&mode));
  const std::unique_ptr<int, int (*)(int*)> restorer(&mode,
                                                     driver_.cuThreadExchangeStreamCaptureMode);
  work();
}

// The driver may compile PTX to machine code, so its version is part of a verdict's key.
std::string Runtime::verdict_key(const std::string& source) const {
  return "verdict on sm_" + std::to_string(architecture_) + " under driver " +
         std::to_string(driver_version_) + "\n" + compiler_.key(source, architecture_);
}

std::optional<std::string> Runtime::recall_verdict(const std::string& source) const {
  return compiler_.cache().find(verdict_key(source));
}

void Runtime::keep_verdict(const std::string& source, const std::string& verdict) const {
  compiler_.cache().keep(verdict_key(source), verdict);
}

}  // namespace lanefold::cuda
