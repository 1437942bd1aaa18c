// A bundle's ops, as deploy/standalone.py lists them in cpp.txt. That is read only by the loader in the same
// bundle, so it is free to change.
#pragma once

#include <iomanip>

#include "../include/torch_tvm_ops.h"

namespace tto::stored {

struct Text : std::string {
  explicit Text(std::istream& in) { in >> std::quoted(static_cast<std::string&>(*this)); }
};

struct Count {
  explicit Count(std::istream& in) { in >> value; }
  size_t value = 0;
};

template <typename T>
struct List : std::vector<T> {
  explicit List(std::istream& in) {
    for (size_t count = Count(in).value; count && in; --count) this->emplace_back(in);
  }
};

// A library that others need by its name, such as libtvm_ffi.so.
struct Dependency {
  explicit Dependency(std::istream& in) : soname(in), library(in) {}
  Text soname;
  Count library;  // among the index's
};

struct Variant {
  explicit Variant(std::istream& in) : arch(in), description(in), library(in), dependencies(in) {}

  // What `tto_install` takes. `encode_variant` in builder/encoding.py wrote all of it but the device's number.
  std::string description_for(int device, bool as_general) const {
    constexpr char kDevicePlaceholder = '@';
    constexpr size_t kGeneralFlag = 0;  // the first token, which is 0 or 1
    std::string text = description;
    text.replace(text.find(kDevicePlaceholder), 1, std::to_string(device));
    if (as_general) text[kGeneralFlag] = '1';
    return text;
  }

  Text arch;
  Text description;
  Count library;
  List<Dependency> dependencies;
};

struct Signature {
  explicit Signature(std::istream& in) : description(in), title(in), variants(in) {}
  Text description, title;  // for `tto_describe`
  List<Variant> variants;   // the general ones last
};

struct Op {
  explicit Op(std::istream& in)
      : name(in), registered_as(in), schema(in), is_traced(in), title(in), takes(in), has(in), signatures(in) {}
  Text name, registered_as;
  Text schema;  // from its opening bracket on
  Count is_traced;
  Text title, takes, has;  // for errors: its heading, the calls that fit it, and its variants
  List<Signature> signatures;
};

struct Index {
  explicit Index(std::istream& in) : scope(in), libraries(in), runtime(in), dependencies(in), ops(in) {
    TORCH_CHECK(in, "it is damaged: cpp.txt is malformed");
  }
  Text scope;  // a namespace in the dispatcher, named for the bundle's content
  List<bundle::Library> libraries;
  Count runtime;
  List<Dependency> dependencies;  // the runtime's
  List<Op> ops;
};

}  // namespace tto::stored
