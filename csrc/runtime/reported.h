// How the runtime's C functions report an error.
#pragma once

#include <c10/util/Exception.h>

#include <string>

namespace tto {

inline thread_local std::string last_error;

// Null on failure, with the reason in tto_last_error.
template <typename Body>
void* reported(Body body) noexcept {
  try {
    return body();
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return nullptr;
}

}  // namespace tto
