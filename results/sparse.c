// The products of a linear layer whose input z is mostly zeros. sparse.py says why, and is the only caller.
// z: (B, K). The weights are tiles of 48 outputs, w: (tiles, K, 48). The output and its gradient are (tiles, B, 48).
#include <stdlib.h>

#define PICK __builtin_shufflevector
typedef float vec __attribute__((vector_size(32), aligned(4)));
typedef struct { int at; float z; } entry;  // a nonzero of z, and the offset of the row that it multiplies
enum { V = 6, BLOCK = 112 };  // vectors in a tile's row; rows of a tile that fit in the first cache
#define EACH(v) _Pragma("GCC unroll 6") for (int v = 0; v < V; v++)

// out += z w
void forward(long tiles, long B, long K, const float *z, const vec *w, vec *out) {
    long blocks = (K + BLOCK - 1) / BLOCK, n = 0;
    entry *e = malloc(B * K * sizeof(entry));
    int *end = malloc(blocks * B * sizeof(int));
    for (long j = 0; j < blocks; j++)
        for (long b = 0; b < B; end[j * B + b++] = n)
            for (long k = j * BLOCK; k < K && k < (j + 1) * BLOCK; k++)
                e[n] = (entry){k * sizeof(vec) * V, z[b * K + k]}, n += z[b * K + k] != 0;
#pragma omp parallel for
    for (long t = 0; t < tiles; t++) {
        const char *tile = (const char *)(w + t * K * V);
        const entry *i = e;
        for (long j = 0; j < blocks; j++)
            for (long b = 0; b < B; b++) {
                for (int line = 0; line < 4; line++)  // the next block
                    __builtin_prefetch(tile + (j + 1) * BLOCK * V * sizeof(vec) + (4 * b + line) * 64, 0, 2);
                vec sum[V], *row = out + (t * B + b) * V;
                EACH(v) sum[v] = row[v];
                for (const entry *last = e + end[j * B + b]; i < last; i++)
                    EACH(v) sum[v] += i->z * ((const vec *)(tile + i->at))[v];
                EACH(v) row[v] = sum[v];
            }
    }
    free(e), free(end);
}

// Adds neighbours in pairs, within each half of a and b.
static inline vec pairs(vec a, vec b) {
    return PICK(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + PICK(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// The sum of each of eight vectors.
static inline vec sums(const vec *x) {
    vec a = pairs(pairs(x[0], x[1]), pairs(x[2], x[3])), b = pairs(pairs(x[4], x[5]), pairs(x[6], x[7]));
    return PICK(a, b, 0, 1, 2, 3, 8, 9, 10, 11) + PICK(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
}

// dz += g w' wherever z is not zero, and then SGD's step: w -= lr z' g
void backward(long tiles, long B, long K, const float *z, vec *w, const vec *g, float *dz, float lr) {
    long n = 0;
    entry *e = malloc(B * K * sizeof(entry));
    int *end = malloc(K * sizeof(int));
    for (long k = 0; k < K; end[k++] = n)
        for (long b = 0; b < B; b++) e[n] = (entry){b * sizeof(vec) * V, z[b * K + k]}, n += z[b * K + k] != 0;
#pragma omp parallel
    {
        vec *total = calloc(n / 8 + 1, sizeof(vec)), *dots = calloc(B + 72, sizeof(vec));
#pragma omp for schedule(static)
        for (long t = 0; t < tiles; t++) {
            const char *tile = (const char *)(g + t * B * V);
            const entry *i = e;
            vec *dot = dots, *next = total;
            for (long k = 0; k < K; k++) {
                vec old[V], step[V] = {0}, *row = w + (t * K + k) * V;
                for (int line = 0; line < 3; line++) __builtin_prefetch(row + 12 * V + 2 * line, 1);
                if (i == e + end[k]) continue;
                EACH(v) old[v] = row[v];
                for (const entry *last = e + end[k]; i < last; i++) {
                    vec d;
                    EACH(v) {
                        vec x = ((const vec *)(tile + i->at))[v];
                        step[v] += i->z * x, d = v ? d + old[v] * x : old[v] * x;
                    }
                    *dot++ = d;
                }
                EACH(v) row[v] = old[v] - lr * step[v];
                if (dot - dots < 64) continue;
                vec *from = dots;
                for (; from + 8 <= dot; from += 8) *next++ += sums(from);
                for (int r = 0; r < 8; r++) dots[r] = from[r];
                dot -= from - dots;
            }
            for (vec *from = dots; from < dot; from += 8) *next++ += sums(from);
        }
#pragma omp critical
        for (long k = 0, i = 0; k < K; k++)
            for (; i < end[k]; i++) dz[e[i].at / (sizeof(vec) * V) * K + k] += ((float *)total)[i];
        free(total), free(dots);
    }
    free(e), free(end);
}
