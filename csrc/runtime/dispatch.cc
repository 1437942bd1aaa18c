// The ways in for a call: the kernels in torch's dispatcher, and the function that Python calls directly. They
// are compiled apart from runtime.cc only so that both are done sooner.
#include <torch/library.h>

#include "autograd.h"
#include "direct.h"
#include "kernels.h"
#include "reported.h"

using tto::reported;

namespace {

template <typename Kernel>
void implement(torch::Library& library, const char* name, c10::DispatchKey key, const tto::CurrentOp& op) {
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op));
  library.impl(name, torch::dispatch(key, std::move(kernel)));
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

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

// Gives the function in direct.h.
void* tto_meet_python(const tto::Python* python) {
  tto::python = *python;
  return reinterpret_cast<void*>(tto::call_directly);
}

}  // extern "C"
#pragma GCC visibility pop
