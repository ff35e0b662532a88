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
    struct room slots;    /* a source's, if it goes by ticket */
    const char *fetched;  /* a sink's: where it lies, if it has come by ticket */
    struct ticket ticket; /* of either */
};

/* A message's pieces pass these stages in order, and are counted from its start.
 *
 *                 begun               ready                ended               returned
 *   source        being packed        packed               read, or issued     its ticket is back
 *   sink          filled              being unpacked       unpacked */
struct pipeline {
    struct payload payload;
    const struct layout *tensors;
    struct cursor cursor; /* of the GPU's work */
    size_t left;          /* bytes that are in no piece yet */
    size_t begun, ready, ended, returned;
    size_t used; /* bytes of the piece that is being read or filled */
    struct piece pieces[PIECES];
    struct room pinned;

    bool gives_tickets; /* a source does, to this reader */
    convoy_id reader;
    struct view *view; /* a sink's, of the window whose key it has considered */
    bool was_revoked;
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

_Static_assert(sizeof(struct window_key) == PAYLOAD_KEY_SIZE &&
                   sizeof(struct ticket) == PAYLOAD_TICKET_SIZE,
               "messages carry these as they are");

extern const struct payload_methods source_methods, sink_methods;

/* These return whether anything moved. Either may end the transfer. */
bool source_advance(struct staging *staging);
bool sink_advance(struct staging *staging);

/* As sink_advance, but it leaves the transfer alone. */
bool sink_unpack(struct staging *staging);

#endif
