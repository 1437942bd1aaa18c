// Defines the runtime's own operators.
#include <torch/library.h>

#include "attention.h"
#include "reported.h"

// Called once, before any op runs. A process may have several copies of the runtime, each with a namespace for
// its helper ops. `renamed` is null unless ops are registered under other names than libraries call them by.
extern "C" __attribute__((visibility("default")))
void* tto_start(const char* space, const char* (*renamed)(const char*)) {
  return tto::reported([&] {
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
