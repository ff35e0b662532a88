/* Cases for convoy_cancel and convoy_interrupt. */
#include "suite.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

static void expect_withdrawn(struct transfer *transfer)
{
    EXPECT_OK(convoy_cancel(transfer->request));
    EXPECT_OK(convoy_cancel(transfer->request));
    EXPECT_STATUS(convoy_wait(transfer->request), CONVOY_ERR_CANCELLED);
}

/* A probe may see a withdrawn send, but not once a later message has arrived. */
static void expect_nothing_after_marker(struct job *job)
{
    send_number(job, job->next, 99, 1);
    EXPECT_EQUAL(recv_number(job, job->previous, 99), 1);
    expect_no_message(job, 0);
}

static void cancel_recv(struct job *job)
{
    struct transfer withdrawn = start_recv(job, job->previous, 0, 100);
    struct transfer kept = start_recv(job, job->previous, 0, 100);
    expect_withdrawn(&withdrawn);
    sample_fill(&withdrawn.sample, 1);
    side_barrier();
    send_bytes(job, job->next, 0, 100, 2);
    finish_transfer(&kept, 2);
    sample_finish(&withdrawn.sample, 1);
}

static void cancel_send(struct job *job)
{
    struct transfer withdrawn = start_send(job, job->next, 0, LARGE, 1);
    struct transfer kept = start_send(job, job->next, 0, LARGE, 2);
    EXPECT(!ends_within(withdrawn.request, SETTLE_MS));
    expect_withdrawn(&withdrawn);
    sample_free(&withdrawn.sample);
    side_barrier();
    recv_bytes(job, job->previous, 0, LARGE, 2);
    finish_transfer(&kept, 2);
}

static void too_late(struct job *job)
{
    struct transfer recv = start_recv(job, job->previous, 0, 100);
    struct transfer send = start_send(job, job->next, 0, 100, 1);
    struct transfer marker = start_send(job, job->next, 0, 8, 2);
    recv_bytes(job, job->previous, 0, 8, 2);
    side_barrier();
    EXPECT_OK(convoy_cancel(recv.request));
    EXPECT_OK(convoy_cancel(send.request));
    finish_transfer(&recv, 1);
    finish_transfer(&send, 1);
    finish_transfer(&marker, 2);
}

/* Cancels after a random while, and returns whether the transfer succeeded all the same. */
static bool survives_cancel(struct job *job, struct transfer *transfer)
{
    for (int64_t until = now_us() + draw_below(&job->own, 300); now_us() < until;)
        continue;
    EXPECT_OK(convoy_cancel(transfer->request));
    convoy_status status = convoy_wait(transfer->request);
    if (status != CONVOY_OK)
        EXPECT_STATUS(status, CONVOY_ERR_CANCELLED);
    return status == CONVOY_OK;
}

/* Both ends cancel. A message is received if, and only if, its send succeeds. */
static void race(struct job *job)
{
    for (uint64_t trial = 0; trial < 150; trial++) {
        size_t size = (size_t)1 << (12 + draw_below(&job->common, 9));
        describe_trial("trial %d: %zu bytes", (int)trial, size);
        struct transfer transfer = {.sample = sample_bytes(size, job->rank == 0 ? trial : ~trial)};
        const convoy_tensor *tensor = &transfer.sample.tensor;
        EXPECT_OK(convoy_barrier(job->world, NULL));
        EXPECT_OK(job->rank == 0 ? convoy_send(job->member, 1, 0, tensor, &transfer.request)
                                 : convoy_recv(job->member, 0, 0, tensor, NULL, &transfer.request));
        bool mine = survives_cancel(job, &transfer), succeeded[2];
        if (mine)
            sample_expect_filled(&transfer.sample, trial);
        sample_fill(&transfer.sample, 0);

        side_allgather(&mine, succeeded, sizeof mine);
        EXPECT(succeeded[0] || !succeeded[1]);
        if (job->rank == 1 && succeeded[0] && !succeeded[1])
            recv_bytes(job, 0, 0, size, trial);
        sample_finish(&transfer.sample, 0);
    }
    expect_nothing_after_marker(job);
}

