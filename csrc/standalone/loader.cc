// Does for a bundle what Python otherwise does: it declares the ops to torch, and gives the runtime their variants.
//
// Each bundle has its own copy of this library and of the runtime, so bundles of any release can share a process,
// with each other and with the Python package. Nothing is freed once it is registered.
#include <torch/library.h>

#include <map>

#include "calls.h"
#include "lazy.h"
#include "refusals.h"

namespace tto {
namespace {

// What the ops that libraries call by name are called in the dispatcher.
auto& aliases = *new std::map<std::string, std::string, std::less<>>;

const char* registered_name(const char* name) {
  const auto found = aliases.find(name);
  return found == aliases.end() ? name : found->second.c_str();
}

bool is_defined(const std::string& name) { return c10::Dispatcher::singleton().findSchema({name, ""}).has_value(); }

class Loader {
 public:
  Loader(const std::string& path, stored::Index& index) : path_(path), index_(index) {}

  // All that a bundle or a machine can make fail comes before the first change to the dispatcher.
  void load() {
    for (const stored::Op& op : index_.ops)
      TORCH_CHECK(!is_defined(op.registered_as), op.registered_as, " is already an operator. Ops that share a name, ",
                  "or call the same op, must be saved in one bundle");
    runtime_ = open(index_.runtime, index_.dependencies).handle;
    find_processors();
    std::vector<Op*> ops;
    for (const stored::Op& op : index_.ops) ops.push_back(describe(op));
    call<void>("tto_start", index_.scope.c_str(), registered_name);
    for (size_t i = 0; i < ops.size(); ++i) declare(index_.ops[i], ops[i]);
  }

 private:
  // One of the runtime's C functions.
  template <typename Result, typename... Arguments>
  Result* call(const char* name, Arguments... arguments) const {
    Result* result = reinterpret_cast<Result* (*)(Arguments...)>(dlsym(runtime_, name))(arguments...);
    TORCH_CHECK(result, reinterpret_cast<const char* (*)()>(dlsym(runtime_, "tto_last_error"))());
    return result;
  }

  // The process's own copy of a dependency serves, if it has one.
  const bundle::Library& open(stored::Count library, const stored::List<stored::Dependency>& dependencies) {
    for (const stored::Dependency& needed : dependencies)
      if (!dlopen(needed.soname.c_str(), RTLD_NOW | RTLD_NOLOAD)) index_.libraries.at(needed.library.value).open(path_);
    index_.libraries.at(library.value).open(path_);
    return index_.libraries[library.value];
  }

  // Asking about GPUs starts the driver, so only a bundle with code for one does.
  void find_processors() {
    bool has_gpu_code = false;
    for (const stored::Op& op : index_.ops)
      for (const stored::Signature& signature : op.signatures)
        for (const stored::Variant& variant : signature.variants) has_gpu_code |= variant.arch.rfind("sm_", 0) == 0;
    if (has_gpu_code) processors_ = the_gpus();
    processors_.push_back(the_cpu());
    for (const Processor& processor : processors_)
      for (const std::string& arch : processor.archs)
        if (archs_.find(arch + ",") == std::string::npos) archs_ += arch + ", ";
    archs_.resize(archs_.size() - 2);
  }

  Op* describe(const stored::Op& stored) {
    const int count = torch::schema(("op" + stored.schema).c_str()).arguments().size();
    Op* op = call<Op>("tto_declare", count, int(stored.is_traced.value));
    for (const stored::Signature& each : stored.signatures) {
      const int is_quiet = 1;  // The warning of a copy is Python's.
      auto* signature = call<Signature>("tto_describe", op, each.description.c_str(), each.title.c_str(), is_quiet);
      for (const Processor& processor : processors_) install(signature, each.variants, processor);
    }
    return op;
  }

  // Those of a lesser architecture all count as general, and so are tried after the best one's.
  void install(Signature* signature, const stored::List<stored::Variant>& variants, const Processor& processor) {
    const std::string* best = nullptr;
    for (const std::string& arch : processor.archs) {
      for (const stored::Variant& variant : variants) {
        if (variant.arch != arch) continue;
        if (!best) best = &arch;
        const std::string description = variant.description_for(processor.index, /*as_general=*/best != &arch);
        const bundle::Library& library = open(variant.library, variant.dependencies);
        call<Variant>("tto_install", signature, description.c_str(), library.opened_as.c_str());
      }
    }
  }

  void declare(const stored::Op& stored, Op* op) const {
    const size_t split = stored.registered_as.find("::");
    const std::string space = stored.registered_as.substr(0, split), name = stored.registered_as.substr(split + 2);
    auto* library = new torch::Library(torch::Library::FRAGMENT, space, std::nullopt, __FILE__, __LINE__);
    library->def((name + stored.schema).c_str());
    auto refusal = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<RefuseCall>(stored, *op, archs_));
    library->impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, std::move(refusal)));
    library->impl(name.c_str(), torch::dispatch(c10::DispatchKey::AutogradPrivateUse3,
                                                torch::CppFunction::makeFromBoxedFunction<refuse_gradient>()));
    for (const c10::DispatchKey key : kLazyKeys)
      library->impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<with_lazy_tensors>()));
    call<void>("tto_register", op, space.c_str(), name.c_str());
  }

  const std::string& path_;
  stored::Index& index_;
  void* runtime_ = nullptr;
  std::vector<Processor> processors_;
  std::string archs_;
};

}  // namespace
}  // namespace tto

#pragma GCC visibility push(default)
extern "C" {

// For torch_tvm_ops.h. A bundle that is loaded again finds its ops there already.
void tto_load(const std::string& path, std::istream& text, std::vector<std::string>& names) {
  auto& index = *new tto::stored::Index(text);
  for (const char* helper : {"::attention", "::attention_backward"})
    tto::aliases[std::string("torch_tvm_ops") + helper] = index.scope + helper;
  for (const tto::stored::Op& op : index.ops) {
    tto::aliases[op.name] = op.registered_as;
    names.push_back(op.registered_as);
  }
  if (!tto::is_defined(index.scope + "::attention")) tto::Loader(path, index).load();
}

// These two are for model.h.
const void* tto_find_op(const char* name) {
  return new tto::model::Callee{tto::find_operator(tto::registered_name(name)), name};
}

void tto_call(const void* op, std::initializer_list<tto::model::Value> arguments,
              std::initializer_list<tto::model::Result> results) {
  static_cast<const tto::model::Callee*>(op)->call(arguments, results);
}

}  // extern "C"
#pragma GCC visibility pop
