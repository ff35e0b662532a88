/* Tensors to test with: laid out at random in memory that shows any write outside the elements. */
#ifndef CONFORMANCE_SAMPLE_H
#define CONFORMANCE_SAMPLE_H

#include "draw.h"
#include "support/gpu.h"

struct sample {
    convoy_tensor tensor;
    int64_t count;
    size_t size; /* bytes in all elements */
    bool dense;
    unsigned char *block; /* the elements, the gaps between them and a margin on each side */
    size_t block_size;
    convoy_member *owner;  /* of `block`, if that is from convoy_alloc */
    struct gpu_memory gpu; /* if it has data, the tensor lies there and `block` is a mirror */
};

/* From now on most samples lie in CUDA memory, of any kind and device. Unless `rank` is negative,
 * all do, and on that rank's device. */
void samples_use_gpus(uint64_t seed, int rank);

/* From now on samples lie in memory from convoy_alloc on `member`, or with NULL no longer. */
void samples_share(convoy_member *member);

/* For a case that touches the elements itself. */
struct sample sample_on_host(struct sample sample);

struct sample sample_vector(convoy_dtype dtype, int64_t count);

/* A vector of bytes, as sample_fill leaves it. */
struct sample sample_bytes(size_t size, uint64_t key);

/* Any number of dimensions, which are permuted, sliced and reversed. One in three is a vector. */
struct sample sample_random(struct dice *dice, convoy_dtype dtype, int64_t count);

/* Sets the elements, in row-major order, from `bytes` or from the random stream named by `key`. */
void sample_store(const struct sample *sample, const void *bytes);
void sample_fill(const struct sample *sample, uint64_t key);

/* The elements in row-major order, for the caller to free. */
unsigned char *sample_load(const struct sample *sample);

/* These fail unless the elements are as given and all bytes around them are untouched. */
void sample_expect(const struct sample *sample, const void *bytes);
void sample_expect_filled(const struct sample *sample, uint64_t key);

/* Ends a sample's life with sample_expect_filled. */
void sample_finish(struct sample *sample, uint64_t key);

/* Overwrites all of its memory at once. */
void sample_scribble(const struct sample *sample);

void sample_free(struct sample *sample);

#endif
