#include "cuda/api.h"

#include <dlfcn.h>

namespace lanefold::cuda {

Library::Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw gpu::BuildError(dlerror());
}

void* Library::find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) throw gpu::BuildError(dlerror());
  return address;
}

}  // namespace lanefold::cuda
