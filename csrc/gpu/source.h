// The few lines that turn the library of kernels into one kernel.
#pragma once

#include <string>

#include "plan/kernels.h"

namespace lanefold::gpu {

// The name that profilers show, such as lanefold_scan_Cumsum_Float.
std::string kernel_name(const plan::KernelSpec& spec);

// The user's program if there is one, the configuration and the entry point.
std::string entry_source(const plan::KernelSpec& spec);

}  // namespace lanefold::gpu
