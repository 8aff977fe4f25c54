#pragma once

#include <stdexcept>

namespace octad {

/// An argument was refused, and nothing was written. The message names it, what was expected and what arrived.
class ArgumentError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The device could not do the work: no driver, a build without CUDA, a failed launch.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace octad
