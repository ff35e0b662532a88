/* Two ends of a link, on the shipped src/link, with made-up cables, control messages and time. */
#ifndef CONVOY_SIM_PAIR_H
#define CONVOY_SIM_PAIR_H

#include "sim.h"

#include "link/stream.h"

#define TIMEOUT (2 * SECOND)

enum { MAX_DEVICES = 3 };

enum quality { WORKS, NO_CONNECTION, DEAF, DEAF_AT_ONE_END, SMALL_ONLY, RESET, QUALITIES };

/* What lies between a device of the first end and one of the second. */
struct cable {
    enum quality quality;
    int64_t latency, frame_time; /* the second for FRAME_MAX bytes */
    int64_t free_at[2];
    int64_t out_until[2]; /* what either end sends before then is held up, or lost with its rail */
    unsigned resets;      /* each ends the rails that it has then */
    bool can_read;
    uint64_t bytes; /* that have crossed it */
};

struct end {
    struct links links;
    struct link link;
    struct card card;
    struct fabric_plan plan;
    struct port_ranking ranking;
    struct alarm alarm;
    struct transport shm, mpi;
    struct list messages;
    int64_t stopped_from, stopped_until, next_tick;
    bool is_broken[PATH_COUNT][MAX_DEVICES]; /* the device makes no rail */
    uint64_t marks[MAX_DEVICES];             /* of its ports */
};

struct pair {
    struct end ends[2];
    struct settings settings;
    struct cable cables[PATH_COUNT][MAX_DEVICES][MAX_DEVICES];
    int devices[PATH_COUNT][2];
    struct list connections, pins;
    uint64_t seed, rails_made, batches_sent, reads_made;
    size_t rail_bytes;       /* on their way; and then a rail refuses more */
    int transports, unlucky; /* the end that suffers a fault of only one */
    int64_t now, latency, outage_from, outage_until, backoff; /* of all, control included */

    /* The scenario's. Each may be NULL. */
    link_reader *reader;
    bool (*act)(struct end *end);    /* in each poll; returns whether it did anything */
    void (*on_send)(struct cable *); /* before each batch */
    int64_t acts_at;                 /* or NEVER */
};

extern struct pair pair;

#define expect(condition, text) \
    require(condition, NULL, "links: %s (seed %" PRIu64 ")", text, pair.seed)

static inline int index_of(const struct end *end)
{
    return end != pair.ends;
}

static inline struct end *other_than(const struct end *end)
{
    return &pair.ends[!index_of(end)];
}

/* ---- pair.c ---- */

/* Draws the devices. All cables are DEAF until the scenario says otherwise. */
void pair_begin(uint64_t seed, unsigned paths);

/* Whether the two would ever try that cable. */
bool pair_has_cable(enum path path, int first, int second);

/* An outage of everything, or an end that is stopped, from some time soon. */
void pair_draw_trouble(int64_t within);

void pair_run_until(bool (*is_over)(const struct end *end), const char *complaint);
void pair_end(void);

/* ---- cables.c ---- */

extern const struct transport_methods cable_methods;

/* When something that leaves then arrives, given an outage of everything. */
int64_t pair_delay(int64_t leaves, int64_t latency, int64_t backoff);

/* The first moment at which something arrives for that end. */
int64_t cables_next_arrival(const struct end *end);

#endif
