/* Cases for forming groups, sending by rank, and handing a group to MPI. */
#include "exercise.h"

#include <convoy_mpi.h>

static void world(struct job *job)
{
    EXPECT_EQUAL(convoy_self(job->member), job->rank);
    EXPECT(convoy_world(job->member) == job->world);
    expect_first_members(job->world, (convoy_id)job->rank, job->size);

    size_t size = (size_t)job->size, count = 0;
    convoy_id *ids = allocate(size * sizeof *ids);
    ids[size - 1] = CONVOY_ANY_PEER;
    EXPECT_OK(convoy_members(job->member, ids, size - 1, &count));
    EXPECT(count == size && ids[size - 1] == CONVOY_ANY_PEER);
    EXPECT_OK(convoy_members(job->member, ids, size, &count));
    for (int rank = 0; rank < job->size; rank++) {
        char name[CONVOY_MAX_NAME];
        EXPECT_EQUAL(ids[rank], rank);
        EXPECT_OK(convoy_name_of(job->member, ids[rank], name));
        EXPECT_TEXT(name, name_of_rank(rank));
    }
    free(ids);
}

/* Splits `parent` by random colors and keys. Checks the new group, if this rank gets one. */
static convoy_group *split_at_random(const struct job *job, convoy_group *parent, uint64_t seed)
{
    static const int colors[] = {0, 0, 0, 3, 3, INT_MAX, CONVOY_NO_COLOR};
    static const int keys[] = {INT_MIN, -1, 0, 7, INT_MAX}; /* ascending */
    int size = convoy_size(parent), mine = convoy_rank(parent), count = 0;
    struct choice {
        int color, key;
    } *choices = allocate((size_t)size * sizeof *choices);
    struct dice dice = {seed};
    for (int rank = 0; rank < size; rank++) {
        choices[rank].color = colors[draw_below(&dice, LENGTH(colors))];
        choices[rank].key = keys[draw_below(&dice, LENGTH(keys))];
    }

    convoy_id *ids = allocate((size_t)size * sizeof *ids);
    for (size_t i = 0; i < LENGTH(keys); i++)
        for (int rank = 0; rank < size; rank++)
            if (choices[rank].key == keys[i] && choices[rank].color == choices[mine].color)
                ids[count++] = convoy_id_of(parent, rank);

    convoy_group *group = parent;
    EXPECT_OK(convoy_group_split(parent, NULL, choices[mine].color, choices[mine].key, &group));
    EXPECT_EQUAL(group == NULL, choices[mine].color == CONVOY_NO_COLOR);
    if (group) {
        expect_members(group, (convoy_id)job->rank, ids, count);
        run_exercise(plan_any(group, &dice, 18), group);
    }
    free(ids);
    free(choices);
    return group;
}

static void split(struct job *job)
{
    for (int trial = 0; trial < 8; trial++) {
        uint64_t seed = draw(&job->common);
        convoy_group *child = split_at_random(job, job->world, seed);
        convoy_group *grandchild = child ? split_at_random(job, child, ~seed) : NULL;
        /* A group outlives its parent. */
        side_barrier();
        if (child)
            convoy_group_free(child);
        if (grandchild)
            expect_commit(grandchild, true, true);
        side_barrier();
        if (grandchild)
            convoy_group_free(grandchild);
    }
}

static void split_names_differ(struct job *job)
{
    convoy_group *parent = copy_of_world(job), *group;
    EXPECT_STATUS(convoy_group_split(parent, job->rank ? "one" : "other", 0, 0, &group),
                  CONVOY_ERR_MISMATCH);
    EXPECT_MENTION("name");
    free_together(parent);
}

