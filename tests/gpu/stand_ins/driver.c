// A stand-in for libcuda or, with -DHIP, libamdhip64. It copies and fills memory.
// It runs kernels only if STAND_IN_INTERPRETER names the library that is built from ptx/.
// It logs the calls, and refuses those that break a rule of cuda.h or hip_runtime_api.h.
//
// STAND_IN_CARDS lists the visible cards, as in "0,1". STAND_IN_BYTES is the memory of each.
// With STAND_IN_FAULT="1,50", the 50th kernel on card 1 faults, and every later wait for that card fails.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cards.h"

#ifdef HIP
#define CALL(cuda, hip) int hip
enum { SHARED_BYTES = 65536, FIRST_CONTEXT = 1 };  // every thread starts on the first card
#else
#define CALL(cuda, hip) int cuda
enum { SHARED_BYTES = 232448, FIRST_CONTEXT = 0 };
#endif
#define SAME(name) CALL(cu##name, hip##name)
#define NEEDS_CONTEXT RULE(context, NO_CONTEXT, "%s without a current context", __func__)

enum { INVALID = 1, NO_MEMORY = 2, NO_DEVICE = 100, NO_CONTEXT = 201, BAD_HANDLE = 400, REGISTERED = 712 };
enum { NO_BINARY = 209, ILLEGAL_ADDRESS = 700, MOST_CARDS = 10, LARGE = 1 << 22 };
enum { PAGE = 4096, MOST_AREAS = 1 << 16, WRITE_COMBINED = 4 };

// A context, a stream and a pool are each the number of a visible card, plus 1.
static __thread long context = FIRST_CONTEXT;

static const char *visible(void) { return getenv("STAND_IN_CARDS") ?: "0"; }
static int card_of(long handle) { return handle ? visible()[2 * (handle - 1)] - '0' : -1; }
int current_card(void) { return card_of(context); }
int card_of_stream(void *stream) { return card_of((long)stream ?: context); }

void note(const char *format, ...) {
  char text[400];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (getenv("STAND_IN_QUIET") && strncmp(text, "BROKEN", 6)) return;
  int log = open(getenv("STAND_IN_LOG") ?: "/dev/null", O_WRONLY | O_APPEND | O_CREAT, 0600);
  dprintf(log, "%d %d %s\n", getpid(), current_card(), text);
  close(log);
}

static long launches[MOST_CARDS], is_broken[MOST_CARDS];

int has_faulted(int card) {
  int faulty = -1, launch = 0;
  sscanf(getenv("STAND_IN_FAULT") ?: "", "%d,%d", &faulty, &launch);
  return is_broken[card] || (card == faulty && launches[card] >= launch);
}

// Devices and contexts

static int (*run_kernel)(const Launch *);
int (*run_stub)(const Launch *);  // a test sets it, for the kernels whose PTX is only a comment
int computes(void) { return run_kernel != 0; }

SAME(Init)(unsigned flags) {
  const char *interpreter = getenv("STAND_IN_INTERPRETER");
  if (interpreter) run_kernel = dlsym(dlopen(interpreter, RTLD_NOW), "run_kernel");
  return *visible() ? 0 : NO_DEVICE;
}
SAME(DeviceGet)(int *device, int index) { return *device = index, 0; }
SAME(DeviceGetName)(char *name, int size, int device) { return snprintf(name, size, "Stand-in"), 0; }
SAME(DeviceGetUuid)(char *uuid, int device) { return memset(uuid, 'a' + card_of(device + 1), 16), 0; }
SAME(DevicePrimaryCtxRetain)(long *made, int device) { return *made = device + 1, 0; }
SAME(CtxSetCurrent)(long given) { return context = given ?: FIRST_CONTEXT, 0; }
SAME(CtxGetCurrent)(long *current) { return *current = context, 0; }
CALL(cuDeviceGetCount, hipGetDeviceCount)(int *count) { return *count = (strlen(visible()) + 1) / 2, 0; }

static __thread long outer[16], depth;  // a ring, since IREE pushes some contexts that it never pops
SAME(CtxPushCurrent)(long given) { return outer[depth++ % 16] = context, context = given, 0; }
SAME(CtxPopCurrent)(long *popped) {
  RULE(depth, NO_CONTEXT, "%s with nothing pushed", __func__);
  if (popped) *popped = context;
  return context = outer[--depth % 16], 0;
}

