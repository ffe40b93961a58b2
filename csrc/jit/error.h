#pragma once

#include <stdexcept>

namespace lanefold::jit {

// A kernel could not be compiled or loaded, or failed its check. The call has launched nothing.
struct BuildError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Trying again in this process would give the same error.
struct LastingError : BuildError {
  using BuildError::BuildError;
};

}  // namespace lanefold::jit
