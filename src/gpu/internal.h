/* What staging.c, source.c and sink.c share. */
#ifndef CONVOY_GPU_INTERNAL_H
#define CONVOY_GPU_INTERNAL_H

#include "gpu/offload.h"
#include "gpu/staging.h"
#include "tensor/cursor.h"

enum { PIECES = 8 };

#define PINNED_PIECE (512 * KIB)

struct piece {
    struct fence fence;
    size_t size;
};

/* A message's pieces pass three stages in order, and are counted from its start.
 *
 *                 begun               ready                ended
 *   source        being packed        packed               read
 *   sink          filled              being unpacked       unpacked */
struct pipeline {
    struct payload payload;
    const struct layout *tensors;
    struct cursor cursor; /* of the GPU's work */
    size_t left;          /* bytes that are in no piece yet */
    size_t begun, ready, ended;
    size_t used; /* bytes of the piece that is being read or filled */
    struct piece pieces[PIECES];
};

struct staging {
    struct list node; /* in one of the three lists, or in none */
    struct gpus *gpus;
    void *owner;
    struct transfer *transfer; /* NULL unless it serves one */
    struct work work;
    struct fence streams;  /* the application's */
    struct fence leftover; /* work whose result is no longer wanted */
    bool streams_passed, finishing;
    int gpu; /* of some tensor; 0 if all are merely pinned */
    struct block *pinned;
    struct pipeline pipeline;
    struct offload offload;
};

static inline struct staging *staging_of(const struct payload *payload)
{
    return container_of(payload, struct staging, pipeline.payload);
}

/* ---- staging.c ---- */

/* Has it polled until it waits for no GPU. */
void staging_wake(struct staging *staging);

/* Starts the message over. What is under way is still waited for. */
void pipeline_rewind(struct payload *payload);

static inline struct piece *pipeline_piece(struct staging *staging, size_t number)
{
    return &staging->pipeline.pieces[number % PIECES];
}

/* Where a piece lies in pinned memory, which is taken on first use. NULL on failure. */
char *pipeline_memory(struct staging *staging, size_t number);

/* Queues the copy of a piece to or from `packed`, and fences it. */
void pipeline_copy(struct staging *staging, struct piece *piece, char *packed,
                   enum layout_access access);

/* ---- source.c and sink.c ---- */

extern const struct payload_methods source_methods, sink_methods;

/* These return whether anything moved. The first may withdraw the send. */
bool source_advance(struct staging *staging);
bool sink_advance(struct staging *staging);

#endif
