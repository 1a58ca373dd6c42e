// A register's bits as the numbers of PTX's types. Floats are computed in double and rounded once.
#pragma once
#include <math.h>

#include "program.h"

template <class To, class From> To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline Bits low_bits(Bits bits, int count) { return count < 64 ? bits & ((Bits(1) << count) - 1) : bits; }

// Extended to 64 bits, with its sign if it has one.
inline Bits integer_of(Bits bits, Type type) {
  int spare = 64 - type.bits;
  return type.kind == Type::Signed ? int64_t(bits << spare) >> spare : bits << spare >> spare;
}

inline double float_of(Bits bits, Type type) {
  if (type.kind == Type::Brain) return same_bits<float>(uint32_t(bits << 16));
  if (type.bits == 32) return same_bits<float>(uint32_t(bits));
  if (type.bits == 64) return same_bits<double>(bits);
  if (type.bits == 16) return same_bits<_Float16>(uint16_t(bits));
  int exponent = bits >> 3 & 15, fraction = bits & 7;
  double size = (bits & 127) == 127 ? NAN : exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9);
  return bits & 128 ? -size : size;
}

enum Rounding { Nearest, Down, Up, ToZero };

inline Bits bits_of(double value, Type type, Rounding rounding = Nearest) {
  if (isnan(value)) return low_bits(~Bits(0), type.bits - 1);  // NVIDIA's NaN has every bit but the sign
  if (type.bits == 64) return same_bits<Bits>(value);
  if (type.kind == Type::Float && type.bits == 16) return same_bits<uint16_t>(_Float16(value));
  float single = value;
  if (rounding == Down && single > value) single = nextafterf(single, -INFINITY);
  if (rounding == Up && single < value) single = nextafterf(single, INFINITY);
  if (rounding == ToZero && fabs(single) > fabs(value)) single = nextafterf(single, 0);
  uint32_t bits = same_bits<uint32_t>(single);
  return type.kind == Type::Brain ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits;
}
