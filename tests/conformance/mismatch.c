/* Cases in which one rank disagrees with the others about a collective, or stays away from it. */
#include "exercise.h"

#include <stdio.h>

/* Calls that are no exercise. */
#define BARRIER KINDS
#define COMMIT ((enum kind)(KINDS + 1))

struct side {
    struct outline outline;
    const char *word; /* by which an error shows this side; NULL is its count, over all parts */
};

/* Fails if the call succeeds on a rank that receives something. */
static convoy_status make_call(convoy_group *group, const struct outline *outline, uint64_t seed)
{
    if (outline->kind == BARRIER)
        return convoy_barrier(group, NULL);
    if (outline->kind == COMMIT)
        return convoy_commit(group, true, &(convoy_verdict){0});
    struct exercise exercise = plan_exercise(group, &(struct dice){seed}, *outline);
    convoy_status status = try_exercise(&exercise, group, true);
    EXPECT(status != CONVOY_OK || only_sends(outline->kind, exercise.rank == outline->root));
    abandon_exercise(&exercise);
    return status;
}

struct dispute {
    char words[2][32];
    int odd_rank;
};

static struct dispute draw_dispute(struct job *job, const struct side *sides)
{
    struct dispute dispute = {.odd_rank = draw_below(&job->common, job->size)};
    for (int i = 0; i < 2; i++) {
        const struct outline *outline = &sides[i].outline;
        if (sides[i].word)
            snprintf(dispute.words[i], sizeof *dispute.words, "%s", sides[i].word);
        else
            snprintf(dispute.words[i], sizeof *dispute.words, "%lld",
                     (long long)outline->count * (outline->kind < ALLGATHER ? 1 : job->size));
    }
    return dispute;
}

static void expect_both_sides(convoy_status status, const struct dispute *dispute)
{
    EXPECT_STATUS(status, CONVOY_ERR_MISMATCH);
    EXPECT_MENTION(dispute->words[0]);
    EXPECT_MENTION(dispute->words[1]);
    EXPECT_MENTION(name_of_rank(dispute->odd_rank));
}

enum next { NEXT_BARRIER, NEXT_BROADCAST, NEXT_REDUCE, NEXT_COMMIT };

/* Whatever comes next fails, on a rank that has not heard yet too, and even if it only sends again.
 */
static void expect_broken(struct job *job, convoy_group *group, const struct dispute *dispute,
                          enum next next)
{
    int32_t value = 0;
    convoy_tensor tensor = convoy_vector(&value, CONVOY_INT32, 1);
    if (next == NEXT_BARRIER)
        expect_both_sides(convoy_barrier(group, NULL), dispute);
    else if (next == NEXT_BROADCAST)
        expect_both_sides(convoy_broadcast(group, &tensor, 0, NULL), dispute);
    else if (next == NEXT_REDUCE)
        expect_both_sides(convoy_reduce(group, &tensor, &tensor, CONVOY_SUM, 0, NULL), dispute);
    expect_both_sides(
        convoy_commit(group, next == NEXT_COMMIT || one_in(&job->own, 2), &(convoy_verdict){0}),
        dispute);
}

/* Each side is the odd one in turn. */
static void disagree(struct job *job, const struct side (*table)[2], size_t count)
{
    for (size_t trial = 0; trial < 2 * count; trial++) {
        const struct side *sides = table[trial / 2];
        struct dispute dispute = draw_dispute(job, sides);
        size_t odd = trial % 2, usual = 1 - odd;
        describe_trial("trial %zu: rank %d has %s, the others %s", trial, dispute.odd_rank,
                       dispute.words[odd], dispute.words[usual]);
        const struct outline *mine = &sides[job->rank == dispute.odd_rank ? odd : usual].outline;
        convoy_group *group = copy_of_world(job);
        convoy_status status = make_call(group, mine, draw(&job->common));
        if (status != CONVOY_OK || mine->kind >= KINDS)
            expect_both_sides(status, &dispute);
        enum next next = (enum next)draw_below(&job->common, NEXT_COMMIT + 1);
        if (mine->kind != COMMIT)
            expect_broken(job, group, &dispute, next);
        free_together(group);
    }
}

