/* Cases in which several threads call one member at once. */
#include "suite.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum { THREADS = 4 };

struct worker {
    struct job job; /* with dice of the thread's own, and possibly a group of its own as world */
    uint64_t index;
    void (*work)(struct worker *);
    void *shared;
    pthread_t thread;
};

static void *run_worker(void *argument)
{
    struct worker *worker = argument;
    worker->work(worker);
    return NULL;
}

static void start_workers(struct worker workers[THREADS], const struct job *job,
                          void (*work)(struct worker *), void *shared)
{
    for (uint64_t i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){*job, i, work, .shared = shared};
        workers[i].job.common.state = derive(job->seed, i);
        EXPECT_EQUAL(pthread_create(&workers[i].thread, NULL, run_worker, &workers[i]), 0);
    }
}

static void join_workers(struct worker workers[THREADS])
{
    for (int i = 0; i < THREADS; i++)
        EXPECT_EQUAL(pthread_join(workers[i].thread, NULL), 0);
}

static void run_workers(const struct job *job, void (*work)(struct worker *), void *shared)
{
    struct worker workers[THREADS];
    start_workers(workers, job, work, shared);
    join_workers(workers);
}

static void pass_on_own_tag(struct worker *worker)
{
    struct job *job = &worker->job;
    for (int i = 0; i < 200 / job->size; i++) {
        size_t size = (size_t)draw_count(&job->common, CONVOY_UINT8, 19);
        uint64_t key = draw(&job->common);
        struct transfer recv = start_recv(job, job->previous, worker->index, size);
        send_bytes(job, job->next, worker->index, size, key);
        finish_transfer(&recv, key);
    }
}

static void transfers(struct job *job)
{
    run_workers(job, pass_on_own_tag, NULL);
}

enum { NUMBERS = 300 };

/* Two threads send and two receive on one tag. No number may come twice or out of order. */
static void share_a_tag(struct worker *worker)
{
    atomic_bool *seen = worker->shared;
    int64_t last[2] = {-1, -1};
    for (int64_t i = 0; i < NUMBERS; i++) {
        if (worker->index < 2) {
            send_number(&worker->job, worker->job.next, 0, 2 * i + (int64_t)worker->index);
            continue;
        }
        int64_t number = recv_number(&worker->job, CONVOY_ANY_PEER, 0);
        EXPECT(number >= 0 && number / 2 < NUMBERS && number > last[number % 2]);
        EXPECT(!atomic_exchange(&seen[number], true));
        last[number % 2] = number;
    }
}

static void one_tag(struct job *job)
{
    atomic_bool seen[2 * NUMBERS] = {0};
    run_workers(job, share_a_tag, seen);
}

static void step_in_own_group(struct worker *worker)
{
    struct job *job = &worker->job;
    convoy_group *group = ((convoy_group **)worker->shared)[worker->index];
    for (int i = 0; i < 60 / job->size; i++) {
        size_t size = (size_t)draw_count(&job->common, CONVOY_UINT8, 19);
        uint64_t key = draw(&job->common);
        int root = draw_below(&job->common, job->size);
        struct sample sample = sample_bytes(size, job->rank == root ? key : 0);
        EXPECT_OK(convoy_broadcast(group, &sample.tensor, root, NULL));
        EXPECT_OK(convoy_allreduce(group, &sample.tensor, &sample.tensor, CONVOY_AND, NULL));
        sample_finish(&sample, key);
        expect_first_members(group, (convoy_id)job->rank, job->size);
        expect_commit(group, true, true);
    }
}

static void groups(struct job *job)
{
    convoy_group *own[THREADS];
    for (int i = 0; i < THREADS; i++)
        own[i] = copy_of_world(job);
    run_workers(job, step_in_own_group, own);
    for (int i = 0; i < THREADS; i++)
        free_together(own[i]);
}

static void wait_for_cancel(struct worker *worker)
{
    struct transfer *recv = (struct transfer *)worker->shared + worker->index;
    EXPECT_STATUS(convoy_wait(recv->request), CONVOY_ERR_CANCELLED);
    sample_free(&recv->sample);
}

