// Stand-ins for the entry points of the CUDA driver and NVRTC, as the GPU of `installation`
// would answer them. A "cubin" is a shared library for the host.
// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names
#include <array>
#include <cstring>
#include <utility>

#include "vendor.h"

namespace emulator {
namespace {

constexpr int kInvalidValue = 1;
constexpr int kCompilationFailed = 6;
constexpr int kNoDevice = 100;
constexpr int kInvalidImage = 200;
constexpr int kInvalidContext = 201;
constexpr int kNotFound = 500;
constexpr int kLaunchFailed = 719;
constexpr int kCaptureUnsupported = 900;
constexpr int kRelaxed = 2;
constexpr ptrdiff_t kMostSharedBytes = 48 << 10;
constexpr std::array kArchitectures{70, 75, 80, 86, 89, 90, 100, 120};

// From the table of compute capabilities in the CUDA C++ Programming Guide.
struct Multiprocessor {
  int threads;
  int shared_kib;
};
Multiprocessor multiprocessor_of(int architecture) {
  switch (architecture) {
    case 70: return {2048, 96};
    case 75: return {1024, 64};
    case 80: return {2048, 164};
    case 90:
    case 100: return {2048, 228};
    default: return {1536, 100};
  }
}

int primary_context;
thread_local void* current_context = nullptr;
thread_local int capture_mode = 0;

struct Program {
  std::string source;
  std::string name;
  std::string log{};
  std::string image{};  // its size as text, a newline, then the library
};

int give_size(const std::string& text, size_t* bytes) {
  *bytes = text.size() + 1;
  return 0;
}

int give(const std::string& text, char* to) {
  std::memcpy(to, text.c_str(), text.size() + 1);
  return 0;
}

}  // namespace

EMULATOR_API int cuInit(unsigned flags) {
  return flags != 0 ? kInvalidValue : installation.has_driver ? 0 : kNoDevice;
}

EMULATOR_API int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

EMULATOR_API int cuGetErrorString(int status, const char** text) {
  *text = status == kLaunchFailed ? outcome.fault.c_str() : "refused by the emulator";
  return 0;
}

EMULATOR_API int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

EMULATOR_API int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  const int architecture = installation.architecture;
  const Multiprocessor each = multiprocessor_of(architecture);
  const std::map<int, int> attributes{{16, 132},
                                      {39, each.threads},
                                      {75, architecture / 10},
                                      {76, architecture % 10},
                                      {81, each.shared_kib << 10},
                                      {111, architecture >= 80 ? 1024 : 0}};
  if (!attributes.contains(attribute)) return kInvalidValue;
  *value = attributes.at(attribute);
  return 0;
}

EMULATOR_API int cuDevicePrimaryCtxRetain(void** context, int /*device*/) {
  *context = &primary_context;
  return 0;
}

EMULATOR_API int cuCtxGetCurrent(void** context) {
  *context = current_context;
  return 0;
}

EMULATOR_API int cuCtxSetCurrent(void* context) {
  current_context = context;
  return 0;
}

EMULATOR_API int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

EMULATOR_API int cuStreamIsCapturing(void* /*stream*/, int* status) {
  *status = stream.capturing ? 1 : 0;
  return current_context == &primary_context ? 0 : kInvalidContext;
}

EMULATOR_API int cuStreamGetId(void* /*stream*/, unsigned long long* id) {
  *id = stream.id;
  return current_context == &primary_context ? 0 : kInvalidContext;
}

// As if another thread were always capturing a graph.
EMULATOR_API int cuStreamSynchronize(void* /*stream*/) {
  return stream.capturing || capture_mode != kRelaxed ? kCaptureUnsupported : 0;
}

