#pragma once

#include <stdexcept>

namespace lanefold::jit {

// A kernel could not be had. Nothing has been launched when this is thrown.
struct BuildError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Trying again in this process would give the same error.
struct LastingError : BuildError {
  using BuildError::BuildError;
};

}  // namespace lanefold::jit
