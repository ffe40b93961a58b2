#include "cuda/compiler.h"

#include <algorithm>
#include <memory>

namespace lanefold::cuda {
namespace {

constexpr std::string_view kMachineCode = "-arch=sm_";
constexpr std::string_view kPtx = "-arch=compute_";

// If the compiler chose where to fuse multiply-adds, two schedules could round differently.
std::array<const char*, 3> options_for(const std::string& target) {
  return {target.c_str(), "-std=c++14", "-fmad=false"};
}

}  // namespace

Compiler::Compiler(const std::string& nvrtc_library, jit::DiskCache cache)
    : nvrtc_{Library(nvrtc_library)}, cache_(std::move(cache)) {
  int count = 0;
  check(nvrtc_.nvrtcGetNumSupportedArchs(&count));
  architectures_.resize(count);
  check(nvrtc_.nvrtcGetSupportedArchs(architectures_.data()));
  // nvrtcVersion omits the patch level, which may fix a miscompile. The header of any PTX has it.
  release_ = translate("", "release", std::string(kPtx) + std::to_string(architectures_.back()));
}

void Compiler::check(int status) const {
  if (status != 0) throw jit::BuildError(nvrtc_.nvrtcGetErrorString(status));
}

std::string Compiler::target(int architecture) const {
  // NVRTC lists its architectures in rising order.
  const auto newer = std::ranges::upper_bound(architectures_, architecture);
  if (newer == architectures_.begin()) {
    throw jit::LastingError("torch's NVRTC no longer compiles for sm_" +
                            std::to_string(architecture));
  }
  return std::string(newer[-1] == architecture ? kMachineCode : kPtx) + std::to_string(newer[-1]);
}

std::string Compiler::key(const std::string& source, int architecture) const {
  const std::string flag = target(architecture);
  std::string key = release_;
  for (const char* option : options_for(flag)) key.append(" ").append(option);
  return key.append("\n").append(source);
}

std::string Compiler::compile(const std::string& source, const std::string& name,
                              int architecture) const {
  const std::string entry = key(source, architecture);
  if (auto image = cache_.find(entry)) return *std::move(image);
  std::string image = translate(source, name, target(architecture));
  cache_.keep(entry, image);
  return image;
}

std::string Compiler::translate(const std::string& source, const std::string& name,
                                const std::string& target) const {
  const auto options = options_for(target);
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
    throw jit::LastingError(name + " did not compile: " + nvrtc_.nvrtcGetErrorString(status) +
                            "\n" + fetch(nvrtc_.nvrtcGetProgramLogSize, nvrtc_.nvrtcGetProgramLog));
  }
  return target.starts_with(kMachineCode) ? fetch(nvrtc_.nvrtcGetCUBINSize, nvrtc_.nvrtcGetCUBIN)
                                          : fetch(nvrtc_.nvrtcGetPTXSize, nvrtc_.nvrtcGetPTX);
}

}  // namespace lanefold::cuda
