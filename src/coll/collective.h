/* The host's executor: runs a collective's schedules, step by step, over any exchange of frames. */
#ifndef CONVOY_COLL_COLLECTIVE_H
#define CONVOY_COLL_COLLECTIVE_H

#include "base/error.h"
#include "base/list.h"
#include "coll/operand.h"
#include "coll/schedule.h"
#include "coll/signature.h"
#include "wire/rail.h"

#include <string.h>

/* An output this large has left the cache before anyone reads it. Bypassing the cache then spares
 * reading each line that is about to be overwritten. */
#define STREAMING_MIN_BYTES (8 * MIB)

/* For a smaller tensor, waiting for the loans to come back costs more than the copy. */
#define LENDING_MIN_BYTES (128 * KIB)

struct collective;
struct exchange;
struct program;

/* As struct rail_methods, but by rank, and for the collective frames of one group. */
struct exchange_methods {
    void *(*reserve)(struct exchange *exchange, int rank, size_t length);
    /* Copies into that room, in the way that suits the link. */
    void (*fill)(struct exchange *exchange, int rank, void *room, const void *bytes, size_t length);
    /* May change the frame's space. */
    void (*commit)(struct exchange *exchange, int rank, struct frame *frame);
    /* Sets the exchange's `has_borrowed` if the frame needs confirming. */
    const void *(*peek)(struct exchange *exchange, int rank, struct frame *frame);
    void (*consume)(struct exchange *exchange, int rank, size_t length);
};

/* For large tensors. As struct bulk_methods and the links' functions of these names. */
struct exchange_lending {
    bool (*can_lend)(struct exchange *exchange, int rank, const void *bytes, size_t length);
    /* In place of the commit of an empty reservation, and only if `can_lend` has just said so. */
    void (*lend)(struct exchange *exchange, int rank, struct frame *frame, struct loan loan);
    bool (*escort)(struct exchange *exchange, int rank, size_t length);
    /* Whether what was read of that rank's frame can be used. If not, its collective has failed,
     * which the group is about to hear, and no more frames come from it. */
    bool (*confirm)(struct exchange *exchange, int rank);
    /* A rank that has not yet returned all its loans, or -1. */
    int (*find_borrower)(struct exchange *exchange);
    void (*revoke)(struct exchange *exchange);

    /* The key of a landing, from what tells it from all others of this group. */
    uint64_t (*name_landing)(struct exchange *exchange, uint64_t fingerprint);
    void (*expect)(struct exchange *exchange, uint64_t key, const struct region *region);
    bool (*withdraw)(struct exchange *exchange, uint64_t key);

    /* As link_reading_port. */
    const char *(*find_reading_port)(struct exchange *exchange, int rank);

    /* The depth that this rank's links want; and making room for one. See struct task. */
    int (*find_depth)(struct exchange *exchange);
    void (*deepen)(struct exchange *exchange, int depth);

    /* Whether nothing more will come from that rank. For an executor that waits for several. */
    bool (*is_lost)(struct exchange *exchange, int rank);
};

enum { KEPT_PROGRAMS = 8 };

/* See sequence.c. Zeros are the key of nothing. */
struct kept_program {
    struct program_key {
        uint64_t shape;
        int64_t count;
    } key;
    struct program *program;
};

struct exchange {
    const struct exchange_methods *methods;
    const struct exchange_lending *lending; /* or NULL */
    bool has_lent;                          /* the present collective has, or has a landing */
    bool has_borrowed;                      /* a frame that was peeked is yet to be confirmed */
    int rank, size;
    int depth;           /* for all large tensors, if there is no `lending` to say */
    uint64_t landing;    /* the key of the present one, or 0 */
    uint64_t votes_from; /* see sequence.c: the first collective of this round to do so, or 0 */
    struct kept_program kept[KEPT_PROGRAMS];
    unsigned kept_count;
    uint64_t programs_dropped;
    struct atlas atlas;
    char *workspace; /* allocated on first need */
};

/* Call when the rank or the atlas changes. */
void exchange_forget_programs(struct exchange *exchange);

