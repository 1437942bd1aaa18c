// The C functions through which builder/runtime.py drives the runtime, or standalone/loader.cc where there is no
// Python. A few more are in the other .cc files, which are apart only so that they compile side by side.
#include <torch/csrc/stable/c/shim.h>

#include "extensions.h"
#include "reported.h"

using tto::reported;

#pragma GCC visibility push(default)
extern "C" {

const char* tto_last_error() { return tto::last_error.c_str(); }

void* tto_declare(int num_arguments, int is_traced) {
  return reported([&] { return new tto::Op(num_arguments, is_traced); });
}

// A `quiet` signature does not report the arguments that it copies.
void* tto_describe(tto::Op* op, const char* description, const char* title, int quiet) {
  return reported([&] {
    tto::Tokens tokens(description);
    auto signature = std::make_unique<tto::Signature>(tokens, title);
    TORCH_CHECK(op->is_traced ? signature->is_traced : signature->num_arguments == op->num_arguments, title,
                " does not fit the op's schema");
    signature->reported_copies = quiet ? ~uint64_t{0} : 0;
    op->add(signature.get());
    return signature.release();
  });
}

void* tto_install(tto::Signature* signature, const char* description, const char* path) {
  return reported([&] {
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(library, dlerror());
    auto* version = static_cast<const int*>(dlsym(library, "tto_abi_version"));
    TORCH_CHECK(version && *version <= TTO_ABI_VERSION, path, " was built by a newer torch-tvm-ops");
    *static_cast<TtoServices*>(dlsym(library, "tto_services")) = tto::kServices;
    if (void* more = dlsym(library, "tto_torch_services")) *static_cast<TtoTorchServices*>(more) = {tto::call_extension};
    if (void* threads = dlsym(library, "tto_parallel_for"))
      *static_cast<decltype(&torch_parallel_for)*>(threads) = torch_parallel_for;
    tto::Tokens tokens(description);
    auto* variant = new tto::Variant(tokens);
    variant->entry = reinterpret_cast<TVMFFISafeCallType>(dlsym(library, "tto_main"));
    variant->uses_ffi = !dlsym(library, "tto_only_uses_services");
    signature->add(variant);
    return variant;
  });
}

void* tto_derive_gradient(tto::Signature* signature, const char* description,
                          decltype(tto::DerivedGradient::record) record) {
  return reported([&] {
    tto::Tokens tokens(description);
    auto* gradient = new tto::DerivedGradient(tokens);
    gradient->record = record;
    gradient->next = signature->gradients;
    signature->gradients = gradient;
    return gradient;
  });
}

void* tto_register_gradient(tto::Op* op, const char* recorder) {
  return reported([&] {
    op->recorder = new c10::OperatorHandle(tto::find_operator(recorder));
    return op;
  });
}

void tto_watch_allocations(int change) { tto::allocation_watchers += change; }

void* tto_find(const char* name) {
  return reported([&] { return new c10::OperatorHandle(tto::find_operator(name)); });
}

}  // extern "C"
#pragma GCC visibility pop