static void allreduce(struct job *job)
{
    static const struct side table[][2] = {
        {{{ALLREDUCE, CONVOY_FLOAT32, .count = 2}, "float32"},
         {{ALLREDUCE, CONVOY_INT32, .count = 2}, "int32"}},
        {{{ALLREDUCE, CONVOY_FLOAT64, .count = 40000}, "float64"},
         {{ALLREDUCE, CONVOY_BFLOAT16, .count = 160000}, "bfloat16"}},
        {{{ALLREDUCE, CONVOY_INT8, .count = 900, .op = CONVOY_SUM}, "sum"},
         {{ALLREDUCE, CONVOY_INT8, .count = 900, .op = CONVOY_MAX}, "max"}},
        {{{ALLREDUCE, CONVOY_FLOAT32, .count = 300000, .op = CONVOY_SUM}, "sum"},
         {{ALLREDUCE, CONVOY_FLOAT32, .count = 300000, .op = CONVOY_AVG}, "avg"}},
        {{{ALLREDUCE, CONVOY_FLOAT32, .count = 300000}, NULL},
         {{ALLREDUCE, CONVOY_FLOAT32, .count = 300001}, NULL}},
        /* These counts choose different algorithms. */
        {{{ALLREDUCE, CONVOY_FLOAT32, .count = 17}, NULL},
         {{ALLREDUCE, CONVOY_FLOAT32, .count = 500000}, NULL}},
        {{{ALLREDUCE, CONVOY_FLOAT32, .count = 0}, " 0"},
         {{ALLREDUCE, CONVOY_FLOAT32, .count = 5000}, NULL}},
    };
    disagree(job, table, LENGTH(table));
}

static void broadcast(struct job *job)
{
    static const struct side table[][2] = {
        {{{BROADCAST, CONVOY_INT64, .count = 1}, "int64"},
         {{BROADCAST, CONVOY_FLOAT64, .count = 1}, "float64"}},
        {{{BROADCAST, CONVOY_UINT8, .count = 17, .root = 1}, NULL},
         {{BROADCAST, CONVOY_UINT8, .count = 900000, .root = 1}, NULL}},
        /* Two ranks may each take itself for the root, or none. */
        {{{BROADCAST, CONVOY_UINT8, .count = 8}, " 0"},
         {{BROADCAST, CONVOY_UINT8, .count = 8, .root = 1}, " 1"}},
        {{{BROADCAST, CONVOY_UINT8, .count = 900000}, " 0"},
         {{BROADCAST, CONVOY_UINT8, .count = 900000, .root = 1}, " 1"}},
    };
    disagree(job, table, LENGTH(table));
}

static void operation(struct job *job)
{
    static const struct side table[][2] = {
        {{{ALLREDUCE, CONVOY_INT32, .count = 4}, "allreduce"},
         {{BROADCAST, CONVOY_INT32, .count = 4, .root = 1}, "broadcast"}},
        {{{ALLREDUCE, CONVOY_INT32, .count = 200000}, "allreduce"}, {{.kind = BARRIER}, "barrier"}},
        {{{BROADCAST, CONVOY_INT32, .count = 0}, "broadcast"}, {{.kind = BARRIER}, "barrier"}},
        {{{ALLREDUCE, CONVOY_INT32, .count = 4}, "allreduce"}, {{.kind = COMMIT}, "commit"}},
        {{{REDUCE, CONVOY_INT32, .count = 4}, "reduce"}, {{.kind = COMMIT}, "commit"}},
        {{{REDUCE, CONVOY_INT32, .count = 4}, "reduce"},
         {{BROADCAST, CONVOY_INT32, .count = 4}, "broadcast"}},
        {{{GATHER, CONVOY_INT32, .count = 4}, "gather"},
         {{SCATTER, CONVOY_INT32, .count = 4}, "scatter"}},
        {{{ALLGATHER, CONVOY_INT32, .count = 30000}, "allgather"},
         {{ALLTOALL, CONVOY_INT32, .count = 30000}, "alltoall"}},
        {{{REDUCE_SCATTER, CONVOY_INT32, .count = 4}, "reduce_scatter"},
         {{SCATTER, CONVOY_INT32, .count = 4}, "scatter"}},
    };
    disagree(job, table, LENGTH(table));
}

