// What a hidden layer does to one row after its product, and the slope of that.

#pragma once
#include "vectors.h"

enum { RELU, TANH, ELU, SILU };

#define EACH_VECTOR(j, width) for (long j = 0, left = width; left > 0; j += LANES, left -= LANES)

INLINE Floats logistic(Floats x) { return 0.5f + 0.5f * hyperbolic_tangent(0.5f * x); }

INLINE Floats activated(int activation, Floats x) {
    switch (activation) {
    // -0 marks a negative input. JAX's slope at exactly 0 is a half.
    case RELU: return where(x < 0.0f, all(-0.0f), x);
    case TANH: return hyperbolic_tangent(x);
    case ELU: return where(x > 0.0f, x, exp_minus_one(where(x > 0.0f, all(0), x)));
    default: return x * logistic(x);
    }
}

// At the input x, which only SILU reads, and the output y.
INLINE Floats activation_slope(int activation, Floats x, Floats y) {
    switch (activation) {
    case RELU: return where(y > 0.0f, all(1), where((Ints)y == 0, all(0.5f), all(0)));
    case TANH: return 1.0f - y * y;
    case ELU: return where(y > 0.0f, all(1), y + 1.0f);
    default: return y + logistic(x) * (1.0f - y);
    }
}

// Takes the row to a mean of 0 and a variance of 1, and returns the factor that did so.
INLINE float normalise(float *row, long width) {
    Floats total = {0}, squares = {0};
    EACH_VECTOR(j, width) total += load(row + j, left);
    float mean = sum(total) / width;
    EACH_VECTOR(j, width) {
        Floats x = load(row + j, left) - mean;
        if (left < LANES) x = where(first_lanes(left), x, all(0));
        squares += x * x;
    }
    float factor = 1 / __builtin_sqrtf(sum(squares) / width + 1e-5f);
    EACH_VECTOR(j, width) store(row + j, (load(row + j, left) - mean) * factor, left);
    return factor;
}

// Turns the slope for the normalised row, times the gain, into that for the row before the norm.
INLINE void normalise_back(float *slope, const float *normalised, float factor, long width) {
    Floats total = {0}, along = {0};
    EACH_VECTOR(j, width) {
        total += load(slope + j, left);
        along += load(slope + j, left) * load(normalised + j, left);
    }
    float mean = sum(total) / width, mean_along = sum(along) / width;
    EACH_VECTOR(j, width) {
        Floats across = load(slope + j, left) - mean - mean_along * load(normalised + j, left);
        store(slope + j, across * factor, left);
    }
}

INLINE float dot(const float *a, const float *b, long width) {
    Floats total = {0};
    EACH_VECTOR(j, width) total += load(a + j, left) * load(b + j, left);
    return sum(total);
}
