// The products of a linear layer whose input z is mostly zeros. sparse.py says why, and is the only caller.
// z: (B, K). The weights are tiles of outputs, w: (tiles, K, TILE). The output and its gradient are (tiles, B, TILE).
#include <stdlib.h>

// A tile's row is V vectors of LANES floats, and BLOCK rows fit in the first cache.
#ifdef __AVX512F__
enum { LANES = 16, V = 4, BLOCK = 96 };
#define EVEN(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, \
                i + 16, i + 18, i + 20, i + 22, i + 24, i + 26, i + 28, i + 30
#else
enum { LANES = 8, V = 6, BLOCK = 112 };
#define EVEN(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14
#endif
enum { ROW = 4 * LANES * V, CHUNK = 5 * BLOCK };  // bytes; columns of z whose nonzeros fit in the second cache
const int TILE = LANES * V;

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef struct { int at; float z; } entry;  // a nonzero of z, and the offset of the row that it multiplies
#define EACH(v) _Pragma("GCC unroll 6") for (int v = 0; v < V; v++)

// out += z w
void forward(long tiles, long B, long K, const float *z, const vec *w, vec *out) {
#pragma omp parallel
    for (long first = 0; first < K; first += CHUNK) {
        long stop = first + CHUNK < K ? first + CHUNK : K, n = 0, rows = 0;
        entry *e = malloc(B * CHUNK * sizeof(entry));
        int end[CHUNK / BLOCK * B];
        for (long j = first; j < stop; j += BLOCK)
            for (long b = 0; b < B; b++, end[rows++] = n)
                for (long k = j; k < stop && k < j + BLOCK; k++)
                    e[n] = (entry){k * ROW, z[b * K + k]}, n += z[b * K + k] != 0;
#pragma omp for schedule(static) nowait
        for (long t = 0; t < tiles; t++) {
            const char *tile = (const char *)(w + t * K * V);
            const entry *i = e;
            for (long j = first, r = 0; j < stop; j += BLOCK) {
                const char *ahead = tile + (j + BLOCK < stop ? j + BLOCK : K + first) * ROW;
                for (long b = 0; b < B; b++) {
                    for (int line = 0; line < 4; line++) __builtin_prefetch(ahead + (4 * b + line) * 64, 0, 2);
                    vec sum[V], *row = out + (t * B + b) * V;
                    EACH(v) sum[v] = row[v];
                    for (const entry *last = e + end[r++]; i < last; i++)
                        EACH(v) sum[v] += i->z * ((const vec *)(tile + i->at))[v];
                    EACH(v) row[v] = sum[v];
                }
            }
        }
        free(e);
    }
}

// Adds neighbours in pairs, along a and then b.
static inline vec pairs(vec a, vec b) {
    return __builtin_shufflevector(a, b, EVEN(0)) + __builtin_shufflevector(a, b, EVEN(1));
}

static inline vec fours(const vec *x) { return pairs(pairs(x[0], x[1]), pairs(x[2], x[3])); }

// The sum of each of LANES vectors.
static inline vec sums(const vec *x) {
    vec eights = pairs(fours(x), fours(x + 4));
    return LANES == 8 ? eights : pairs(eights, pairs(fours(x + 8), fours(x + 12)));
}

// dz += g w' wherever z is not zero, and then SGD's step: w -= lr z' g
void backward(long tiles, long B, long K, const float *z, vec *w, const vec *g, float *dz, float lr) {
#pragma omp parallel for schedule(dynamic)
    for (long first = 0; first < K; first += CHUNK) {
        long width = first + CHUNK < K ? CHUNK : K - first, n = 0;
        entry *e = malloc(B * CHUNK * sizeof(entry));
        int end[CHUNK];
        for (long k = 0; k < width; end[k++] = n)
            for (long b = 0; b < B; b++) e[n] = (entry){b * ROW, z[b * K + first + k]}, n += e[n].z != 0;
        vec *total = calloc(n / LANES + 1, sizeof(vec)), dots[B + 3 * LANES] __attribute__((aligned(64)));
        for (long r = 0; r < B + 3 * LANES; r++) dots[r] = (vec){0};
        for (long t = 0; t < tiles; t++) {
            const char *tile = (const char *)(g + t * B * V);
            const entry *i = e;
            vec *dot = dots, *next = total;
            for (long k = 0; k < width; k++) {
                vec old[V], step[V] = {0}, *row = w + (t * K + first + k) * V;
                const char *ahead = (const char *)row + (k + 12 < width ? 12 : 12 + K - width) * ROW;
                for (int byte = 0; byte < ROW; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
                __builtin_prefetch(tile + B * ROW + k * 64, 0, 2);
                if (i == e + end[k]) continue;
                EACH(v) old[v] = row[v];
                for (const entry *last = e + end[k]; i < last; i++) {
                    vec d;
                    EACH(v) {
                        vec x = ((const vec *)(tile + i->at))[v];
#ifdef __AVX512F__
                        asm("" : "+v"(x));  // else GCC loads it twice
#endif
                        step[v] += i->z * x, d = v ? d + old[v] * x : old[v] * x;
                    }
                    *dot++ = d;
                }
                EACH(v) row[v] = old[v] - lr * step[v];
                if (dot - dots < 2 * LANES) continue;
                vec *from = dots;
                for (; from + LANES <= dot; from += LANES) *next++ += sums(from);
                for (int r = 0; r < LANES; r++) dots[r] = from[r];
                dot -= from - dots;
            }
            for (vec *from = dots; from < dot; from += LANES) *next++ += sums(from);
        }
        for (long k = 0, i = 0; k < width; k++)
            for (; i < end[k]; i++) dz[e[i].at / ROW * K + first + k] += ((float *)total)[i];
        free(total), free(e);
    }
}