/* Members that are not listed call nothing. A name can be used again once its group is freed. */
static void create(struct job *job)
{
    convoy_id *ids = allocate((size_t)job->size * sizeof *ids);
    for (int trial = 0; trial < 10; trial++) {
        for (int i = 0; i < job->size; i++) {
            int other = draw_below(&job->common, i + 1);
            ids[i] = ids[other];
            ids[other] = (convoy_id)i;
        }
        int count = 1 + draw_below(&job->common, job->size);
        struct dice dice = {draw(&job->common)};
        describe_trial("trial %d: %d members", trial, count);
        convoy_group *group = NULL;
        for (int i = 0; i < count; i++)
            if (ids[i] == (convoy_id)job->rank)
                EXPECT_OK(convoy_group_create(job->member, "chosen", ids, (size_t)count, &group));
        if (group) {
            expect_members(group, (convoy_id)job->rank, ids, count);
            run_exercise(plan_any(group, &dice, 18), group);
        }
        side_barrier();
        if (group)
            convoy_group_free(group);
    }
    free(ids);
}

/* Each member frees its group as soon as it is through, while others may still be in the barrier.
 */
static void short_lived(struct job *job)
{
    for (int trial = 0; trial < 200 / job->size; trial++) {
        describe_trial("trial %d", trial);
        convoy_group *group = copy_of_world(job);
        expect_first_members(group, (convoy_id)job->rank, job->size);
        EXPECT_OK(convoy_barrier(group, NULL));
        convoy_group_free(group);
    }
}

static void expect_transfers_fail(convoy_group *group, int quitter)
{
    struct sample large = sample_bytes(LARGE, 1);
    EXPECT_STATUS(convoy_group_recv(group, quitter, 0, &large.tensor, NULL, NULL),
                  CONVOY_ERR_PEER_LOST);
    expect_blame(quitter);
    EXPECT_STATUS(convoy_group_send(group, quitter, 0, &large.tensor, NULL), CONVOY_ERR_PEER_LOST);
    expect_blame(quitter);
    sample_free(&large);
}

static void free_early(struct job *job)
{
    convoy_group *group = copy_of_world(job);
    int quitter = job->size - 1;
    convoy_tensor nothing = convoy_vector(NULL, CONVOY_UINT8, 0);
    side_barrier();
    if (job->rank == quitter) {
        convoy_request *recv, *barrier;
        EXPECT_OK(convoy_group_recv(group, 0, 0, &nothing, NULL, &recv));
        EXPECT_OK(convoy_barrier(group, &barrier));
        convoy_group_free(group);
        EXPECT_STATUS(convoy_wait(recv), CONVOY_ERR_CANCELLED);
        EXPECT_STATUS(convoy_wait(barrier), CONVOY_ERR_CANCELLED);
        side_barrier();
    } else {
        side_barrier();
        /* Its part in the first barrier may have gone out. */
        convoy_status status = convoy_barrier(group, NULL);
        EXPECT_STATUS(status == CONVOY_OK ? convoy_barrier(group, NULL) : status,
                      CONVOY_ERR_PEER_LOST);
        expect_blame(quitter);
        if (job->size == 2)
            expect_transfers_fail(group, quitter);

        convoy_verdict verdict;
        EXPECT_OK(convoy_commit(group, true, &verdict));
        EXPECT(!verdict.committed && verdict.removed == 1);
        expect_first_members(group, (convoy_id)job->rank, job->size - 1);
    }
    expect_first_members(job->world, (convoy_id)job->rank, job->size);
    if (job->rank != quitter)
        convoy_group_free(group);
}

