// A stand-in for NCCL and RCCL. Its ranks, on threads or in processes, meet in a mapped file beside the log,
// and there hold their calls against one another's. It moves data only where the driver runs kernels.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cards.h"

enum { SYSTEM_ERROR = 2, INVALID_USAGE = 5, MOST_RANKS = 16, PATIENCE_MILLISECONDS = 30000, SUM = 0 };
enum { FLOAT32 = 7, MOST_BYTES = 1 << 22 };

typedef struct { int process, number; char rest[120]; } Id;
typedef struct {
  atomic_long arrivals;
  char calls[2][MOST_RANKS][64];
  int cards[MOST_RANKS];
  float data[2][MOST_RANKS][MOST_BYTES / 4];
} Table;
typedef struct { Table *table; int rank, count, card; long turn; } Communicator;

static int meet(Communicator *own, const char *call) {
  char (*calls)[64] = own->table->calls[own->turn++ % 2];
  strcpy(calls[own->rank], call);
  own->table->arrivals++;
  for (int waited = 0; own->table->arrivals < own->turn * own->count; waited++, usleep(1000))
    RULE(waited < PATIENCE_MILLISECONDS, INVALID_USAGE, "rank %d is alone in %s", own->rank, call);
  for (int rank = 0; rank < own->count; rank++)
    RULE(!strcmp(calls[rank], call), INVALID_USAGE, "%s meets %s", call, calls[rank]);
  note("%s", call);
  return 0;
}

int ncclGetVersion(int *version) { return *version = 22809, 0; }
const char *ncclGetErrorString(int error) { return error == SYSTEM_ERROR ? "system error" : "invalid usage"; }
const char *ncclGetLastError(void *communicator) { return ""; }

int ncclGetUniqueId(Id *id) {
  static atomic_int made;
  return *id = (Id){getpid(), made++}, 0;
}

int ncclCommInitRankConfig(Communicator **made, int count, Id id, int rank, void *config) {
  if (getenv("STAND_IN_NO_LINK")) return SYSTEM_ERROR;
  RULE(current_card() != -1, INVALID_USAGE, "a communicator without a current context");
  char path[4096], call[64];
  snprintf(path, sizeof path, "%s.%d.%d", getenv("STAND_IN_LOG"), id.process, id.number);
  int file = open(path, O_RDWR | O_CREAT, 0600);
  if (ftruncate(file, sizeof(Table))) return SYSTEM_ERROR;
  Table *table = mmap(0, sizeof(Table), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *made = malloc(sizeof(Communicator));
  **made = (Communicator){table, rank, count, table->cards[rank] = current_card()};
  sprintf(call, "connect %d", count);
  if (meet(*made, call)) return INVALID_USAGE;
  for (int other = 0; other < count; other++)
    RULE(other == rank || table->cards[other] != current_card(), INVALID_USAGE, "two ranks share a card");
  return 0;
}

static int collective(const char *name, void *given, void *taken, size_t count, int type, int parts,
                      Communicator *own, void *stream) {
  size_t size = count * (size_t[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2}[type];
  RULE(count, INVALID_USAGE, "%s of nothing", name);
  RULE(card_of_stream(stream) == own->card, INVALID_USAGE, "%s on another card's stream", name);
  RULE(can_reach(own->card, given, size) && can_reach(own->card, taken, size * parts), INVALID_USAGE,
       "%s beyond the memory of card %d", name, own->card);
  if (has_faulted(own->card)) return 0;  // the call only queues a kernel, which never runs
  char call[64];
  sprintf(call, "%s %zu %d", name, count, type);
  if (!computes()) return meet(own, call);
  RULE(size <= MOST_BYTES && (parts > 1 || type == FLOAT32), INVALID_USAGE, "the stand-in cannot do %s", call);
  float (*data)[MOST_BYTES / 4] = own->table->data[own->turn % 2];
  memcpy(data[own->rank], extent_at(given).bytes, size);
  if (meet(own, call)) return INVALID_USAGE;
  char *result = extent_at(taken).bytes;
  for (int rank = 0; rank < own->count; rank++) {
    if (rank < parts) memcpy(result + rank * size, data[rank], size);
    else for (size_t at = 0; at < count; at++) ((float *)result)[at] += data[rank][at];
  }
  return 0;
}

int ncclAllReduce(void *given, void *taken, size_t count, int type, int how, Communicator *own, void *stream) {
  RULE(how == SUM, INVALID_USAGE, "the stand-in only sums");
  return collective("all_reduce", given, taken, count, type, 1, own, stream);
}
int ncclAllGather(void *given, void *taken, size_t count, int type, Communicator *own, void *stream) {
  return collective("all_gather", given, taken, count, type, own->count, own, stream);
}
// It waits for the ranks of the same host, so one thread cannot end them in turn.
int ncclCommFinalize(Communicator *own) { return meet(own, "disconnect"); }
int ncclCommDestroy(Communicator *own) { return munmap(own->table, sizeof(Table)), free(own), 0; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }

#define LACKING(name) int name() { RULE(0, INVALID_USAGE, "the stand-in lacks " #name); }
LACKING(ncclCommInitRank) LACKING(ncclCommInitAll) LACKING(ncclCommSplit) LACKING(ncclCommAbort)
LACKING(ncclCommGetAsyncError) LACKING(ncclCommCount) LACKING(ncclCommCuDevice) LACKING(ncclCommUserRank)
LACKING(ncclRedOpCreatePreMulSum) LACKING(ncclRedOpDestroy) LACKING(ncclReduce) LACKING(ncclBcast)
LACKING(ncclBroadcast) LACKING(ncclReduceScatter) LACKING(ncclSend) LACKING(ncclRecv)
