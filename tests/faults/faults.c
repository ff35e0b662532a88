/* The fault suite's entry point, and the small moves that its cases share. */
#include "faults.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

rig_process *victim;

void choose_victim(int among)
{
    victim = rig_at((int)rig_random((uint64_t)among));
}

uint64_t pattern_word(uint64_t number, size_t index)
{
    return (number + 1) << 32 | index;
}

void pattern_fill(uint64_t *words, size_t count, uint64_t number)
{
    for (size_t index = 0; index < count; index++)
        words[index] = pattern_word(number, index);
}

void pattern_check(const uint64_t *words, size_t count, uint64_t number)
{
    for (size_t index = 0; index < count; index++)
        if (words[index] != pattern_word(number, index))
            rig_fail("after %s: word %zu of %zu is %#" PRIx64 ", not %#" PRIx64, rig_self->doing,
                     index, count, words[index], pattern_word(number, index));
}

convoy_tensor words_tensor(uint64_t *words, size_t count)
{
    return convoy_vector(words, CONVOY_UINT64, (int64_t)count);
}

static convoy_tensor allocate_words(size_t count)
{
    uint64_t *words = calloc(count, sizeof *words);
    if (words == NULL)
        rig_fail("out of memory");
    return words_tensor(words, count);
}

convoy_status pattern_send(convoy_member *member, convoy_id to, size_t count, uint64_t number)
{
    convoy_tensor tensor = allocate_words(count);
    pattern_fill(tensor.data, count, number);
    convoy_status status = convoy_send(member, to, PATTERN_TAG, &tensor, NULL);
    free(tensor.data);
    return status;
}

convoy_status pattern_receive(convoy_member *member, convoy_id from, size_t count, uint64_t number)
{
    convoy_tensor tensor = allocate_words(count);
    convoy_status status = convoy_recv(member, from, PATTERN_TAG, &tensor, NULL, NULL);
    if (status == CONVOY_OK)
        pattern_check(tensor.data, count, number);
    free(tensor.data);
    return status;
}

static const rig_process *process_with_id(convoy_id id)
{
    for (int number = 0;; number = (number + 1) % rig_started())
        if (rig_at(number)->inside && rig_at(number)->id == id)
            return rig_at(number);
}

void exchange_with(convoy_member *member, convoy_id peer)
{
    const size_t counts[] = {SMALL, LARGE / 8, SMALL};
    for (size_t round = 0; round < sizeof counts / sizeof *counts; round++) {
        if (convoy_self(member) < peer)
            EXPECT_OK(pattern_send(member, peer, counts[round], round));
        EXPECT_OK(pattern_receive(member, peer, counts[round], round));
        if (round == 0) { /* the peer cannot have left yet */
            const char *path = convoy_path_to(member, peer);
            bool near =
                rig_current_fabric != RIG_TCP && process_with_id(peer)->host == rig_self->host;
            EXPECT(path != NULL && strcmp(path, near ? "shm" : "tcp") == 0);
        }
        if (convoy_self(member) > peer)
            EXPECT_OK(pattern_send(member, peer, counts[round], round));
    }
}

convoy_status checked_allreduce(convoy_group *group, size_t count)
{
    convoy_tensor tensor = allocate_words(count);
    uint64_t *words = tensor.data;
    uint64_t size = (uint64_t)convoy_size(group);
    for (size_t index = 0; index < count; index++)
        words[index] = (index + 1) * (uint64_t)(convoy_rank(group) + 1);
    convoy_status status = convoy_allreduce(group, &tensor, &tensor, CONVOY_SUM, NULL);
    for (size_t index = 0; status == CONVOY_OK && index < count; index++)
        if (words[index] != (index + 1) * (size * (size + 1) / 2))
            rig_fail("%s succeeded, but word %zu is wrong", rig_self->doing, index);
    free(words);
    return status;
}

convoy_verdict expect_commit(convoy_group *group, bool vote, bool committed, int removed)
{
    convoy_verdict verdict;
    int size = convoy_size(group);
    EXPECT_OK(convoy_commit(group, vote, &verdict));
    EXPECT_EQUAL(verdict.committed, committed);
    EXPECT_EQUAL(verdict.removed, removed);
    if (verdict.retired)
        EXPECT_EQUAL(convoy_rank(group), -1);
    else
        EXPECT_EQUAL(convoy_size(group), size + verdict.entered - removed);
    return verdict;
}

void expect_event(convoy_member *member, convoy_event_kind kind, const rig_process *subject)
{
    convoy_event event;
    EXPECT_OK(convoy_next_event(member, -1, &event));
    EXPECT_EQUAL(event.kind, kind);
    WAIT_UNTIL(subject->inside);
    EXPECT_EQUAL(event.peer, subject->id);
    char name[CONVOY_MAX_NAME];
    EXPECT_OK(convoy_name_of(member, event.peer, name));
    EXPECT(strcmp(event.name, name) == 0);
}

const char *read_address_file(void)
{
    static char text[4096];
    FILE *file = fopen(RIG_ADDRESS_FILE, "r");
    if (file == NULL)
        rig_fail("the address file is missing");
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    (void)fclose(file);
    return text;
}

bool file_lists(const rig_process *process)
{
    char line[sizeof process->address + 16];
    (void)snprintf(line, sizeof line, "member %s\n", process->address);
    return strstr(read_address_file(), line) != NULL;
}

void expect_no_event(convoy_member *member)
{
    convoy_event event;
    if (convoy_next_event(member, 0, &event) != CONVOY_ERR_TIMEOUT)
        rig_fail("an unexpected event of kind %d about %s", (int)event.kind, event.name);
}

size_t count_members(convoy_member *member)
{
    size_t count = 0;
    EXPECT_OK(convoy_members(member, NULL, 0, &count));
    return count;
}

void stay_until_done(convoy_member *member)
{
    (void)member;
    rig_await("done", 1);
}

void stay_until_killed(convoy_member *member)
{
    (void)member;
    rig_idle();
}

int main(int argc, char **argv)
{
    /* The slowest come first, so that the quick ones fill the gaps at the end. */
    const rig_case *const tables[] = {
        survival_cases,  rail_cases,         read_cases,      feed_cases,
        opening_cases,   stranger_cases,     refusal_cases,   turnover_cases,
        address_cases,   address_file_cases, history_cases,   collective_cases,
        transfer_cases,  process_cases,      security_cases,  joining_cases,
        peer_cases,      network_cases,      rdma_cases,      stall_cases,
        group_cases,     state_cases,        lending_cases,   matching_cases,
        longevity_cases, surrounding_cases,  processor_cases, NULL};
    return rig_main(argc, argv, tables);
}