/* A send that is withdrawn after a probe claimed it either arrives whole or fails on both ends. */
static void claimed_send(struct job *job)
{
    struct transfer send = start_send(job, job->next, 0, LARGE, 1);
    struct sample target = sample_vector(CONVOY_UINT8, LARGE);
    convoy_message *message;
    EXPECT_OK(convoy_probe(job->member, job->previous, 0, -1, &message));
    side_barrier();
    EXPECT_OK(convoy_cancel(send.request));
    sleep_us(SETTLE_MS * INT64_C(1000));
    convoy_status received = convoy_message_recv(message, &target.tensor, 1, NULL);
    convoy_status sent = convoy_wait(send.request), all_sent[2];
    side_allgather(&sent, all_sent, sizeof sent);
    EXPECT(sent == CONVOY_OK || sent == CONVOY_ERR_CANCELLED);
    EXPECT_EQUAL(received, all_sent[job->previous]);
    if (received == CONVOY_OK)
        sample_expect_filled(&target, 1);
    sample_free(&target);
    sample_free(&send.sample);
}

/* One rank has withdrawn from a barrier. Its part may have gone out before, so that the barrier
 * ends on the others, but the next cannot. */
static void expect_broken_until_commit(struct job *job, convoy_group *group, int culprit)
{
    side_barrier();
    convoy_status status = job->rank == culprit ? CONVOY_OK : convoy_barrier(group, NULL);
    if (status != CONVOY_OK)
        EXPECT_STATUS(status, CONVOY_ERR_CANCELLED);
    EXPECT_STATUS(convoy_barrier(group, NULL), CONVOY_ERR_CANCELLED);
    expect_first_members(job->world, (convoy_id)job->rank, job->size);
    expect_commit(group, true, false);
    expect_first_members(group, (convoy_id)job->rank, job->size);
    expect_commit(group, true, true);
}

static void collective(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    int culprit = draw_below(&job->common, job->size);
    side_barrier();
    if (job->rank == culprit) {
        struct transfer barrier;
        EXPECT_OK(convoy_barrier(group, &barrier.request));
        expect_withdrawn(&barrier);
    }
    expect_broken_until_commit(job, group, culprit);
    free_together(group);
}

/* The input survives and the output is released, wherever in an allreduce the cancel strikes. */
static void collective_race(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    for (uint64_t trial = 0; trial < 12; trial++) {
        size_t size = (size_t)1 << (8 + draw_below(&job->common, 13));
        int culprit = draw_below(&job->common, job->size);
        describe_trial("trial %d: %zu bytes, rank %d cancels", (int)trial, size, culprit);
        struct sample in = sample_bytes(size, trial);
        struct transfer out = {.sample = sample_bytes(size, ~trial)};
        EXPECT_OK(convoy_allreduce(group, &in.tensor, &out.sample.tensor, CONVOY_OR, &out.request));
        bool ok = job->rank == culprit ? survives_cancel(job, &out)
                                       : convoy_wait(out.request) == CONVOY_OK;
        if (ok)
            sample_expect_filled(&out.sample, trial);
        sample_finish(&in, trial);
        sample_fill(&out.sample, 0);

        convoy_verdict verdict;
        EXPECT_OK(convoy_commit(group, true, &verdict));
        EXPECT(ok || !verdict.committed);
        side_expect_same(&verdict.committed, sizeof verdict.committed);
        sample_finish(&out.sample, 0);
    }
    free_together(group);
}

static _Atomic(convoy_member *) alarmed;
static atomic_int handlers_running;

static void on_alarm(int signal)
{
    (void)signal;
    handlers_running++;
    convoy_member *member = alarmed;
    if (member)
        convoy_interrupt(member);
    handlers_running--;
}

/* Interrupts from a signal handler, again and again, since only a blocked call is affected. */
static void start_interrupting(convoy_member *member)
{
    struct sigaction action = {.sa_handler = on_alarm, .sa_flags = SA_RESTART};
    alarmed = member;
    EXPECT_EQUAL(sigaction(SIGALRM, &action, NULL), 0);
    EXPECT_EQUAL(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL), 0);
}

/* The last signal may still be on its way to another thread. */
static void stop_interrupting(void)
{
    EXPECT_EQUAL(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL), 0);
    alarmed = NULL;
    while (handlers_running > 0)
        sleep_us(50);
}

