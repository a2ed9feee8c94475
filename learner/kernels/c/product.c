// The matrix product. A panel of b is copied into the cache, and tiles of the result are summed
// in registers. A word is one float, or two bfloat16 numbers that follow each other in depth.

#include "product.h"
#include "vectors.h"

enum { TILE_ROWS = 6, TILE_VECTORS = LANES / 4, PANEL = TILE_VECTORS * LANES };
enum { BLOCK_ROWS = 288, BLOCK_WORDS = 128 };

#ifdef __AVX512BF16__
INLINE Floats paired(Floats low, Floats high) { return (Floats)_mm512_cvtne2ps_pbh(high, low); }

INLINE Floats add_pairs(Floats a, Floats b, Floats sums) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
#else
// The same results where the processor lacks those instructions, at a cost.
INLINE Floats paired(Floats low, Floats high) {
    typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    Bits bits[2] = {(Bits)low, (Bits)high};
    Halves halves[2];
    for (int i = 0; i < 2; i++)
        halves[i] = __builtin_convertvector((bits[i] + 0x7fff + (bits[i] >> 16 & 1)) >> 16, Halves);
    memcpy(&low, halves, sizeof low);
    return low;
}

INLINE Floats add_pairs(Floats a, Floats b, Floats sums) {
    sums = multiply_add((Floats)((Ints)a & -65536), (Floats)((Ints)b & -65536), sums);
    return multiply_add((Floats)((Ints)a << 16), (Floats)((Ints)b << 16), sums);
}
#endif

// The words of one row that runs along the depth, of which `left` floats remain.
INLINE Floats words_along(const float *from, long left, int rounds) {
    return rounds ? paired(load(from, left), load(from + LANES, left - LANES)) : load(from, left);
}

// One word of each of `left` neighbours, where depth runs from row to row.
INLINE Floats words_across(const float *from, long stride, long left, long depth_left, int rounds) {
    Floats first = load(from, left);
    if (!rounds) return first;
    Floats second = load(from + stride, depth_left > 1 ? left : 0);
    return paired(__builtin_shufflevector(first, second, LOW_HALVES),
                  __builtin_shufflevector(first, second, HIGH_HALVES));
}

INLINE Matrix from(Matrix m, long row, long column) {
    m.data += m.transposed ? column * m.stride + row : row * m.stride + column;
    return m;
}

INLINE void copy_panel(Floats panel[][TILE_VECTORS], Matrix b, long depth, long columns, int rounds) {
    long each = 1 + rounds;
    if (!b.transposed) {
        for (long k = 0; k < depth; k += each)
            for (long j = 0; j < columns; j += LANES)
                panel[k / each][j / LANES] =
                    words_across(from(b, k, j).data, b.stride, columns - j, depth - k, rounds);
        return;
    }
    for (long j = 0; j < columns; j += LANES)
        for (long k = 0; k < depth; k += each * LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                square[i] = words_along(from(b, k, j + i).data, j + i < columns ? depth - k : 0, rounds);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) panel[k / each + i][j / LANES] = square[i];
        }
}

// A block of a as words of bfloat16, in its own orientation.
INLINE Matrix rounded(float *words, Matrix a, long rows, long depth) {
    if (a.transposed) {
        long stride = BLOCK_ROWS + LANES;
        for (long k = 0; k < depth; k += 2)
            for (long i = 0; i < rows; i += LANES)
                store(words + k / 2 * stride + i,
                      words_across(from(a, i, k).data, a.stride, rows - i, depth - k, 1), LANES);
        return flipped(words, stride);
    }
    long stride = (depth + 2 * LANES - 1) / (2 * LANES) * LANES;
    for (long i = 0; i < rows; i++)
        for (long k = 0; k < depth; k += 2 * LANES)
            store(words + i * stride + k / 2, words_along(from(a, i, k).data, depth - k, 1), LANES);
    return plain(words, stride);
}

// Adds one panel's product to `start`, which is the bias, the result so far, or NULL.
// `p.depth` counts words. A tile that overhangs the last row repeats that row.
INLINE void tiles(Product p, Floats panel[][TILE_VECTORS], Matrix start, int vectors, int rounds) {
    long step = p.a.transposed ? p.a.stride : 1;
    for (long top = 0; top < p.rows; top += TILE_ROWS) {
        Floats sums[TILE_ROWS][TILE_VECTORS];
        const float *a[TILE_ROWS];
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            long row = least(top + i, p.rows - 1);
            a[i] = from(p.a, row, 0).data;
            UNROLLED for (int j = 0; j < vectors; j++) {
                long left = j < vectors - 1 ? LANES : p.columns - j * LANES;
                sums[i][j] = start.data ? load(start.data + row * start.stride + j * LANES, left) : all(0);
            }
        }
        for (long k = 0; k < p.depth; k++)
            UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
                Floats x = all(a[i][k * step]);
                UNROLLED for (int j = 0; j < vectors; j++)
                    sums[i][j] = (rounds ? add_pairs : multiply_add)(x, panel[k][j], sums[i][j]);
            }
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)
            UNROLLED for (int j = 0; j < vectors; j++) {
                long left = j < vectors - 1 ? LANES : p.columns - j * LANES;
                store(p.out + least(top + i, p.rows - 1) * p.out_stride + j * LANES, sums[i][j], left);
            }
    }
}

INLINE void blocks(Product p, int rounds) {
    Floats panel[BLOCK_WORDS][TILE_VECTORS];
    float words[rounds ? BLOCK_WORDS * (BLOCK_ROWS + LANES) : 1] __attribute__((aligned(64)));
    long each = 1 + rounds;
    for (long top = 0; top < p.rows; top += BLOCK_ROWS)
        for (long k = 0; k < p.depth || k == 0; k += each * BLOCK_WORDS) {
            long depth = least(p.depth - k, each * BLOCK_WORDS);
            Product part = {from(p.a, top, k), .out_stride = p.out_stride};
            part.rows = least(p.rows - top, BLOCK_ROWS);
            part.depth = (depth + rounds) / each;
            if (rounds) part.a = rounded(words, part.a, part.rows, depth);
            for (long j = 0; j < p.columns; j += PANEL) {
                part.columns = least(p.columns - j, PANEL);
                part.out = p.out + top * p.out_stride + j;
                copy_panel(panel, from(p.b, k, j), depth, part.columns, rounds);
                Matrix start = k ? plain(part.out, p.out_stride) : plain(p.bias ? p.bias + j : 0, 0);
                // A constant count of vectors keeps the sums in registers.
                UNROLLED for (int vectors = 1; vectors <= TILE_VECTORS; vectors++)
                    if (vectors == (part.columns + LANES - 1) / LANES)
                        tiles(part, panel, start, vectors, rounds);
            }
        }
}

void multiply(Product product) {
    if (product.rounds) blocks(product, 1);
    else blocks(product, 0);
}
