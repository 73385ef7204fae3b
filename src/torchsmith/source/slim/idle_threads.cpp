// Linked into a slim program. torch, OpenBLAS and a .pt2 package's OpenMP each have their own threads there. Those
// that spin while they wait would take the cores from the others, and make a model several times slower.
#include <cstdlib>

// Before OpenBLAS's own constructor, which has the same priority and comes later in the link.
__attribute__((constructor(101))) static void let_idle_threads_sleep() {
  setenv("OPENBLAS_THREAD_TIMEOUT", "4", /*overwrite=*/0);
  setenv("OMP_WAIT_POLICY", "passive", /*overwrite=*/0);
}
