/* Types and macros with which one header compiles both as C and, under NVRTC, as CUDA. */
#ifndef SIDELIGHT_PORTABLE_H
#define SIDELIGHT_PORTABLE_H

/* NVRTC has no <stdint.h>. */
typedef unsigned char sl_u8;
typedef unsigned int sl_u32;
typedef long long sl_i64;
typedef unsigned long long sl_u64;

#ifdef __CUDACC__
#define SL_SHARED static __device__ __forceinline__
#define SL_RESTRICT /* empty, because lanes read memory that other lanes wrote */
#else
#include <math.h>
#define SL_SHARED static inline __attribute__((always_inline))
#define SL_RESTRICT restrict
#define SL_EXPORT __attribute__((visibility("default")))
/* The loader selects the widest vector version that the CPU supports. On Arm, NEON is the baseline. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define SL_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define SL_VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SL_VECTORIZED
#endif
#endif

SL_SHARED int sl_clamp(int value, int low, int high) {
    if (value < low) return low;
    return value > high ? high : value;
}

#endif