SAME(DeviceGetAttribute)(int *value, int attribute, int device) {
#ifdef HIP
  int known[][2] = {{26, 1024}, {27, 1024}, {28, 1024}, {74, SHARED_BYTES}, {9, 1}, {88, 1}};
#else
  int known[][2] = {{2, 1024}, {3, 1024}, {4, 64}, {97, SHARED_BYTES}, {75, 9}, {76, 0},
                    {18, 0},   {89, 1},   {113, 1}, {115, 1}};
#endif
  for (size_t at = 0; at < sizeof known / sizeof *known; at++)
    if (known[at][0] == attribute) return *value = known[at][1], 0;
  RULE(0, INVALID, "the stand-in lacks attribute %d", attribute);
}

static const char *error_name(int error) {
  if (error == ILLEGAL_ADDRESS) return "an illegal memory access was encountered";
  return error == NO_MEMORY ? "out of memory" : error == NO_DEVICE ? "no device" : "a rule was broken";
}

// Streams and events. All work is done at once, so a wait is only counted.

CALL(cuStreamCreate, hipStreamCreateWithFlags)(long *stream, unsigned flags) {
  NEEDS_CONTEXT;
  return *stream = context, 0;
}
CALL(cuEventCreate, hipEventCreateWithFlags)(long *event, unsigned flags) {
  NEEDS_CONTEXT;
  return *event = context, 0;
}
SAME(EventRecord)(long event, long stream) {
  RULE(event == stream, BAD_HANDLE, "an event of card %d on another's stream", card_of(event));
  return 0;
}
static int wait_for(long handle) { return note("wait"), has_faulted(card_of(handle)) ? ILLEGAL_ADDRESS : 0; }
SAME(EventSynchronize)(long event) { return wait_for(event); }
SAME(StreamSynchronize)(long stream) { return wait_for(stream); }
SAME(LaunchHostFunc)(long stream, void (*function)(void *), void *data) { return function(data), 0; }

// Memory. A card's has addresses that the host cannot touch; its bytes lie elsewhere.

typedef struct { char *address, *bytes; size_t size; int card, flags; } Area;  // card -1 is the host
static Area areas[MOST_AREAS];
static int area_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Area overlapping(const char *address, size_t size) {
  Area found = {0};
  pthread_mutex_lock(&lock);
  for (Area *area = areas; area < areas + area_count; area++)
    if (address < area->address + area->size && area->address < address + size) found = *area;
  pthread_mutex_unlock(&lock);
  return found;
}

int can_reach(int card, const void *address, size_t size) {
  Area area = overlapping(address, 1);
  int is_inside = area.address && (char *)address + size <= area.address + area.size;
  return is_inside && (area.card == card || area.card == -1);
}

static int add(Area area) {
  size_t used = area.size, most = strtoull(getenv("STAND_IN_BYTES") ?: "85899345920", 0, 10);
  pthread_mutex_lock(&lock);
  for (int at = 0; at < area_count; at++) used += areas[at].card == area.card ? areas[at].size : 0;
  int fits = area_count < MOST_AREAS && (area.card == -1 || used <= most);
  if (fits) areas[area_count++] = area;
  pthread_mutex_unlock(&lock);
  return fits ? 0 : NO_MEMORY;
}

static Area drop(const char *address) {
  Area found = {0};
  pthread_mutex_lock(&lock);
  for (Area *area = areas; area < areas + area_count; area++)
    if (area->address == address) found = *area, *area = areas[--area_count];
  pthread_mutex_unlock(&lock);
  return found;
}

