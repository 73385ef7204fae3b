// Linked last into an overlay. It records that the overlay was loaded, and each of its functions that is then called.
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define SLOTS 65536
extern const char __ehdr_start __attribute__((visibility("hidden")));
static const char* log_path;
static uint64_t seen[SLOTS];

// At once, so that the record outlives a crash.
static void record(uint64_t offset) {
  int file = open(log_path, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file >= 0) {
    (void)!write(file, &offset, sizeof offset);
    close(file);
  }
}

static void stop(void) { log_path = 0; }

// Static constructors have run by now, and static destructors run after `stop`, so neither counts as a call.
__attribute__((constructor)) static void start(void) {
  if ((log_path = getenv("TORCHSMITH_WITNESS"))) {
    record(0);
    atexit(stop);
  }
}

void __cyg_profile_func_enter(void* function, void* caller) {
  uint64_t offset = (const char*)function - &__ehdr_start;
  uint64_t* slot = &seen[offset / 4 % SLOTS];
  for (int tries = 0; log_path && *slot != offset && tries < 64; tries++) {
    uint64_t empty = 0;
    if (__atomic_compare_exchange_n(slot, &empty, offset, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      record(offset);
      return;
    }
    slot = &seen[(slot - seen + (empty != offset)) % SLOTS];
  }
}

void __cyg_profile_func_exit(void* function, void* caller) {}
