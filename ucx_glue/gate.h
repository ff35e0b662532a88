/* Keeps strangers out of UCX's TCP listener, which lets whoever connects write to any address. */
#ifndef CONVOY_UCX_GLUE_GATE_H
#define CONVOY_UCX_GLUE_GATE_H

#include "topo/interfaces.h"

#include <sys/epoll.h>
#include <sys/types.h>

enum { MAX_CALLERS = 32 };

/* A connection that UCX has accepted, and its entry in UCX's epoll set. */
struct caller {
    int fd;
    struct epoll_event entry;
};

struct gate {
    int listener; /* -1 once UCX has closed it */
    ino_t inode;
    int epoll_fd;                    /* UCX reads only what this set reports */
    uint64_t key;                    /* what a connection sends first must end in this */
    int passes;                      /* rails that wait to be dialled */
    struct caller held[MAX_CALLERS]; /* that have yet to show the key, oldest first */
    int held_count;
    unsigned turned_away; /* since the owner last reset this */
    /* Is told of each that is let in, and of what it said just before the key. May be NULL. */
    void (*note_admission)(struct gate *gate, int fd, uint64_t name);
};

/* Those that can fail leave the reason as the thread's last error. */

/* Finds UCX's listener at this address and port, and shuts it. UCX has accepted nothing. */
bool gate_install(struct gate *gate, const struct ip *address, int port, int epoll_fd);

/* Opens the gate for one more rail, and sets *pass. */
bool gate_admit(struct gate *gate, bool *pass);

/* Does nothing unless *pass is set. */
void gate_withdraw(struct gate *gate, bool *pass);

/* Call for each connection that UCX accepts, before UCX next polls. */
void gate_screen(struct gate *gate, struct caller caller);

/* Looks again at those that are held. */
void gate_tend(struct gate *gate);

/* How many connections wait to be accepted. */
unsigned gate_waiting(const struct gate *gate);

/* Whether UCX has closed the listener. */
bool gate_is_gone(const struct gate *gate);

#endif