/* One tag in three spaces: the member's, the world's, and that of a group with reversed ranks. */
static void tag_spaces(struct job *job)
{
    convoy_group *reversed;
    EXPECT_OK(convoy_group_split(job->world, NULL, 0, -job->rank, &reversed));
    convoy_group *groups[] = {job->world, reversed};
    int to[] = {(int)job->next, job->size - 1 - (int)job->next};
    int from[] = {(int)job->previous, job->size - 1 - (int)job->previous};

    for (size_t size = 8; size <= MIB; size *= 64) {
        describe_trial("%zu bytes", size);
        struct transfer sends[] = {{.sample = sample_bytes(size, 0)},
                                   {.sample = sample_bytes(size, 1)}};
        for (size_t i = 0; i < LENGTH(groups); i++)
            EXPECT_OK(
                convoy_group_send(groups[i], to[i], 6, &sends[i].sample.tensor, &sends[i].request));
        struct transfer direct = start_send(job, job->next, 6, size, 2);
        recv_bytes(job, CONVOY_ANY_PEER, CONVOY_ANY_TAG, size, 2);
        expect_no_message(job, 0);

        for (size_t i = LENGTH(groups); i-- > 0;) {
            struct sample target = sample_vector(CONVOY_UINT8, (int64_t)size);
            convoy_envelope envelope = {0};
            int source = one_in(&job->own, 2) ? from[i] : CONVOY_ANY_RANK;
            convoy_tag tag = one_in(&job->own, 2) ? 6 : CONVOY_ANY_TAG;
            EXPECT_OK(convoy_group_recv(groups[i], source, tag, &target.tensor, &envelope, NULL));
            EXPECT(envelope.peer == job->previous && envelope.tag == 6);
            EXPECT_EQUAL(envelope.rank, from[i]);
            sample_finish(&target, i);
        }
        finish_transfer(&sends[0], 0);
        finish_transfer(&sends[1], 1);
        finish_transfer(&direct, 2);
        side_barrier();
    }
    free_together(reversed);
}

/* A wildcard receive on a group takes nothing that belongs to its collectives, and a commit that
 * changes nothing leaves it and unreceived messages alone. */
static void beside_collectives(struct job *job)
{
    int64_t received[2] = {0}, sent = 77;
    convoy_tensor source = convoy_vector(&sent, CONVOY_INT64, 1);
    convoy_tensor first = convoy_vector(&received[0], CONVOY_INT64, 1);
    convoy_tensor second = convoy_vector(&received[1], CONVOY_INT64, 1);
    convoy_request *recv, *send;
    EXPECT_OK(convoy_group_recv(job->world, CONVOY_ANY_RANK, CONVOY_ANY_TAG, &first, NULL, &recv));
    expect_first_members(job->world, (convoy_id)job->rank, job->size);
    expect_commit(job->world, true, true);
    EXPECT(!ends_within(recv, 0));
    side_barrier();

    EXPECT_OK(convoy_group_send(job->world, (int)job->next, 0, &source, NULL));
    EXPECT_OK(convoy_group_send(job->world, (int)job->next, 0, &source, &send));
    EXPECT_OK(convoy_wait(recv));
    expect_commit(job->world, false, false);
    EXPECT_OK(convoy_group_recv(job->world, (int)job->previous, 0, &second, NULL, NULL));
    EXPECT_OK(convoy_wait(send));
    EXPECT(received[0] == sent && received[1] == sent);
}

static void expect_communicator(convoy_group *group, int self)
{
    MPI_Comm comm;
    int rank, size;
    EXPECT_OK(convoy_group_to_mpi(group, &comm));
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    EXPECT(rank == convoy_rank(group) && size == convoy_size(group));
    int *ids = allocate((size_t)size * sizeof *ids);
    MPI_Allgather(&self, 1, MPI_INT, ids, 1, MPI_INT, comm);
    for (rank = 0; rank < size; rank++)
        EXPECT_EQUAL(ids[rank], convoy_id_of(group, rank));
    free(ids);
    EXPECT_EQUAL(MPI_Comm_free(&comm), MPI_SUCCESS);
}

static void to_mpi(struct job *job)
{
    expect_communicator(job->world, job->rank);

    describe_trial("two groups at once, with reversed ranks");
    convoy_group *half;
    EXPECT_OK(convoy_group_split(job->world, NULL, job->rank % 2, -job->rank, &half));
    expect_communicator(half, job->rank);

    describe_trial("after a retirement");
    convoy_verdict verdict;
    if (convoy_rank(half) == 0 && convoy_size(half) > 1)
        convoy_retire(half);
    EXPECT_OK(convoy_commit(half, true, &verdict));
    if (!verdict.retired)
        expect_communicator(half, job->rank);
    free_together(half);
}

