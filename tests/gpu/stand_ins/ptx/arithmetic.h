// The instructions in which each thread computes on its own registers.
#pragma once
#include "machine.h"

// `compute` takes a lane's operands, and its result is cut to so many bits.
template <class Compute> void for_lanes(Warp &warp, Lanes lanes, const Instruction &it, int bits, Compute compute) {
  Bits *operands[5];
  for (size_t at = 0; at < 5; at++) operands[at] = warp[it.operands[at < it.operands.size() ? at : 0]];
  EACH(lane, lanes)
    operands[0][lane] = low_bits(compute(operands[1][lane], operands[2][lane], operands[3][lane], operands[4][lane]), bits);
}

inline double float_result(Operation operation, double a, double b, double c, bool keeps_nan) {
  switch (operation) {
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Fma: case Mad: return a * b + c;
    case Div: return a / b;
    case Rcp: return 1 / a;
    case Abs: return fabs(a);
    case Neg: return -a;
    case Copysign: return copysign(b, a);
    case Min: return keeps_nan && isunordered(a, b) ? NAN : isnan(a) ? b : isnan(b) || a < b ? a : b;
    case Max: return keeps_nan && isunordered(a, b) ? NAN : isnan(a) ? b : isnan(b) || a > b ? a : b;
    case Sqrt: return sqrt(a);
    case Rsqrt: return 1 / sqrt(a);
    case Ex2: return exp2(a);
    case Lg2: return log2(a);
    case Sin: return sin(a);
    case Cos: return cos(a);
    case Tanh: return tanh(a);
    default: throw Fault{"the interpreter lacks this instruction"};
  }
}

inline void compute_floats(Warp &warp, Lanes lanes, const Instruction &it) {
  Type type = it.types[0];
  Rounding rounding = it.has("rm") ? Down : it.has("rp") ? Up : it.has("rz") ? ToZero : Nearest;
  bool keeps_nan = it.has("NaN");
  if (it.operands.size() > 3 && (it.operation == Min || it.operation == Max)) throw Fault{"three operands"};
  for_lanes(warp, lanes, it, type.bits * type.count, [&](Bits a, Bits b, Bits c, Bits) {
    Bits packed = 0;
    for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
      auto own = [&](Bits bits) { return float_of(bits >> shift, type); };
      packed |= bits_of(float_result(it.operation, own(a), own(b), own(c), keeps_nan), type, rounding) << shift;
    }
    return packed;
  });
}