static void interrupt(struct job *job)
{
    struct transfer bystander = start_recv(job, job->previous, 1, 8);
    struct transfer awaited = start_recv(job, job->previous, 2, 8);
    struct sample large = sample_bytes(LARGE, 1);
    convoy_message *message;
    convoy_event event;
    size_t index;

    start_interrupting(job->member);
    EXPECT_STATUS(convoy_recv(job->member, job->previous, 3, &large.tensor, NULL, NULL),
                  CONVOY_ERR_CANCELLED);
    EXPECT_STATUS(convoy_send(job->member, job->next, 4, &large.tensor, NULL),
                  CONVOY_ERR_CANCELLED);
    EXPECT_STATUS(convoy_probe(job->member, job->previous, 5, -1, &message), CONVOY_ERR_CANCELLED);
    EXPECT_STATUS(convoy_next_event(job->member, -1, &event), CONVOY_ERR_CANCELLED);
    EXPECT_STATUS(convoy_enter(job->member, "nowhere", &(convoy_group *){0}), CONVOY_ERR_CANCELLED);
    EXPECT_STATUS(convoy_wait(awaited.request), CONVOY_ERR_CANCELLED);
    EXPECT_STATUS(convoy_wait_any(&bystander.request, 1, &index), CONVOY_ERR_CANCELLED);
    stop_interrupting();
    EXPECT(index == 1 && bystander.request);
    sample_free(&large);
    sample_free(&awaited.sample);

    describe_trial("calls after an interrupt");
    side_barrier();
    convoy_interrupt(job->member);
    expect_no_message(job, SETTLE_MS);
    side_barrier();
    send_bytes(job, job->next, 1, 8, 1);
    finish_transfer(&bystander, 1);
}

struct patience {
    convoy_member *member;
    int checks;
};

/* Gives up the second time. The call on the member shows that no lock is held. */
static bool is_impatient(void *context)
{
    struct patience *patience = context;
    if (patience->member)
        EXPECT_OK(convoy_members(patience->member, NULL, 0, &(size_t){0}));
    return ++patience->checks % 2 == 0;
}

static void interrupt_check(struct job *job)
{
    struct patience patience = {.member = job->member};
    struct sample small = sample_bytes(8, 1);
    convoy_set_interrupt_check(is_impatient, &patience);
    EXPECT_STATUS(convoy_recv(job->member, job->previous, 3, &small.tensor, NULL, NULL),
                  CONVOY_ERR_CANCELLED);
    EXPECT_EQUAL(patience.checks, 2);
    EXPECT_STATUS(convoy_join("file:/nonexistent/job", NULL, &patience.member),
                  CONVOY_ERR_CANCELLED);
    EXPECT_EQUAL(patience.checks, 4);
    convoy_set_interrupt_check(NULL, NULL);
    expect_no_message(job, 200);
    EXPECT_EQUAL(patience.checks, 4);
    sample_free(&small);
}

static void interrupt_collective(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    int culprit = draw_below(&job->common, job->size);
    side_barrier();
    if (job->rank == culprit) {
        start_interrupting(job->member);
        EXPECT_STATUS(convoy_barrier(group, NULL), CONVOY_ERR_CANCELLED);
        stop_interrupting();
    }
    expect_broken_until_commit(job, group, culprit);
    free_together(group);
}

/* The last rank is out of the group, and the others go on without it. */
static void interrupt_commit(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    convoy_verdict verdict;
    side_barrier();
    if (job->rank == job->size - 1) {
        start_interrupting(job->member);
        EXPECT_STATUS(convoy_commit(group, true, &verdict), CONVOY_ERR_CANCELLED);
        stop_interrupting();
        EXPECT_EQUAL(convoy_rank(group), -1);
    }
    side_barrier();
    if (job->rank != job->size - 1) {
        /* Its vote may have gone out before the interrupt, and then it counts for one more step. */
        for (int step = 0; step < 2; step++)
            EXPECT_OK(convoy_commit(group, true, &verdict));
        expect_first_members(group, (convoy_id)job->rank, job->size - 1);
    }
    free_together(group);
}

const struct test_case cancel_cases[] = {
    {"cancel.recv", cancel_recv, 1, 2},
    {"cancel.send", cancel_send, 1, 2},
    {"cancel.too_late", too_late, 1, 2},
    {"cancel.race", race, 2, 2},
    {"cancel.claimed_send", claimed_send, 1, 2},
    {"cancel.collective", collective, 2, MANY},
    {"cancel.collective_race", collective_race, 2, MANY},
    {"cancel.interrupt", interrupt, 1, 2},
    {"cancel.interrupt_check", interrupt_check, 1, 2},
    {"cancel.interrupt_collective", interrupt_collective, 2, MANY},
    {"cancel.interrupt_commit", interrupt_commit, 2, MANY},
    {0},
};