void exchange_destroy(struct exchange *exchange);

/* What is left of a collective that ended with PROOF_LATER: an empty frame with its signature, from
 * each other rank. The next collective reads them before it begins. */
struct debt {
    struct frame signature; /* zeros until there has been a debt; it stays once no rank is left */
    uint64_t sequence;
    int ranks_left;
};

/* Whether another rank's collective is the debt's by its number, but not by its signature. */
static inline bool debt_contradicts(const struct debt *debt, uint64_t sequence,
                                    const struct frame *signature)
{
    return debt->signature.variant && sequence == debt->sequence &&
           !signature_equal(&debt->signature, signature);
}

struct collective {
    struct frame signature;
    struct task task; /* the executor sets the rank, and the dtype and count of whole tensors */

    /* Either list is NULL if this rank has no use for it. Without tensors it is a barrier. */
    const struct layout *inputs, *outputs;
    size_t tensor_count;
    struct executor *executor; /* NULL for the host's */

    /* The executor's. */
    size_t tensors_left; /* for later schedules */
    bool closes;         /* a barrier is still to come */
    bool is_agreeing;    /* its present schedule is a vote */
    bool streams;        /* the output bypasses the cache */
    bool is_plain;       /* its operands are small and contiguous, and it needs no scratch buffer */
    struct operand input, output;
    const struct schedule *schedule;
    const struct step *step;       /* NULL once the last has been taken */
    const struct step *next, *end; /* of a program that the exchange keeps */
    const struct step *first;      /* of that, if the collective is no more than it and plain */
    uint64_t programs_dropped;     /* the exchange's count at the start */
    int64_t unprepared;            /* or else, steps of the schedule that are still to come */
    bool wrote;                    /* some output has been overwritten */
    int awaited;                   /* the rank that blocks it, or that disagrees */
    struct frame dissent;          /* what that rank sent */

    /* The group's. */
    struct list node;
    uint64_t sequence;

    /* For large tensors. These come last, since few collectives touch them. */
    uint16_t votes;
    uint64_t key; /* of the landings for the present tensors */
    struct step own_step;
    struct schedule own_schedule;
};

enum collective_state {
    COLLECTIVE_BLOCKED, /* on `awaited`, with nothing done in this call */
    COLLECTIVE_MOVED,
    COLLECTIVE_DONE,
    COLLECTIVE_MISMATCHED,
    COLLECTIVE_NO_MEMORY,
    COLLECTIVE_FAILED, /* the executor has the fault */
};

/* A vote's outcome has each bit that any rank has set. */
enum {
    VOTE_DEPTHS = 0xff, /* as many low bits as the logarithm of the depth that a rank wants */
    VOTE_NO_PIECES = 0x100,
    VOTE_NO_NCCL = 0x200,
    VOTE_OF_HOST = VOTE_NO_PIECES | VOTE_NO_NCCL
};

/* Runs the steps in place of the host's, for tensors that the processor cannot reach. */
struct executor {
    enum collective_state (*advance)(struct collective *collective, struct exchange *exchange);
    /* NULL unless all its tensors are on one GPU. It then votes as a host does. */
    unsigned (*vote)(struct collective *collective, struct exchange *exchange);
    const struct fault *fault;
};

/* Sets all that the owner must, but the signature and the executor. The task may be amended. */
static inline void collective_describe(struct collective *collective, enum pattern pattern,
                                       const struct layout *inputs, const struct layout *outputs,
                                       size_t tensor_count)
{
    collective->task = (struct task){.pattern = pattern};
    collective->inputs = inputs;
    collective->outputs = outputs;
    collective->tensor_count = tensor_count;
}

void collective_start(struct collective *collective, struct exchange *exchange);

/* Whether one that is done can start again, on other tensors that differ only in where they lie. */
static inline bool collective_can_restart(const struct collective *collective,
                                          const struct exchange *exchange)
{
    return collective->first && collective->programs_dropped == exchange->programs_dropped;
}

static inline void collective_restart(struct collective *collective, char *input, char *output)
{
    collective->input.data = input;
    collective->output.data = output;
    collective->step = collective->first;
    collective->next = collective->first + 1;
}