/* More than a poll looks at, and than a link holds frames of. Odd ranks start them backwards. */
static void many_busy(struct job *job)
{
    enum { GROUPS = 600 };
    static struct {
        convoy_group *group;
        convoy_request *request;
        int64_t sum;
    } all[GROUPS];
    for (int i = 0; i < GROUPS; i++)
        EXPECT_OK(convoy_group_split(job->world, NULL, 0, 0, &all[i].group));
    for (int turn = 0; turn < GROUPS; turn++) {
        int i = job->rank % 2 ? GROUPS - 1 - turn : turn;
        all[i].sum = i;
        convoy_tensor tensor = convoy_vector(&all[i].sum, CONVOY_INT64, 1);
        EXPECT_OK(convoy_allreduce(all[i].group, &tensor, &tensor, CONVOY_SUM, &all[i].request));
    }
    for (int i = 0; i < GROUPS; i++) {
        EXPECT_OK(convoy_wait(all[i].request));
        EXPECT_EQUAL(all[i].sum, i * job->size);
    }
    EXPECT_OK(convoy_barrier(job->world, NULL));
    for (int i = 0; i < GROUPS; i++)
        convoy_group_free(all[i].group);
}

/* Its calls differ from earlier ones in little, and are more than it keeps the steps of. */
static void repeats_calls(struct job *job)
{
    for (int call = 0; call < 400; call++) {
        int count = 1 + draw_below(&job->common, 2);
        int root = draw_below(&job->common, job->size);
        bool sums = draw_below(&job->common, 2), to_all = draw_below(&job->common, 2);
        int32_t in[2] = {call + job->rank, job->rank}, apart[2] = {-1, -1};
        int32_t *out = draw_below(&job->own, 2) ? in : apart, last = job->size - 1;
        convoy_tensor input = convoy_vector(in, CONVOY_INT32, count);
        convoy_tensor output = convoy_vector(out, CONVOY_INT32, count);
        convoy_op op = sums ? CONVOY_SUM : CONVOY_MAX;
        EXPECT_OK(to_all ? convoy_allreduce(job->world, &input, &output, op, NULL)
                         : convoy_reduce(job->world, &input, &output, op, root, NULL));
        if (!to_all && job->rank != root)
            continue;
        int32_t of_ranks = sums ? last * job->size / 2 : last;
        EXPECT_EQUAL(out[0], of_ranks + call * (sums ? job->size : 1));
        EXPECT_EQUAL(out[1], count == 2 ? of_ranks : out == in ? job->rank : -1);
    }
}

/* A call that has just succeeded is made again, with one thing about it wrong. */
static void checks_repeated_calls(struct job *job)
{
    for (int fault = 0; fault < 18; fault++) {
        int32_t words[6] = {1, 2};
        convoy_tensor tensors[] = {convoy_vector(words, CONVOY_INT32, 2),
                                   convoy_vector(words + 2, CONVOY_INT32, 2)};
        convoy_tensor *spoilt = &tensors[fault % 2];
        int kind = fault / 2;
        describe_trial("fault %d", fault);
        for (int call = 0; call < 2; call++)
            EXPECT_OK(convoy_allreduce(job->world, tensors, tensors + 1, CONVOY_SUM, NULL));
        spoilt->reserved[1] = kind == 0;
        spoilt->ndim = kind == 1 ? -1 : 1;
        spoilt->memory = kind == 2 ? (convoy_memory)77 : spoilt->memory;
        spoilt->data = kind == 3 ? NULL : kind == 4 ? words + 1 : spoilt->data;
        spoilt->dtype = kind == 5 ? CONVOY_UINT32 : CONVOY_INT32;
        spoilt->shape[0] = kind == 6 ? 1 : 2;
        tensors[1].strides[0] = kind == 7 ? 0 : 1;
        convoy_op op = kind == 8 ? (convoy_op)(CONVOY_SUM + (1 << 16)) : CONVOY_SUM;
        EXPECT_STATUS(convoy_allreduce(job->world, tensors, tensors + 1, op, NULL),
                      CONVOY_ERR_ARGUMENT);
    }
    EXPECT_OK(convoy_barrier(job->world, NULL));
}