/* Every kind from reduce on, in each thing that its ranks must agree on. */
static void parts(struct job *job)
{
    for (enum kind kind = REDUCE; kind < KINDS; kind++) {
        struct outline usual = {kind, CONVOY_INT32, one_in(&job->common, 2) ? 7 : 9000, CONVOY_SUM,
                                .root = 0};
        struct side table[5][2] = {
            {{usual, "int32"}, {usual, "float32"}},
            {{usual, NULL}, {usual, NULL}},
            {{usual, NULL}, {usual, NULL}},
        };
        table[0][1].outline.dtype = CONVOY_FLOAT32;
        table[1][1].outline.count++;
        table[2][1].outline.count = usual.count < 100 ? 20000 : 11; /* another algorithm */
        size_t count = 3;
        if (kind == REDUCE || kind == REDUCE_SCATTER) {
            table[count][0] = (struct side){usual, "sum"};
            table[count][1] = (struct side){usual, "min"};
            table[count++][1].outline.op = CONVOY_MIN;
        }
        if (kind == REDUCE || kind == GATHER || kind == SCATTER) {
            table[count][0] = (struct side){usual, "root 0"};
            table[count][1] = (struct side){usual, "root 1"};
            table[count++][1].outline.root = 1;
        }
        disagree(job, (const struct side(*)[2])table, count);
    }
}

/* One rank moves an element from the first part to the second, so that the totals still agree. In
 * an alltoall it expects that of the first two other ranks. */
static convoy_status cut_differently(convoy_group *group, enum kind kind, int64_t usual,
                                     int odd_rank)
{
    int rank = convoy_rank(group), size = convoy_size(group);
    int64_t counts[MANY], sent[MANY];
    for (int i = 0; i < size; i++)
        counts[i] = sent[i] = usual;
    if (rank == odd_rank) {
        counts[(rank + 1) % size]--;
        counts[(rank + 2) % size]++;
    }
    struct sample part = sample_vector(CONVOY_INT32, kind == ALLTOALL ? usual * size : usual);
    struct sample whole = sample_vector(CONVOY_INT32, usual * size);
    convoy_status status;
    if (kind == ALLGATHER)
        status = convoy_allgather(group, &part.tensor, &whole.tensor, counts, NULL);
    else if (kind == REDUCE_SCATTER)
        status =
            convoy_reduce_scatter(group, &whole.tensor, &part.tensor, counts, CONVOY_SUM, NULL);
    else if (kind == GATHER)
        status = convoy_gather(group, &part.tensor, &whole.tensor, counts, 0, NULL);
    else if (kind == SCATTER)
        status = convoy_scatter(group, &whole.tensor, &part.tensor, counts, 0, NULL);
    else
        status = convoy_alltoall(group, &part.tensor, sent, &whole.tensor, counts, NULL);
    sample_free(&part);
    sample_free(&whole);
    return status;
}

static void counts(struct job *job)
{
    for (int trial = 0; trial < 2 * (KINDS - ALLGATHER); trial++) {
        enum kind kind = (enum kind)(ALLGATHER + trial / 2);
        struct dispute dispute = {.odd_rank = draw_below(&job->common, job->size)};
        snprintf(dispute.words[0], sizeof *dispute.words, "%s", kind_name(kind));
        describe_trial("trial %d: rank %d has other counts in %s", trial, dispute.odd_rank,
                       kind_name(kind));
        convoy_group *group = copy_of_world(job);
        convoy_status status =
            cut_differently(group, kind, trial % 2 ? 20000 : 1, dispute.odd_rank);
        if (status != CONVOY_OK || !only_sends(kind, job->rank == 0))
            expect_both_sides(status, &dispute);
        expect_broken(job, group, &dispute, (enum next)draw_below(&job->common, NEXT_COMMIT + 1));
        free_together(group);
    }
}

