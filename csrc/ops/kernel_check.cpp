#include "ops/kernel_check.h"

#include <cmath>
#include <cstring>
#include <memory>

#include "cpu/kernels.h"
#include "cpu/solve.h"
#include "ops/devices.h"
#include "ops/probe_data.h"
#include "plan/probe.h"

namespace lanefold::ops {
namespace {

using plan::Dtype;

void convert(const void* from, Dtype from_dtype, void* to, Dtype to_dtype, i64 count) {
  cpu::instruction_set().converter(from_dtype, to_dtype)(static_cast<const std::byte*>(from),
                                                         static_cast<std::byte*>(to), count);
}

std::vector<double> numbers_in(const at::Tensor& bytes, Dtype dtype) {
  std::vector<double> numbers(bytes.numel() / plan::size_of(dtype));
  convert(bytes.const_data_ptr(), dtype, numbers.data(), Dtype::kDouble, std::ssize(numbers));
  return numbers;
}

// Means and variances round, by a unit in the last place of a 16-bit float or a few of a wider one.
// For a program the CPU accumulates no wider than a GPU, and errs more.
double tolerance_of(const plan::Problem& probe, Dtype result) {
  if (plan::size_of(result) == 2) return 0x1p-7;
  if (probe.program != nullptr) return 0x1p-12;
  return result == Dtype::kDouble && plan::part_of(probe.element) == Dtype::kDouble ? 0x1p-40
                                                                                    : 0x1p-18;
}

bool agree(const std::vector<double>& actual, const std::vector<double>& expected,
           double tolerance) {
  return std::ranges::equal(actual, expected, [&](double x, double y) {
    if (!std::isfinite(y)) return std::isnan(y) ? std::isnan(x) : x == y;
    return std::abs(x - y) <= tolerance * std::max(std::abs(y), 1.0);
  });
}

// One probe, on the device and on the host. Every operand is a tensor of bytes.
class Trial {
 public:
  Trial(const Examinee& examinee, const plan::Problem& problem, bool fills, bool hard)
      : examinee_(examinee),
        on_device_(plan::make_probe(examinee.specs, problem, examinee.planned_for, fills)),
        on_host_(on_device_) {
    for (const Operand operand : problem.operands()) {
      if (problem.has(operand)) make_operand(operand, hard);
    }
  }

  // Returns false if a program's loops do not build, as where there is no compiler.
  bool solve_on_host() {
    if (on_host_.is_opaque(kFinal)) on_host_.data[kFinal] = nullptr;
    on_host_.simplify();
    try {
      cpu::solve(on_host_);
      return true;
    } catch (const jit::BuildError&) {
      return false;
    }
  }

  // This must come first, as the host then writes its results where the device gets its operands.
  void send() {
    for (const Operand operand : on_device_.operands()) {
      if (!on_device_.has(operand) || on_device_.is_number(operand)) continue;
      device_[operand] = allocate(host_[operand].sizes(), at::kByte, examinee_.device);
      copy(device_[operand], host_[operand]);
      bind(on_device_, operand, device_[operand]);
    }
    examinee_.wait();
  }

  bool device_agrees() {
    if (!are_zeros(examinee_.solve(on_device_))) return false;
    return std::ranges::all_of(on_device_.operands(), [&](Operand operand) {
      // A packed state has no numbers to compare. It is the last carry, which the results show too.
      const bool shows = plan::is_result(operand) && !on_device_.is_packed(operand);
      return !shows || !on_device_.has(operand) || result_agrees(operand);
    });
  }

 private:
  static void bind(plan::Problem& problem, Operand operand, const at::Tensor& tensor) {
    problem.data[operand] = static_cast<std::byte*>(tensor.mutable_data_ptr());
    problem.tensor[operand] = &tensor;
  }

  // On CUDA the runtime waits in torch's place, as a program may have told torch to refuse to.
  void copy(const at::Tensor& to, const at::Tensor& from) const {
    to.copy_(from, /*non_blocking=*/examinee_.device.is_cuda());
  }

  void make_operand(Operand operand, bool hard) {
    const Dtype dtype = on_host_.dtype[operand];
    const i64 bytes = on_host_.extent(operand);
    host_[operand] = allocate({bytes}, at::kByte, at::kCPU);
    bind(on_host_, operand, host_[operand]);
    if (on_device_.is_number(operand)) on_device_.data[operand] = on_host_.data[operand];
    if (plan::is_result(operand)) {
      // A result that nobody writes keeps these bytes.
      std::memset(on_host_.data[operand], 0x55, bytes);
      return;
    }
    const std::vector<double> values =
        make_values(on_host_, operand, bytes / plan::size_of(dtype), hard);
    convert(values.data(), Dtype::kDouble, on_host_.data[operand], plan::part_of(dtype),
            std::ssize(values));
  }

  at::Tensor fetch(const at::Tensor& from) const {
    at::Tensor bytes = allocate(from.sizes(), at::kByte, at::kCPU);
    copy(bytes, from);
    examinee_.wait();
    return bytes;
  }

  bool are_zeros(gpu::Buffer counters) const {
    if (counters.bytes == 0) return true;
    const at::Tensor bytes =
        fetch(static_cast<const at::Tensor*>(counters.tensor)->narrow(0, 0, counters.bytes));
    return std::ranges::count(std::span(bytes.const_data_ptr<u8>(), counters.bytes), 0) ==
           counters.bytes;
  }

  bool result_agrees(Operand operand) const {
    const at::Tensor& expected = host_[operand];
    const at::Tensor actual = fetch(device_[operand]);
    const Dtype dtype = plan::part_of(on_host_.dtype[operand]);
    if (!plan::is_floating(dtype)) {
      return std::memcmp(actual.const_data_ptr(), expected.const_data_ptr(), actual.nbytes()) == 0;
    }
    return agree(numbers_in(actual, dtype), numbers_in(expected, dtype),
                 tolerance_of(on_host_, dtype));
  }

  const Examinee& examinee_;
  plan::Problem on_device_;
  plan::Problem on_host_;
  plan::PerOperand<at::Tensor> host_;
  plan::PerOperand<at::Tensor> device_;
};

}  // namespace

gpu::Verdict check_kernels(const Examinee& examinee, const plan::Problem& problem) {
  const plan::KernelSpec& main = plan::main_kernel(examinee.specs);
  const bool has_hard = takes_nan(problem) || (main.monoid().traits & kIndexed) != 0;
  for (const auto& [applies, fills, hard] :
       {std::tuple{true, true, false}, {has_hard, true, true}, {main.any_team, false, false}}) {
    if (!applies) continue;
    // Problems are large, and this may be one of autograd's threads, which have little stack.
    const auto trial = std::make_unique<Trial>(examinee, problem, fills, hard);
    trial->send();
    if (!trial->solve_on_host()) return std::nullopt;
    if (!trial->device_agrees()) {
      return std::string("failed its known-answer check") +
             (hard && takes_nan(problem) ? " on NaN" : "");
    }
  }
  return "";
}

}  // namespace lanefold::ops
