// Matrix instructions on 16-bit floats, with the fragments and descriptors of NVIDIA's PTX manual.
// A register of lane l holds two neighbours of a block of 8 x 8: those in row l / 4, from column l % 4 * 2 on.
#pragma once
#include "machine.h"

// Each block has its rows' addresses in eight lanes.
inline void load_blocks(Warp &warp, const Instruction &it, Memory &memory) {
  const std::vector<int> &targets = it.operands[0].registers;
  uint16_t rows[LANES][8];
  for (size_t row = 0; row < 8 * targets.size(); row++)
    memcpy(rows[row], memory.read_shared(warp, warp.address(it.operands[1], row), 16), 16);
  bool transposes = it.has("trans");
  for (size_t block = 0; block < targets.size(); block++)
    for (int lane = 0; lane < LANES; lane++) {
      auto at = [&](int column) -> Bits {
        return transposes ? rows[8 * block + column][lane / 4] : rows[8 * block + lane / 4][column];
      };
      warp[targets[block]][lane] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
    }
}

inline void store_blocks(Warp &warp, const Instruction &it, Memory &memory) {
  const std::vector<int> &sources = it.operands[1].registers;
  bool transposes = it.has("trans");
  for (size_t line = 0; line < 8 * sources.size(); line++) {
    uint16_t values[8];
    for (int at = 0; at < 8; at++) {
      int row = transposes ? at : line % 8, column = transposes ? line % 8 : at;
      values[at] = warp[sources[line / 8]][row * 4 + column / 2] >> column % 2 * 16;
    }
    memory.write_shared(warp, warp.address(it.operands[0], line), values, 16);
  }
}

using Line = float[16];  // along the depth: a row of the left operand, or a column of the right one

// The registers are blocks, first down the lines and then along the depth.
inline void from_registers(Line *lines, int count, Warp &warp, const Operand &operand, Type type) {
  for (int line = 0; line < count; line++)
    for (int at = 0; at < 16; at++) {
      Bits pair = warp[operand.registers[at / 8 * (count / 8) + line / 8]][line % 8 * 4 + at % 8 / 2];
      lines[line][at] = float_of(pair >> at % 2 * 16, type);
    }
}

inline void from_descriptor(Line *lines, int first, int count, Warp &warp, Bits descriptor, bool is_transposed,
                            Type type, Memory &memory) {
  auto field = [&](int bit) { return (descriptor >> bit & 0x3FFF) << 4; };
  Bits start = field(0), leading = field(16), stride = field(32), swizzle = descriptor >> 62;
  if (!swizzle) throw Fault{"the interpreter lacks matrices without a swizzle"};
  int width = 256 >> swizzle, run = width / 2;  // a row of the swizzle, in bytes and in numbers
  for (int line = first; line < first + count; line++)
    for (int at = 0; at < 16; at++) {
      Bits address = start + (is_transposed ? line / run * leading + line % run * 2 + at / 8 * stride + at % 8 * width
                                            : line / 8 * stride + line % 8 * width + at * 2);
      address ^= (address >> 7 & (width / 16 - 1)) << 4;
      lines[line - first][at] = float_of(*(const uint16_t *)memory.read_shared(warp, address, 2), type);
    }
}

// Four registers hold the float32 sums of 16 rows by 8 columns.
inline void accumulate(Warp &warp, const Operand &after, const Operand *before, const Line *left, const Line *right) {
  for (size_t number = 0; number < after.registers.size(); number++)
    for (int lane = 0; lane < LANES; lane++) {
      const Line &row = left[lane / 4 + number / 2 % 2 * 8], &column = right[number / 4 * 8 + lane % 4 * 2 + number % 2];
      float sum = before ? same_bits<float>(uint32_t(warp[before->registers[number]][lane])) : 0;
      for (int at = 0; at < 16; at++) sum += row[at] * column[at];
      warp[after.registers[number]][lane] = same_bits<uint32_t>(sum);
    }
}

inline void multiply_in_warp(Warp &warp, const Instruction &it) {
  if (!it.has("m16n8k16") || it.types[0].bits != 32) throw Fault{"the interpreter lacks this instruction"};
  Line left[16], right[8];
  from_registers(left, 16, warp, it.operands[1], it.types[1]);
  from_registers(right, 8, warp, it.operands[2], it.types[2]);
  accumulate(warp, it.operands[0], &it.operands[3], left, right);
}

// Each of four warps has 16 of the 64 rows. It is done at once, so fences and waits do nothing.
inline void multiply_in_warpgroup(Warp &warp, const Instruction &it, Memory &memory) {
  if (!it.has("mma_async")) return;
  auto value = [&](int operand) { return warp[it.operands[operand]][0]; };
  if (it.types[1].bits != 16 || value(4) != 1 || value(5) != 1) throw Fault{"the interpreter lacks this instruction"};
  Line left[16], right[256];
  if (it.operands[1].registers.size() > 1) from_registers(left, 16, warp, it.operands[1], it.types[1]);
  else from_descriptor(left, warp.number % 4 * 16, 16, warp, value(1), value(6), it.types[1], memory);
  int columns = 2 * it.operands[0].registers.size();
  from_descriptor(right, 0, columns, warp, value(2), value(it.operands.size() - 1), it.types[2], memory);
  accumulate(warp, it.operands[0], value(3) & 1 ? &it.operands[0] : nullptr, left, right);
}