/* Lists that hold as many bytes: cut elsewhere, with another dtype, and one tensor shorter. */
static void lists(struct job *job)
{
    int32_t values[6] = {0};
    const convoy_tensor usual[] = {convoy_vector(values, CONVOY_INT32, 2),
                                   convoy_vector(values + 2, CONVOY_INT32, 4)};
    const convoy_tensor others[][2] = {
        {convoy_vector(values, CONVOY_INT32, 4), convoy_vector(values + 4, CONVOY_INT32, 2)},
        {usual[0], convoy_vector(values + 2, CONVOY_FLOAT32, 4)},
        {convoy_vector(values, CONVOY_INT32, 6)},
    };
    for (size_t trial = 0; trial < LENGTH(others); trial++) {
        struct dispute dispute = {{"allreduce_list"}, draw_below(&job->common, job->size)};
        describe_trial("trial %zu: rank %d has another list", trial, dispute.odd_rank);
        const convoy_tensor *list = job->rank == dispute.odd_rank ? others[trial] : usual;
        convoy_group *group = copy_of_world(job);
        expect_both_sides(
            convoy_allreduce_list(group, list, list, list[1].dtype ? 2 : 1, CONVOY_SUM, NULL),
            &dispute);
        expect_broken(job, group, &dispute, NEXT_COMMIT);
        free_together(group);
    }
}

/* It makes calls meanwhile: on the mpi path below MPI_THREAD_MULTIPLE, a leave waits for them. */
static void leave_after_the_others(convoy_member *member)
{
    MPI_Request request;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    for (int done = 0; !done; MPI_Test(&request, &done, MPI_STATUS_IGNORE)) {
        convoy_message *message;
        EXPECT_STATUS(convoy_probe(member, CONVOY_ANY_PEER, 0, 1, &message), CONVOY_ERR_TIMEOUT);
    }
    convoy_leave(member);
}

/* A rank that got through the call has only its leave left to learn from. With two roots, and two
 * ranks, both may get through. */
static void leave(struct job *parent)
{
    static const struct side table[][2] = {
        {{{BROADCAST, CONVOY_INT32, .count = 4}, "root 0"},
         {{BROADCAST, CONVOY_INT32, 4, .root = 1}, "root 1"}},
        {{{GATHER, CONVOY_INT32, .count = 4}, "int32"},
         {{GATHER, CONVOY_FLOAT32, .count = 4}, "float32"}},
    };
    for (size_t trial = 0; trial < LENGTH(table); trial++) {
        struct job job = job_found(parent, NULL, NULL);
        struct dispute dispute = draw_dispute(&job, table[trial]);
        dispute.odd_rank = 1;
        describe_trial("trial %zu", trial);
        convoy_status status = make_call(job.world, &table[trial][job.rank == 1].outline, job.seed);
        bool through = status == CONVOY_OK;
        expect_both_sides(through ? convoy_leave(job.member) : status, &dispute);
        if (through)
            side_barrier();
        else
            leave_after_the_others(job.member);
    }
}

/* Each leaves as soon as it can, while links to it are still opening. That must crash nobody, and
 * word of a leave must not overtake that of the mismatch. */
static void hasty_leave(struct job *parent)
{
    for (int trial = 0; trial < 24; trial++) {
        struct job job = job_found(parent, NULL, NULL);
        struct outline outline = {trial % 2 ? GATHER : BROADCAST, CONVOY_INT32, .count = 4,
                                  .root = job.rank == 1};
        describe_trial("trial %d", trial);
        convoy_status status = make_call(job.world, &outline, job.seed);
        convoy_status at_leave = convoy_leave(job.member);
        EXPECT_STATUS(status == CONVOY_OK ? at_leave : status, CONVOY_ERR_MISMATCH);
        side_barrier();
    }
}

