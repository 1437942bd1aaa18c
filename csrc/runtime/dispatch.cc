// The ways in for a call: the kernels in torch's dispatcher, and the function that Python calls directly.
#include <torch/library.h>

#include "direct.h"
#include "kernels.h"
#include "reported.h"

using tto::reported;

// In autograd.cc.
torch::CppFunction autograd_kernel(const tto::CurrentOp& op);

#pragma GCC visibility push(default)
extern "C" {

// The kernels are never removed, as another thread may be inside them.
void* tto_register(tto::Op* op, const char* space, const char* name) {
  return reported([&] {
    auto* current = new tto::CurrentOp(op);
    auto* library = new torch::Library(torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__);
    for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
      auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<tto::BackendKernel>(*current));
      library->impl(name, torch::dispatch(key, std::move(kernel)));
    }
    for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA})
      library->impl(name, torch::dispatch(key, autograd_kernel(*current)));
    return current;
  });
}

void tto_redefine(tto::CurrentOp* current, tto::Op* op) { current->store(op); }

// Gives the function in direct.h.
void* tto_meet_python(const tto::Python* python) {
  tto::python = *python;
  return reinterpret_cast<void*>(tto::call_directly);
}

}  // extern "C"
#pragma GCC visibility pop
