// Makes a TtoTorchFunction (see abi.h) of a user's host function on at::Tensors.
// A tensor's operand is its slot. runtime/extensions.h checks the results, and reports what is thrown.
#pragma once

#include <tvm/ffi/c_api.h>

#include <array>
#include <utility>

#include "torch_scalars.h"
#ifdef __CUDACC__
#include "default_stream.cuh"
#endif

namespace tto {

template <> struct Parameter<at::Tensor> : Type<void> { static constexpr char passing = 'T'; };
template <> struct Parameter<at::Tensor&> : Parameter<at::Tensor> {};
template <class Held> struct Parameter<std::optional<Held>&> : Parameter<std::optional<Held>> {};
template <class Held> struct Parameter<std::optional<Held>> : Parameter<std::remove_const_t<Held>> {
  static constexpr char inner = Parameter<std::remove_const_t<Held>>::passing, passing = inner == 'T' ? 'O' : inner;
};

template <class Given>
constexpr bool can_pass = Parameter<Given>::passing == 'T' || Parameter<Given>::passing == 'O' ||
                          (Parameter<Given>::passing == 'v' && Parameter<Given>::code[0] != 'x');

template <class Value> struct Reader {
  static Value read(const TVMFFIAny& any, at::Tensor*) {
    return any.type_index == kTVMFFIFloat ? Value(any.v_float64) : Value(any.v_int64);
  }
};
template <> struct Reader<at::Tensor> {
  static at::Tensor& read(const TVMFFIAny& any, at::Tensor* tensors) { return tensors[any.v_int64]; }
};
template <class Held> struct Reader<std::optional<Held>> {
  static std::optional<Held> read(const TVMFFIAny& any, at::Tensor* tensors) {
    if (any.type_index == kTVMFFINone) return std::nullopt;
    return Reader<std::remove_const_t<Held>>::read(any, tensors);
  }
};

template <class Result> constexpr bool is_tensors = false;
template <> constexpr bool is_tensors<at::Tensor> = true;
template <class Item> constexpr bool is_tensors<std::optional<Item>> = is_tensors<Item>;
template <class Item> constexpr bool is_tensors<std::vector<Item>> = is_tensors<Item>;
template <class Item, size_t Count> constexpr bool is_tensors<std::array<Item, Count>> = is_tensors<Item>;
template <class... Items> constexpr bool is_tensors<std::tuple<Items...>> = (is_tensors<std::decay_t<Items>> && ...);
template <class First, class Second>
constexpr bool is_tensors<std::pair<First, Second>> = is_tensors<std::tuple<First, Second>>;

struct Results {
  void add(const at::Tensor& tensor) { all.push_back(tensor); }
  template <class Item> void add(const std::optional<Item>& item) { item ? add(*item) : add(at::Tensor()); }
  template <class Item> void add(const std::vector<Item>& items) { for (const Item& item : items) add(item); }
  template <class Tuple, class = decltype(std::tuple_size<Tuple>::value)> void add(const Tuple& items) {
    std::apply([this](const auto&... item) { (this->add(item), ...); }, items);
  }
  std::vector<at::Tensor>& all;
};

// Text for torch_functions.py: v for void, t for tensors, and x for anything else.
struct ResultText { char opening[12], kind; };
template <class Result, class... Given>
constexpr ResultText result_text(Result (*)(Given...)) {
  return {"tto:result:", std::is_void_v<Result> ? 'v' : is_tensors<std::decay_t<Result>> ? 't' : 'x'};
}

template <class Result, class... Given, size_t... Place>
void call_with(Result (*function)(Given...), const TVMFFIAny* operands, at::Tensor* tensors, Results results,
               std::index_sequence<Place...>) {
  std::tuple<decltype(Reader<std::decay_t<Given>>::read(*operands, tensors))...> values(
      Reader<std::decay_t<Given>>::read(operands[Place], tensors)...);
  if constexpr (is_tensors<std::decay_t<Result>>) results.add(function(std::get<Place>(values)...));
  else function(std::get<Place>(values)...);
}

// A function that cannot be called still compiles, so that Python can say which parameter is at fault.
template <class Result, class... Given>
void call_on_tensors(Result (*function)(Given...), const TVMFFIAny* operands, void* tensors, void* results) {
#ifdef __CUDACC__
  (void)cudaGetLastError();  // An earlier call may have thrown, and left one.
#endif
  if constexpr ((can_pass<Given> && ...))
    call_with(function, operands, static_cast<at::Tensor*>(tensors), {*static_cast<std::vector<at::Tensor>*>(results)},
              std::index_sequence_for<Given...>());
#ifdef __CUDACC__
  const cudaError_t error = cudaGetLastError();  // A failed <<<...>>> launch sets only this.
  TORCH_CHECK(error == cudaSuccess, "CUDA error: ", cudaGetErrorString(error));
#endif
}

}  // namespace tto