/* Runs a bounded number of steps. */
enum collective_state collective_advance(struct collective *collective, struct exchange *exchange);

static inline void collective_end_landing(struct collective *collective, struct exchange *exchange)
{
    if (exchange->landing)
        collective->wrote |= exchange->lending->withdraw(exchange, exchange->landing);
    exchange->landing = 0;
}

/* For the present collective, when it fails: its tensors are the caller's again. */
static inline void collective_revoke(struct collective *collective, struct exchange *exchange)
{
    if (exchange->has_lent) {
        exchange->lending->revoke(exchange);
        collective_end_landing(collective, exchange);
    }
    exchange->has_lent = false;
}

/* For a collective that is done. */
static inline void collective_leave_debt(const struct collective *collective, struct debt *debt)
{
    const struct schedule *schedule = collective->schedule; /* NULL in a stand-in */
    if (schedule && schedule->proof == PROOF_LATER)
        *debt = (struct debt){collective->signature, collective->sequence, schedule->size - 1};
}

/* Reads what has come of the debt, on behalf of `next`, whose `awaited` and `dissent` it sets. */
enum collective_state collective_collect_debt(struct collective *next, struct exchange *exchange,
                                              struct debt *debt);

/* The header of the present step's frames. */
static inline struct frame collective_frame(const struct collective *collective, size_t length)
{
    struct frame frame = collective->signature;
    frame.length = (uint32_t)length;
    frame.count += (uint64_t)collective->step->claim;
    return frame;
}

/* ---- For executors ---- */

/* The bytes of its tensors, or of its whole; 0 for an uneven alltoall. The same on all ranks. */
size_t collective_size(const struct collective *collective);

/* Tells it from all others of its group and round, and from any that disagrees with it. */
uint64_t collective_fingerprint(const struct collective *collective);

/* Has these bytes replaced by their bitwise or over all ranks, before the executor is called again.
 * The collective then is at its first step once more. All ranks do this alike. */
void collective_agree(struct collective *collective, struct exchange *exchange, void *bytes,
                      size_t size);

/* Whether a frame that differs from the expected one does so only where it may. */
bool collective_accepts(struct collective *collective, struct exchange *exchange,
                        const struct frame *frame, const struct frame *expected);

bool collective_prepare_step(struct collective *collective, struct exchange *exchange);

/* Finds the next step that is not idle. False if there is none. */
static inline bool collective_next_step(struct collective *collective, struct exchange *exchange)
{
    if (collective->next == collective->end)
        return unlikely(collective->unprepared || collective->tensors_left || collective->closes) &&
               collective_prepare_step(collective, exchange);
    collective->step = collective->next++;
    return true;
}

/* Call after reading the step's frames, and before passing on anything that came of them. */
static inline bool collective_confirm(struct collective *collective, struct exchange *exchange)
{
    if (likely(!exchange->has_borrowed))
        return true;
    const struct step *step = collective->step;
    for (int i = 0; i < step->source_count; i++) {
        if (step->sources[i] >= 0 && !exchange->lending->confirm(exchange, step->sources[i])) {
            collective->awaited = step->sources[i];
            return false;
        }
    }
    exchange->has_borrowed = false;
    return true;
}

/* Looks for the frame that is expected of another rank. */
ALWAYS_INLINE enum collective_state collective_peek(struct collective *collective,
                                                    struct exchange *exchange, int rank,
                                                    const struct frame *expected,
                                                    const void **payload)
{
    struct frame *frame = &collective->dissent;
    collective->awaited = rank;
    *payload = exchange->methods->peek(exchange, rank, frame);
    if (!*payload)
        return COLLECTIVE_BLOCKED;
    bool is_same = memcmp(frame, expected, offsetof(struct frame, space)) == 0 &&
                   frame->tag == expected->tag && frame->count == expected->count;
    return likely(is_same) || collective_accepts(collective, exchange, frame, expected)
               ? COLLECTIVE_MOVED
               : COLLECTIVE_MISMATCHED;
}

#endif
