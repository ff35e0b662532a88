/* Puts every collective algorithm on trial, and counts what each costs. */
#include "sim.h"
#include "trial.h"

#include "base/text.h"
#include "shm/ring.h"
#include "tensor/dtype.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum placement { ONE_HOST, OWN_HOSTS, BLOCKS, SHUFFLED, PLACEMENTS };

enum { RANKS_PER_HOST = 8 };

static uint64_t *place(int size, enum placement placement, int block)
{
    uint64_t *hosts = allocate((size_t)size, sizeof *hosts);
    for (int rank = 0; rank < size; rank++) {
        const int64_t choices[] = {0, rank, rank / block, random_between(0, size / block)};
        hosts[rank] = (uint64_t)choices[placement];
    }
    return hosts;
}

static bool has_root(enum pattern pattern)
{
    return pattern == PATTERN_REDUCE || pattern == PATTERN_BROADCAST || pattern == PATTERN_SPREAD ||
           pattern == PATTERN_GATHER || pattern == PATTERN_SCATTER;
}

static void note(char *seen, size_t seen_size, const char *algorithm)
{
    char word[32];
    text_format(word, sizeof word, " %s", algorithm);
    if (!strstr(seen, word))
        text_append(seen, seen_size, "%s", word);
}

/* Sizes run from nothing to several frames for each rank, so they pass every limit in the table. */
static void check_pattern(enum pattern pattern, int size, const uint64_t *hosts, char *seen,
                          size_t seen_size)
{
    bool cuts = pattern >= PATTERN_ALLGATHER;
    bool scans =
        pattern == PATTERN_SCAN || pattern == PATTERN_EXCLUSIVE_SCAN; /* alike at any size */
    bool spans_hosts = false;
    for (int rank = 1; rank < size; rank++)
        spans_hosts |= hosts[rank] != hosts[0];
    int depth = spans_hosts && !scans && one_in(2) ? (int)random_between(1, 32) : 0;
    int64_t most = (int64_t)FRAME_MAX * (6 + 2 * depth) * (cuts || scans ? 1 : size);
    most *= !scans && one_in(8) ? (int64_t)(PIECE_MAX / FRAME_MAX) : 1;
    for (int64_t bytes = 0; bytes < most; bytes = bytes * 8 + 8) {
        struct trial trial = {.pattern = pattern,
                              .dtype = one_in(4) ? CONVOY_BFLOAT16 : CONVOY_COMPLEX128,
                              .size = size,
                              .root = has_root(pattern) ? (int)random_between(0, size - 1) : 0,
                              .hosts = hosts,
                              .uneven = cuts && one_in(2),
                              .depth = depth};
        trial.count =
            random_between(bytes, MIN(8 * bytes, most)) / (int64_t)dtype_size(trial.dtype);
        struct costs in_frames = trial_run(&trial);
        trial.in_pieces = true;
        struct costs in_pieces = trial_run(&trial);
        /* A scratch buffer may hold parts from several ranks, and has one order for all. */
        require(in_frames.needs_scratch || in_pieces.order == in_frames.order, NULL,
                "collectives: %s in pieces sums %" PRId64 " elements of %d ranks in another order "
                "than %s",
                in_pieces.algorithm, trial.count, size, in_frames.algorithm);
        note(seen, seen_size, in_frames.algorithm);
        note(seen, seen_size, in_pieces.algorithm);
    }
}

void algorithms_check(int most_ranks)
{
    char seen[PATTERNS][128] = {""};
    for (int size = 1; size <= most_ranks; size++) {
        for (int placement = 0; placement < PLACEMENTS; placement++) {
            uint64_t *hosts = place(size, placement, (int)random_between(2, 12));
            for (int pattern = 0; pattern < PATTERNS; pattern++)
                check_pattern(pattern, size, hosts, seen[pattern], sizeof *seen);
            free(hosts);
        }
    }
    for (int pattern = 0; pattern < PATTERNS; pattern++)
        printf("%s is right with%s\n", pattern_name(pattern), seen[pattern]);
}

static void print_bytes(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
    size_t unit = 0;
    double value = (double)bytes;
    for (; value >= 1000 && unit + 1 < COUNT_OF(units); unit++)
        value /= 1024;
    printf(" %.3g %s |", value, units[unit]);
}

void algorithms_count(int ranks)
{
    static const struct {
        enum pattern pattern;
        size_t bytes; /* of the tensor, or of a part */
    } rows[] = {
        {PATTERN_ALLREDUCE, 8},
        {PATTERN_ALLREDUCE, MIB},
        {PATTERN_ALLREDUCE, 256 * MIB},
        {PATTERN_BROADCAST, 8},
        {PATTERN_BROADCAST, 256 * MIB},
        {PATTERN_REDUCE, 256 * MIB},
        {PATTERN_ALLGATHER, 8},
        {PATTERN_ALLGATHER, 64 * KIB},
        {PATTERN_REDUCE_SCATTER, 8},
        {PATTERN_REDUCE_SCATTER, 64 * KIB},
        {PATTERN_GATHER, 8},
        {PATTERN_SCATTER, 64 * KIB},
        {PATTERN_ALLTOALL, 8},
        {PATTERN_ALLTOALL, 64 * KIB},
    };
    uint64_t *hosts = place(ranks, BLOCKS, RANKS_PER_HOST);
    puts("| Collective | Size | Ranks | Algorithm | Rounds | Sent | Sent by a host | Links | "
         "Memory |");
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        struct costs costs = trial_run(&(struct trial){.pattern = rows[i].pattern,
                                                       .dtype = CONVOY_FLOAT64,
                                                       .size = ranks,
                                                       .hosts = hosts,
                                                       .count = (int64_t)rows[i].bytes / 8});
        printf("| %s |", pattern_name(rows[i].pattern));
        print_bytes(rows[i].bytes);
        printf(" %d | %s | %" PRId64 " |", ranks, costs.algorithm, costs.rounds);
        print_bytes(costs.bytes_sent);
        print_bytes(costs.bytes_off_host);
        printf(" %d |", costs.links);
        print_bytes((size_t)costs.links * ring_window_size(RAIL_CAPACITY) +
                    (costs.needs_scratch ? 2 * FRAME_MAX : 0) +
                    (size_t)ranks * (sizeof(struct seat) + 4 * sizeof(int)));
        putchar('\n');
    }
    free(hosts);
}
