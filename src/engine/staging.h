/* The GPU's side of a request. Requests with no CUDA tensor have none, and never come here.
 *
 * A request first waits for the work that was queued on its tensors' streams. Its bytes then move
 * in pieces on the library's own streams, through pinned memory to and from the link. Between two
 * GPUs of one host the sender instead lends them, and the receiver copies them straight to its
 * tensors:
 *
 *     PULL (borrowing) <-     LOAN ->     <- RETURN     ...     LOAN (empty) ->
 *
 * The empty loan confirms that the send stood while it was read. A receiver that cannot map a loan
 * pulls again, and the message starts over through pinned memory.
 *
 * The direct way (direct.h) uses the same frames. There a loan only gives the size of a parcel that
 * follows, or 0 if the way has closed.
 *
 * However a request ends, it does so only once the GPU has done all that was queued for it. */
#ifndef CONVOY_ENGINE_STAGING_H
#define CONVOY_ENGINE_STAGING_H

#include "coll/offload.h"
#include "device/loans.h"
#include "engine/direct.h"
#include "engine/request.h"

enum { PIECES = 8, PULL_BORROWING = 1 /* a variant of FRAME_PULL */ };

#define PINNED_PIECE (512 * KIB)

struct piece {
    struct fence fence;
    size_t size;
    struct loan loan;    /* a sender's */
    struct crate *crate; /* on the direct way; kept until the message ends */
};

/* Pieces pass three stages in order, and are counted from the start of the message.
 *
 *                 begun               ready                ended
 *   send          being packed        packed               written to the link
 *   lend          being packed        lent                 returned
 *   receive       filled              being unpacked       unpacked
 *   borrow                            being copied         returned
 *   borrow a parcel  on its way      being unpacked       returned */
struct pipeline {
    struct cursor cursor; /* of the GPU's work */
    size_t begun, ready, ended;
    size_t used; /* bytes of the piece that the link is at */
    bool on_loan;
    bool direct;   /* its loans are parcels */
    bool recalled; /* the receiver has been told that no more will come */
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
    bool several_gpus;
    size_t size; /* bytes in tensors on GPUs */
    struct block *pinned, *bounce;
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
void staging_tend(convoy_member *member, int64_t now);

/* How GPU tensors travel over the peer's open path, in words. */
void staging_describe(const struct peer *peer, char *text, size_t size);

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

/* Whether the request is large, and wholly on GPUs, and IPC or the direct way leads to the peer. */
bool pipeline_suits_loans(const struct staging *staging, struct peer *peer);

static inline bool shares_host(const struct peer *peer)
{
    return peer != peer->member->self && peer->path == PATH_SHM;
}

/* ---- staged_send.c ---- */

/* Returns whether anything moved. May end the request. */
bool staged_send_advance(struct staging *staging);

/* The bytes that staged_send_read can give at once. */
size_t staged_send_available(struct staging *staging);
void staged_send_read(struct staging *staging, void *to, size_t size);

void staged_send_take_pull(struct staging *staging, const struct frame *frame);
void staged_send_take_return(struct staging *staging);

/* Writes a loan, or the confirmation, which sets *done. False if it wrote nothing. */
bool staged_send_lend(struct staging *staging, bool *done);

/* ---- staged_receive.c ---- */

bool staged_receive_advance(struct staging *staging);

/* Asks for the tensors of a rendezvous, now or once the streams have been waited for. */
void staged_receive_pull(struct staging *staging);

/* Whether staged_receive_write can take a frame. An eager message always fits. */
bool staged_receive_has_room(const struct staging *staging);
void staged_receive_write(struct staging *staging, const void *from, size_t size);

/* These take a loan that is wanted, and one that is not. False if it makes no sense. */
bool staged_receive_borrow(struct staging *staging, const void *payload, size_t length);
bool staged_receive_drop(struct peer *peer, const void *payload, size_t length);

#endif
