/* Linked around unedited darknet with --wrap. With DARKNET_HARNESS_TAP set, `darknet detect`
 * writes records to standard output: an int32 tag, an int32 count, then that many floats.
 * harness/engines/records.py reads them. Without the variable, darknet behaves as ever. */
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "darknet.h"

enum { CANDIDATES = -1, BOXES = -2, END = -4 }; /* a tag from 0 up is a layer's index */

/* Darknet's suppression is quadratic. Broken weights could keep it busy for an hour. */
#define MOST_COMPARISONS 1e9

typedef void (*forward_function)(layer, network);

static FILE *out;
static forward_function *forwards;
static sem_t finished; /* counts the layers that are ready to be written */
static int suppressed;

__attribute__((constructor)) static void open_tap(void)
{
    if (!getenv("DARKNET_HARNESS_TAP")) return;
    out = fdopen(dup(STDOUT_FILENO), "wb");
    dup2(STDERR_FILENO, STDOUT_FILENO);
}

static void emit(int tag, const float *values, int count)
{
    int header[] = {tag, count};
    fwrite(header, sizeof header, 1, out);
    fwrite(values, sizeof(float), count, out);
    if (fflush(out)) _exit(1);
}

/* Rows of x, y, w, h, class, score. Returns how many. */
static int emit_boxes(int tag, detection *dets, int total, int classes)
{
    int rows = 0;
    for (int i = 0; i < total; ++i)
        for (int j = 0; j < classes; ++j) rows += dets[i].prob[j] > 0;
    float *values = malloc(sizeof(float[6]) * (rows + 1)), *next = values;
    for (int i = 0; i < total; ++i)
        for (int j = 0; j < classes; ++j) {
            if (!(dets[i].prob[j] > 0)) continue;
            box b = dets[i].bbox;
            memcpy(next, (float[]){b.x, b.y, b.w, b.h, j, dets[i].prob[j]}, sizeof(float[6]));
            next += 6;
        }
    emit(tag, values, next - values);
    free(values);
    return rows;
}

static void forward_and_signal(layer l, network net)
{
    forwards[net.index](l, net);
#ifdef GPU
    if (l.type != COST) cuda_pull_array(l.output_gpu, l.output, l.outputs);
#endif
    sem_post(&finished);
}

/* In a thread, so that darknet computes on while a slow connection takes the earlier layers. */
static void *emit_layers(void *argument)
{
    network *net = argument;
    for (int i = 0; i < net->n; ++i) {
        while (sem_wait(&finished)) continue;
        if (net->layers[i].type != COST) emit(i, net->layers[i].output, net->layers[i].outputs);
    }
    return NULL;
}

float *__real_network_predict(network *net, float *input);
float *__wrap_network_predict(network *net, float *input)
{
    if (!out) return __real_network_predict(net, input);
    if (!forwards) {
        sem_init(&finished, 0, 0);
        forwards = calloc(net->n, sizeof *forwards);
        for (int i = 0; i < net->n; ++i) {
#ifdef GPU
            forward_function *slot = &net->layers[i].forward_gpu; /* never a CPU run */
#else
            forward_function *slot = &net->layers[i].forward;
#endif
            forwards[i] = *slot;
            *slot = forward_and_signal;
        }
    }
    pthread_t writer;
    if (pthread_create(&writer, NULL, emit_layers, net)) error("pthread_create");
    float *output = __real_network_predict(net, input);
    pthread_join(writer, NULL);
    return output;
}

/* Darknet's own suppression, given only the boxes that have a score in one class. On its own it
 * compares each of those with every other box too, which can only set a zero to zero. */
void __real_do_nms_sort(detection *dets, int total, int classes, float overlap);
static void suppress_class(const detection *dets, int total, int class, float overlap)
{
    detection *members = malloc(sizeof(detection) * (total + 1));
    int count = 0;
    for (int i = 0; i < total; ++i) {
        if (dets[i].prob[class] == 0) continue;
        members[count] = dets[i];
        members[count++].prob += class; /* the same scores, with this class first */
    }
    __real_do_nms_sort(members, count, 1, overlap);
    free(members);
}

void __wrap_do_nms_sort(detection *dets, int total, int classes, float overlap)
{
    if (!out) return __real_do_nms_sort(dets, total, classes, overlap);
    double rows = emit_boxes(CANDIDATES, dets, total, classes);
    suppressed = rows * total < MOST_COMPARISONS;
    for (int j = 0; suppressed && j < classes; ++j) suppress_class(dets, total, j, overlap);
}

void __real_draw_detections(image, detection *, int, float, char **, image **, int);
void __wrap_draw_detections(image im, detection *dets, int total, float threshold, char **names,
                            image **alphabet, int classes)
{
    if (!out) return __real_draw_detections(im, dets, total, threshold, names, alphabet, classes);
    if (suppressed) emit_boxes(BOXES, dets, total, classes);
    emit(END, NULL, 0);
}

/* Darknet's loader always gives three channels of bytes. A .f32 file holds any tensor:
 * int32 channels, height and width, then the floats. */
image __real_load_image_color(char *path, int w, int h);
image __wrap_load_image_color(char *path, int w, int h)
{
    if (!out || !strstr(path, ".f32")) return __real_load_image_color(path, w, h);
    int shape[3];
    FILE *file = fopen(path, "rb");
    if (!file || fread(shape, sizeof shape, 1, file) != 1) error(path);
    image im = make_image(shape[2], shape[1], shape[0]);
    if (fread(im.data, sizeof(float) * im.w * im.h, im.c, file) != im.c) error(path);
    fclose(file);
    return im;
}

/* The image already has the network's size. Darknet's resize divides by zero if a side is 1. */
image __real_letterbox_image(image im, int w, int h);
image __wrap_letterbox_image(image im, int w, int h)
{
    return out && (w == 1 || h == 1) ? copy_image(im) : __real_letterbox_image(im, w, h);
}

/* Nothing is drawn, so no glyphs are needed and no class name can overrun them. */
image **__real_load_alphabet(void);
image **__wrap_load_alphabet(void) { return out ? NULL : __real_load_alphabet(); }

void __real_save_image(image im, const char *name);
void __wrap_save_image(image im, const char *name)
{
    if (!out) __real_save_image(im, name);
}
