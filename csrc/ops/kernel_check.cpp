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
std::vector<double> make_elements(const plan::Problem& probe, Operand operand, i64 count,
                                  std::minstd_rand& random) {
  const Dtype dtype = probe.dtype[operand];
  const bool pairs = plan::part_of(dtype) != dtype;
  const bool multiplies =
      operand == kGain || probe.fold == plan::Fold::kProd || probe.fold == plan::Fold::kCumprod;
  const bool fractions = is_floating(dtype) && is_floating(probe.element) && operand != kGain;
  const bool is_unsigned = dtype == Dtype::kBool || dtype == Dtype::kByte;
  // Both words of an int64 should matter.
  const double unit = dtype == Dtype::kLong && probe.element == Dtype::kLong ? 0x1p32 + 1 : 1;

  std::vector<double> values(count * (pairs ? 2 : 1));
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
  for (size_t k = 0; pairs && k < values.size(); k += 2) values[k + random() % 2] = 0;
  return values;
}

std::vector<double> make_values(const plan::Problem& probe, Operand operand, i64 count) {
  std::minstd_rand random(operand + 1);
  if (operand != kFlags && operand != kOffsets) return make_elements(probe, operand, count, random);
  std::vector<double> values(count);
  if (operand == kFlags) {
    // Heads are rare enough that carries cross tiles.
    for (double& flag : values)
      flag = probe.is_scan() ? random() % (probe.length() / 2 + 2) == 0 : random() % 4 > 0;
    return values;
  }
  for (double& offset : values) offset = static_cast<double>(random() % probe.length());
  values[0] = 0;
  values[1] = values[2];  // an empty segment
  values[3] = static_cast<double>(probe.length());
  std::ranges::sort(values);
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
  const bool has_nan = is_floating(problem.dtype[kInput]) && is_floating(problem.element);
  const bool indexed = (plan::main_kernel(specs).monoid().laws & kIndexed) != 0;
  // A second round has NaN, or else an extreme that is tied many times.
  for (const bool second : {false, true}) {
    if (second && !has_nan && !indexed) break;
    const bool with_nan = second && has_nan;
    plan::Problem on_device = plan::make_probe(specs, problem);
    plan::Problem on_host = on_device;

    // Every operand is a tensor of bytes, and a result that nobody writes keeps these.
    plan::PerOperand<at::Tensor> host;
    plan::PerOperand<at::Tensor> copy;
    for (const Operand operand : problem.operands()) {
      if (!problem.has(operand)) continue;
      const Dtype dtype = problem.dtype[operand];
      host[operand] = at::full({on_host.extent(operand)}, 0x55, at::kByte);
      bind(on_host, operand, host[operand]);
      if (!plan::is_result(operand)) {
        std::vector<double> values =
            make_values(on_host, operand, host[operand].numel() / plan::size_of(dtype));
        if (operand == kInput && second && !has_nan) {
          for (double& value : values) value = std::clamp(value, -3.0, 3.0);
        }
        if (operand == kInput && with_nan) {
          // Both parts of a complex number, as groupings differ in when one spreads to the other.
          for (const size_t k : {values.size() / 3, values.size() * 3 / 4})
            values[k] = values[std::min(k ^ 1, values.size() - 1)] = NAN;
        }
        convert(values.data(), Dtype::kDouble, on_host.data[operand], plan::part_of(dtype),
                std::ssize(values));
      }
      if (problem.is_number(operand)) {
        on_device.data[operand] = on_host.data[operand];
        continue;
      }
      copy[operand] = host[operand].to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true);
      bind(on_device, operand, copy[operand]);
    }

    solve(on_device);
    on_host.simplify();
    cpu::run(on_host);
    for (const Operand result : {kFirst, kSecond, kState}) {
      if (host[result].defined() &&
          !agree(copy[result].cpu(), host[result], plan::part_of(problem.dtype[result]))) {
        throw jit::BuildError(gpu::kernel_name(plan::main_kernel(specs)) +
                              " failed its known-answer check" + (with_nan ? " on NaN" : ""));
      }
    }
  }
}

}  // namespace lanefold::ops
