// What the stand-in for NCCL and the interpreter of PTX ask of the stand-in for the driver.
#include <stddef.h>

// Appends "process card text" to the file that STAND_IN_LOG names.
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define RULE(holds, error, ...) \
  do { if (!(holds)) { note("BROKEN " __VA_ARGS__); return error; } } while (0)

// Cards are numbered as in the machine, whichever of them are visible. -1 is none.
int current_card(void);
int card_of_stream(void *stream);
int has_faulted(int card);
int can_reach(int card, const void *address, size_t size);

// Where the bytes of a card's address really lie, and how many follow in its allocation.
typedef struct { char *bytes; size_t size; } Extent;
Extent extent_at(const char *address);

typedef struct {
  const char *image, *name;
  unsigned grid[3], threads, shared;
  void **arguments;
} Launch;
int computes(void);  // whether kernels are run
