#pragma once

// Rows that begin `stride` floats apart, or columns if it is `transposed`.
typedef struct { const float *data; long stride; int transposed; } Matrix;

static inline Matrix plain(const float *data, long stride) { return (Matrix){data, stride, 0}; }
static inline Matrix flipped(const float *data, long stride) { return (Matrix){data, stride, 1}; }

// out = a b + bias, for a of (rows, depth) and b of (depth, columns). `bias` may be NULL.
// If it `rounds`, both factors are rounded to bfloat16.
typedef struct {
    Matrix a, b;
    const float *bias;
    float *out;
    long out_stride, rows, depth, columns;
    int rounds;
} Product;

// Each entry is summed in one fixed order, however rows and columns are shared among threads.
void multiply(Product product);