/* Each call finds its tensors elsewhere than the last, and at times its part within its whole. */
static void repeats_moving_parts(struct job *job)
{
    enum { PLACES = 4 };
    size_t stride = (size_t)job->size + 1;
    int32_t *memory = allocate(PLACES * stride * sizeof *memory);
    for (int call = 0; call < 300; call++) {
        int kind = call / 20 % 3, root = draw_below(&job->common, 2) % job->size;
        int32_t *whole = memory + (size_t)draw_below(&job->own, PLACES) * stride;
        int32_t *part = whole + (draw_below(&job->own, 2) ? job->rank : job->size);
        convoy_tensor all = convoy_vector(whole, CONVOY_INT32, job->size);
        convoy_tensor own = convoy_vector(part, CONVOY_INT32, 1);
        for (int rank = 0; rank < job->size; rank++)
            whole[rank] = kind == 2 && job->rank == root ? call + rank : -1;
        if (kind < 2)
            *part = call + job->rank;
        EXPECT_OK(kind == 0   ? convoy_allgather(job->world, &own, &all, NULL, NULL)
                  : kind == 1 ? convoy_gather(job->world, &own, &all, NULL, root, NULL)
                              : convoy_scatter(job->world, &all, &own, NULL, root, NULL));
        EXPECT_EQUAL(*part, call + job->rank);
        for (int rank = 0; rank < job->size && (kind == 0 || job->rank == root); rank++)
            EXPECT_EQUAL(whole[rank], call + rank);
    }
    free(memory);
}

/* Both calls have succeeded before, when all ranks made them. */
static void repeated_calls_differ(struct job *job)
{
    int32_t words[2] = {0};
    convoy_tensor one = convoy_vector(words, CONVOY_INT32, 1),
                  two = convoy_vector(words, CONVOY_INT32, 2);
    const convoy_tensor *own = job->rank == 0 ? &one : &two;
    convoy_group *group;
    EXPECT_OK(convoy_group_split(job->world, NULL, 0, 0, &group));
    EXPECT_OK(convoy_allreduce(group, &one, &one, CONVOY_SUM, NULL));
    EXPECT_OK(convoy_allreduce(group, &two, &two, CONVOY_SUM, NULL));
    EXPECT_STATUS(convoy_allreduce(group, own, own, CONVOY_SUM, NULL), CONVOY_ERR_MISMATCH);
    EXPECT_STATUS(convoy_allreduce(group, &two, &two, CONVOY_SUM, NULL), CONVOY_ERR_MISMATCH);
    EXPECT_OK(convoy_barrier(job->world, NULL));
    convoy_group_free(group);
}

const struct test_case group_cases[] = {
    {"group.world", world, 1, MANY},
    {"group.split", split, 1, MANY},
    {"group.split_names_differ", split_names_differ, 2, 4},
    {"group.create", create, 1, MANY},
    {"group.short_lived", short_lived, 1, MANY},
    {"group.free_early", free_early, 2, MANY},
    {"group.tag_spaces", tag_spaces, 1, MANY},
    {"group.beside_collectives", beside_collectives, 1, MANY},
    {"group.many_busy", many_busy, 1, 3},
    {"group.repeats_calls", repeats_calls, 1, MANY},
    {"group.checks_repeated_calls", checks_repeated_calls, 1, 3},
    {"group.repeats_moving_parts", repeats_moving_parts, 1, MANY},
    {"group.repeated_calls_differ", repeated_calls_differ, 2, 4},
    {"group.to_mpi", to_mpi, 1, 4},
    {0},
};
