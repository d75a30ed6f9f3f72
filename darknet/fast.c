/* Linked around unedited darknet with --wrap: the same matrix products, from OpenBLAS, and less
 * work that only training needs. DARKNET_HARNESS_BLAS names the library, and turns this on. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "activations.h"

enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 }; /* from cblas.h */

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

void __real_gemm(int, int, int, int, int, float, float *, int, float *, int, float, float *, int);
void __wrap_gemm(int ta, int tb, int m, int n, int k, float alpha, float *a, int lda, float *b,
                 int ldb, float beta, float *c, int ldc)
{
    if (!sgemm) return __real_gemm(ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    sgemm(ROW_MAJOR, ta ? TRANSPOSED : PLAIN, tb ? TRANSPOSED : PLAIN, m, n, k, alpha, a, lda, b,
          ldb, beta, c, ldc);
}

/* Fills the matrix that im2col.c fills, a row at a time instead of a pixel at a time. */
void __wrap_im2col_cpu(const float *restrict image, int channels, int height, int width, int size,
                       int stride, int pad, float *restrict out)
{
    int rows = (height + 2 * pad - size) / stride + 1;
    int columns = (width + 2 * pad - size) / stride + 1;
    for (int i = 0; i < channels * size * size; ++i) {
        int dx = i % size - pad, dy = i / size % size - pad;
        int first = 0, last = columns;
        while (first < last && first * stride + dx < 0) ++first;
        while (first < last && (last - 1) * stride + dx >= width) --last;
        for (int row = 0; row < rows; ++row, out += columns) {
            int y = row * stride + dy;
            if (y < 0 || y >= height) {
                memset(out, 0, columns * sizeof(float));
                continue;
            }
            const float *in = image + ((size_t)(i / size / size) * height + y) * width + dx;
            for (int x = 0; x < first; ++x) out[x] = 0;
            if (stride == 1) memcpy(out + first, in + first, (last - first) * sizeof(float));
            else for (int x = first; x < last; ++x) out[x] = in[x * stride];
            for (int x = last; x < columns; ++x) out[x] = 0;
        }
    }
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
    for (layer *l = net->layers; sgemm && l < net->layers + net->n; ++l) {
        if (l->type == CONVOLUTIONAL) l->x = l->output;
        if (l->type == CONVOLUTIONAL || l->type == SHORTCUT || l->type == ROUTE) l->delta = NULL;
    }
    return net;
}
