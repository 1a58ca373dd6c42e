// A plugin for IREE's CPU driver that runs a GPU kernel's threads, and does what a card's instructions would.
//
// A kernel starts with `spawn`, which returns once for each thread. The threads take turns on the one stack,
// whose content is swapped. Each runs as far as it can before the next starts, so a missing barrier shows.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_THREADS = 1024, MOST_STACK = 1 << 16 };
typedef enum { READY, AT_BARRIER, IN_WARP, ENDED } State;
typedef struct { void *resume[5]; char *low; State state; char stack[MOST_STACK]; } Thread;

static __thread Thread *threads;
static __thread int count, current;
static __thread char *top;  // of the kernel's frame
static __thread char (*arguments)[96];  // of each thread's instruction, with its result first

static void fail(const char *why) { fprintf(stderr, "threads.c: %s\n", why), abort(); }

static int all_are(State state, int first, int number) {
  for (int at = first; at < first + number; at++)
    if (threads[at].state != state) return 0;
  return 1;
}

static void wake(int first, int number) {
  for (int at = first; at < first + number; at++) threads[at].state = READY;
}

// Runs well below the part of the stack that it overwrites.
static __attribute__((noinline)) void restore(volatile char *room) {
  memcpy(threads[current].low, threads[current].stack, top - threads[current].low);
  __builtin_longjmp(threads[current].resume, 1);
}

static __attribute__((noinline)) void pass_on(void) {
  if (all_are(AT_BARRIER, 0, count)) wake(0, count);
  for (current = 0; current < count && threads[current].state != READY; current++) {}
  if (current == count) fail("some threads never reach a barrier or an instruction that others wait in");
  volatile char room[4096];
  restore(room);
}

static __attribute__((noinline)) void save(Thread *thread) {
  thread->low = (char *)__builtin_frame_address(0);
  if (top - thread->low > MOST_STACK) fail("the kernel's frame is too large");
  memcpy(thread->stack, thread->low, top - thread->low);
}

static __attribute__((noinline)) void wait_as(State state) {
  threads[current].state = state;
  if (!__builtin_setjmp(threads[current].resume)) save(&threads[current]), pass_on();
}

static __attribute__((noinline)) void start_all(void) {
  if (__builtin_setjmp(threads[0].resume)) return;
  for (int at = 0; at < count; at++) memmove(threads[at].resume, threads[0].resume, sizeof threads->resume), save(&threads[at]);
}

typedef struct { int64_t thread, count; char *frame; } Spawn;

static int spawn(Spawn *call) {
  if (!threads) threads = calloc(MOST_THREADS, sizeof(Thread)), arguments = calloc(MOST_THREADS, sizeof *arguments);
  count = call->count, top = call->frame, current = 0;
  wake(0, count);
  start_all();
  return call->thread = current, 0;
}

static int finish(void *call) {
  threads[current].state = ENDED;
  if (!all_are(ENDED, 0, count)) pass_on();
  return 0;
}

static int barrier(void *call) { return wait_as(AT_BARRIER), 0; }

// The last lane to arrive does the instruction for its whole warp.
static int in_warp(void *call, size_t size, int lanes, void (*instruction)(char (*)[96], int), int option) {
  int first = current / lanes * lanes;
  memcpy(arguments[current], call, size);
  threads[current].state = IN_WARP;
  if (all_are(IN_WARP, first, lanes)) instruction(arguments + first, option), wake(first, lanes);
  else wait_as(IN_WARP);
  return memcpy(call, arguments[current], size), 0;
}

typedef struct { float result, value; int32_t distance, lanes; } Shuffle;

static void do_shuffle(char (*warp)[96], int lanes) {
  for (int lane = 0; lane < lanes; lane++) {
    Shuffle *own = (void *)warp[lane];
    own->result = ((Shuffle *)warp[lane ^ own->distance])->value;
  }
}
static int shuffle(Shuffle *call) { return in_warp(call, sizeof *call, call->lanes, do_shuffle, call->lanes), 0; }

enum { BF16 = 1, DEEP = 2 };

static float widened(uint16_t bits, int option) {
  union { uint32_t bits; float value; } wide = {(uint32_t)bits << 16};
  union { uint16_t bits; _Float16 value; } half = {bits};
  return option & BF16 ? wide.value : half.value;
}

