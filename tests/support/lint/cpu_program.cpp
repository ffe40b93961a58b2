// The loops for a user's program are compiled only at run time. This brings them before clang.
// clang-format off
#include "cpu/simd/program.h"
#include "program.h"
// clang-format on

LF_EXPORT(cpu::LF_ISA::own_kernels<UserProgram, true, true, 1, 2>())