static char *map(size_t size, int access) {
  return mmap(0, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int allocate(char **address, size_t size, int card, int flags) {
  RULE(size, INVALID, "an allocation of no bytes");
  char *bytes = map(size, PROT_READ | PROT_WRITE);
  if (computes() && size < LARGE) memset(bytes, 0xFF, size);
  Area area = {card == -1 ? bytes : map(size, PROT_NONE), bytes, size, card, flags};
  note("%s %zu", card == -1 ? "pin" : "allocate", size);
  return add(area) ?: (*address = area.address, 0);
}

static int release(char *address, int card) {
  if (!address) return 0;
  Area area = drop(address);
  RULE(area.address, INVALID, "freeing what is not allocated");
#ifndef HIP
  RULE(area.card == card, INVALID, "freeing memory of card %d", area.card);
#endif
  note("%s %zu", area.card == -1 ? "unpin" : "free", area.size);
  munmap(area.bytes, area.size);
  return area.card == -1 ? 0 : munmap(area.address, area.size);
}

CALL(cuMemAlloc, hipMalloc)(char **address, size_t size) {
  NEEDS_CONTEXT;
  return allocate(address, size, current_card(), 0);
}
CALL(cuMemAllocManaged, hipMallocManaged)(char **address, size_t size, unsigned flags) {
  NEEDS_CONTEXT;
  return allocate(address, size, -1, 0);
}
CALL(cuMemHostAlloc, hipHostMalloc)(char **address, size_t size, unsigned flags) {
  NEEDS_CONTEXT;
  return allocate(address, size, -1, flags);
}
CALL(cuMemAllocFromPoolAsync, hipMallocFromPoolAsync)(char **address, size_t size, long pool, long stream) {
  return allocate(address, size, card_of(stream), 0);
}
CALL(cuMemFree, hipFree)(char *address) {
  NEEDS_CONTEXT;
  return release(address, current_card());
}
CALL(cuMemFreeHost, hipHostFree)(char *address) {
  NEEDS_CONTEXT;
  return release(address, -1);
}
CALL(cuMemFreeAsync, hipFreeAsync)(char *address, long stream) { return release(address, card_of(stream)); }
SAME(MemPoolCreate)(long *pool, void *properties) { return *pool = context, 0; }

CALL(cuMemHostRegister, hipHostRegister)(char *address, size_t size, unsigned flags) {
  NEEDS_CONTEXT;
  if (overlapping(address, size).address) return REGISTERED;  // IREE then copies through a buffer of its own
  note("register %zu", size);
  return add((Area){address, address, size, -1, 0});
}
CALL(cuMemHostUnregister, hipHostUnregister)(char *address) {
  NEEDS_CONTEXT;
  return drop(address).address ? 0 : INVALID;
}
CALL(cuMemHostGetDevicePointer, hipHostGetDevicePointer)(char **seen, char *address, unsigned flags) {
  return *seen = address, 0;
}

Extent extent_at(const char *address) {
  Area area = overlapping(address, 1);
  size_t offset = address - area.address;
  return area.address ? (Extent){area.bytes + offset, area.size - offset} : (Extent){(char *)address, 0};
}

char *bytes_at(const char *address) { return extent_at(address).bytes; }

static int copy(char *target, const char *source, size_t size, long stream) {
  int card = card_of_stream((void *)stream), is_plain = !overlapping(source, 1).address;
  RULE(can_reach(card, target, size) && (is_plain || can_reach(card, source, size)), INVALID,
       "a copy beyond the memory of card %d", card);
  RULE(!(overlapping(target, 1).flags & WRITE_COMBINED), INVALID, "results in write-combined memory");
  note("copy %zu", size);
  if (size >= LARGE && !computes()) return 0;  // nothing will read such a piece of a weight
  return memcpy(bytes_at(target), bytes_at(source), size), 0;
}

static int fill(char *target, unsigned pattern, size_t width, size_t count, long stream) {
  RULE(can_reach(card_of(stream), target, width * count), INVALID, "a fill beyond the card's memory");
  char *bytes = bytes_at(target);
  if (!pattern && (size_t)bytes % PAGE == 0 && width * count % PAGE == 0)
    return madvise(bytes, width * count, MADV_DONTNEED);  // so that a large cache costs the tests nothing
  for (size_t at = 0; at < count; at++) memcpy(bytes + at * width, &pattern, width);
  return 0;
}

#define FILL(bits) \
  CALL(cuMemsetD##bits##Async, hipMemsetD##bits##Async)(char *target, unsigned pattern, size_t n, long stream) { \
    return fill(target, (uint##bits##_t)pattern, bits / 8, n, stream); \
  }
FILL(8) FILL(16) FILL(32)
SAME(MemcpyHtoDAsync)(char *target, char *source, size_t size, long stream) {
  return copy(target, source, size, stream);
}

// Kernels

typedef struct { long context; size_t size; char image[]; } Module;
typedef struct { long context; int pointers, threads, shared; char name[128]; const char *image; } Function;

static int occurrences(const char *start, const char *end, const char *word) {
  const char *found = memmem(start, end - start, word, strlen(word));
  return found ? 1 + occurrences(found + 1, end, word) : 0;
}

#ifdef HIP
static size_t image_size(const char *image) {
  const Elf64_Ehdr *header = (const void *)image;
  return header->e_shoff + header->e_shnum * header->e_shentsize;
}

static int packed_number(const char *start, const char *end, const char *key) {
  const unsigned char *at = memmem(start, end - start, key, strlen(key)) + strlen(key);
  int number = *at < 0x80 ? *at : 0;
  for (int more = *at < 0x80 ? 0 : 1 << (*at - 0xcc); more; more--) number = number << 8 | *++at;
  return number;
}

// The code object describes each kernel in MessagePack, from `.args` to `.symbol`.
static int describe(Function *function, const Module *module) {
  char symbol[140];
  const char *end = memmem(module->image, module->size, symbol, sprintf(symbol, "%s.kd", function->name));
  if (!end) return 0;
  const char *start = end;
  while (memcmp(start, ".args", 5)) start--;
  function->pointers = occurrences(start, end, "global_buffer");
  function->threads = packed_number(start, end, ".max_flat_workgroup_size");
  function->shared = packed_number(start, end, ".group_segment_fixed_size");
  return 1;
}
#else
static size_t image_size(const char *image) { return strlen(image) + 1; }

static int describe(Function *function, const Module *module) {
  char entry[140];
  sprintf(entry, ".entry %s(", function->name);
  const char *start = strstr(module->image, entry);
  if (!start) return 0;
  const char *body = strchr(start, '{'), *most = memmem(start, body - start, ".maxntid", 8);
  most = most ?: memmem(start, body - start, ".reqntid", 8);
  int x = 1024, y = 1, z = 1;
  if (most) sscanf(most + 8, " %d, %d, %d", &x, &y, &z);
  *function = (Function){function->context, occurrences(start, body, ".u64"), x * y * z, 48 * 1024};
  return sscanf(start, ".entry %127[^(]", function->name);
}
#endif

SAME(ModuleLoadDataEx)(Module **module, const char *image, unsigned count, void *options, void *values) {
  NEEDS_CONTEXT;
  if (getenv("STAND_IN_OTHER_CARD")) return NO_BINARY;
  *module = malloc(sizeof(Module) + image_size(image));
  **module = (Module){context, image_size(image)};
  return memcpy((*module)->image, image, image_size(image)), 0;
}

SAME(ModuleGetFunction)(Function **function, Module *module, const char *name) {
  *function = calloc(1, sizeof(Function));
  (*function)->context = module->context;
  snprintf((*function)->name, sizeof (*function)->name, "%s", name);
  RULE(describe(*function, module), INVALID, "the module has no kernel %s", name);
  return (*function)->image = module->image, 0;
}

CALL(cuLaunchKernel, hipModuleLaunchKernel)(Function *function, unsigned x, unsigned y, unsigned z,
    unsigned across, unsigned down, unsigned deep, unsigned shared, long stream, char ***arguments, void *extra) {
  const char *name = function->name;
  RULE(context == function->context && stream == context, BAD_HANDLE, "%s belongs to another context", name);
  RULE(across * down * deep - 1 < (unsigned)function->threads, INVALID, "%s has too many threads", name);
#ifdef HIP
  int fits = ((uint64_t)x * across | (uint64_t)y * down | (uint64_t)z * deep) >> 32 == 0;
  RULE(function->shared + shared <= SHARED_BYTES, INVALID, "%s has too much shared memory", name);
#else
  int fits = x <= INT32_MAX && y <= 65535 && z <= 65535;
  RULE(shared <= (unsigned)function->shared, INVALID, "%s has too much shared memory", name);
#endif
  RULE(x && y && z && fits, INVALID, "%s has a grid of %u x %u x %u", name, x, y, z);
  for (int at = 0; at < function->pointers; at++)
    RULE(can_reach(current_card(), *arguments[at], 0), INVALID, "%s is given another card's memory", name);
  launches[current_card()]++;
  note("launch %s %u %u %u", name, x, y, z);
  if (!computes() || has_faulted(current_card())) return 0;
  Launch launch = {function->image, name, {x, y, z}, across * down * deep, shared, (void **)arguments};
  is_broken[current_card()] = (strncmp(function->image, ".entry", 6) ? run_kernel : run_stub)(&launch);
  return 0;
}

#define NOTHING(name) int name() { return 0; }
#define LACKING(name) int name() { RULE(0, INVALID, "the stand-in lacks " #name); }

#ifdef HIP
const char *hipGetErrorName(int error) { return error == NO_MEMORY ? "hipErrorOutOfMemory" : "hipErrorUnknown"; }
const char *hipGetErrorString(int error) { return error_name(error); }
int hipSetDevice(int device) { return context = device + 1, 0; }
int hipDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0, 0; }
int hipFuncGetAttribute(int *value, int attribute, Function *function) { return *value = function->shared, 0; }
int hipMallocAsync(char **address, size_t size, long stream) { return allocate(address, size, card_of(stream), 0); }
int hipMemcpyAsync(char *target, char *source, size_t size, int kind, long stream) {
  return copy(target, source, size, stream);
}
NOTHING(hipDevicePrimaryCtxRelease) NOTHING(hipEventDestroy) NOTHING(hipEventQuery) NOTHING(hipGetLastError)
NOTHING(hipMemPoolDestroy) NOTHING(hipMemPoolSetAttribute) NOTHING(hipMemPoolTrimTo) NOTHING(hipModuleUnload)
NOTHING(hipMemPrefetchAsync) NOTHING(hipStreamDestroy) NOTHING(hipStreamWaitEvent)
LACKING(hipDeviceEnablePeerAccess) LACKING(hipEventCreate)
LACKING(hipEventElapsedTime) LACKING(hipFuncSetAttribute) LACKING(hipGraphAddEmptyNode)
LACKING(hipGraphAddEventRecordNode) LACKING(hipGraphAddKernelNode) LACKING(hipGraphAddMemsetNode)
LACKING(hipGraphCreate) LACKING(hipGraphDestroy) LACKING(hipGraphExecDestroy) LACKING(hipGraphInstantiate)
LACKING(hipGraphLaunch) LACKING(hipLaunchKernel) LACKING(hipMemcpy) LACKING(hipMemPoolGetAttribute)
LACKING(hipMemset) LACKING(hipMemsetAsync) LACKING(hipModuleGetGlobal) LACKING(hipModuleLoadData)
#else
int cuGetErrorName(int error, const char **name) {
  if (error == NO_BINARY) return *name = "CUDA_ERROR_NO_BINARY_FOR_GPU", 0;
  return *name = error == NO_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN", 0;
}
int cuGetErrorString(int error, const char **text) { return *text = error_name(error), 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuMemcpyAsync(char *target, char *source, size_t size, long stream) { return copy(target, source, size, stream); }
int cuFuncSetAttribute(Function *function, int attribute, int shared) {
  RULE(shared <= SHARED_BYTES, INVALID, "%s has too much shared memory", function->name);
  return function->shared = shared, 0;
}
NOTHING(cuDevicePrimaryCtxRelease) NOTHING(cuEventDestroy) NOTHING(cuEventQuery) NOTHING(cuMemPoolDestroy)
NOTHING(cuMemPoolSetAttribute) NOTHING(cuMemPoolTrimTo) NOTHING(cuMemPrefetchAsync) NOTHING(cuModuleUnload)
NOTHING(cuStreamDestroy) NOTHING(cuStreamWaitEvent)
static LACKING(a_function)

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
  Dl_info own;
  dladdr(visible, &own);
  return *function = dlsym(dlopen(own.dli_fname, RTLD_NOW), name) ?: a_function, 0;
}
#endif
