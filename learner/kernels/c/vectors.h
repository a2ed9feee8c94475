// Vectors of floats, as wide as the instruction set that this build is for.

#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __AVX512F__
#define LANES 16
#define X86(name) _mm512_##name
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#else
#define LANES 8
#define X86(name) _mm256_##name
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7}
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE Floats all(float x) { return X86(set1_ps)(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats root(Floats x) { return X86(sqrt_ps)(x); }
INLINE Ints first_lanes(long count) { return (Ints)LANE_NUMBERS < (int32_t)least(count, LANES); }

INLINE Floats where(Ints holds, Floats a, Floats b) {
    return (Floats)((holds & (Ints)a) | (~holds & (Ints)b));
}

// `left` floats remain in the row. Lanes past its end are read as 0, and are not written.
// AddressSanitizer does not see masked accesses, so it gets plain copies of the same length.
INLINE Floats load(const float *from, long left) {
    Floats x = {0};
    if (left >= LANES) memcpy(&x, from, sizeof x);
#if defined __SANITIZE_ADDRESS__
    else if (left > 0) memcpy(&x, from, left * sizeof(float));
#elif LANES == 16
    else if (left > 0) x = _mm512_maskz_loadu_ps((1u << left) - 1, from);
#else
    else if (left > 0) x = _mm256_maskload_ps(from, (__m256i)first_lanes(left));
#endif
    return x;
}

INLINE void store(float *to, Floats x, long left) {
    if (left >= LANES) memcpy(to, &x, sizeof x);
#if defined __SANITIZE_ADDRESS__
    else if (left > 0) memcpy(to, &x, left * sizeof(float));
#elif LANES == 16
    else if (left > 0) _mm512_mask_storeu_ps(to, (1u << left) - 1, x);
#else
    else if (left > 0) _mm256_maskstore_ps(to, (__m256i)first_lanes(left), x);
#endif
}

INLINE float sum(Floats x) {
#if LANES == 16
    return _mm512_reduce_add_ps(x);
#else
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
#endif
}

// Of a square of LANES vectors: each round of interleaving moves one bit of an index across.
INLINE void transpose(Floats *rows) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        Floats mixed[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], LOW_HALVES);
            mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

// exp(x) - 1 for x <= 0, from x = n ln 2 + r and the Taylor series in r. NaN stays NaN.
INLINE Floats exp_minus_one(Floats x) {
    x = where(x < -30.0f, all(-30.0f), x);
    Ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
    Floats r = x - __builtin_convertvector(n, Floats) * 0.693147181f;
    Floats series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    series = r + r * r * (0.5f + r * (1.0f / 6 + r * series));
    Floats power = (Floats)((n + 127) << 23);
    return power * series + (power - 1.0f);
}

INLINE Floats hyperbolic_tangent(Floats x) {
    Ints sign = (Ints)x & INT32_MIN;
    Floats e = exp_minus_one(-2.0f * (Floats)((Ints)x ^ sign));
    return (Floats)((Ints)(e / (-2.0f - e)) | sign);
}
