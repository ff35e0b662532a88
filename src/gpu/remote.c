/* Names the pieces between two ranks, and keeps their landings. */
#include "gpu/remote.h"

#include "base/table.h"

#include <stdlib.h>

/* Of all ranks together, once each has two. */
enum { MOST_LANDINGS = 12 };

/* NULL if there are too many. Such a rank's pieces are copied, and neither end needs to know. */
static struct remote *find(struct remotes *remotes, const struct collective *collective,
                           struct exchange *exchange, int rank)
{
    for (int i = 0; i < remotes->count; i++)
        if (remotes->ranks[i].rank == rank)
            return &remotes->ranks[i];
    if (!remotes->exchange) {
        remotes->exchange = exchange;
        remotes->ranks = calloc(MOST_REMOTES, sizeof *remotes->ranks);
        remotes->name = collective_fingerprint(collective);
    }
    if (!remotes->ranks || remotes->count == MOST_REMOTES)
        return NULL;
    remotes->ranks[remotes->count].rank = rank;
    return &remotes->ranks[remotes->count++];
}

/* A key is known only to its receiver's links, so the sender's rank is enough. */
static uint64_t key_of(const struct remotes *remotes, int sender, uint64_t piece)
{
    return remotes->exchange->lending->name_landing(
        remotes->exchange, hash_mix(hash_mix(remotes->name, (uint64_t)sender), piece));
}

static const char *find_port(struct exchange *exchange, int rank, size_t size)
{
    return size >= LENDING_MIN_BYTES ? exchange->lending->find_reading_port(exchange, rank) : NULL;
}

struct way_out remotes_send(struct remotes *remotes, const struct collective *collective,
                            struct exchange *exchange, int rank, size_t size)
{
    struct remote *remote = find(remotes, collective, exchange, rank);
    uint64_t piece = remote ? remote->sent++ : 0;
    const char *port = remote ? find_port(exchange, rank, size) : NULL;
    if (!port)
        return (struct way_out){0};
    return (struct way_out){key_of(remotes, exchange->rank, piece),
                            direct_is_faster(remotes->work->devices, remotes->work->gpu, port)};
}

static bool add_landing(struct remotes *remotes, struct remote *remote, const char *port)
{
    struct work *work = remotes->work;
    struct room room = {0};
    if (direct_is_faster(work->devices, work->gpu, port))
        room = work_take_slots(work, NETWORK_PIECE, CONVOY_ANY_PEER);
    if (!room.memory && !(room = work_pin(work, NETWORK_PIECE)).memory)
        return false;
    struct region region = {.base = room.memory,
                            .size = room.size,
                            .far = room.slots ? direct_memory(work->devices, work->gpu) : NULL};
    remotes->exchange->lending->expect(remotes->exchange,
                                       key_of(remotes, remote->rank, remote->expected), &region);
    remote->landings[remote->expected++ % LANDINGS_AHEAD] = room;
    remotes->landing_count++;
    return true;
}

struct room remotes_expect(struct remotes *remotes, const struct collective *collective,
                           struct exchange *exchange, int rank, size_t size)
{
    struct remote *remote = find(remotes, collective, exchange, rank);
    if (!remote)
        return (struct room){0};
    const char *port = find_port(exchange, rank, size);
    while (port &&
           remote->expected - remote->taken <
               (remotes->landing_count < MOST_LANDINGS ? LANDINGS_AHEAD : 2) &&
           add_landing(remotes, remote, port))
        continue;
    return remote->taken < remote->expected ? remote->landings[remote->taken % LANDINGS_AHEAD]
                                            : (struct room){0};
}

static void withdraw_first(struct remotes *remotes, struct remote *remote)
{
    if (remote->taken < remote->expected) {
        remotes->exchange->lending->withdraw(remotes->exchange,
                                             key_of(remotes, remote->rank, remote->taken));
        remotes->landing_count--;
    }
    remote->taken++;
    remote->expected = MAX(remote->expected, remote->taken);
}

void remotes_take(struct remotes *remotes, int rank)
{
    for (int i = 0; i < remotes->count; i++)
        if (remotes->ranks[i].rank == rank)
            withdraw_first(remotes, &remotes->ranks[i]);
}

void remotes_end(struct remotes *remotes)
{
    for (int i = 0; i < remotes->count; i++)
        while (remotes->ranks[i].taken < remotes->ranks[i].expected)
            withdraw_first(remotes, &remotes->ranks[i]);
    free(remotes->ranks);
    remotes->ranks = NULL;
    remotes->count = 0;
}
