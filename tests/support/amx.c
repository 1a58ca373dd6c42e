/* AMX as Intel's manual defines it, for a CPU that lacks it. Each instruction traps, and is done here. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef union {
  uint8_t bytes[16][64];
  uint16_t halves[16][32];
  float floats[16][16];
} Tile;

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
} Configuration;

static __thread Configuration configuration;
static __thread Tile tiles[8];
long products; /* how many have been done */

static const int GENERAL[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};

static void require(int holds, const char *what) {
  if (!holds) {
    fprintf(stderr, "a real CPU would fault: %s\n", what);
    abort();
  }
}

static float widened(uint16_t half) {
  uint32_t bits = half & 0x7F80 ? (uint32_t)half << 16 : 0; /* subnormals count as zero */
  float number;
  memcpy(&number, &bits, 4);
  return number;
}

static void multiply(int sums, int left, int right) {
  const uint16_t *bytes = configuration.bytes;
  const uint8_t *rows = configuration.rows;
  require(sums != left && sums != right && left != right, "two operands are one register");
  require(rows[sums] == rows[left] && bytes[sums] == bytes[right] && bytes[left] == 4 * rows[right], "shapes");
  for (int m = 0; m < rows[sums]; m++)
    for (int k = 0; k < rows[right]; k++)
      for (int n = 0; n < bytes[sums] / 4; n++)
        for (int half = 0; half < 2; half++)
          tiles[sums].floats[m][n] +=
              widened(tiles[left].halves[m][2 * k + half]) * widened(tiles[right].halves[k][2 * n + half]);
  __atomic_add_fetch(&products, 1, __ATOMIC_RELAXED);
}

static void configure(const Configuration *given) {
  static const uint8_t zeros[16];
  require(given->palette == 1 && !given->start_row && !memcmp(given->reserved, zeros, 14), "the palette");
  for (int at = 0; at < 16; at++) {
    int most = at < 8 ? 16 : 0;
    require(given->rows[at] <= most && given->bytes[at] <= 4 * most, "a register's size");
  }
  configuration = *given;
  memset(tiles, 0, sizeof tiles);
}

static void trap(int signal, siginfo_t *information, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (uint8_t *)registers[REG_RIP], *next = code + 5;
  require(code[0] == 0xC4 && (code[1] & 31) == 2, "it is no tile instruction");
  int prefix = code[2] & 3, mode = code[4] >> 6, tile = code[4] >> 3 & 7, other = code[4] & 7;
  intptr_t base = 0, scaled = 0;
  if (mode != 3) {
    int number = other;
    if (other == 4) {
      int index = (*next >> 3 & 7) + (code[1] & 64 ? 0 : 8);
      scaled = index == 4 ? 0 : registers[GENERAL[index]] << (*next >> 6);
      number = *next++ & 7;
    }
    require(mode || number != 5, "an address without a base is not decoded");
    int32_t displacement = mode == 1 ? (int8_t)*next : 0;
    if (mode == 2) memcpy(&displacement, next, 4);
    next += mode * mode;
    base = registers[GENERAL[number + (code[1] & 32 ? 0 : 8)]] + displacement;
  }
  if (code[3] == 0x49 && prefix == 0) {
    if (mode == 3) configuration.palette = 0;
    else configure((Configuration *)(base + scaled));
  } else {
    require(configuration.palette == 1 && configuration.rows[tile], "the registers are not configured");
    if (code[3] == 0x49 && prefix == 3) memset(&tiles[tile], 0, sizeof(Tile));
    else if (code[3] == 0x5C && prefix == 2) multiply(tile, other, ~code[2] >> 3 & 15);
    else {
      require(code[3] == 0x4B && prefix >= 2, "it is no known tile instruction");
      for (int row = 0; row < configuration.rows[tile]; row++) {
        void *memory = (void *)(base + row * scaled), *own = tiles[tile].bytes[row];
        memcpy(prefix == 3 ? own : memory, prefix == 3 ? memory : own, configuration.bytes[tile]);
      }
    }
  }
  registers[REG_RIP] = (greg_t)next;
}

void catch_tile_instructions(void) {
  struct sigaction action = {.sa_sigaction = trap, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, NULL);
}