inline Bits permuted_bytes(Bits a, Bits b, Bits selectors) {
  Bits bytes = low_bits(a, 32) | b << 32, result = 0;
  for (int at = 0; at < 4; at++, selectors >>= 4) {
    uint8_t byte = bytes >> 8 * (selectors & 7);
    result |= Bits(selectors & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * at;
  }
  return result;
}

inline void compute_integers(Warp &warp, Lanes lanes, const Instruction &it) {
  Type type = it.types[0];
  bool is_signed = type.kind == Type::Signed, multiplies = it.operation == Mul || it.operation == Mad;
  int bits = multiplies && it.has("wide") ? 2 * type.bits : type.bits;
  int dropped = multiplies && it.has("hi") ? type.bits : 0;
  if (type.count > 1) throw Fault{"the interpreter lacks packed integers"};
  auto of = [&](Bits raw) { return is_signed ? __int128(int64_t(integer_of(raw, type))) : __int128(integer_of(raw, type)); };
#define GIVES(result) \
  return for_lanes(warp, lanes, it, bits, [&](Bits a, Bits b, Bits c, Bits d) -> Bits { return result; })
  switch (it.operation) {
    case Add: GIVES(a + b);
    case Sub: GIVES(a - b);
    case Mul: GIVES((unsigned __int128)of(a) * of(b) >> dropped);
    case Mad: GIVES(((unsigned __int128)of(a) * of(b) >> dropped) + c);
    case Div: GIVES(of(b) ? of(a) / of(b) : -1);
    case Rem: GIVES(of(b) ? of(a) % of(b) : -1);
    case Abs: GIVES(of(a) < 0 ? -a : a);
    case Neg: GIVES(-a);
    case Min: GIVES(of(a) < of(b) ? a : b);
    case Max: GIVES(of(a) > of(b) ? a : b);
    case And: GIVES(a & b);
    case Or: GIVES(a | b);
    case Xor: GIVES(a ^ b);
    case Not: GIVES(~a);
    case Shl: GIVES(uint32_t(b) < 64 ? a << uint32_t(b) : 0);
    case Shr: GIVES(of(a) >> (uint32_t(b) < 64 ? uint32_t(b) : 64));
    case Popc: GIVES(__builtin_popcountll(of(a)));
    case Clz: GIVES(of(a) ? __builtin_clzll(of(a)) - (64 - bits) : bits);
    case Bfe: GIVES(c & 255 ? integer_of(of(a) >> (b & 255), {type.kind, int(c & 255)}) : 0);
    case Bfi: GIVES((b & ~(low_bits(-1, d & 255) << (c & 255))) | low_bits(a, d & 255) << (c & 255));
    case Prmt:
      if (it.suffixes != ".b32.") break;
      GIVES(permuted_bytes(a, b, c));
    case Shf: {
      bool wraps = it.has("wrap"), goes_left = it.has("l");
      auto by = [&](uint32_t count) { return wraps ? count & 31 : count < 32 ? count : 32; };
      GIVES((low_bits(a, 32) | b << 32) >> (goes_left ? 32 - by(c) : by(c)));
    }
    default: break;
  }
  throw Fault{"the interpreter lacks this instruction"};
}

inline void compare(Warp &warp, Lanes lanes, const Instruction &it) {
  enum { LESS = 1, EQUAL = 2, MORE = 4, UNORDERED = 8 };
  static const std::map<std::string, int> outcomes = {
      {"lt", LESS}, {"le", LESS | EQUAL}, {"eq", EQUAL}, {"ge", MORE | EQUAL}, {"gt", MORE}, {"ne", LESS | MORE},
      {"lo", LESS}, {"ls", LESS | EQUAL}, {"hs", MORE | EQUAL}, {"hi", MORE}, {"nu", LESS | EQUAL | MORE},
      {"na", UNORDERED}};
  int wanted = outcomes.at(it.suffixes.substr(1, 2)) | (it.suffixes[3] == 'u' ? UNORDERED : 0);
  Type type = it.types[0];
  if (type.count > 1 || it.operands[0].registers.size() > 1) throw Fault{"the interpreter lacks two results"};
  bool is_joined = it.operands.size() > 3, by_and = is_joined && it.has("and"), by_or = is_joined && it.has("or");
  auto outcome = [](auto a, auto b) { return a < b ? LESS : a == b ? EQUAL : a > b ? MORE : UNORDERED; };
  for_lanes(warp, lanes, it, 1, [&](Bits a, Bits b, Bits c, Bits) -> Bits {
    bool holds = wanted & (type.is_float() ? outcome(float_of(a, type), float_of(b, type))
                           : type.kind == Type::Signed ? outcome(int64_t(integer_of(a, type)), int64_t(integer_of(b, type)))
                           : outcome(integer_of(a, type), integer_of(b, type)));
    bool other = is_joined && (c & 1) != it.operands[3].is_negated;
    return by_and ? holds && other : by_or ? holds || other : holds != other;
  });
}

inline void convert(Warp &warp, Lanes lanes, const Instruction &it) {
  Type to = it.types[0], from = it.types[1];
  bool is_whole = it.has("rzi") || it.has("rmi") || it.has("rpi") || it.has("rni"), saturates = it.has("sat");
  Rounding rounding = it.has("rz") || it.has("rzi") ? ToZero : it.has("rmi") ? Down : it.has("rpi") ? Up : Nearest;
  auto one = [&](Bits bits) -> Bits {
    if (!from.is_float() && !to.is_float()) return integer_of(integer_of(bits, from), to);
    double value = from.is_float() ? float_of(bits, from)
                   : from.kind == Type::Signed ? double(int64_t(integer_of(bits, from))) : double(integer_of(bits, from));
    if (is_whole) value = rounding == ToZero ? trunc(value) : rounding == Down ? floor(value) : rounding == Up ? ceil(value) : rint(value);
    if (to.is_float()) return bits_of(saturates ? fmin(fmax(value, 0), 1) : value, to, rounding);
    long double most = low_bits(-1, to.bits - (to.kind == Type::Signed));
    return isnan(value) ? 0 : __int128(fminl(fmaxl(value, to.kind == Type::Signed ? -most - 1 : 0), most));
  };
  for_lanes(warp, lanes, it, 64, [&](Bits a, Bits b, Bits, Bits) {
    if (to.count == 1) return one(a);
    return from.count == 1 ? one(a) << to.bits | one(b) : one(a >> from.bits) << to.bits | one(a);
  });
}

// Braces on either side pack or unpack.
inline void move(Warp &warp, Lanes lanes, const Instruction &it) {
  const std::vector<int> &targets = it.operands[0].registers, &sources = it.operands[1].registers;
  int taken = it.types[0].bits / sources.size(), given = it.types[0].bits / targets.size();
  EACH(lane, lanes) {
    Bits whole = it.operands[1].offset;
    for (size_t at = 0; at < sources.size(); at++) whole += low_bits(warp[sources[at]][lane], taken) << at * taken;
    for (size_t at = 0; at < targets.size(); at++) warp[targets[at]][lane] = low_bits(whole >> at * given, given);
  }
}
