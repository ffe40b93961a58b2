#include "ops/devices.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>

#include "cpu/run.h"
#include "cuda/runtime.h"
#include "gpu/engine.h"

namespace lanefold::ops {
namespace {

// Engines are never destroyed: other threads may still be in one while the process exits.
std::atomic<gpu::Engine*> diversion = nullptr;

gpu::Engine& cuda_engine(c10::DeviceIndex index) {
  static std::mutex mutex;
  static std::array<gpu::Engine*, std::numeric_limits<c10::DeviceIndex>::max() + 1> engines{};
  const std::scoped_lock lock(mutex);
  if (engines.at(index) == nullptr) {
    // By this name the loader finds the NVRTC that torch has already loaded.
    const auto major = at::detail::getCUDAHooks().versionCUDART() / 1000;
    cuda::Compiler compiler("libnvrtc.so." + std::to_string(major),
                            gpu::DiskCache(gpu::DiskCache::default_folder()));
    engines[index] =
        new gpu::Engine(*new cuda::Runtime("libcuda.so.1", std::move(compiler), index));
  }
  return *engines[index];
}

// torch's allocator reuses freed scratch only in the order of the stream that it was taken on.
void run_with(gpu::Engine& engine, const plan::Problem& problem, c10::Allocator* allocator,
              gpu::Stream stream) {
  c10::DataPtr scratch;
  engine.run(
      problem, [&](i64 bytes) { return (scratch = allocator->allocate(bytes)).get(); }, stream);
}

}  // namespace

void run_on(c10::Device device, const plan::Problem& problem) {
  if (device.is_cuda()) {
    const c10::DeviceGuard guard(device);
    const c10::Stream stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device);
    run_with(cuda_engine(device.index()), problem,
             at::detail::getCUDAHooks().getCUDADeviceAllocator(), stream.native_handle());
  } else if (gpu::Engine* engine = diversion.load()) {
    run_with(*engine, problem, c10::GetAllocator(c10::kCPU), nullptr);
  } else {
    cpu::run(problem);
  }
}

// Sends CPU tensors down the GPU path to `runtime`, or no longer if that is null. This is how a
// machine with no GPU tests that path. The runtime must last as long as the process.
extern "C" C10_EXPORT void lanefold_divert_host_tensors(gpu::Runtime* runtime) {
  static auto& engines = *new std::map<gpu::Runtime*, gpu::Engine>;
  diversion = runtime == nullptr ? nullptr : &engines.try_emplace(runtime, *runtime).first->second;
}

}  // namespace lanefold::ops
