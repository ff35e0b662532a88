/* Three real members in one thread, with queues for links and for the control plane, so that their
 * traffic can be altered on its way. Members 0 and 1 are the world; member 2 may enter it. */
#ifndef CONVOY_TESTS_TRIO_H
#define CONVOY_TESTS_TRIO_H

#include "member/member.h"

enum { TRIO = 3 };

/* A frame with its payload, or a control message from its topic on. */
struct letter {
    struct list node;
    struct frame frame;
    uint8_t *bytes;
    size_t size;
    bool is_lent;
    const struct lender *lender; /* NULL once revoked */
};

enum medium { BY_LINK, BY_CONTROL, MEDIA };

struct trio {
    convoy_member *members[TRIO];
    struct list queues[MEDIA][TRIO][TRIO]; /* of letters, by sender and receiver */
    struct transport transports[TRIO];
    int64_t skipped;                 /* time */
    unsigned long sent[FRAME_KINDS]; /* frames, by the members themselves, in all runs */
};

extern struct trio trio;

void trio_begin(void);
void trio_end(void);

struct letter *trio_post(enum medium medium, int from, int to, const void *bytes, size_t size);
void trio_drop(struct letter *letter);

/* Gives a member what has been sent to it, and lets it act. Returns whether anything happened. */
bool trio_poll(int index);

/* Polls all, for a bounded number of turns, until nothing happens. */
void trio_settle(void);

/* Moves the clock on, and runs the member's timers. */
void trio_tend(int index, int64_t time);

/* Lets a member lend this memory, as if it came from convoy_alloc. */
void trio_share(int index, void *memory, size_t size);
void trio_unshare_all(int index);

/* Makes member 2 ask to enter the world. */
void trio_wish(void);

#endif
