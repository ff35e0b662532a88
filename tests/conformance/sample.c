/* Random layouts, and a plain walk over their elements that shares no code with the library. */
#include "sample.h"

#include "expect.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FILLER = 0xa5, MARGIN = 64 };

static _Atomic uint64_t gpu_draws; /* 0 while all samples are on the host */
static int own_device;
static convoy_member *sharer;

void samples_share(convoy_member *member)
{
    sharer = member;
}

void samples_use_gpus(uint64_t seed, int rank)
{
    gpu_start();
    own_device = rank < 0 ? -1 : rank % cuda.device_count;
    gpu_draws = seed | 1;
}

/* Its first contents are still queued when the library gets it. */
static void maybe_move_to_gpu(struct sample *sample)
{
    static const enum gpu_kind kinds[] = {GPU_PLAIN,  GPU_PLAIN,  GPU_PLAIN,   GPU_PLAIN,
                                          GPU_POOLED, GPU_POOLED, GPU_MANAGED, GPU_PINNED};
    struct dice dice = {derive(atomic_fetch_add(&gpu_draws, 2), 0)};
    bool mixes = own_device < 0;
    if (mixes && one_in(&dice, 8))
        return;
    int device = !mixes ? own_device : one_in(&dice, 2) ? 0 : draw_below(&dice, cuda.device_count);
    enum gpu_kind kind = kinds[draw_below(&dice, LENGTH(kinds) - !mixes)];
    sample->gpu = gpu_allocate(device, kind, sample->block_size, one_in(&dice, 2));
    gpu_upload(&sample->gpu, sample->block);
    sample->tensor.data = sample->gpu.data + ((unsigned char *)sample->tensor.data - sample->block);
    sample->tensor.stream = sample->gpu.stream;
    sample->tensor.memory = one_in(&dice, 2) ? CONVOY_MEMORY_CUDA : CONVOY_MEMORY_AUTO;
}

/* Where the element at index zero lies in `block`. */
static unsigned char *origin_of(const struct sample *sample)
{
    unsigned char *data = sample->tensor.data;
    return sample->gpu.data ? sample->block + (data - sample->gpu.data) : data;
}

static void refresh_mirror(const struct sample *sample)
{
    if (sample->gpu.data)
        gpu_download(&sample->gpu, sample->block);
}

struct sample sample_on_host(struct sample sample)
{
    refresh_mirror(&sample);
    sample.tensor.data = origin_of(&sample);
    sample.tensor.memory = CONVOY_MEMORY_AUTO;
    if (sample.gpu.data)
        gpu_free(&sample.gpu);
    return sample;
}

/* Gives the sample memory for `extent` elements, of which the one at `origin` has index zero. */
static void place(struct sample *sample, int64_t extent, int64_t origin)
{
    size_t width = convoy_dtype_size(sample->tensor.dtype);
    sample->size = (size_t)sample->count * width;
    sample->block_size = MARGIN + (size_t)extent * width + MARGIN;
    void *block = NULL;
    sample->owner = sharer;
    if (sharer)
        EXPECT_OK(convoy_alloc(sharer, sample->block_size, &block));
    sample->block =
        memset(block ? block : allocate(sample->block_size), FILLER, sample->block_size);
    sample->tensor.data = sample->block + MARGIN + (size_t)origin * width;
    if (gpu_draws && !sharer)
        maybe_move_to_gpu(sample);
}

static struct sample shifted_vector(convoy_dtype dtype, int64_t count, int shift)
{
    struct sample sample = {convoy_vector(NULL, dtype, count), count, .dense = true};
    place(&sample, count + shift, shift);
    return sample;
}

struct sample sample_vector(convoy_dtype dtype, int64_t count)
{
    return shifted_vector(dtype, count, 0);
}

struct sample sample_bytes(size_t size, uint64_t key)
{
    struct sample sample = sample_vector(CONVOY_UINT8, (int64_t)size);
    sample_fill(&sample, key);
    return sample;
}

/* Deals the prime factors of `count` out to the dimensions. */
static void draw_shape(struct dice *dice, convoy_tensor *tensor, int64_t count)
{
    tensor->ndim = 1 + draw_below(dice, one_in(dice, 4) ? CONVOY_MAX_DIMS : 4);
    for (int axis = 0; axis < tensor->ndim; axis++)
        tensor->shape[axis] = count ? 1 : 1 + draw_below(dice, 2);
    for (int64_t factor = 2; factor * factor <= count; factor++)
        for (; count % factor == 0; count /= factor)
            tensor->shape[draw_below(dice, tensor->ndim)] *= factor;
    tensor->shape[draw_below(dice, tensor->ndim)] *= count;
}

struct sample sample_random(struct dice *dice, convoy_dtype dtype, int64_t count)
{
    if (one_in(dice, 3))
        return shifted_vector(dtype, count, draw_below(dice, 64));

    struct sample sample = {.tensor.dtype = dtype, .count = count};
    convoy_tensor *tensor = &sample.tensor;
    if (count != 1 || one_in(dice, 2))
        draw_shape(dice, tensor, count);

