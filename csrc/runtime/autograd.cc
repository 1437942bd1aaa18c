// The kernel that dispatch.cc registers for the autograd keys.
#include "autograd.h"

#include <torch/library.h>

torch::CppFunction autograd_kernel(const tto::CurrentOp& op) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<tto::AutogradKernel>(op));
}
