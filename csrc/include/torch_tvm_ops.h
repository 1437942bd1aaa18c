// Loads a bundle into a C++ program that uses libtorch, with no Python in the process:
//
//   tto::load("ops.tto");  // from tto.save("ops.tto", builds, for_cpp=True)
//   auto op = c10::Dispatcher::singleton().findSchemaOrThrow("tvm::softmax", "");
//
// It needs only libtorch and libdl. The bundle holds the rest, starting with a loader that this header opens.
// What the two know of each other is the first two lines of the member cpp.txt, and the function `tto_load`.
#ifndef TORCH_TVM_OPS_H_
#define TORCH_TVM_OPS_H_

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

// libtorch exports its zip reader, miniz, but ships no header for it.
extern "C" {
void* mz_zip_extract_archive_file_to_heap(const char* archive, const char* member, size_t* size, unsigned flags);
unsigned long mz_adler32(unsigned long start, const unsigned char* data, size_t size);
void mz_free(void* data);
uint64_t aoti_torch_abi_version();
}

namespace tto {
namespace bundle {

inline std::optional<std::string> member(const std::string& path, const std::string& name) {
  size_t size = 0;
  const std::unique_ptr<void, void (*)(void*)> data(
      mz_zip_extract_archive_file_to_heap(path.c_str(), name.c_str(), &size, 0), mz_free);
  if (!data) return std::nullopt;
  return std::string(static_cast<const char*>(data.get()), size);
}

inline unsigned long checksum(const std::string& data) {
  return mz_adler32(1, reinterpret_cast<const unsigned char*>(data.data()), data.size());
}

// A shared library in a bundle.
struct Library {
  explicit Library(std::istream& index) { index >> name >> sum; }

  // It is written to a temporary file, which is removed at once. `dlopen` still knows it by `opened_as`.
  void* open(const std::string& path) {
    if (handle) return handle;
    const std::optional<std::string> data = member(path, name);
    TORCH_CHECK(data && checksum(*data) == sum, "it is damaged: the file ", name, " is missing or fails its checksum");
    const char* chosen = std::getenv("TMPDIR");
    const std::string folder = chosen && *chosen ? chosen : "/tmp";
    opened_as = folder + "/tto-" + name.substr(0, 16) + "-XXXXXX";
    const int descriptor = mkstemp(opened_as.data());
    FILE* file = descriptor < 0 ? nullptr : fdopen(descriptor, "wb");
    bool is_written = file && fwrite(data->data(), 1, data->size(), file) == data->size();
    is_written = file && fclose(file) == 0 && is_written;
    const int reason = errno;
    if (is_written) handle = dlopen(opened_as.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (descriptor >= 0) unlink(opened_as.c_str());
    TORCH_CHECK(is_written, "its libraries cannot be unpacked into ", folder, " (", std::strerror(reason),
                "); set TMPDIR to another folder");
    TORCH_CHECK(handle, "one of its libraries does not load: ", dlerror());
    return handle;
  }

  std::string name, opened_as;
  unsigned long sum = 0;
  void* handle = nullptr;
};

// Visible, so that every library with a copy of this header shares it.
__attribute__((visibility("default"))) inline std::mutex& loading() {
  static std::mutex mutex;
  return mutex;
}

inline std::string checked_index(const std::string& path) {
  TORCH_CHECK(access(path.c_str(), R_OK) == 0, std::strerror(errno));
  const std::optional<std::string> text = member(path, "cpp.txt");
  TORCH_CHECK(text || member(path, "manifest.json"), "it is damaged, or not a bundle");
  TORCH_CHECK(text, "it has no part for C++. Save it with tto.save(path, builds, for_cpp=True)");
  const size_t end = text->find('\n');
  const std::string index = text->substr(end + 1);
  TORCH_CHECK(text->substr(0, end) == std::to_string(checksum(index)), "it is damaged: cpp.txt fails its checksum");
  return index;
}

// torch's C++ ABI changes between releases.
inline void check_platform(std::istream& index) {
  std::string format, machine, release;
  index >> format >> machine >> release;
  TORCH_CHECK(format == "1", "it needs the torch_tvm_ops.h of a later release");
  utsname system{};
  uname(&system);
  TORCH_CHECK(machine == system.machine, "it is for another kind of CPU (", machine, ")");
  const uint64_t version = aoti_torch_abi_version();
  const std::string own = c10::str(version >> 56, ".", version >> 48 & 255, ".", version >> 40 & 255);
  TORCH_CHECK(release == own, "it is for torch ", release, ", and this is torch ", own, ". Make it again under that");
}

// Returns the loader's handle.
inline void* open(const std::string& path, std::vector<std::string>& names) {
  const std::lock_guard<std::mutex> lock(loading());
  void* loader = nullptr;
  try {
    std::istringstream index(checked_index(path));
    check_platform(index);
    loader = Library(index).open(path);
    using Load = void(const std::string&, std::istream&, std::vector<std::string>&);
    reinterpret_cast<Load*>(dlsym(loader, "tto_load"))(path, index, names);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, "cannot load ", path, ": ", error.what_without_backtrace());
  }
  return loader;
}

}  // namespace bundle

// Registers a bundle's ops with torch's dispatcher for good, and returns their names. If it throws, which it does
// with a c10::Error, none was registered. A bundle is code: load only what you trust.
inline std::vector<std::string> load(const std::string& path) {
  std::vector<std::string> names;
  bundle::open(path, names);
  return names;
}

}  // namespace tto

#endif
