/* What one member believes about another. A member that is gone never comes back. */
#ifndef CONVOY_BASE_STANDING_H
#define CONVOY_BASE_STANDING_H

#include <stdbool.h>

enum standing {
    STANDING_LIVE,
    STANDING_CUT,    /* it has declared this member lost, and may well live */
    STANDING_SILENT, /* it is declared lost, but may live behind a partition or wake up */
    STANDING_EXITED, /* its process has ended */
    STANDING_LEFT,   /* it said goodbye, and what it sent has arrived */
    STANDING_COUNT
};

/* Whether the member is known to take no further part in anything, so that quorums ignore it. */
static inline bool standing_is_final(enum standing standing)
{
    return standing >= STANDING_EXITED;
}

/* Whether the member counts as lost but may still act, so that nothing it says is believed. */
static inline bool standing_is_in_doubt(enum standing standing)
{
    return standing == STANDING_CUT || standing == STANDING_SILENT;
}

/* Completes "member 3 ...". */
static inline const char *standing_text(enum standing standing)
{
    static const char *const texts[STANDING_COUNT] = {
        "is live",
        "has declared this member lost (was this process stopped, or its network down?)",
        "fell silent (frozen, or cut off by the network; see the setting `peer_timeout`)",
        "died",
        "left",
    };
    return texts[standing];
}

#endif
