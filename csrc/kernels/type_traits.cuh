// TVM's generated header takes these from libcu++, which torch's wheels do not bring.
#pragma once

#if __has_include(<cuda/std/type_traits>)
#include <cuda/std/type_traits>
#else
namespace cuda::std {
template <class A, class B> struct is_same { static constexpr bool value = false; };
template <class A> struct is_same<A, A> { static constexpr bool value = true; };
template <class A, class B> constexpr bool is_same_v = is_same<A, B>::value;
template <class T, class... Among> struct is_among { static constexpr bool value = (is_same_v<T, Among> || ...); };
template <class T> struct is_floating_point : is_among<T, float, double> {};
template <class T> struct is_signed : is_among<T, signed char, short, int, long, long long, float, double> {};
template <class T> struct is_unsigned : is_among<T, bool, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long> {};
template <class T> struct is_integral { static constexpr bool value = is_unsigned<T>::value || is_among<T, char, signed char, short, int, long, long long>::value; };
template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { typedef T type; };
template <bool, class A, class B> struct conditional { typedef B type; };
template <class A, class B> struct conditional<true, A, B> { typedef A type; };
}  // namespace cuda::std
#endif
