/* Which ranks share a host, and the rings and trees that follow from it. */
#ifndef CONVOY_COLL_ATLAS_H
#define CONVOY_COLL_ATLAS_H

#include <stdbool.h>
#include <stdint.h>

/* In place of a host, for a rank that takes no part. */
#define ATLAS_ABSENT UINT64_MAX

/* The ranks stand in a row, each host's together. Hosts are in the order of their lowest ranks, so
 * the row depends on the placement alone, and keeps what locality the launcher gave it. */
struct atlas {
    int size, host_count;
    int fewest, most; /* ranks on a host */
    int *ranks;       /* by position */
    int *positions;   /* by rank; -1 if absent */
    int *hosts;       /* by rank */
    int *host_starts; /* by host: its first position. One more entry holds `size` */
};

/* `hosts` has a number for each rank, equal for those of one host. False if memory ran out. */
bool atlas_build(struct atlas *atlas, const uint64_t *hosts, int rank_count);

/* Leaves zeros, which may be freed again. */
void atlas_free(struct atlas *atlas);

/* The rank `distance` places further round the row. */
int atlas_neighbour(const struct atlas *atlas, int rank, int64_t distance);

/* Seats are the row turned so that the root's host comes first, and on it the root. */
int atlas_rank_at(const struct atlas *atlas, int root, int seat);

enum { TREE_MAX_CHILDREN = 7 };

/* A rank, and the run of seats that it heads. */
struct subtree {
    int rank, first, end;
};

/* One rank's place in a tree. Only the first rank of each host has a parent on another. */
struct tree {
    struct subtree own;
    int parent; /* -1 at the root */
    int depth;
    int child_count;
    struct subtree children[TREE_MAX_CHILDREN]; /* those on other hosts first */
};

/* A host passes data to up to `host_fan` others, 0 to 2: a chain with 1, and with 0 each host has a
 * tree of its own. There is then room for one more child. */
void atlas_tree(const struct atlas *atlas, int root, int rank, int host_fan, struct tree *tree);

#endif
