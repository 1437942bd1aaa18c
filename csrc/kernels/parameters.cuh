// Spells out a function's parameter types as text in the compiled code, where cuda_kernels.py
// reads them. So launches are checked against what the compiler saw, typedefs and templates included.
//
// Each parameter takes four characters: how it is passed (v by value, p pointer, c pointer to const,
// t TensorView, o optional TensorView, T at::Tensor, O optional at::Tensor), then its type's class,
// size in bytes and format.
//
// No name here is one capital letter, since a user's -DN=128 applies to this file too.
#pragma once

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace tto {

template <class Element> struct Type { static constexpr char code[4] = "x??"; };
template <class Element> struct Type<const Element> : Type<Element> {};
template <class Element> struct Type<volatile Element> : Type<Element> {};
template <class Element> struct Type<const volatile Element> : Type<Element> {};

#define TTO_TYPE(type, text) template <> struct Type<type> { static constexpr char code[4] = text; }
#define TTO_INTEGER(type, size) TTO_TYPE(signed type, "i" size "-"); TTO_TYPE(unsigned type, "u" size "-")
TTO_TYPE(bool, "b1-");
TTO_TYPE(char, "i1-");
TTO_INTEGER(char, "1");
TTO_INTEGER(short, "2");
TTO_INTEGER(int, "4");
TTO_INTEGER(long, "8");
TTO_INTEGER(long long, "8");
TTO_TYPE(float, "f4-");
TTO_TYPE(double, "f8-");
TTO_TYPE(__half, "f2-");
TTO_TYPE(__nv_bfloat16, "f2b");
TTO_TYPE(__nv_fp8_e4m3, "f14");
TTO_TYPE(__nv_fp8_e5m2, "f15");
#undef TTO_INTEGER

template <class Element> struct Parameter : Type<Element> { static constexpr char passing = 'v'; };
template <class Element> struct Parameter<const Element&> : Parameter<Element> {};
template <class Element> struct Parameter<Element*> : Type<Element> { static constexpr char passing = 'p'; };
template <class Element> struct Parameter<const Element*> : Type<Element> { static constexpr char passing = 'c'; };
template <class Element> struct Parameter<Element* __restrict__> : Parameter<Element*> {};

template <int Count> struct Text { char opening[16]; char parameters[Count + 1][4]; };

template <class Given> struct Spelling {
  static constexpr char a = Parameter<Given>::passing, b = Parameter<Given>::code[0], c = Parameter<Given>::code[1], d = Parameter<Given>::code[2];
};

template <class Function> struct Described;
template <class Result, class... Given>
struct Described<Result (*)(Given...)> {
  static constexpr Text<sizeof...(Given)> text() {
    return {"tto:parameters:", {{Spelling<Given>::a, Spelling<Given>::b, Spelling<Given>::c, Spelling<Given>::d}..., {}}};
  }
};
template <class Result, class... Given> struct Described<Result (*)(Given...) noexcept> : Described<Result (*)(Given...)> {};

}  // namespace tto
