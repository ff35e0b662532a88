/* Keeps strangers out of UCX's TCP listener, which lets whoever connects write to any address. */
#ifndef CONVOY_UCX_GLUE_GATE_H
#define CONVOY_UCX_GLUE_GATE_H

#include "base/list.h"
#include "topo/interfaces.h"

#include <sys/types.h>

enum { MAX_PASS_SOURCES = 16 };

struct gate {
    int listener; /* -1 once UCX has closed it */
    ino_t inode;
    struct ip address;
    uint64_t key; /* a connection's first packet must end in this */
    struct list passes;
    bool is_stale; /* the filter admits more than the passes ask for */
};

/* Opens the gate for one peer. */
struct pass {
    struct list node;
    uint32_t sources[MAX_PASS_SOURCES]; /* the last four bytes of each of its addresses */
    size_t source_count;
    bool from_anywhere;
};

/* Those that can fail leave the reason as the thread's last error. */

/* Finds UCX's listener at this address and port, and shuts it. UCX has accepted nothing. */
bool gate_install(struct gate *gate, const struct ip *address, int port);

/* `addresses` are those of the peer's card. */
bool gate_admit(struct gate *gate, struct pass *pass, const char *addresses);

/* For a peer that may dial from an address that it does not know itself, as through NAT. */
void gate_widen(struct gate *gate, struct pass *pass);

/* Takes effect in gate_tend, which lets many end at the cost of one. */
void gate_withdraw(struct gate *gate, struct pass *pass);
void gate_tend(struct gate *gate);

/* How many connections wait to be accepted. */
unsigned gate_waiting(const struct gate *gate);

/* Whether UCX has closed the listener. */
bool gate_is_gone(const struct gate *gate);

#endif
