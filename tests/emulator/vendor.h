// The controls of the stand-ins for the CUDA driver and NVRTC.
#pragma once

#include "machine.h"

namespace emulator {

// Compiles `source` into a shared library at `path`, or writes the log there and returns false.
using HostCompiler = bool (*)(const char* source, const char* name, const char* path);
inline HostCompiler host_compiler = nullptr;

// For this thread's next launch, and from its last.
inline thread_local Conditions conditions;
inline thread_local Outcome outcome;

}  // namespace emulator
