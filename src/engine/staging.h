/* The GPU's side of a request. Requests with no CUDA tensor have none, and never come here.
 *
 * A request first waits for the work that was queued on its tensors' streams. Its bytes then move
 * in pieces on the library's own streams, through pinned memory to and from the link.
 *
 * However a request ends, it does so only once the GPU has done all that was queued for it. */
#ifndef CONVOY_ENGINE_STAGING_H
#define CONVOY_ENGINE_STAGING_H

#include "coll/offload.h"
#include "engine/request.h"

enum { PIECES = 8 };

#define PINNED_PIECE (512 * KIB)

struct piece {
    struct fence fence;
    size_t size;
};

/* Pieces pass three stages in order, and are counted from the start of the message.
 *
 *                 begun               ready                ended
 *   send          being packed        packed               written to the link
 *   receive       filled              being unpacked       unpacked */
struct pipeline {
    struct cursor cursor; /* of the GPU's work */
    size_t begun, ready, ended;
    size_t used; /* bytes of the piece that the link is at */
    struct piece pieces[PIECES];
};

struct staging {
    struct list node; /* with the member's busy ones or spare ones */
    convoy_request *request;
    struct work work;
    struct fence streams;  /* the application's */
    struct fence leftover; /* work whose result is no longer wanted */
    bool streams_passed, ending;
    int gpu; /* of some tensor; 0 if all are merely pinned */
    struct block *pinned;
    union {
        struct pipeline pipeline;
        struct offload offload;
    };
};

/* ---- staging.c ---- */

/* Finds where a checked tensor of the request lies, and notes its stream. */
convoy_status staging_add(convoy_request *request, struct layout *layout,
                          const convoy_tensor *tensor, const char *argument);

/* Advances the requests that wait for a GPU. Returns whether any moved. */
bool staging_poll(convoy_member *member);

/* Has it polled until it waits for no GPU. */
void staging_wake(struct staging *staging);

/* In place of request_finish. The first outcome stands. */
void staging_finish(struct staging *staging, const struct fault *fault);

void staging_free(struct staging *staging);

/* How GPU tensors travel, in words. */
const char *staging_way(void);

/* After all requests are freed. */
void staging_destroy(convoy_member *member);

/* Starts the message over. What is under way is still waited for. */
void pipeline_restart(struct staging *staging);

static inline struct piece *pipeline_piece(struct staging *staging, size_t number)
{
    return &staging->pipeline.pieces[number % PIECES];
}

/* Where a piece lies in pinned memory, which is taken on first use. NULL on failure. */
char *pipeline_memory(struct staging *staging, size_t number);

/* Queues the copy of the next `size` bytes to or from `packed`, and fences it. */
void pipeline_copy(struct staging *staging, struct piece *piece, char *packed,
                   enum layout_access access);

/* ---- staged_send.c ---- */

/* Returns whether anything moved. May end the request. */
bool staged_send_advance(struct staging *staging);

/* The bytes that staged_send_read can give at once. */
size_t staged_send_available(struct staging *staging);
void staged_send_read(struct staging *staging, void *to, size_t size);

/* ---- staged_receive.c ---- */

bool staged_receive_advance(struct staging *staging);

/* Asks for the tensors of a rendezvous, now or once the streams have been waited for. */
void staged_receive_pull(struct staging *staging);

/* Whether staged_receive_write can take a frame. An eager message always fits. */
bool staged_receive_has_room(const struct staging *staging);
void staged_receive_write(struct staging *staging, const void *from, size_t size);

#endif
