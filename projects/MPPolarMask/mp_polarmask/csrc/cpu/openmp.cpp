#include <torch/library.h>

// Only the LLVM and Intel OpenMP runtimes define these functions. The GNU runtime's idle threads
// stop spinning after a short time anyway.
#if defined(_OPENMP) && defined(__ELF__)
#define HAS_WEAK_KMP_SYMBOLS
extern "C" __attribute__((weak)) int kmp_get_blocktime();
extern "C" __attribute__((weak)) void kmp_set_blocktime(int);
#endif

namespace mp_polarmask {
namespace {

void release_openmp_threads() {
#ifdef HAS_WEAK_KMP_SYMBOLS
  if (kmp_get_blocktime && kmp_set_blocktime) {
    const int previous_blocktime = kmp_get_blocktime();
    kmp_set_blocktime(0);
    // The threads read the block time at the end of a parallel region.
#pragma omp parallel
    asm volatile("");
    kmp_set_blocktime(previous_blocktime);
  }
#endif
}

} // namespace

TORCH_LIBRARY_IMPL(mp_polarmask, CompositeExplicitAutograd, m) {
  m.impl("release_openmp_threads", &release_openmp_threads);
}

} // namespace mp_polarmask
