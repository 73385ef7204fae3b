// Linked last into an overlay. It records that the overlay was loaded, and each of its functions that is then called.
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define SLOTS 65536
extern const char __ehdr_start __attribute__((visibility("hidden")));
#define TOO_EARLY (1ull << 63)
static enum { SDK_STARTS, OVERLAY_STARTS, RUNS, ENDS } stage;
static uint64_t seen[SLOTS];

// At once, so that the record outlives a crash.
static void record(uint64_t offset) {
  const char* path = getenv("TORCHSMITH_WITNESS");
  int file = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  if (file >= 0) {
    (void)!write(file, &offset, sizeof offset);
    close(file);
  }
}

// The overlay's own static constructors and destructors do not count as calls.
__attribute__((constructor(101))) static void before_constructors(void) {
  stage = OVERLAY_STARTS;
  record(0);
}

static void before_destructors(void) { stage = ENDS; }

__attribute__((constructor)) static void after_constructors(void) {
  stage = RUNS;
  atexit(before_destructors);
}

void __cyg_profile_func_enter(void* function, void* caller) {
  if (stage == OVERLAY_STARTS || stage == ENDS) return;
  uint64_t offset = ((const char*)function - &__ehdr_start) | (stage == SDK_STARTS ? TOO_EARLY : 0);
  uint64_t* slot = &seen[offset / 4 % SLOTS];
  for (int tries = 0; *slot != offset && tries < 64; tries++) {
    uint64_t empty = 0;
    if (__atomic_compare_exchange_n(slot, &empty, offset, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      record(offset);
      return;
    }
    slot = &seen[(slot - seen + (empty != offset)) % SLOTS];
  }
}

void __cyg_profile_func_exit(void* function, void* caller) {}
