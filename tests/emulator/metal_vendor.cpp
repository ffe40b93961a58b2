// Stand-ins for torch's Metal shim, with Metal's limits. A "library" is a shared library for the
// host. NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): torch's names
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <set>

#include "vendor.h"

namespace emulator {
namespace {

constexpr unsigned kSlots = 31;
constexpr unsigned kConstantSlot = 30;  // the only one that our kernels do not declare writable
constexpr uint64_t kMostInlineBytes = 4096;
constexpr ptrdiff_t kMostThreadgroupBytes = 32 << 10;
constexpr uint64_t kMostThreads = 1024;

// Each thread stands for a stream, and what a kernel does not bind is left from the one before.
thread_local struct Encoder {
  const Kernel* function = nullptr;
  std::array<void*, kSlots> slots{};
  std::array<int64_t, kMostInlineBytes / 8> bytes{};
} encoder;

thread_local bool in_command_block = false;
thread_local std::string last_error;

int fail(const std::string& why) {
  last_error = why;
  return 1;
}

int check_slot(const Kernel* function, unsigned slot) {
  if (!in_command_block || encoder.function != function)
    return fail("the function is not encoding");
  return slot < kSlots ? 0 : fail("Metal has 31 argument slots");
}

}  // namespace

EMULATOR_API const char* torch_exception_get_what_without_backtrace() { return last_error.c_str(); }

EMULATOR_API int aoti_torch_mps_create_shader_library(const char* source, void** shaders) {
  const TemporaryFile file;
  if (!host_compiler("metal", source, "", file.path.c_str())) return fail(file.contents());
  *shaders = dlopen(file.path.c_str(), RTLD_NOW | RTLD_LOCAL);
  return *shaders != nullptr ? 0 : fail(dlerror());
}

EMULATOR_API int aoti_torch_mps_get_kernel_function(void* shaders, const char* name,
                                                    Kernel** function) {
  *function = find_kernel(shaders, name);
  if (*function == nullptr) return fail("Failed to create function state object");
  const ptrdiff_t shared = (*function)->shared_end - (*function)->shared_begin;
  return shared <= kMostThreadgroupBytes ? 0 : fail("threadgroup memory exceeds 32 KiB");
}

EMULATOR_API int aoti_torch_mps_run_command_block(void* function, void (*block)(void*, void*),
                                                  void* data) {
  // torch keeps the encoder in the function, so a second stream would take the first one's place.
  static std::mutex mutex;
  static std::set<void*> encoding;
  if (const std::scoped_lock lock(mutex); !encoding.insert(function).second)
    return fail("two streams share the function's encoder");
  in_command_block = true;
  block(function, data);
  in_command_block = false;
  encoder.function = nullptr;
  const std::scoped_lock lock(mutex);
  encoding.erase(function);
  return 0;
}

EMULATOR_API int aoti_torch_mps_start_encoding(const Kernel* function) {
  encoder.function = function;
  return check_slot(function, 0);
}

EMULATOR_API int aoti_torch_mps_set_arg_tensor(const Kernel* function, unsigned slot,
                                               const void* tensor) {
  if (check_slot(function, slot) != 0) return 1;
  if (!tensor_data.contains(tensor)) return fail("not a tensor of this launch");
  encoder.slots[slot] = tensor_data[tensor];
  return 0;
}

EMULATOR_API int torch_mps_set_arg_bytes(const Kernel* function, unsigned slot, const void* data,
                                         uint64_t bytes) {
  if (check_slot(function, slot) != 0 || slot != kConstantSlot || bytes == 0 ||
      bytes > kMostInlineBytes)
    std::abort();  // as Metal's validation does
  std::ranges::fill(encoder.bytes, -1);
  encoder.slots[slot] = std::memcpy(encoder.bytes.data(), data, bytes);
  return 0;
}

EMULATOR_API void _ZN2at6native3mps19MetalKernelFunction6setArgEjPKvy(const Kernel* function,
                                                                      unsigned slot,
                                                                      const void* data,
                                                                      uint64_t bytes) {
  torch_mps_set_arg_bytes(function, slot, data, bytes);
}

// The grid is in threads. Groups that it does not fill are cut short, which no kernel here expects.
EMULATOR_API int aoti_torch_mps_dispatch_array_with_group_size(const Kernel* function,
                                                               const uint64_t* grid, size_t rank,
                                                               const uint64_t* group,
                                                               size_t group_rank) {
  if (check_slot(function, 0) != 0) return 1;
  if (rank != 2 || group_rank != 2 || group[1] != 1 || grid[0] != group[0])
    return fail("the emulator takes one whole group for each row of the grid");
  if (group[0] > kMostThreads || grid[1] == 0 || grid[1] >> 32 != 0)
    return fail("the grid is out of range");

  // No group may count on another's progress, and subnormal numbers may be flushed.
  Conditions on_metal = conditions;
  on_metal.resident_blocks = 1;
  on_metal.flushes_subnormals = true;
  outcome = run(*function, grid[1], group[0], encoder.slots.data(), on_metal);
  return outcome.fault.empty() ? 0 : fail(outcome.fault);
}

}  // namespace emulator
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
