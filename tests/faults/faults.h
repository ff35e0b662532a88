/* The tables of fault cases, and the small moves that they share. */
#ifndef TESTS_FAULTS_H
#define TESTS_FAULTS_H

#include "support/log.h"
#include "support/rig.h"

extern const rig_case transfer_cases[], collective_cases[], peer_cases[], joining_cases[],
    security_cases[], process_cases[], group_cases[], state_cases[], survival_cases[],
    stall_cases[], network_cases[], rdma_cases[], lending_cases[], matching_cases[],
    processor_cases[], surrounding_cases[], longevity_cases[], opening_cases[], stranger_cases[],
    refusal_cases[], turnover_cases[], address_cases[], address_file_cases[], history_cases[],
    rail_cases[], read_cases[], feed_cases[];

/* In 64-bit words. A small message is sent at once; a large one waits for its receive. */
enum { SMALL = 8, LARGE = 1 << 20 };

/* A message whose every word follows from `number` and the word's place. */
void pattern_fill(uint64_t *words, size_t count, uint64_t number);
uint64_t pattern_word(uint64_t number, size_t index);
void pattern_check(const uint64_t *words, size_t count, uint64_t number);
convoy_tensor words_tensor(uint64_t *words, size_t count);

enum { PATTERN_TAG = 7 };

/* Block, and check what arrives. */
convoy_status pattern_send(convoy_member *member, convoy_id to, size_t count, uint64_t number);
convoy_status pattern_receive(convoy_member *member, convoy_id from, size_t count, uint64_t number);

/* Both sides call this: it sends a small and a large message each way, and checks the path. */
void exchange_with(convoy_member *member, convoy_id peer);

/* Opens the path to `peer`, which must be this one, and sends messages of both sizes over it. Both
 * sides call this. A NULL `device` is any. */
convoy_path_info expect_route(convoy_member *member, convoy_id peer, const char *path,
                              const char *device);

/* Sums over `group`, and checks the result if the call succeeds. */
convoy_status checked_allreduce(convoy_group *group, size_t count);

/* Commits, and checks the verdict. */
convoy_verdict expect_commit(convoy_group *group, bool vote, bool committed, int removed);

/* Takes the next event, which must be this one. */
void expect_event(convoy_member *member, convoy_event_kind kind, const rig_process *subject);
void expect_no_event(convoy_member *member);

size_t count_members(convoy_member *member);

/* The address file, which must exist. */
const char *read_address_file(void);
bool file_lists(const rig_process *process);

/* Roles: one that stays until the mark "done", and one that waits to be killed. */
void stay_until_done(convoy_member *member);
void stay_until_killed(convoy_member *member);

/* The process that the director has chosen to hurt, for cases that choose before they start it. */
extern rig_process *victim;
void choose_victim(int among);

#endif