/* Each rank takes itself for the root, so none reads a frame. Nor does a vote of no. */
static void senders(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    struct outline outline = {BROADCAST, CONVOY_INT32, .count = 4, .root = job->rank};
    EXPECT_OK(make_call(group, &outline, job->seed));
    side_barrier();
    EXPECT_STATUS(convoy_commit(group, false, &(convoy_verdict){0}), CONVOY_ERR_MISMATCH);
    EXPECT_MENTION("broadcast(4 int32, root ");
    expect_first_members(group, (convoy_id)job->rank, job->size);
    expect_commit(group, false, false);
    free_together(group);
}

/* Rank 0 is through, and stays away or votes no. Rank 1 has more to send than it will ever take. */
static void unread(struct job *job)
{
    struct dispute dispute = {{"root 0", "root 1"}, 1};
    for (int votes = 0; votes < 2; votes++) {
        describe_trial("rank 0 %s", votes ? "votes no" : "stays away");
        convoy_group *group = copy_of_world(job);
        struct outline outline = {BROADCAST, CONVOY_UINT8, .count = job->rank == 0 ? 4 : LARGE,
                                  .root = job->rank};
        if (job->rank == 0)
            EXPECT_OK(make_call(group, &outline, job->seed));
        side_barrier();
        if (job->rank == 1)
            expect_both_sides(make_call(group, &outline, job->seed), &dispute);
        if (!votes)
            side_barrier();
        expect_both_sides(convoy_commit(group, false, &(convoy_verdict){0}), &dispute);
        free_together(group);
    }
}

/* The same two collectives, which one rank issues in the other order. */
static void order(struct job *job)
{
    int odd_rank = draw_below(&job->common, job->size);
    convoy_group *group = copy_of_world(job);
    int32_t values[2] = {0};
    convoy_request *requests[2];
    convoy_status statuses[2];
    for (int i = 0; i < 2; i++) {
        convoy_tensor tensor = convoy_vector(&values[i], CONVOY_INT32, 1);
        convoy_op op = (job->rank == odd_rank) == (i == 0) ? CONVOY_MIN : CONVOY_MAX;
        statuses[i] = convoy_allreduce(group, &tensor, &tensor, op, &requests[i]);
    }
    for (int i = 0; i < 2; i++)
        EXPECT_STATUS(requests[i] ? convoy_wait(requests[i]) : statuses[i], CONVOY_ERR_MISMATCH);
    free_together(group);
}

static void absent(struct job *parent)
{
    struct job job = job_found(parent, "timeout", "1500ms");
    int absent_rank = draw_below(&job.common, job.size);
    struct outline outline = {ALLREDUCE, CONVOY_FLOAT32,
                              .count = one_in(&job.common, 2) ? 2 : 200000};
    describe_trial("rank %d stays away", absent_rank);
    for (int attempt = 0; attempt < 2 && job.rank != absent_rank; attempt++) {
        EXPECT_STATUS(make_call(job.world, &outline, job.seed), CONVOY_ERR_TIMEOUT);
        expect_blame(absent_rank);
    }
    side_barrier();
    expect_commit(job.world, true, false);
    expect_first_members(job.world, (convoy_id)job.rank, job.size);
    job_leave(&job);
}

const struct test_case mismatch_cases[] = {
    {"mismatch.allreduce", allreduce, 2, MANY},
    {"mismatch.broadcast", broadcast, 2, MANY},
    {"mismatch.operation", operation, 2, MANY},
    {"mismatch.parts", parts, 2, MANY},
    {"mismatch.counts", counts, 3, MANY},
    {"mismatch.lists", lists, 2, MANY},
    {"mismatch.leave", leave, 2, 4},
    {"mismatch.hasty_leave", hasty_leave, 7, 7},
    {"mismatch.senders", senders, 2, 8},
    {"mismatch.unread", unread, 2, 2},
    {"mismatch.order", order, 2, MANY},
    {"mismatch.absent", absent, 7, 7},
    {0},
};
