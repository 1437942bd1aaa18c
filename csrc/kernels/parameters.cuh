// Spells out a function's parameter types as text in the compiled code, where handwritten/cuda.py
// reads them. So launches are checked against what the compiler saw, typedefs and templates included.
//
// Each parameter takes four characters: how it is passed (v by value, p pointer, c pointer to const,
// t TensorView, o optional TensorView), then its type's class, size in bytes and format.
#pragma once

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace tto {

template <class T> struct Type { static constexpr char code[4] = "x??"; };
template <class T> struct Type<const T> : Type<T> {};
template <class T> struct Type<volatile T> : Type<T> {};
template <class T> struct Type<const volatile T> : Type<T> {};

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
#undef TTO_TYPE

template <class T> struct Parameter : Type<T> { static constexpr char passing = 'v'; };
template <class T> struct Parameter<const T&> : Parameter<T> {};
template <class T> struct Parameter<T*> : Type<T> { static constexpr char passing = 'p'; };
template <class T> struct Parameter<const T*> : Type<T> { static constexpr char passing = 'c'; };
template <class T> struct Parameter<T* __restrict__> : Parameter<T*> {};

template <int N> struct Text { char opening[16]; char parameters[N + 1][4]; };

template <class P> struct Spelling {
  static constexpr char a = Parameter<P>::passing, b = Parameter<P>::code[0], c = Parameter<P>::code[1], d = Parameter<P>::code[2];
};

template <class Function> struct Described;
template <class R, class... P>
struct Described<R (*)(P...)> {
  static constexpr Text<sizeof...(P)> text() {
    return {"tto:parameters:", {{Spelling<P>::a, Spelling<P>::b, Spelling<P>::c, Spelling<P>::d}..., {}}};
  }
};
template <class R, class... P> struct Described<R (*)(P...) noexcept> : Described<R (*)(P...)> {};

}  // namespace tto