    int innermost_first[CONVOY_MAX_DIMS] = {0};
    bool transposed = one_in(dice, 2);
    for (int i = 0; i < tensor->ndim; i++) {
        int other = transposed ? draw_below(dice, i + 1) : i;
        innermost_first[i] = innermost_first[other];
        innermost_first[other] = tensor->ndim - 1 - i;
    }

    int64_t extent = 1, origin = 0;
    int gaps_left = 2; /* each may double the memory */
    for (int i = 0; i < tensor->ndim; i++) {
        int axis = innermost_first[i];
        int64_t length = tensor->shape[axis] ? tensor->shape[axis] : 1;
        if (one_in(dice, 3) && gaps_left-- > 0)
            extent += one_in(dice, 2) ? extent : 1;
        bool reversed = one_in(dice, 4);
        tensor->strides[axis] = reversed ? -extent : extent;
        origin += reversed ? (length - 1) * extent : 0;
        extent *= length;
    }
    place(&sample, extent, origin);
    return sample;
}

/* Copies the elements at `data` to `sequence` if `loading`, and otherwise from it. */
static void walk(const struct sample *sample, unsigned char *data, unsigned char *sequence,
                 bool loading)
{
    const convoy_tensor *tensor = &sample->tensor;
    size_t piece = sample->dense ? sample->size : convoy_dtype_size(tensor->dtype);
    int64_t index[CONVOY_MAX_DIMS] = {0}, offset = 0;
    for (size_t done = 0; done < sample->size; done += piece) {
        unsigned char *element = data + offset * (int64_t)piece;
        memcpy(loading ? sequence + done : element, loading ? element : sequence + done, piece);
        for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
            offset += tensor->strides[axis];
            if (++index[axis] < tensor->shape[axis])
                break;
            offset -= index[axis] * tensor->strides[axis];
            index[axis] = 0;
        }
    }
}

static uint64_t *stream(size_t size, uint64_t key)
{
    uint64_t *words = allocate(size + sizeof *words);
    struct dice dice = {derive(key, 0)};
    for (size_t i = 0; i * sizeof *words < size; i++)
        words[i] = draw(&dice);
    return words;
}

void sample_store(const struct sample *sample, const void *bytes)
{
    walk(sample, origin_of(sample), (unsigned char *)bytes, false);
    if (sample->gpu.data)
        gpu_upload(&sample->gpu, sample->block);
}

void sample_fill(const struct sample *sample, uint64_t key)
{
    uint64_t *bytes = stream(sample->size, key);
    sample_store(sample, bytes);
    free(bytes);
}

unsigned char *sample_load(const struct sample *sample)
{
    unsigned char *bytes = allocate(sample->size);
    refresh_mirror(sample);
    walk(sample, origin_of(sample), bytes, true);
    return bytes;
}

_Noreturn static void report_difference(const struct sample *sample, const unsigned char *wanted)
{
    const convoy_tensor *tensor = &sample->tensor;
    char layout[CONVOY_MAX_DIMS * 48] = "";
    for (int axis = 0, used = 0; axis < tensor->ndim; axis++)
        used += snprintf(layout + used, sizeof layout - (size_t)used, " %" PRId64 "@%" PRId64,
                         tensor->shape[axis], tensor->strides[axis]);

    const unsigned char *actual = sample_load(sample);
    size_t width = convoy_dtype_size(tensor->dtype);
    for (size_t i = 0; i < sample->size; i++)
        if (actual[i] != wanted[i])
            FAIL("byte %zu of element %zu is %#x, not %#x (%s, length@stride:%s)", i % width,
                 i / width, actual[i], wanted[i], convoy_dtype_name(tensor->dtype), layout);
    FAIL("a byte outside the elements was written (length@stride:%s)", layout);
}

void sample_expect(const struct sample *sample, const void *bytes)
{
    unsigned char *image = memset(allocate(sample->block_size), FILLER, sample->block_size);
    ptrdiff_t origin = origin_of(sample) - sample->block;
    refresh_mirror(sample);
    walk(sample, image + origin, (unsigned char *)bytes, false);
    if (memcmp(image, sample->block, sample->block_size) != 0)
        report_difference(sample, bytes);
    free(image);
}

void sample_expect_filled(const struct sample *sample, uint64_t key)
{
    uint64_t *bytes = stream(sample->size, key);
    sample_expect(sample, bytes);
    free(bytes);
}

void sample_finish(struct sample *sample, uint64_t key)
{
    sample_expect_filled(sample, key);
    sample_free(sample);
}

void sample_scribble(const struct sample *sample)
{
    memset(sample->block, 0, sample->block_size);
    if (sample->gpu.data)
        gpu_upload(&sample->gpu, sample->block);
    refresh_mirror(sample);
}

void sample_free(struct sample *sample)
{
    if (sample->gpu.data)
        gpu_free(&sample->gpu);
    if (sample->owner)
        EXPECT_OK(convoy_free(sample->owner, sample->block));
    else
        free(sample->block);
    sample->block = NULL;
}
