/* Linked around unedited darknet with --wrap: the same matrix products, from OpenBLAS, and less
 * work that only training needs. DARKNET_HARNESS_BLAS names the library, and turns this on. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "activations.h"

enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 }; /* from cblas.h */
enum { STRIP = 1500 }; /* output pixels that are unfolded at once */

static void (*sgemm)(int, int, int, int, int, int, float, const float *, int, const float *, int,
                     float, float *, int);

__attribute__((constructor)) static void open_blas(void)
{
    const char *path = getenv("DARKNET_HARNESS_BLAS");
    if (!path) return;
#ifdef __x86_64__
    /* An OpenBLAS older than the processor would fall back to its slowest kernels. */
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
        setenv("OPENBLAS_CORETYPE", "SkylakeX", 0);
    else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        setenv("OPENBLAS_CORETYPE", "Haswell", 0);
#endif
    void *library = dlopen(path, RTLD_NOW);
    if (library) sgemm = dlsym(library, "scipy_cblas_sgemm") ?: dlsym(library, "cblas_sgemm");
    if (sgemm) return;
    fprintf(stderr, "Cannot load OpenBLAS: %s\n", dlerror());
    exit(1);
}

/* A convolution's input, waiting to be unfolded into `out` as im2col.c would. */
static struct {
    const float *image;
    int channels, height, width, size, stride, pad, rows, columns;
    float *out;
} windows;

/* Unfold the windows of the output rows from `top` up to `bottom`, a row at a time. */
static void unfold(int top, int bottom, float *restrict out)
{
    int size = windows.size, stride = windows.stride, columns = windows.columns;
    for (int i = 0; i < windows.channels * size * size; ++i) {
        const float *plane = windows.image + (size_t)(i / size / size) * windows.height * windows.width;
        int dx = i % size - windows.pad, dy = i / size % size - windows.pad;
        int first = 0, last = columns;
        while (first < last && first * stride + dx < 0) ++first;
        while (first < last && (last - 1) * stride + dx >= windows.width) --last;
        for (int row = top; row < bottom; ++row, out += columns) {
            int y = row * stride + dy;
            if (y < 0 || y >= windows.height) {
                memset(out, 0, columns * sizeof(float));
                continue;
            }
            const float *restrict in = plane + y * windows.width + dx;
            for (int x = 0; x < first; ++x) out[x] = 0;
            if (stride == 1) memcpy(out + first, in + first, (last - first) * sizeof(float));
            else for (int x = first; x < last; ++x) out[x] = in[x * stride];
            for (int x = last; x < columns; ++x) out[x] = 0;
        }
    }
}

/* Darknet calls gemm next, which then unfolds one strip at a time and so stays in the cache. */
void __real_im2col_cpu(float *, int, int, int, int, int, int, float *);
void __wrap_im2col_cpu(float *image, int channels, int height, int width, int size, int stride,
                       int pad, float *out)
{
    if (!sgemm) return __real_im2col_cpu(image, channels, height, width, size, stride, pad, out);
    int rows = (height + 2 * pad - size) / stride + 1;
    int columns = (width + 2 * pad - size) / stride + 1;
    windows = (typeof(windows)){image, channels, height, width, size, stride, pad, rows, columns, out};
}

void __real_gemm(int, int, int, int, int, float, float *, int, float *, int, float, float *, int);
void __wrap_gemm(int ta, int tb, int m, int n, int k, float alpha, float *a, int lda, float *b,
                 int ldb, float beta, float *c, int ldc)
{
    if (!sgemm) return __real_gemm(ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    float *waiting = windows.out;
    windows.out = NULL;
    if (waiting == b && !ta && !tb && n == windows.rows * windows.columns) {
        for (int top = 0, step = STRIP / windows.columns + 1; top < windows.rows; top += step) {
            int bottom = top + step < windows.rows ? top + step : windows.rows;
            int count = (bottom - top) * windows.columns;
            unfold(top, bottom, b);
            sgemm(ROW_MAJOR, PLAIN, PLAIN, m, count, k, alpha, a, lda, b, count, beta,
                  c + top * windows.columns, ldc);
        }
        return;
    }
    if (waiting) unfold(0, windows.rows, waiting); /* a local layer takes a column at a time */
    sgemm(ROW_MAJOR, ta ? TRANSPOSED : PLAIN, tb ? TRANSPOSED : PLAIN, m, n, k, alpha, a, lda, b,
          ldb, beta, c, ldc);
}

/* A check loads every kernel from the file, so drawing random ones first is wasted time. */
float __real_rand_normal(void);
float __wrap_rand_normal(void) { return sgemm ? 0 : __real_rand_normal(); }

/* Darknet's own functions, chosen once for the array instead of once for each value. */
void __real_activate_array(float *x, int n, ACTIVATION a);
void __wrap_activate_array(float *x, int n, ACTIVATION a)
{
    if (a == LEAKY) for (int i = 0; i < n; ++i) x[i] = leaky_activate(x[i]);
    else if (a == RELU) for (int i = 0; i < n; ++i) x[i] = relu_activate(x[i]);
    else if (a != LINEAR) __real_activate_array(x, n, a);
}

/* Each forward pass clears every gradient and keeps a copy of each batch norm's input. That is
 * half of all the memory that it touches, and only back-propagation reads it. */
network *__real_load_network(char *cfg, char *weights, int clear);
network *__wrap_load_network(char *cfg, char *weights, int clear)
{
    network *net = __real_load_network(cfg, weights, clear);
    int only_predicts = sgemm && getenv("DARKNET_HARNESS_TAP");
    for (layer *l = net->layers; only_predicts && l < net->layers + net->n; ++l) {
        if (l->type == CONVOLUTIONAL) l->x = l->output;
        if (l->type == CONVOLUTIONAL || l->type == SHORTCUT || l->type == ROUTE) l->delta = NULL;
    }
    return net;
}
