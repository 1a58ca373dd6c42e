// The state of a running workgroup, and memory that faults where a card's would, or where its result is open.
#pragma once
#include <deque>

#include "numbers.h"

enum { LANES = 32, POISON = 0xFF };  // all ones is NaN in every float type
using Lanes = uint32_t;
#define EACH(lane, lanes) \
  for (Lanes left = lanes, lane; left && (lane = __builtin_ctz(left), true); left &= left - 1)

struct Allocation { Bits address, size; char *bytes; };

struct PendingCopy {  // of `cp.async`, which lands only when its thread waits for it
  Bits address;
  int size;
  long group;
  char bytes[16];
};

struct Warp {
  int number;
  std::vector<Bits> file;  // by register and lane
  Lanes live, waiting;
  int places[LANES];  // in the code
  std::deque<PendingCopy> copies;
  long copy_groups;

  Bits *operator[](int index) { return &file[index * LANES]; }
  Bits *operator[](const Operand &operand) { return (*this)[operand.registers[0]]; }
  Bits address(const Operand &operand, int lane) { return (*this)[operand][lane] + operand.offset; }
};

class Memory {
 public:
  std::vector<Allocation> allocations;  // those that the kernel is given
  long bytes_read = 0;

  void start_workgroup(size_t shared_bytes) {
    shared.assign(shared_bytes, POISON);
    uses.resize(shared_bytes);
    pass_barrier();
  }

  void pass_barrier() { phase++; }

  char *global(Bits address, int size) {
    check_alignment(address, size);
    for (const Allocation &it : allocations)
      if (address >= it.address && address + size <= it.address + it.size) return it.bytes + (address - it.address);
    throw Fault{"an access outside the kernel's buffers"};
  }

  const char *read_shared(const Warp &warp, Bits address, int size) {
    for (Use *use = uses_of(address, size), *end = use + size; use < end; use++) {
      if (use->written_in == phase && use->writer != warp.number) throw Fault{"a read races with a write"};
      use->reader = use->read_in == phase && use->reader != warp.number ? SEVERAL : warp.number;
      use->read_in = phase;
    }
    return &shared[uint32_t(address)];
  }

  // Warps may write the same value. An asynchronous copy writes twice, and so is not held to that.
  void write_shared(const Warp &warp, Bits address, const void *bytes, int size, bool is_copy = false) {
    char *place = &shared[uint32_t(address)];
    Use *first = uses_of(address, size);
    bool changes = memcmp(place, bytes, size);
    for (Use *use = first; use < first + size; use++) {
      bool is_written = use->written_in == phase && use->writer != warp.number;
      if (changes && use->read_in == phase && use->reader != warp.number) throw Fault{"a write races with a read"};
      if (changes && is_written && !is_copy) throw Fault{"two writes race"};
      use->written_in = phase, use->writer = warp.number;
    }
    memcpy(place, bytes, size);
  }

 private:
  enum { SEVERAL = -1 };
  struct Use { int read_in, written_in; short reader, writer; };  // the last of a byte, by phase and warp
  std::vector<char> shared;
  std::vector<Use> uses;
  int phase = 0;  // it counts the barriers

  static void check_alignment(Bits address, int size) {
    if (address & (size - 1)) throw Fault{"a misaligned access"};
  }

  Use *uses_of(uint32_t address, int size) {
    check_alignment(address, size);
    if (size_t(address) + size > shared.size()) throw Fault{"an access outside shared memory"};
    return &uses[address];
  }
};
