#include "ops/devices.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Version.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/version.h>

#include <atomic>
#include <future>
#include <mutex>

#include "cpu/host.h"
#include "cpu/partition.h"
#include "cpu/solve.h"
#include "cuda/runtime.h"
#include "gpu/engine.h"
#include "mps/runtime.h"
#include "ops/kernel_check.h"

namespace lanefold::ops {
namespace {

// An engine, or why its runtime did not start. Neither is ever destroyed, as other threads may
// still be in an engine while the process exits.
struct Gpu {
  gpu::Engine* engine = nullptr;
  const std::string* refusal = nullptr;
};

template <class Start>
Gpu start_gpu(Start start) {
  try {
    return {new gpu::Engine(*start()), nullptr};
  } catch (const std::exception& error) {
    return {nullptr, new std::string(std::string("this GPU is not supported: ") + error.what())};
  }
}

gpu::Runtime* start_cuda(c10::DeviceIndex index) {
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  // torch calls AMD's GPUs "cuda" too.
  if (hooks.hasROCM()) throw std::runtime_error("there are no kernels for ROCm");
  // By this name the loader finds the NVRTC that torch has already loaded.
  cuda::Compiler compiler("libnvrtc.so." + std::to_string(hooks.versionCUDART() / 1000),
                          jit::DiskCache(jit::DiskCache::default_folder()));
  return new cuda::Runtime("libcuda.so.1", std::move(compiler), index);
}

// Metal's shim is in the library that has torch's CPU code.
gpu::Runtime* start_mps() {
  return new mps::Runtime(
      jit::Library::path_of(reinterpret_cast<const void*>(&at::get_cpu_capability)),
      TORCH_VERSION_MINOR);
}

std::atomic<const Gpu*> diversion = nullptr;

// Null for a device that the CPU back end serves.
const Gpu* gpu_of(c10::Device device) {
  if (device.is_cuda()) {
    constexpr size_t kDevices = std::numeric_limits<c10::DeviceIndex>::max() + 1;
    static std::array<std::once_flag, kDevices> started;
    static std::array<Gpu, kDevices> gpus;
    const c10::DeviceIndex index = device.index();
    std::call_once(started.at(index),
                   [&] { gpus[index] = start_gpu([&] { return start_cuda(index); }); });
    return &gpus[index];
  }
  if (!device.is_mps()) return diversion.load();
  static const Gpu mps = start_gpu(start_mps);
  return &mps;
}

gpu::Engine& engine_of(const Gpu& gpu) {
  TORCH_CHECK(gpu.engine != nullptr, "lanefold: ", *gpu.refusal);
  return *gpu.engine;
}

// Scratch comes from torch's allocator, which reuses it only in the order of its stream.
class TorchHost final : public gpu::Host {
 public:
  TorchHost(gpu::Engine& engine, c10::Stream stream)
      : engine_(engine),
        stream_(stream),
        handle_(stream.device().is_cuda() ? stream.native_handle() : nullptr) {}

  gpu::Stream stream() const override { return handle_; }

  gpu::Buffer allocate(i64 bytes) override {
    scratch_ = ops::allocate({bytes}, at::kByte, stream_.device());
    return {scratch_.mutable_data_ptr(), bytes, &scratch_};
  }

  // This thread may be allocating from a private pool, which its owner can audit or release, as
  // torch.compile's CUDA graphs do while they warm up. A new thread never is.
  gpu::Buffer allocate_for_good(i64 bytes) override {
    const at::Tensor* tensor = nullptr;
    const auto allocate = [&] {
      const c10::StreamGuard guard(stream_);
      tensor = new at::Tensor(ops::allocate({bytes}, at::kByte, stream_.device()));
    };
    std::async(std::launch::async, [&] { engine_.runtime().beside_captures(allocate); }).get();
    return {tensor->mutable_data_ptr(), bytes, tensor};
  }

  gpu::Verdict check(const plan::KernelSpecs& specs, const plan::Problem& problem,
                     const Solver& solve) override {
    return check_kernels({specs, engine_.device(), stream_.device(), solve,
                          [&] { engine_.runtime().wait(handle_); }},
                         problem);
  }

 private:
  gpu::Engine& engine_;
  c10::Stream stream_;
  gpu::Stream handle_;
  at::Tensor scratch_;
};

void solve_with(gpu::Engine& engine, const plan::Problem& problem, c10::Stream stream) {
  TorchHost host(engine, stream);
  engine.solve(problem, host);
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
  const Gpu* gpu = gpu_of(device);
  return gpu != nullptr && engine_of(*gpu).device().asserts;
}

const std::string* refusal(c10::Device device) {
  const Gpu* gpu = gpu_of(device);
  return gpu != nullptr ? gpu->refusal : nullptr;
}

plan::StateLayout state_layout(c10::Device device, const plan::Problem& problem) {
  return runs_on_host(device) ? cpu::state_layout(problem) : plan::state_layout(problem);
}

void solve_on(c10::Device device, const plan::Problem& problem) {
  const Gpu* gpu = gpu_of(device);
  if (gpu == nullptr) return cpu::solve(problem);
  gpu::Engine& engine = engine_of(*gpu);
  if (!device.is_cuda())
    return solve_with(engine, problem, c10::Stream(c10::Stream::DEFAULT, device));
  const c10::DeviceGuard guard(device);
  solve_with(engine, problem, c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device));
}

int64_t tune(const std::string& constant, int64_t value) {
  gpu::Engine& engine = engine_of(*gpu_of({c10::kCUDA, 0}));
  plan::Device device = engine.device();
  const int before = std::exchange(plan::constant(device, constant), static_cast<int>(value));
  engine.set_device(device);
  return before;
}

// Sends CPU tensors down the GPU path, to the runtime that `start(recipe)` gives on the recipe's
// first use, or no longer if `start` is null. This is how a machine with no GPU tests that path.
// The runtime must last as long as the process, and may describe another device each time.
extern "C" C10_EXPORT void lanefold_divert_host_tensors(gpu::Runtime* (*start)(void*),
                                                        void* recipe) {
  static auto& gpus = *new jit::Once<void*, Gpu>;
  const Gpu* gpu = start == nullptr ? nullptr : &gpus.get(recipe, [&] {
    return start_gpu([&] { return start(recipe); });
  });
  if (gpu != nullptr && gpu->engine != nullptr)
    gpu->engine->set_device(gpu->engine->runtime().device());
  diversion = gpu;
}

}  // namespace lanefold::ops
