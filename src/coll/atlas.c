/* Which ranks share a host, and the rings and trees that follow from it. */
#include "coll/atlas.h"

#include "base/macros.h"
#include "base/table.h"

#include <stdlib.h>

/* Numbers the hosts, and counts the ranks of each in host_starts. */
static bool count_hosts(struct atlas *atlas, const uint64_t *hosts, int rank_count)
{
    struct table counts = {0};
    bool counted = true;
    for (int rank = 0; rank < rank_count && counted; rank++) {
        if (hosts[rank] == ATLAS_ABSENT)
            continue;
        int *count = table_get(&counts, hosts[rank]);
        if (!count) {
            count = &atlas->host_starts[atlas->host_count++];
            counted = table_put(&counts, hosts[rank], count);
        }
        atlas->hosts[rank] = (int)(count - atlas->host_starts);
        ++*count;
    }
    table_free(&counts);
    return counted;
}

bool atlas_build(struct atlas *atlas, const uint64_t *hosts, int rank_count)
{
    size_t length = (size_t)rank_count;
    int *memory = calloc(4 * length + 1, sizeof *memory);
    if (!memory)
        return false;
    *atlas = (struct atlas){.ranks = memory,
                            .positions = memory + length,
                            .hosts = memory + 2 * length,
                            .host_starts = memory + 3 * length};
    if (!count_hosts(atlas, hosts, rank_count)) {
        atlas_free(atlas);
        return false;
    }
    atlas->fewest = atlas->host_starts[0];
    for (int host = 0; host < atlas->host_count; host++) {
        atlas->fewest = MIN(atlas->fewest, atlas->host_starts[host]);
        atlas->most = MAX(atlas->most, atlas->host_starts[host]);
    }
    for (int host = 0; host <= atlas->host_count; host++)
        atlas->host_starts[host] = atlas->size += atlas->host_starts[host];
    /* Each host's entry is now its end, and steps back to its start as the ranks are placed. */
    for (int rank = rank_count - 1; rank >= 0; rank--) {
        bool absent = hosts[rank] == ATLAS_ABSENT;
        atlas->positions[rank] = absent ? -1 : --atlas->host_starts[atlas->hosts[rank]];
        if (!absent)
            atlas->ranks[atlas->positions[rank]] = rank;
    }
    return true;
}

void atlas_free(struct atlas *atlas)
{
    free(atlas->ranks);
    *atlas = (struct atlas){0};
}

static int wrap(int64_t value, int size)
{
    value %= size;
    return (int)(value < 0 ? value + size : value);
}

int atlas_neighbour(const struct atlas *atlas, int rank, int64_t distance)
{
    return atlas->ranks[wrap(atlas->positions[rank] + distance, atlas->size)];
}

/* The first seat of the host that comes `turn` after the root's. */
static int first_seat(const struct atlas *atlas, int root, int turn)
{
    int home = atlas->hosts[root];
    if (turn == atlas->host_count)
        return atlas->size;
    return wrap(atlas->host_starts[(home + turn) % atlas->host_count] - atlas->host_starts[home],
                atlas->size);
}

int atlas_rank_at(const struct atlas *atlas, int root, int seat)
{
    const int *home = &atlas->host_starts[atlas->hosts[root]];
    int locals = home[1] - home[0];
    if (seat < locals)
        return atlas->ranks[home[0] + wrap(atlas->positions[root] - home[0] + seat, locals)];
    return atlas->ranks[wrap((int64_t)home[0] + seat, atlas->size)];
}

static int seat_of(const struct atlas *atlas, int root, int rank)
{
    const int *home = &atlas->host_starts[atlas->hosts[root]];
    if (atlas->hosts[rank] == atlas->hosts[root])
        return wrap(atlas->positions[rank] - atlas->positions[root], home[1] - home[0]);
    return wrap(atlas->positions[rank] - home[0], atlas->size);
}

/* A run of hosts, or of seats. Its first heads it, and the rest is cut into the children's runs. */
struct run {
    int first, end;
};

static struct run child_run(struct run run, int fan, int child)
{
    int64_t rest = run.end - run.first - 1;
    return (struct run){run.first + 1 + (int)DIVIDE_UP(rest * child, fan),
                        run.first + 1 + (int)DIVIDE_UP(rest * (child + 1), fan)};
}

/* Narrows `run` to that which `target` heads. Returns its parent, or -1. */
static int descend(struct run *run, int fan, int target, int *depth)
{
    int parent = -1;
    for (; run->first != target; ++*depth) {
        int child = 0;
        while (child_run(*run, fan, child).end <= target)
            child++;
        parent = run->first;
        *run = child_run(*run, fan, child);
    }
    return parent;
}

static void add_child(const struct atlas *atlas, int root, struct run seats, struct tree *tree)
{
    if (seats.first < seats.end)
        tree->children[tree->child_count++] =
            (struct subtree){atlas_rank_at(atlas, root, seats.first), seats.first, seats.end};
}

void atlas_tree(const struct atlas *atlas, int root, int rank, int host_fan, struct tree *tree)
{
    int seat = seat_of(atlas, root, rank);
    int turn = wrap(atlas->hosts[rank] - atlas->hosts[root], atlas->host_count);
    int local_fan = TREE_MAX_CHILDREN - (atlas->host_count > 1 ? MAX(host_fan, 1) : 0);
    struct run hosts = host_fan ? (struct run){0, atlas->host_count} : (struct run){turn, turn + 1};
    struct run seats = {first_seat(atlas, root, turn), first_seat(atlas, root, turn + 1)};
    tree->depth = tree->child_count = 0;
    int parent_host = descend(&hosts, host_fan, turn, &tree->depth);
    int parent = descend(&seats, local_fan, seat, &tree->depth);
    tree->own = (struct subtree){rank, seat, seats.end};
    if (parent < 0) {
        parent = parent_host < 0 ? -1 : first_seat(atlas, root, parent_host);
        tree->own.end = first_seat(atlas, root, hosts.end);
        for (int i = 0; i < host_fan; i++) {
            struct run child = child_run(hosts, host_fan, i);
            add_child(atlas, root,
                      (struct run){first_seat(atlas, root, child.first),
                                   first_seat(atlas, root, child.end)},
                      tree);
        }
    }
    for (int i = 0; i < local_fan; i++)
        add_child(atlas, root, child_run(seats, local_fan, i), tree);
    tree->parent = parent < 0 ? -1 : atlas_rank_at(atlas, root, parent);
}
