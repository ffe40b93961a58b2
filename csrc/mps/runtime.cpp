#include "mps/runtime.h"

#include <algorithm>
#include <functional>

namespace lanefold::mps {
namespace {

constexpr unsigned kArgumentsSlot = 30;  // see kernels/platform/metal.h

// The shim can pass bytes only from torch 2.14. Before that, its 31 slots take one int64 each,
// which is too few, so this calls the method that the newer shim wraps,
// MetalKernelFunction::setArg.
std::function<int(Handle, unsigned, const void*, uint64_t)> find_set_bytes(
    const jit::Library& library, int torch_minor) {
  if (torch_minor >= 14) {
    return reinterpret_cast<int (*)(Handle, unsigned, const void*, uint64_t)>(
        library.find("torch_mps_set_arg_bytes"));
  }
  const auto method = reinterpret_cast<void (*)(Handle, unsigned, const void*, uint64_t)>(
      library.find("_ZN2at6native3mps19MetalKernelFunction6setArgEjPKvy"));
  return [method](auto... arguments) {
    method(arguments...);
    return 0;
  };
}

}  // namespace

Runtime::Runtime(const std::string& torch_library, int torch_minor)
    : shim_{jit::Library(torch_library)}, set_bytes_(find_set_bytes(shim_.library, torch_minor)) {
  if (torch_minor >= 13) {
    error_text_ = reinterpret_cast<decltype(error_text_)>(
        shim_.library.find("torch_exception_get_what_without_backtrace"));
  }
}

// torch keeps the error text for each thread, so the thread whose call failed must ask for it.
std::string Runtime::last_error() const {
  return error_text_ != nullptr ? error_text_() : "torch has printed the cause";
}

std::string_view Runtime::library() const {
  return
#include "metal_library.inc"  // written by setup.py
      ;
}

// The library owns the function, so it is never freed. Metal keeps compiled shaders on disk itself.
gpu::Function Runtime::build(const std::string& source, const std::string& name) {
  const std::scoped_lock lock(building_);
  Handle shaders = nullptr;
  Handle function = nullptr;
  if (shim_.aoti_torch_mps_create_shader_library(source.c_str(), &shaders) != 0 ||
      shim_.aoti_torch_mps_get_kernel_function(shaders, name.c_str(), &function) != 0) {
    throw jit::LastingError(name + " did not compile: " + last_error());
  }
  return function;
}

void Runtime::clear(gpu::Buffer /*buffer*/, gpu::Stream /*stream*/) {
  throw std::logic_error("only a single pass clears scratch, and Metal cannot run one");
}

void Runtime::launch(gpu::Function function, i64 blocks, int threads, gpu::Buffers buffers,
                     std::span<const i64> arguments, gpu::Stream /*stream*/) {
  std::string failure;
  const auto check = [&](int status) {
    if (status != 0 && failure.empty()) failure = "Metal: " + last_error();
  };
  // Metal's validation wants a buffer in every writable slot, even one that the kernel never uses.
  const auto is_tensor = [](const gpu::Buffer& buffer) { return buffer.tensor != nullptr; };
  const void* const filler = std::ranges::find_if(buffers, is_tensor)->tensor;
  // This runs on the stream's queue, one block at a time.
  std::function<void()> encode = [&] {
    check(shim_.aoti_torch_mps_start_encoding(function));
    for (unsigned slot = 0; slot < buffers.size(); ++slot) {
      const void* tensor = buffers[slot].tensor != nullptr ? buffers[slot].tensor : filler;
      check(shim_.aoti_torch_mps_set_arg_tensor(function, slot, tensor));
    }
    check(set_bytes_(function, kArgumentsSlot, arguments.data(), arguments.size_bytes()));
    // A grid is counted in threads, and has at most 2^32 of them along one axis.
    const std::array<uint64_t, 2> grid{static_cast<uint64_t>(threads),
                                       static_cast<uint64_t>(blocks)};
    const std::array<uint64_t, 2> group{static_cast<uint64_t>(threads), 1};
    if (!failure.empty()) return;
    check(shim_.aoti_torch_mps_dispatch_array_with_group_size(function, grid.data(), 2,
                                                              group.data(), 2));
  };
  const std::scoped_lock lock(encoding_);
  check(shim_.aoti_torch_mps_run_command_block(
      function, [](Handle, void* block) { (*static_cast<std::function<void()>*>(block))(); },
      &encode));
  if (!failure.empty()) throw std::runtime_error(failure);
}

}  // namespace lanefold::mps