EMULATOR_API int cuModuleLoadData(void** module, const char* image) {
  if (current_context != &primary_context) return kInvalidContext;
  if (capture_mode != kRelaxed) return kCaptureUnsupported;
  char* library = nullptr;
  const auto bytes = std::strtol(image, &library, 10);
  const TemporaryFile file;
  std::ofstream(file.path, std::ios::binary).write(library + 1, bytes);
  *module = dlopen(file.path.c_str(), RTLD_NOW | RTLD_LOCAL);
  return *module == nullptr ? kInvalidImage : 0;
}

EMULATOR_API int cuModuleGetFunction(Kernel** function, void* module, const char* name) {
  *function = find_kernel(module, name);
  if (*function == nullptr) return kNotFound;
  return (*function)->shared_end - (*function)->shared_begin > kMostSharedBytes ? kInvalidImage : 0;
}

EMULATOR_API int cuMemsetD8Async(void* data, unsigned char value, size_t bytes, void* /*stream*/) {
  if (current_context != &primary_context) return kInvalidContext;
  std::memset(data, value, bytes);
  return 0;
}

EMULATOR_API int cuLaunchKernel(const Kernel* function, unsigned grid_x, unsigned grid_y,
                                unsigned grid_z, unsigned block_x, unsigned block_y,
                                unsigned block_z, unsigned shared_bytes, void* /*stream*/,
                                void** parameters, void** extra) {
  if (current_context != &primary_context) return kInvalidContext;
  const bool simple =
      grid_y * grid_z * block_y * block_z == 1 && shared_bytes == 0 && extra == nullptr;
  const bool fits = grid_x > 0 && grid_x < 1U << 31 && block_x > 0 && block_x <= 1024;
  if (!simple || !fits) return kInvalidValue;
  outcome = run(*function, grid_x, block_x, parameters, conditions);
  return outcome.fault.empty() ? 0 : kLaunchFailed;
}

EMULATOR_API int nvrtcGetNumSupportedArchs(int* count) {
  *count = kArchitectures.size();
  return 0;
}

EMULATOR_API int nvrtcGetSupportedArchs(int* architectures) {
  std::memcpy(architectures, kArchitectures.data(), sizeof(kArchitectures));
  return 0;
}

EMULATOR_API const char* nvrtcGetErrorString(int /*status*/) { return "NVRTC_ERROR_COMPILATION"; }

EMULATOR_API int nvrtcCreateProgram(Program** program, const char* source, const char* name,
                                    int /*headers*/, const char* const* /*header_sources*/,
                                    const char* const* /*header_names*/) {
  *program = new Program{source, name};
  return 0;
}

EMULATOR_API int nvrtcDestroyProgram(Program** program) {
  delete std::exchange(*program, nullptr);
  return 0;
}

EMULATOR_API int nvrtcCompileProgram(Program* program, int /*count*/,
                                     const char* const* /*options*/) {
  if (program->source.empty()) {
    program->image = "// V0.0." + std::to_string(installation.nvrtc_patch);
    return 0;
  }
  const TemporaryFile file;
  const bool built =
      host_compiler("cuda", program->source.c_str(), program->name.c_str(), file.path.c_str());
  const std::string contents = file.contents();
  if (!built) {
    program->log = contents;
    return kCompilationFailed;
  }
  program->image = std::to_string(contents.size()) + "\n" + contents;
  return 0;
}

EMULATOR_API int nvrtcGetProgramLogSize(Program* p, size_t* bytes) {
  return give_size(p->log, bytes);
}
EMULATOR_API int nvrtcGetProgramLog(Program* p, char* log) { return give(p->log, log); }
EMULATOR_API int nvrtcGetCUBINSize(Program* p, size_t* bytes) { return give_size(p->image, bytes); }
EMULATOR_API int nvrtcGetCUBIN(Program* p, char* cubin) { return give(p->image, cubin); }
EMULATOR_API int nvrtcGetPTXSize(Program* p, size_t* bytes) { return give_size(p->image, bytes); }
EMULATOR_API int nvrtcGetPTX(Program* p, char* ptx) { return give(p->image, ptx); }

}  // namespace emulator
// NOLINTEND(readability-identifier-naming)
