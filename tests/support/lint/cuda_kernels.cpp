// Kernels are compiled only at run time. This brings their source before clang-tidy.
#include "../../emulator/cuda_intrinsics.h"
// clang-format off
#include "kernels/platform/cuda.h"
#include "monoids/table.h"
#include "kernels/block.h"
#include "kernels/program.h"
// clang-format on
