#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "octad/octad.h"

namespace octad::test {

/// Whether `call` throws an ArgumentError that reads "<argument>: expected ...<expected>..., got ...<got>...".
inline testing::AssertionResult refuses(const std::function<void()>& call, const std::string& argument,
                                        const std::string& expected, const std::string& got) {
  try {
    call();
  } catch (const ArgumentError& error) {
    const std::string message = error.what();
    const size_t middle = message.rfind(", got ");
    if (message.starts_with(argument + ": expected ") && middle != std::string::npos &&
        message.find(expected, argument.size()) < middle && message.find(got, middle) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the message is: " << message;
  }
  return testing::AssertionFailure() << "nothing was refused";
}

}  // namespace octad::test