// The fragments of mma.m16n8k16 and m16n8k8, as the PTX manual lays them out.
static void do_mma(char (*warp)[96], int option) {
  int depth = option & DEEP ? 16 : 8;
  float a[16][16], b[16][8];
  for (int lane = 0; lane < 32; lane++) {
    uint16_t *given = (void *)(warp[lane] + 16);
    int group = lane >> 2, place = lane % 4;
    for (int i = 0; i < depth / 2; i++)
      a[group + (i & 2 ? 8 : 0)][place * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = widened(*given++, option);
    for (int i = 0; i < depth / 4; i++) b[place * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = widened(*given++, option);
  }
  for (int lane = 0; lane < 32; lane++) {
    float *d = (void *)warp[lane], *c = (void *)(warp[lane] + 16 + depth * 3 / 2);
    for (int i = 0; i < 4; i++) {
      d[i] = c[i];
      for (int k = 0; k < depth; k++) d[i] += a[(lane >> 2) + (i >= 2 ? 8 : 0)][k] * b[k][lane % 4 * 2 + (i & 1)];
    }
  }
}

// Those of v_mfma_f32_16x16x16, as AMD's CDNA manuals do.
typedef struct { float d[4]; uint16_t a[4], b[4]; float c[4]; } Mfma;

static void do_mfma(char (*wave)[96], int option) {
  float a[16][16], b[16][16];
  for (int lane = 0; lane < 64; lane++)
    for (int i = 0; i < 4; i++) {
      a[lane % 16][lane / 16 * 4 + i] = widened(((Mfma *)wave[lane])->a[i], option);
      b[lane / 16 * 4 + i][lane % 16] = widened(((Mfma *)wave[lane])->b[i], option);
    }
  for (int lane = 0; lane < 64; lane++)
    for (int i = 0; i < 4; i++) {
      Mfma *own = (void *)wave[lane];
      own->d[i] = own->c[i];
      for (int k = 0; k < 16; k++) own->d[i] += a[lane / 16 * 4 + i][k] * b[k][lane % 16];
    }
}

static int mma_bf16(void *call) { return in_warp(call, 56, 32, do_mma, BF16 | DEEP); }
static int mma_f16(void *call) { return in_warp(call, 56, 32, do_mma, DEEP); }
static int mma_f16_shallow(void *call) { return in_warp(call, 44, 32, do_mma, 0); }
static int mfma_bf16(void *call) { return in_warp(call, sizeof(Mfma), 64, do_mfma, BF16); }
static int mfma_f16(void *call) { return in_warp(call, sizeof(Mfma), 64, do_mfma, 0); }

static const struct { const char *name; void *function; } functions[] = {
    {"spawn", spawn}, {"finish", finish}, {"barrier", barrier}, {"shuffle", shuffle},
    {"nvvm.mma.m16n8k16.row.col.bf16", mma_bf16},
    {"nvvm.mma.m16n8k16.row.col.f32.f32", mma_f16},
    {"nvvm.mma.m16n8k8.row.col.f32.f32", mma_f16_shallow},
    {"amdgcn.mfma.f32.16x16x16bf16.1k", mfma_bf16},
    {"amdgcn.mfma.f32.16x16x16f16", mfma_f16},
};

// IREE's interface for plugins, version 1.

typedef struct { size_t count; const char **names; void **functions, **contexts; } Wanted;

static void *resolve(void *self, const Wanted *wanted, uint32_t *resolution) {
  for (size_t at = 0; at < wanted->count; at++)
    for (size_t known = 0; known < sizeof functions / sizeof *functions; known++)
      if (!strcmp(wanted->names[at], functions[known].name)) wanted->functions[at] = functions[known].function;
  return *resolution = 0, NULL;
}
static void *load(void *environment, size_t count, void *settings, void **self) { return *self = NULL; }
static void unload(void *self) {}

const void *iree_hal_executable_plugin_query(uint32_t version, void *reserved) {
  static const struct { uint32_t version; const char *name, *description; uint32_t features, sanitizer; uint64_t reserved[8]; }
      header = {1, "threads", "GPU threads on a CPU"};
  static const void *plugin[] = {&header, load, unload, resolve};
  return plugin;
}
