#include "ops/kernel_check.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>

#include <cmath>
#include <random>

#include "cpu/kernels.h"
#include "cpu/run.h"
#include "gpu/runtime.h"
#include "gpu/source.h"
#include "plan/probe.h"

namespace lanefold::ops {
namespace {

using plan::Dtype;
using plan::is_floating;

// Small integers, and for products powers of two, so that the grouping hardly matters.
std::vector<double> make_values(const plan::Problem& probe, bool with_nan) {
  const bool pairs = plan::part_of(probe.dtype[kInput]) != probe.dtype[kInput];
  const bool multiplies = probe.fold == plan::Fold::kProd || probe.fold == plan::Fold::kCumprod;
  const bool fractions = is_floating(probe.dtype[kInput]) && is_floating(probe.element);
  const bool is_unsigned =
      probe.dtype[kInput] == Dtype::kBool || probe.dtype[kInput] == Dtype::kByte;
  // Both words of an int64 should matter.
  const double unit =
      probe.dtype[kInput] == Dtype::kLong && probe.element == Dtype::kLong ? 0x1p32 + 1 : 1;

  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): the same check every time
  std::vector<double> values(probe.lines() * probe.length() * (pairs ? 2 : 1));
  for (double& value : values) {
    const double sign = is_unsigned || random() % 2 == 0 ? 1 : -1;
    // Each size is half as likely as the one below, so that a line has one extreme or a few.
    const int size = std::countr_zero(random());
    const double factor = !is_floating(probe.element) ? 3
                          : !fractions                ? 1
                          : random() % 2 == 0         ? 2
                                                      : 0.5;
    value = sign * unit * (!multiplies ? size : size >= 8 ? factor : 1);
  }
  // A complex factor lies on one of the two axes.
  for (size_t k = 0; pairs && probe.fold != plan::Fold::kRecurrence && k < values.size(); k += 2) {
    values[k + random() % 2] = 0;
  }
  // A recurrence's gains are 1 and -1.
  for (size_t k = 0; probe.fold == plan::Fold::kRecurrence && k < values.size(); k += 2) {
    values[k] = std::copysign(1, values[k]);
  }
  if (with_nan) values[values.size() / 3] = values[values.size() * 3 / 4] = NAN;
  return values;
}

void convert(const void* from, Dtype from_dtype, void* to, Dtype to_dtype, i64 count) {
  cpu::instruction_set().converter(from_dtype, to_dtype)(static_cast<const std::byte*>(from),
                                                         static_cast<std::byte*>(to), count);
}

bool agree(const at::Tensor& actual, const at::Tensor& expected, Dtype dtype) {
  if (!is_floating(dtype)) {
    return std::memcmp(actual.const_data_ptr(), expected.const_data_ptr(), actual.nbytes()) == 0;
  }
  const i64 count = actual.numel() / plan::size_of(dtype);
  std::vector<float> a(count);
  std::vector<float> b(count);
  convert(actual.const_data_ptr(), dtype, a.data(), Dtype::kFloat, count);
  convert(expected.const_data_ptr(), dtype, b.data(), Dtype::kFloat, count);
  // Means and variances round, by a unit in the last place of a 16-bit float or a few of a float's.
  const float tolerance = plan::size_of(dtype) == 2 ? 0x1p-7F : 0x1p-18F;
  return std::ranges::equal(a, b, [&](float x, float y) {
    if (!std::isfinite(y)) return std::isnan(y) ? std::isnan(x) : x == y;
    return std::abs(x - y) <= tolerance * std::max(std::abs(y), 1.0F);
  });
}

void bind(plan::Problem& problem, Operand operand, const at::Tensor& tensor) {
  problem.data[operand] = static_cast<std::byte*>(tensor.mutable_data_ptr());
  problem.tensor[operand] = &tensor;
}

}  // namespace

void check_kernels(const plan::KernelSpecs& specs, const plan::Problem& problem, c10::Device device,
                   const std::function<void(const plan::Problem&)>& solve) {
  const bool scan = plan::job_of(problem.fold) == plan::Job::kScan;
  for (const bool with_nan : {false, true}) {
    if (with_nan && !(is_floating(problem.dtype[kInput]) && is_floating(problem.element))) break;
    plan::Problem on_device = plan::make_probe(specs, problem);
    plan::Problem on_host = on_device;
    const std::vector<double> values = make_values(on_host, with_nan);
    const i64 count = on_host.lines() * on_host.length();

    // Every operand is a tensor of bytes, and a result that nobody writes keeps these.
    plan::PerOperand<at::Tensor> host;
    plan::PerOperand<at::Tensor> copy;
    for (const Operand operand : {kInput, kFirst, kSecond}) {
      if (problem.data[operand] == nullptr) continue;
      const i64 elements = scan || operand == kInput ? count : on_host.lines();
      host[operand] = at::full({elements * plan::size_of(problem.dtype[operand])}, 0x55, at::kByte);
      bind(on_host, operand, host[operand]);
      if (operand == kInput) {
        convert(values.data(), Dtype::kDouble, on_host.data[kInput],
                plan::part_of(problem.dtype[kInput]), std::ssize(values));
      }
      copy[operand] = host[operand].to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true);
      bind(on_device, operand, copy[operand]);
    }

    solve(on_device);
    on_host.simplify();
    cpu::run(on_host);
    for (const Operand result : {kFirst, kSecond}) {
      if (host[result].defined() &&
          !agree(copy[result].cpu(), host[result], plan::part_of(problem.dtype[result]))) {
        throw gpu::BuildError(gpu::kernel_name(specs.front()) + " failed its known-answer check" +
                              (with_nan ? " on NaN" : ""));
      }
    }
  }
}

}  // namespace lanefold::ops
