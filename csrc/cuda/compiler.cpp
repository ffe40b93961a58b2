#include "cuda/compiler.h"

#include <algorithm>
#include <memory>

namespace lanefold::cuda {

Compiler::Compiler(const std::string& nvrtc_library, jit::DiskCache cache)
    : nvrtc_{Library(nvrtc_library)}, cache_(std::move(cache)) {
  int major = 0;
  int minor = 0;
  check(nvrtc_.nvrtcVersion(&major, &minor));
  version_ = std::to_string(major) + "." + std::to_string(minor);
  int count = 0;
  check(nvrtc_.nvrtcGetNumSupportedArchs(&count));
  architectures_.resize(count);
  check(nvrtc_.nvrtcGetSupportedArchs(architectures_.data()));
}

void Compiler::check(int status) const {
  if (status != 0) throw jit::BuildError(nvrtc_.nvrtcGetErrorString(status));
}

std::string Compiler::compile(const std::string& source, const std::string& name,
                              int architecture) const {
  // NVRTC lists its architectures in rising order.
  const auto newer = std::ranges::upper_bound(architectures_, architecture);
  if (newer == architectures_.begin()) {
    throw jit::BuildError("NVRTC " + version_ + " is too new for sm_" +
                          std::to_string(architecture));
  }
  const bool native = newer[-1] == architecture;
  const std::string target = (native ? "-arch=sm_" : "-arch=compute_") + std::to_string(newer[-1]);
  // Fusing at the compiler's whim would let two schedules round differently.
  const std::array options{target.c_str(), "-std=c++14", "-fmad=false"};

  std::string key = "NVRTC " + version_;
  for (const char* option : options) key.append(" ").append(option);
  key.append("\n").append(source);
  if (auto image = cache_.find(key)) return *std::move(image);

  Handle program = nullptr;
  check(nvrtc_.nvrtcCreateProgram(&program, source.c_str(), name.c_str(), 0, nullptr, nullptr));
  const std::unique_ptr<Handle, int (*)(Handle*)> owner(&program, nvrtc_.nvrtcDestroyProgram);
  const auto fetch = [&](auto get_size, auto get) {
    size_t bytes = 0;
    check(get_size(program, &bytes));
    std::string text(bytes, '\0');
    check(get(program, text.data()));
    return text;
  };
  if (const int status = nvrtc_.nvrtcCompileProgram(program, options.size(), options.data())) {
    throw jit::BuildError(name + " did not compile: " + nvrtc_.nvrtcGetErrorString(status) + "\n" +
                          fetch(nvrtc_.nvrtcGetProgramLogSize, nvrtc_.nvrtcGetProgramLog));
  }
  std::string image = native ? fetch(nvrtc_.nvrtcGetCUBINSize, nvrtc_.nvrtcGetCUBIN)
                             : fetch(nvrtc_.nvrtcGetPTXSize, nvrtc_.nvrtcGetPTX);
  cache_.keep(key, image);
  return image;
}

}  // namespace lanefold::cuda
