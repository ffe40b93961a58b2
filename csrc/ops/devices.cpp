#include "ops/devices.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Version.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/version.h>

#include <atomic>

#include "cpu/host.h"
#include "cpu/run.h"
#include "cuda/runtime.h"
#include "gpu/engine.h"
#include "mps/runtime.h"
#include "ops/kernel_check.h"

namespace lanefold::ops {
namespace {

// Engines are never destroyed: other threads may still be in one while the process exits.
std::atomic<gpu::Engine*> diversion = nullptr;

struct Cuda {
  cuda::Runtime runtime;
  gpu::Engine engine{runtime};
};

Cuda& cuda_device(c10::DeviceIndex index) {
  static std::mutex mutex;
  static std::array<Cuda*, std::numeric_limits<c10::DeviceIndex>::max() + 1> devices{};
  const std::scoped_lock lock(mutex);
  if (devices.at(index) == nullptr) {
    // By this name the loader finds the NVRTC that torch has already loaded.
    const auto major = at::detail::getCUDAHooks().versionCUDART() / 1000;
    cuda::Compiler compiler("libnvrtc.so." + std::to_string(major),
                            jit::DiskCache(jit::DiskCache::default_folder()));
    devices[index] = new Cuda{{"libcuda.so.1", std::move(compiler), index}};
  }
  return *devices[index];
}

gpu::Engine& mps_engine() {
  // Metal's shim is in the library that has torch's CPU code.
  static auto* const engine = new gpu::Engine(*new mps::Runtime(
      jit::Library::path_of(reinterpret_cast<const void*>(&at::get_cpu_capability)),
      TORCH_VERSION_MINOR));
  return *engine;
}

// Scratch comes from torch's allocator, which reuses it only in the order of its stream.
void run_with(gpu::Engine& engine, const plan::KernelSpecs& specs, const plan::Problem& problem,
              c10::Device device, gpu::Stream stream) {
  at::Tensor scratch;
  const auto allocate = [&](i64 bytes) {
    scratch = ops::allocate({bytes}, at::kByte, device);
    return gpu::Buffer{scratch.mutable_data_ptr(), bytes, &scratch};
  };
  engine.run(specs, problem, allocate, stream);
}

void run_with(gpu::Engine& engine, const plan::Problem& problem, c10::Device device,
              gpu::Stream stream) {
  const plan::KernelSpecs specs = plan::choose_kernels(problem, engine.device());
  // Nothing says what a user's program may be given.
  if (engine.device().checks_kernels && problem.program == nullptr) {
    engine.check_once(specs, [&] {
      check_kernels(specs, problem, device, [&](const plan::Problem& probe) {
        run_with(engine, specs, probe, device, stream);
      });
    });
  }
  run_with(engine, specs, problem, device, stream);
}

}  // namespace

// A trip through the dispatcher would be a fifth of a small call.
at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  if (device.is_cuda()) {
    const c10::DeviceGuard guard(device);
    return at::detail::empty_generic(shape, at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                     c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype,
                                     std::nullopt);
  }
  if (!device.is_cpu()) return at::empty(shape, at::TensorOptions(dtype).device(device));
  at::Tensor tensor = at::detail::empty_cpu(shape, dtype);
  cpu::prefer_huge_pages(tensor.mutable_data_ptr(), static_cast<i64>(tensor.nbytes()));
  return tensor;
}

bool runs_on_host(c10::Device device) { return device.is_cpu() && diversion.load() == nullptr; }

bool asserts(c10::Device device) {
  const gpu::Engine* engine = device.is_cpu() ? diversion.load() : nullptr;
  return device.is_cuda() || (engine != nullptr && engine->device().asserts);
}

void run_on(c10::Device device, const plan::Problem& problem) {
  if (device.is_cuda()) {
    const c10::DeviceGuard guard(device);
    const c10::Stream stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device);
    run_with(cuda_device(device.index()).engine, problem, device, stream.native_handle());
  } else if (device.is_mps()) {
    run_with(mps_engine(), problem, device, nullptr);
  } else if (gpu::Engine* engine = diversion.load()) {
    run_with(*engine, problem, device, nullptr);
  } else {
    cpu::run(problem);
  }
}

int64_t tune(const std::string& constant, int64_t value) {
  return std::exchange(plan::constant(cuda_device(0).runtime.tunable_device(), constant),
                       static_cast<int>(value));
}

// Sends CPU tensors down the GPU path to `runtime`, or no longer if that is null. This is how a
// machine with no GPU tests that path. The runtime must last as long as the process.
extern "C" C10_EXPORT void lanefold_divert_host_tensors(gpu::Runtime* runtime) {
  static auto& engines = *new std::map<gpu::Runtime*, gpu::Engine>;
  diversion = runtime == nullptr ? nullptr : &engines.try_emplace(runtime, *runtime).first->second;
}

}  // namespace lanefold::ops
