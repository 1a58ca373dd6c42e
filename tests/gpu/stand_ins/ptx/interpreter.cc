// Runs a module's own PTX behind the stand-in driver, one workgroup after another.
//
// A warp runs until it meets a barrier. It is a fault to touch memory that is misaligned or not the kernel's,
// for warps to race in shared memory, and for a warp's lanes to wait at different instructions. Memory that
// nothing has written holds NaN. The interpreter knows nothing of time, or of races between workgroups.
#include "arithmetic.h"
#include "tensor_cores.h"
#include "transfers.h"

extern "C" {
#include "../cards.h"
}

static void execute(Warp &warp, Lanes lanes, const Instruction &it, Memory &memory) {
  switch (it.operation) {
    case Mov: case Cvta: return move(warp, lanes, it);
    case Cvt: return convert(warp, lanes, it);
    case Setp: return compare(warp, lanes, it);
    case Selp: return for_lanes(warp, lanes, it, 64, [](Bits a, Bits b, Bits c, Bits) { return c & 1 ? a : b; });
    case Ld: return load(warp, lanes, it, memory);
    case St: return store(warp, lanes, it, memory);
    case Atom: return add_atomically(warp, lanes, it, memory);
    case Cp: return copy_asynchronously(warp, lanes, it, memory);
    case Shfl: return shuffle(warp, lanes, it);
    case Redux: return sum_over_lanes(warp, lanes, it);
    case Ldmatrix: return load_blocks(warp, it, memory);
    case Stmatrix: return store_blocks(warp, it, memory);
    case Mma: return multiply_in_warp(warp, it);
    case Wgmma: return multiply_in_warpgroup(warp, it, memory);
    case Fence: return;
    case Unknown: throw Fault{"the interpreter lacks this instruction"};
    default: return it.types[0].is_float() ? compute_floats(warp, lanes, it) : compute_integers(warp, lanes, it);
  }
}

static bool needs_all_lanes(Operation it) {
  return it == Bar || it == Shfl || it == Redux || it == Ldmatrix || it == Stmatrix || it == Mma || it == Wgmma;
}

// Runs the lanes at one place until they branch, end or wait. It gives whether they have passed a barrier.
static bool run_together(const Program &program, Warp &warp, Lanes lanes, int place, Memory &memory) {
  for (;; place++) {
    const Instruction &it = program.code[place];
    Lanes taking = lanes;
    if (it.guard >= 0) EACH(lane, lanes) taking ^= Lanes((warp[it.guard][lane] & 1) == it.is_guard_negated) << lane;
    if (needs_all_lanes(it.operation)) {
      warp.waiting = lanes == warp.live ? 0 : warp.waiting | lanes;
      if (warp.waiting) {
        EACH(lane, lanes) warp.places[lane] = place;
        return false;
      }
    }
    if (it.operation == Bra || it.operation == Ret || it.operation == Bar) {
      EACH(lane, lanes) warp.places[lane] = it.operation == Bra && taking >> lane & 1 ? it.target : place + 1;
      if (it.operation == Ret) warp.live &= ~taking, warp.waiting = 0;
      return it.operation == Bar && !it.has("warp");
    }
    try {
      if (taking) execute(warp, taking, it, memory);
    } catch (Fault &fault) {
      throw Fault{fault.what + " in `" + it.text.substr(0, 100) + "`"};
    }
  }
}

// The lanes that are furthest behind go first, so that those which have parted meet again.
static void run_to_barrier(const Program &program, Warp &warp, Memory &memory) {
  for (bool has_arrived = false; warp.live && !has_arrived;) {
    bool do_all_wait = warp.waiting == warp.live;
    int place = INT32_MAX;
    Lanes lanes = 0;
    EACH(lane, do_all_wait ? warp.live : warp.live & ~warp.waiting) place = std::min(place, warp.places[lane]);
    EACH(lane, warp.live) lanes |= Lanes(warp.places[lane] == place) << lane;
    if (do_all_wait && lanes != warp.live) throw Fault{"a warp's lanes wait at different instructions"};
    has_arrived = run_together(program, warp, lanes, place, memory);
  }
}

class Kernel {
 public:
  explicit Kernel(const Launch &launch) : program(launch.image, launch.name), warps((launch.threads + LANES - 1) / LANES) {
    for (size_t number = 0; number < warps.size(); number++) {
      warps[number].number = number;
      warps[number].file.assign(program.registers.size() * LANES, ~Bits(0));
    }
    for (auto [index, value] : program.literals) set_all(index, value);
    for (const char *name : {"%tid.y", "%tid.z"}) set_special(name, 0);
    for (const char *name : {"%ntid.y", "%ntid.z"}) set_special(name, 1);
    set_special("%ntid.x", launch.threads);
    if (auto found = program.registers.find("%tid.x"); found != program.registers.end())
      for (unsigned thread = 0; thread < launch.threads; thread++) warps[thread / LANES][found->second][thread % LANES] = thread;
  }

  // It gives the bytes that the threads asked global memory for.
  long run(const Launch &launch) {
    Memory memory;
    for (size_t at = 0; at < program.parameters.size(); at++) {
      auto [index, size] = program.parameters[at];
      Bits value = 0;
      memcpy(&value, launch.arguments[at], size);
      set_all(index, value);
      if (size == 8) {
        Extent extent = extent_at((char *)value);
        memory.allocations.push_back({value, extent.size, extent.bytes});
      }
    }
    const unsigned *grid = launch.grid;
    for (long number = 0; number < long(grid[0]) * grid[1] * grid[2]; number++) {
      long indices[] = {number % grid[0], number / grid[0] % grid[1], number / grid[0] / grid[1]};
      for (int axis = 0; axis < 3; axis++) {
        set_special(std::string("%ctaid.") + "xyz"[axis], indices[axis]);
        set_special(std::string("%nctaid.") + "xyz"[axis], grid[axis]);
      }
      run_workgroup(launch, memory);
    }
    return memory.bytes_read;
  }

 private:
  Program program;
  std::vector<Warp> warps;

  void set_all(int index, Bits value) {
    for (Warp &warp : warps) std::fill_n(warp[index], LANES, value);
  }

  void set_special(const std::string &name, Bits value) {
    if (auto found = program.registers.find(name); found != program.registers.end()) set_all(found->second, value);
  }

  void run_workgroup(const Launch &launch, Memory &memory) {
    memory.start_workgroup(launch.shared);
    for (Warp &warp : warps) {
      warp.live = low_bits(~Lanes(0), launch.threads - warp.number * LANES);
      warp.waiting = warp.copy_groups = 0;
      warp.copies.clear();
      std::fill_n(warp.places, LANES, 0);
    }
    for (bool is_running = true; is_running; memory.pass_barrier()) {
      is_running = false;
      for (Warp &warp : warps) run_to_barrier(program, warp, memory), is_running |= warp.live != 0;
    }
  }
};

extern "C" int run_kernel(const Launch *launch) {
  static thread_local std::map<std::pair<const char *, std::string>, Kernel> kernels;  // each card has a thread
  try {
    Kernel &kernel = kernels.try_emplace({launch->image, launch->name}, *launch).first->second;
    note("read %ld %s", kernel.run(*launch), launch->name);
    return 0;
  } catch (Fault &fault) {
    note("BROKEN %s: %s", launch->name, fault.what.c_str());
    return 1;
  }
}
