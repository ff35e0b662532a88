/* What a case is, the job that it runs in, and steps that many cases share. */
#ifndef CONFORMANCE_SUITE_H
#define CONFORMANCE_SUITE_H

#include "expect.h"
#include "sample.h"
#include "side.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
    KIB = 1 << 10,
    MIB = 1 << 20,
    LARGE = 5 * MIB + 24, /* bytes; a send of this size must wait for its receive */
    SETTLE_MS = 20,       /* how long a case looks for something that must not happen */
    MANY = 15,            /* the most ranks for which the reference is exact */
};

/* All processes as members of one job. Ids are ranks. */
struct job {
    convoy_member *member;
    convoy_group *world;
    int rank, size;
    convoy_id next, previous; /* around the ring of ranks */
    uint64_t seed;
    struct dice common; /* every rank must make the same draws from this */
    struct dice own;
};

/* Cases share a job, and leave it with an unbroken world and no unreceived message. */
struct test_case {
    const char *name;
    void (*run)(struct job *job);
    int least_ranks, most_ranks;
};

/* Each ends with a case that has no name. */
extern const struct test_case allreduce_cases[], argument_cases[], cancel_cases[],
    collective_cases[], commit_cases[], group_cases[], heavy_cases[], init_cases[], join_cases[],
    list_cases[], scan_cases[], displacement_cases[], porting_cases[], layer_cases[],
    counter_cases[], parts_cases[], message_cases[], mismatch_cases[], plan_cases[],
    pressure_cases[], process_cases[], request_cases[], send_cases[], setting_cases[],
    thread_cases[];

/* ---- Jobs ---- */

/* Sets the name that name_of_rank gives, and `key` unless that is NULL. */
convoy_config *config_for(int rank, const char *key, const char *value);

/* Valid until the next call. */
const char *name_of_rank(int rank);

/* Founds another job of the same processes, for a case that needs a setting or changes the world.
 */
struct job job_found(const struct job *parent, const char *key, const char *value);

/* Leaves once all ranks are here. */
void job_leave(struct job *job);

/* A closed group of all ranks in their order, for a case to break. */
convoy_group *copy_of_world(const struct job *job);

/* Frees the group once all ranks are here, so that none finds a member lost. */
void free_together(convoy_group *group);

/* ---- Traffic ---- */

/* Fails unless the path to `peer` is the one that CONVOY_PATHS asks for. */
void expect_path(const struct job *job, convoy_id peer);

void send_number(const struct job *job, convoy_id to, convoy_tag tag, int64_t number);
int64_t recv_number(const struct job *job, convoy_id from, convoy_tag tag);

/* A send or receive under way, with its memory. */
struct transfer {
    struct sample sample;
    convoy_request *request;
};

/* The bytes of sample_bytes(size, key). */
struct transfer start_send(const struct job *job, convoy_id to, convoy_tag tag, size_t size,
                           uint64_t key);
struct transfer start_recv(const struct job *job, convoy_id from, convoy_tag tag, size_t size);

/* Waits for success, expects the bytes of `key`, and frees them. */
void finish_transfer(struct transfer *transfer, uint64_t key);

/* Blocking forms of the above. */
void send_bytes(const struct job *job, convoy_id to, convoy_tag tag, size_t size, uint64_t key);
void recv_bytes(const struct job *job, convoy_id from, convoy_tag tag, size_t size, uint64_t key);

/* Collects the request if it succeeds within about `milliseconds`. */
bool ends_within(convoy_request *request, int milliseconds);

void expect_no_message(const struct job *job, int milliseconds);

/* Fails unless the group has these members in this order, and an allreduce over it works. */
void expect_members(convoy_group *group, convoy_id self, const convoy_id *ids, int count);

/* The same for a group of the ids from 0 to count - 1. */
void expect_first_members(convoy_group *group, convoy_id self, int count);

/* Commits, and expects this outcome and no change of membership. */
void expect_commit(convoy_group *group, bool vote, bool committed);

/* Fails unless the last error is about the member that config_for(rank) named. */
void expect_blame(int rank);

#endif
