#pragma once

// Compiles a function for AVX-512, AVX2 and the baseline instruction set, and selects one at load
// time, so that the same build also runs on older processors.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define SIMD_TARGET_CLONES __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define SIMD_TARGET_CLONES
#endif
