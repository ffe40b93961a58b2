#include "cpu/host.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <cfenv>

#include "cpu/fork.h"
#include "cpu/kernels.h"
#include "jit/error.h"
#include "plan/arithmetic.h"

namespace lanefold::cpu {
namespace {

std::fenv_t float_mode() {
  std::fenv_t mode;
  std::fegetenv(&mode);
  return mode;
}

// Sets how this thread rounds and whether it flushes subnormals, until the guard is destroyed.
class FloatModeGuard {
 public:
  explicit FloatModeGuard(const std::fenv_t& mode) { std::fesetenv(&mode); }
  FloatModeGuard(const FloatModeGuard&) = delete;
  ~FloatModeGuard() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_ = float_mode();
};

}  // namespace

const InstructionSet& instruction_set() {
#define LF_INSTRUCTION_SET(name)                                                           \
  InstructionSet {                                                                         \
    #name, name::kFlagsOfBuild, name::scan_kernels, name::reduce_kernels, name::converter, \
        name::transpose                                                                    \
  }
  static const InstructionSet chosen = [] {
#ifdef __x86_64__
    // torch believes ATEN_CPU_CAPABILITY even if the processor falls short of it.
    const std::string allowed = at::get_cpu_capability();
    if (allowed == "AVX512" && __builtin_cpu_supports("avx512bw"))
      return LF_INSTRUCTION_SET(avx512);
    if (allowed.starts_with("AVX") && __builtin_cpu_supports("avx2"))
      return LF_INSTRUCTION_SET(avx2);
#endif
    return LF_INSTRUCTION_SET(baseline);
  }();
#undef LF_INSTRUCTION_SET
  return chosen;
}

int thread_count() {
  return at::in_parallel_region() || may_have_lost_threads() ? 1 : at::get_num_threads();
}

// at::parallel_for is a template that would call OpenMP from this library, and a process may hold
// several OpenMP runtimes. torch::stable::parallel_for runs inside torch, on torch's threads.
void parallel_for(i64 count, int threads, const std::function<void(i64, i64)>& work) {
  // torch.set_flush_denormal() reaches only the thread that calls it, and those that it starts.
  const std::fenv_t mode = float_mode();
  torch::stable::parallel_for(0, count, plan::ceil_div(count, threads), [&](i64 begin, i64 end) {
    const FloatModeGuard guard(mode);
    work(begin, end);
  });
}

void compile(const std::string& source, const std::string& flags, const std::string& path) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("lanefold::_compile", "");
  torch::jit::Stack stack{source, flags, path};
  op.callBoxed(stack);
  if (!stack.back().isNone()) throw jit::BuildError(stack.back().toStringRef());
}

Scratch::Scratch(i64 bytes) {
  const auto block = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(bytes));
  data_ = {block, static_cast<std::byte*>(block->get())};
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] i64 bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  size_t space = bytes;
  if (space >= 2 * kHugePage && std::align(kHugePage, kHugePage, data, space) != nullptr) {
    madvise(data, space / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace lanefold::cpu
