// This machine's devices, and the architectures whose code each can run. spec/target.py names them.
#pragma once

#include <ATen/Version.h>
#include <dlfcn.h>

#include <string>
#include <vector>

#include "../abi.h"

namespace tto {

struct Processor {
  int index;                       // of a GPU, or -1 for the CPU
  std::vector<std::string> archs;  // the best first
};

inline Processor the_cpu() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return {-1, {"cpu_avx512", "cpu_avx2", "cpu"}};
  if (capability == "AVX2") return {-1, {"cpu_avx2", "cpu"}};
  return {-1, {"cpu"}};
}

// None, if there is no driver. It makes no CUDA context.
inline std::vector<Processor> the_gpus() {
  enum { kMajor = 75, kMinor = 76 };
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return {};
  const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  const auto attribute = reinterpret_cast<int (*)(int*, int, int)>(dlsym(driver, "cuDeviceGetAttribute"));
  int devices = 0;
  if (!start || !count || !attribute || start(0) || count(&devices)) return {};
  std::vector<Processor> gpus;
  for (int index = 0; index < devices && index < TTO_MAX_DEVICES; ++index) {
    int major = 0, minor = 0;
    if (attribute(&major, kMajor, index) || attribute(&minor, kMinor, index)) continue;
    gpus.push_back({index, {}});
    // Before Hopper, machine code runs on later chips of its generation.
    for (const int oldest = major < 9 ? 0 : minor; minor >= oldest; --minor)
      gpus.back().archs.push_back("sm_" + std::to_string(major * 10 + minor));
  }
  return gpus;
}

}  // namespace tto
