// The entry points that we use of the CUDA driver and NVRTC. They are declared here and found at
// run time, so that a build needs no toolkit and an import does no CUDA work.
#pragma once

#include <cstddef>

#include "jit/library.h"

namespace lanefold::cuda {

using jit::Library;
using Handle = void*;

// Every entry point but nvrtcGetErrorString returns a status, which is 0 for success.
struct Driver {
  static constexpr int kMultiprocessorCount = 16;
  static constexpr int kMaxThreadsPerMultiprocessor = 39;
  static constexpr int kComputeCapabilityMajor = 75;
  static constexpr int kComputeCapabilityMinor = 76;
  static constexpr int kMaxSharedMemoryPerMultiprocessor = 81;
  static constexpr int kReservedSharedMemoryPerBlock = 111;
  static constexpr int kCaptureModeRelaxed = 2;
  static constexpr int kOutOfMemory = 2;

  Library library;
  LF_IMPORT(cuInit, unsigned flags);
  LF_IMPORT(cuDriverGetVersion, int* version);
  LF_IMPORT(cuGetErrorString, int status, const char** text);
  LF_IMPORT(cuDeviceGet, int* device, int ordinal);
  LF_IMPORT(cuDeviceGetAttribute, int* value, int attribute, int device);
  LF_IMPORT(cuDevicePrimaryCtxRetain, Handle* context, int device);
  LF_IMPORT(cuCtxGetCurrent, Handle* context);
  LF_IMPORT(cuCtxSetCurrent, Handle context);
  LF_IMPORT(cuThreadExchangeStreamCaptureMode, int* mode);
  LF_IMPORT(cuStreamIsCapturing, Handle stream, int* status);
  LF_IMPORT(cuStreamGetId, Handle stream, unsigned long long* id);
  LF_IMPORT(cuStreamSynchronize, Handle stream);
  LF_IMPORT(cuModuleLoadData, Handle* module, const void* image);
  LF_IMPORT(cuModuleGetFunction, Handle* function, Handle module, const char* name);
  LF_IMPORT(cuMemsetD8Async, void* data, unsigned char value, size_t bytes, Handle stream);
  LF_IMPORT(cuLaunchKernel, Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
            unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
            Handle stream, void** parameters, void** extra);
};

struct Nvrtc {
  Library library;
  LF_IMPORT(nvrtcGetNumSupportedArchs, int* count);
  LF_IMPORT(nvrtcGetSupportedArchs, int* architectures);
  LF_IMPORT(nvrtcCreateProgram, Handle* program, const char* source, const char* name, int headers,
            const char* const* header_sources, const char* const* header_names);
  LF_IMPORT(nvrtcDestroyProgram, Handle* program);
  LF_IMPORT(nvrtcCompileProgram, Handle program, int count, const char* const* options);
  LF_IMPORT(nvrtcGetProgramLogSize, Handle program, size_t* bytes);
  LF_IMPORT(nvrtcGetProgramLog, Handle program, char* log);
  LF_IMPORT(nvrtcGetCUBINSize, Handle program, size_t* bytes);
  LF_IMPORT(nvrtcGetCUBIN, Handle program, char* cubin);
  LF_IMPORT(nvrtcGetPTXSize, Handle program, size_t* bytes);
  LF_IMPORT(nvrtcGetPTX, Handle program, char* ptx);
  const char* (*nvrtcGetErrorString)(int status) =
      reinterpret_cast<const char* (*)(int)>(library.find("nvrtcGetErrorString"));
};

}  // namespace lanefold::cuda
