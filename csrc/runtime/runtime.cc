// All of the runtime but its autograd node, and the C functions through which builder/runtime.py drives it,
// or standalone/loader.cc where there is no Python.
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include "attention.h"
#include "autograd.h"
#include "direct.h"
#include "extensions.h"
#include "kernels.h"

namespace {

thread_local std::string last_error;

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

template <typename Kernel>
void implement(torch::Library& library, const char* name, c10::DispatchKey key, const tto::CurrentOp& op) {
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op));
  library.impl(name, torch::dispatch(key, std::move(kernel)));
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* tto_last_error() { return last_error.c_str(); }

// Called once, before any op runs. A process may have several copies of the runtime, each with a namespace for
// its helper ops. `renamed` is null unless ops are registered under other names than libraries call them by.
void* tto_start(const char* space, const char* (*renamed)(const char*)) {
  return reported([&] {
    tto::renamed = renamed;
    auto* library = new torch::Library(torch::Library::FRAGMENT, space, std::nullopt, __FILE__, __LINE__);
    const std::string operands =
        "Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, bool is_causal, float? scale, bool enable_gqa";
    library->def(("attention(" + operands + ") -> (Tensor, Tensor)").c_str(),
                 torch::CppFunction::makeFromBoxedFunction<tto::attention>());
    library->def(("attention_backward(Tensor grad, Tensor output, Tensor logsumexp, " + operands +
                  ") -> (Tensor, Tensor, Tensor)").c_str(),
                 torch::CppFunction::makeFromBoxedFunction<tto::attention_backward>());
    return library;
  });
}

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
    signature->warned = quiet ? ~uint64_t{0} : 0;
    op->add(signature.get());
    return signature.release();
  });
}

// The kernels are never removed, as another thread may be inside them.
void* tto_register(tto::Op* op, const char* space, const char* name) {
  return reported([&] {
    auto* current = new tto::CurrentOp(op);
    auto* library = new torch::Library(torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__);
    implement<tto::BackendKernel>(*library, name, c10::DispatchKey::CPU, *current);
    implement<tto::BackendKernel>(*library, name, c10::DispatchKey::CUDA, *current);
    implement<tto::AutogradKernel>(*library, name, c10::DispatchKey::AutogradCPU, *current);
    implement<tto::AutogradKernel>(*library, name, c10::DispatchKey::AutogradCUDA, *current);
    return current;
  });
}

void tto_redefine(tto::CurrentOp* current, tto::Op* op) { current->store(op); }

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

// Gives the function in direct.h.
void* tto_meet_python(const tto::Python* python) {
  tto::python = *python;
  return reinterpret_cast<void*>(tto::call_directly);
}

void* tto_find(const char* name) {
  return reported([&] { return new c10::OperatorHandle(tto::find_operator(name)); });
}

}  // extern "C"
#pragma GCC visibility pop
