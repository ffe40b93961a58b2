#include "jit/library.h"

#include <dlfcn.h>

#include "jit/error.h"

namespace lanefold::jit {

Library::Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw BuildError(dlerror());
}

void* Library::find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) throw BuildError(dlerror());
  return address;
}

std::string Library::path_of(const void* function) {
  Dl_info info{};
  if (dladdr(function, &info) == 0) throw BuildError("no loaded library has that function");
  return info.dli_fname;
}

}  // namespace lanefold::jit
