// The instructions that move data: to and from memory, and between a warp's lanes.
#pragma once
#include "machine.h"

inline void load(Warp &warp, Lanes lanes, const Instruction &it, Memory &memory) {
  const std::vector<int> &targets = it.operands[0].registers;
  int each = it.types[0].bits / 8, size = each * targets.size();
  bool is_parameter = it.has("param"), is_shared = it.has("shared") || it.has("shared::cta");
  EACH(lane, lanes) {
    Bits address = warp.address(it.operands[1], lane);
    const char *bytes = is_parameter ? (char *)&warp[it.operands[1]][lane] + it.operands[1].offset
                        : is_shared  ? memory.read_shared(warp, address, size)
                                     : (memory.bytes_read += size, memory.global(address, size));
    for (int target : targets) {
      Bits value = 0;
      memcpy(&value, bytes, each);
      warp[target][lane] = integer_of(value, it.types[0]), bytes += each;
    }
  }
}

inline void store(Warp &warp, Lanes lanes, const Instruction &it, Memory &memory) {
  int each = it.types[0].bits / 8;
  bool is_shared = it.has("shared") || it.has("shared::cta");
  EACH(lane, lanes) {
    char bytes[32];
    int size = 0;
    for (int source : it.operands[1].registers) memcpy(bytes + size, &warp[source][lane], each), size += each;
    Bits address = warp.address(it.operands[0], lane);
    if (is_shared) memory.write_shared(warp, address, bytes, size);
    else memcpy(memory.global(address, size), bytes, size);
  }
}

inline void add_atomically(Warp &warp, Lanes lanes, const Instruction &it, Memory &memory) {
  if (!it.has("add") || !it.has("global") || !it.has("u32")) throw Fault{"the interpreter lacks this instruction"};
  EACH(lane, lanes) {
    uint32_t *place = (uint32_t *)memory.global(warp.address(it.operands[1], lane), 4), before = *place;
    *place += warp[it.operands[2]][lane];
    warp[it.operands[0]][lane] = before;
  }
}

// The target holds poison from the start of a copy until the wait for it.
inline void copy_asynchronously(Warp &warp, Lanes lanes, const Instruction &it, Memory &memory) {
  if (it.has("commit_group")) {
    warp.copy_groups++;
  } else if (it.has("wait_group")) {
    long last = warp.copy_groups - warp[it.operands[0]][0];
    for (; !warp.copies.empty() && warp.copies[0].group < last; warp.copies.pop_front())
      memory.write_shared(warp, warp.copies[0].address, warp.copies[0].bytes, warp.copies[0].size, true);
  } else {
    const Bits poison[2] = {~Bits(0), ~Bits(0)};
    EACH(lane, lanes) {
      PendingCopy copy{warp.address(it.operands[0], lane), int(warp[it.operands[2]][lane]), warp.copy_groups};
      int read = it.operands.size() > 3 ? warp[it.operands[3]][lane] : copy.size;  // the rest is zeros
      if (read) memcpy(copy.bytes, memory.global(warp.address(it.operands[1], lane), copy.size), read);
      memory.bytes_read += read;
      memory.write_shared(warp, copy.address, poison, copy.size, true);
      warp.copies.push_back(copy);
    }
  }
}

inline void shuffle(Warp &warp, Lanes lanes, const Instruction &it) {
  Bits given[LANES];
  memcpy(given, warp[it.operands[1]], sizeof given);
  bool is_up = it.has("up"), is_down = it.has("down"), is_butterfly = it.has("bfly");
  EACH(lane, lanes) {
    int own = lane, by = warp[it.operands[2]][lane] & 31, limits = warp[it.operands[3]][lane];
    int segment = limits >> 8 & 31, first = own & segment, bound = first | (limits & 31 & ~segment);
    int source = is_up ? own - by : is_down ? own + by : is_butterfly ? own ^ by : first | (by & ~segment);
    bool is_valid = is_up ? source >= bound : source <= bound;
    warp[it.operands[0]][lane] = given[is_valid ? source : own];
    if (it.operands[0].registers.size() > 1) warp[it.operands[0].registers[1]][lane] = is_valid;
  }
}

inline void sum_over_lanes(Warp &warp, Lanes lanes, const Instruction &it) {
  if (!it.has("add")) throw Fault{"the interpreter lacks this instruction"};
  uint32_t total = 0;
  EACH(lane, lanes) total += warp[it.operands[1]][lane];
  EACH(lane, lanes) warp[it.operands[0]][lane] = total;
}
