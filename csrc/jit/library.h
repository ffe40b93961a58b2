// A shared library that is opened at run time, so that a build needs nothing of a vendor's.
#pragma once

#include <string>

namespace lanefold::jit {

// The library is never closed. The constructor and `find` throw BuildError.
class Library {
 public:
  explicit Library(const std::string& name);
  void* find(const char* symbol) const;

  // The loaded library that has this function.
  static std::string path_of(const void* function);

 private:
  void* handle_;
};

}  // namespace lanefold::jit

// Declares a pointer to the entry point `name` of the member `library`, which returns a status.
#define LF_IMPORT(name, ...) \
  int (*name)(__VA_ARGS__) = reinterpret_cast<int (*)(__VA_ARGS__)>(library.find(#name))