/* Threads that sleep in a wait hold up no other, and wake when another cancels their requests. */
static void cancel(struct job *job)
{
    struct transfer recvs[THREADS];
    struct worker workers[THREADS];
    for (int i = 0; i < THREADS; i++)
        recvs[i] = start_recv(job, job->previous, 0, 8);
    start_workers(workers, job, wait_for_cancel, recvs);
    sleep_us(SETTLE_MS * INT64_C(1000));
    expect_first_members(job->world, (convoy_id)job->rank, job->size);
    for (int i = 0; i < THREADS; i++)
        EXPECT_OK(convoy_cancel(recvs[i].request));
    join_workers(workers);
}

static void wait_for_interrupt(struct worker *worker)
{
    convoy_tensor nothing = convoy_vector(NULL, CONVOY_UINT8, 0);
    EXPECT_STATUS(convoy_recv(worker->job.member, CONVOY_ANY_PEER, 0, &nothing, NULL, NULL),
                  CONVOY_ERR_CANCELLED);
    atomic_fetch_add((atomic_int *)worker->shared, 1);
}

static void interrupt(struct job *job)
{
    atomic_int ended = 0;
    struct worker workers[THREADS];
    start_workers(workers, job, wait_for_interrupt, &ended);
    while (ended < THREADS) {
        sleep_us(5000);
        convoy_interrupt(job->member);
    }
    join_workers(workers);
}

static void try_to_enter(struct worker *worker)
{
    convoy_group *group;
    convoy_status status = convoy_enter(worker->job.member, "nowhere", &group);
    EXPECT(status == CONVOY_ERR_ARGUMENT || status == CONVOY_ERR_CANCELLED);
    atomic_fetch_add((atomic_int *)worker->shared, status == CONVOY_ERR_ARGUMENT ? 1 : THREADS);
}

/* One thread waits to enter a group, and all others are refused meanwhile. */
static void one_entry_at_a_time(struct job *job)
{
    atomic_int score = 0;
    struct worker workers[THREADS];
    start_workers(workers, job, try_to_enter, &score);
    while (score < THREADS - 1)
        sleep_us(1000);
    EXPECT_EQUAL(score, THREADS - 1);
    convoy_interrupt(job->member);
    join_workers(workers);
    EXPECT_EQUAL(score, 2 * THREADS - 1);
}

static void keep_own_error(struct worker *worker)
{
    char text[32];
    snprintf(text, sizeof text, "error of thread %d", (int)worker->index);
    EXPECT_TEXT(convoy_last_error(), "");
    EXPECT_EQUAL(convoy_set_error(CONVOY_ERR_RESOURCE, text), CONVOY_ERR_RESOURCE);
    pthread_barrier_wait(worker->shared);
    EXPECT_OK(convoy_members(worker->job.member, NULL, 0, &(size_t){0}));
    EXPECT_TEXT(convoy_last_error(), text);
    EXPECT_EQUAL(convoy_last_error_peer(), CONVOY_ANY_PEER);
}

static void errors(struct job *job)
{
    pthread_barrier_t all_failed;
    pthread_barrier_init(&all_failed, NULL, THREADS);
    convoy_set_error(CONVOY_ERR_RESOURCE, "error of the main thread");
    run_workers(job, keep_own_error, &all_failed);
    EXPECT_TEXT(convoy_last_error(), "error of the main thread");
    pthread_barrier_destroy(&all_failed);
}

const struct test_case thread_cases[] = {
    {"thread.transfers", transfers, 1, 4},
    {"thread.one_tag", one_tag, 1, 3},
    {"thread.groups", groups, 1, 4},
    {"thread.cancel", cancel, 1, 2},
    {"thread.interrupt", interrupt, 1, 2},
    {"thread.one_entry_at_a_time", one_entry_at_a_time, 1, 1},
    {"thread.errors", errors, 1, 1},
    {0},
};
