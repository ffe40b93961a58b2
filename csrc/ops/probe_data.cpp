#include "ops/probe_data.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

#include "plan/program.h"

namespace lanefold::ops {
namespace {

using plan::Dtype;
using plan::is_floating;

// Whether no field but a flag would have to round or cut an int64.
bool all_longs(const plan::Program& program) {
  return program.results > 0 && std::ranges::all_of(program.fields, [](Dtype dtype) {
           return dtype == Dtype::kLong || dtype == Dtype::kBool;
         });
}

// Small integers, and for products powers of two, so that the grouping hardly matters.
std::vector<double> make_elements(const plan::Problem& probe, Operand operand, i64 count,
                                  std::minstd_rand& random) {
  const Dtype dtype = probe.dtype[operand];
  const bool pairs = plan::part_of(dtype) != dtype;
  const bool is_gain = probe.zips() && operand == plan::input_operand(kGain);
  // These are exponents of terms, and large ones would make a sum round.
  const bool scales =
      operand == plan::input_operand(kThird) && probe.fold == plan::Fold::kUnboundedRecurrence;
  const bool multiplies =
      is_gain || scales || probe.fold == plan::Fold::kProd || probe.fold == plan::Fold::kCumprod;
  const bool fractions = is_floating(dtype) && is_floating(probe.element) && !is_gain;
  const bool is_unsigned = dtype == Dtype::kBool || dtype == Dtype::kByte;
  // Both words of an int64 should matter.
  const bool longs =
      probe.program == nullptr ? probe.element == Dtype::kLong : all_longs(*probe.program);
  const double unit = dtype == Dtype::kLong && longs ? 0x1p32 + 1 : 1;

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

// Flags or offsets.
std::vector<double> make_borders(const plan::Problem& probe, Operand operand, i64 count,
                                 std::minstd_rand& random) {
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

}  // namespace

bool takes_nan(const plan::Problem& probe) {
  return probe.program == nullptr && is_floating(probe.dtype[kInput]) && is_floating(probe.element);
}

std::vector<double> make_values(const plan::Problem& probe, Operand operand, i64 count, bool hard) {
  std::minstd_rand random(operand + 1);
  if (operand == kFlags || operand == kOffsets) return make_borders(probe, operand, count, random);
  if (probe.is_packed(operand)) return std::vector<double>(count);  // the identity
  std::vector<double> values = make_elements(probe, operand, count, random);
  if (operand != kInput || !hard) return values;
  if (takes_nan(probe)) {
    // Both parts of a complex number, as groupings differ in when one spreads to the other.
    for (const size_t k : {values.size() / 3, values.size() * 3 / 4})
      values[k] = values[std::min(k ^ 1, values.size() - 1)] = NAN;
  } else {
    for (double& value : values) value = std::clamp(value, -3.0, 3.0);
  }
  return values;
}

}  // namespace lanefold::ops
