// How the C++ that AOTInductor writes for a model calls our ops. pytorch/inductor/packaging.py puts this into
// that file, after torch_tvm_ops.h. The package has a bundle beside the model's library, which the first call loads.
#ifndef TTO_MODEL_H_
#define TTO_MODEL_H_

#include <initializer_list>

namespace tto::model {

// An argument. A list is its length, and then its items.
struct Value {
  enum Kind { kNone, kTensor, kInt, kFloat, kBool, kText, kDevice, kList } kind;
  int64_t integer;
  double real;
  const void* pointer;
};

inline Value none() { return {Value::kNone, 0, 0, nullptr}; }
inline Value tensor(AtenTensorHandle handle) { return {Value::kTensor, 0, 0, handle}; }
inline Value integer(int64_t value) { return {Value::kInt, value, 0, nullptr}; }
inline Value real(double value) { return {Value::kFloat, 0, value, nullptr}; }
inline Value flag(bool value) { return {Value::kBool, value, 0, nullptr}; }
inline Value text(const char* bytes, int64_t size) { return {Value::kText, size, 0, bytes}; }
inline Value device(const char* bytes, int64_t size) { return {Value::kDevice, size, 0, bytes}; }
inline Value list(int64_t size) { return {Value::kList, size, 0, nullptr}; }

// Where a result goes, and what the model's code takes it to be. A dtype of -1 takes it as it comes.
struct Result {
  AtenTensorHandle* handle;
  int dtype;
  std::initializer_list<int64_t> sizes, strides;
};

using Find = const void*(const char* name);
using Call = void(const void* op, std::initializer_list<Value> arguments, std::initializer_list<Result> results);

// Nothing here may be shared with another model's library.
namespace {

[[maybe_unused]] void* loader() {
  static void* const handle = [] {
    Dl_info own{};
    dladdr(reinterpret_cast<void*>(&loader), &own);
    const std::string library = own.dli_fname;
    std::vector<std::string> names;
    return bundle::open(library.substr(0, library.rfind('/') + 1) + "torch_tvm_ops.tto", names);
  }();
  return handle;
}

struct Op {
  [[maybe_unused]] explicit Op(const char* name)
      : call(reinterpret_cast<Call*>(dlsym(loader(), "tto_call"))),
        handle(reinterpret_cast<Find*>(dlsym(loader(), "tto_find_op"))(name)) {}

  Call* call;
  const void* handle;
};

}  // namespace
}  // namespace tto::model

#endif
