/* Cases for bad arguments, which must be refused by name and leave no trace, and for the functions
 * that only describe. */
#include "suite.h"

#include <stdio.h>

static int32_t memory[64];

/* Each call that takes a tensor refuses `bad`, unless it only reads it and `readable`. */
static void expect_tensor_refused(struct job *job, const convoy_tensor *bad, bool readable)
{
    int32_t other[32];
    convoy_tensor good = convoy_vector(other, CONVOY_INT32, 16);
    convoy_request *request = (convoy_request *)job;
    EXPECT_REFUSED(convoy_recv(job->member, job->previous, 0, bad, NULL, &request), "tensor");
    EXPECT(!request);
    EXPECT_REFUSED(convoy_group_recv(job->world, 0, 0, bad, NULL, NULL), "tensor");
    EXPECT_REFUSED(convoy_allreduce(job->world, &good, bad, CONVOY_SUM, NULL), "out");
    EXPECT_REFUSED(convoy_broadcast(job->world, bad, (int)job->next, NULL), "tensor");
    EXPECT_REFUSED(convoy_sync_state(job->world, bad, 1), "state");
    convoy_tensor half = convoy_vector(other, CONVOY_INT32, 8),
                  twice = convoy_vector(other, CONVOY_INT32, 32);
    EXPECT_REFUSED(convoy_allreduce_list(job->world, &good, bad, 1, CONVOY_SUM, NULL), "out");
    EXPECT_REFUSED(convoy_reduce(job->world, &good, bad, CONVOY_SUM, job->rank, NULL), "out");
    EXPECT_REFUSED(convoy_allgather(job->world, &half, bad, NULL, NULL), "whole");
    EXPECT_REFUSED(convoy_gather(job->world, &half, bad, NULL, job->rank, NULL), "whole");
    EXPECT_REFUSED(convoy_reduce_scatter(job->world, &twice, bad, NULL, CONVOY_SUM, NULL), "part");
    EXPECT_REFUSED(convoy_scatter(job->world, &twice, bad, NULL, 0, NULL), "part");
    EXPECT_REFUSED(convoy_alltoall(job->world, &good, NULL, bad, NULL, NULL), "out");
    if (readable)
        return;
    request = (convoy_request *)job;
    EXPECT_REFUSED(convoy_send(job->member, job->next, 0, bad, &request), "tensor");
    EXPECT(!request);
    EXPECT_REFUSED(convoy_group_send(job->world, 0, 0, bad, NULL), "tensor");
    EXPECT_REFUSED(convoy_send_message(job->member, job->next, 0, bad, 1, NULL, 0, NULL),
                   "tensors");
    request = (convoy_request *)job;
    EXPECT_REFUSED(convoy_allreduce(job->world, bad, &good, CONVOY_SUM, &request), "in");
    EXPECT(!request);
    EXPECT_REFUSED(convoy_allreduce_list(job->world, bad, &good, 1, CONVOY_SUM, NULL), "`in");
    EXPECT_REFUSED(convoy_reduce(job->world, bad, &good, CONVOY_SUM, 0, NULL), "`in`");
    EXPECT_REFUSED(convoy_allgather(job->world, bad, &twice, NULL, NULL), "part");
    EXPECT_REFUSED(convoy_gather(job->world, bad, &twice, NULL, 0, NULL), "part");
    EXPECT_REFUSED(convoy_reduce_scatter(job->world, bad, &half, NULL, CONVOY_SUM, NULL), "whole");
    EXPECT_REFUSED(convoy_scatter(job->world, bad, &half, NULL, job->rank, NULL), "whole");
    EXPECT_REFUSED(convoy_alltoall(job->world, bad, NULL, &good, NULL, NULL), "`in`");
}

static void malformed_tensors(struct job *job)
{
    const convoy_tensor table[] = {
        {0},
        convoy_vector(NULL, CONVOY_INT32, 16),
        convoy_vector(memory, CONVOY_INT32, -1),
        convoy_vector(memory, CONVOY_INT32, INT64_MAX),
        convoy_vector(memory, (convoy_dtype)22, 16),
        convoy_vector(memory, (convoy_dtype)-1, 16),
        convoy_array(memory, CONVOY_INT32, -1, (int64_t[]){16}),
        convoy_array(memory, CONVOY_INT32, CONVOY_MAX_DIMS + 1, (int64_t[CONVOY_MAX_DIMS + 1]){1}),
        convoy_array(memory, CONVOY_INT32, 2, NULL),
        convoy_array(memory, CONVOY_INT32, 2, (int64_t[]){-4, -4}),
        convoy_array(memory, CONVOY_INT32, 2, (int64_t[]){INT64_C(1) << 32, INT64_C(1) << 32}),
        {memory, CONVOY_INT32, .ndim = 1, .shape = {16}, .strides = {INT64_MIN}},
        {memory, CONVOY_INT32, (convoy_memory)3, .ndim = 1, .shape = {16}, .strides = {1}},
        {memory, CONVOY_INT32, .ndim = 1, .shape = {16}, .strides = {1}, .reserved = {[1] = 1}},
    };
    expect_tensor_refused(job, NULL, false);
    for (size_t i = 0; i < LENGTH(table); i++) {
        describe_trial("tensor %zu", i);
        expect_tensor_refused(job, &table[i], false);
    }
    expect_commit(job->world, true, true);
}

static void overlaps(struct job *job)
{
    static const int64_t strides[][2] = {{0, 1}, {4, 0}, {1, 1}, {3, 1}, {-2, 1}, {2, 3}};
    for (size_t i = 0; i < LENGTH(strides); i++) {
        describe_trial("strides %d and %d", (int)strides[i][0], (int)strides[i][1]);
        convoy_tensor folded = {memory + 16, CONVOY_INT32, .ndim = 2, .shape = {4, 4},
                                .strides = {strides[i][0], strides[i][1]}};
        expect_tensor_refused(job, &folded, true);
    }

    convoy_tensor in = convoy_array(memory, CONVOY_INT32, 2, (int64_t[]){4, 4});
    const convoy_tensor outs[] = {
        convoy_vector(memory + 15, CONVOY_INT32, 16),
        {memory, CONVOY_INT32, .ndim = 2, .shape = {4, 4}, .strides = {1, 4}},
        {memory + 15, CONVOY_INT32, .ndim = 1, .shape = {16}, .strides = {-1}},
        convoy_vector(memory + 16, CONVOY_INT32, 15),
        convoy_vector(memory + 16, CONVOY_UINT32, 16),
    };
    for (size_t i = 0; i < LENGTH(outs); i++) {
        describe_trial("output %zu", i);
        EXPECT_REFUSED(convoy_allreduce(job->world, &in, &outs[i], CONVOY_SUM, NULL), "out");
    }
    expect_commit(job->world, true, true);
}

static void cuda_memory(struct job *job)
{
    convoy_tensor tensor = convoy_vector(memory, CONVOY_INT32, 16);
    tensor.memory = CONVOY_MEMORY_CUDA;
    bool has_driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    convoy_status refusal = has_driver ? CONVOY_ERR_ARGUMENT : CONVOY_ERR_UNSUPPORTED;
    EXPECT_STATUS(convoy_send(job->member, job->next, 0, &tensor, NULL), refusal);
    EXPECT_STATUS(convoy_broadcast(job->world, &tensor, 0, NULL), refusal);
    EXPECT_MENTION("CUDA");
}

static void transfers(struct job *job)
{
    convoy_member *member = job->member;
    convoy_tensor good = convoy_vector(memory, CONVOY_INT32, 16);
    convoy_id stranger = 999;
    convoy_message *message;
    EXPECT_REFUSED(convoy_send(NULL, 0, 0, &good, NULL), "member");
    EXPECT_REFUSED(convoy_send(member, CONVOY_ANY_PEER, 0, &good, NULL), "to");
    EXPECT_REFUSED(convoy_send(member, stranger, 0, &good, NULL), "999");
    EXPECT_REFUSED(convoy_send(member, 0, CONVOY_ANY_TAG, &good, NULL), "tag");
    EXPECT_REFUSED(convoy_recv(NULL, 0, 0, &good, NULL, NULL), "member");
    EXPECT_REFUSED(convoy_recv(member, stranger, 0, &good, NULL, NULL), "from");
    EXPECT_REFUSED(convoy_send_message(NULL, 0, 0, &good, 1, NULL, 0, NULL), "member");
    EXPECT_REFUSED(convoy_send_message(member, 0, CONVOY_ANY_TAG, &good, 1, NULL, 0, NULL), "tag");
    EXPECT_REFUSED(convoy_send_message(member, 0, 0, &good, 1, NULL, 4, NULL), "meta");
    EXPECT_REFUSED(convoy_send_message(member, 0, 0, &good, SIZE_MAX, NULL, 0, NULL), "count");
    EXPECT_REFUSED(convoy_probe(NULL, 0, 0, 0, &message), "member");
    EXPECT_REFUSED(convoy_probe(member, stranger, 0, 0, &message), "from");
    EXPECT_REFUSED(convoy_probe(member, 0, 0, 0, NULL), "message");
    EXPECT_REFUSED(convoy_message_recv(NULL, &good, 1, NULL), "message");

    EXPECT_REFUSED(convoy_group_send(NULL, 0, 0, &good, NULL), "group");
    EXPECT_REFUSED(convoy_group_send(job->world, job->size, 0, &good, NULL), "to");
    EXPECT_REFUSED(convoy_group_send(job->world, CONVOY_ANY_RANK, 0, &good, NULL), "to");
    EXPECT_REFUSED(convoy_group_send(job->world, 0, CONVOY_ANY_TAG, &good, NULL), "tag");
    EXPECT_REFUSED(convoy_group_recv(NULL, 0, 0, &good, NULL, NULL), "group");
    EXPECT_REFUSED(convoy_group_recv(job->world, job->size, 0, &good, NULL, NULL), "from");
    EXPECT_REFUSED(convoy_group_recv(job->world, -3, 0, &good, NULL, NULL), "from");
}

static void requests(struct job *job)
{
    struct job other = job_found(job, NULL, NULL);
    convoy_tensor nothing = convoy_vector(NULL, CONVOY_UINT8, 0);
    convoy_request *live[2];
    size_t index;
    EXPECT_OK(convoy_recv(job->member, 0, 0, &nothing, NULL, &live[0]));
    EXPECT_OK(convoy_recv(other.member, 0, 0, &nothing, NULL, &live[1]));

    EXPECT_REFUSED(convoy_wait(NULL), "request");
    EXPECT_REFUSED(convoy_cancel(NULL), "request");
    EXPECT_REFUSED(convoy_test(NULL, &(bool){0}), "request");
    EXPECT_REFUSED(convoy_test(live[0], NULL), "done");
    EXPECT_REFUSED(convoy_wait_any(NULL, 1, &index), "requests");
    EXPECT_REFUSED(convoy_wait_any(live, 0, &index), "requests");
    EXPECT_REFUSED(convoy_wait_any(live, 1, NULL), "index");
    EXPECT_REFUSED(convoy_wait_any(live, 2, &index), "requests");
    EXPECT_EQUAL(index, 2);

    for (size_t i = 0; i < LENGTH(live); i++) {
        EXPECT_OK(convoy_cancel(live[i]));
        EXPECT_STATUS(convoy_wait(live[i]), CONVOY_ERR_CANCELLED);
    }
    job_leave(&other);
}

static void groups(struct job *job)
{
    convoy_member *member = job->member;
    convoy_group *world = job->world, *group;
    convoy_tensor good = convoy_vector(memory, CONVOY_INT32, 16);
    convoy_id self = convoy_self(member);
    char long_name[CONVOY_MAX_NAME + 1] = "";
    memset(long_name, 'x', CONVOY_MAX_NAME);

    EXPECT_REFUSED(convoy_allreduce(NULL, &good, &good, CONVOY_SUM, NULL), "group");
    EXPECT_REFUSED(convoy_allreduce(world, &good, &good, (convoy_op)0, NULL), "op");
    EXPECT_REFUSED(convoy_allreduce(world, &good, &good, (convoy_op)14, NULL), "op");
    EXPECT_REFUSED(convoy_broadcast(NULL, &good, 0, NULL), "group");
    EXPECT_REFUSED(convoy_broadcast(world, &good, -1, NULL), "root");
    EXPECT_REFUSED(convoy_broadcast(world, &good, job->size, NULL), "root");
    EXPECT_REFUSED(convoy_barrier(NULL, NULL), "group");
    EXPECT_REFUSED(convoy_commit(NULL, true, &(convoy_verdict){0}), "group");
    EXPECT_REFUSED(convoy_commit(world, true, NULL), "verdict");
    EXPECT_REFUSED(convoy_sync_state(NULL, &good, 1), "group");

    EXPECT_REFUSED(convoy_group_split(NULL, NULL, 0, 0, &group), "parent");
    EXPECT_REFUSED(convoy_group_split(world, long_name, 0, 0, &group), "name");
    EXPECT_REFUSED(convoy_group_split(world, NULL, -2, 0, &group), "color");
    EXPECT_REFUSED(convoy_group_split(world, NULL, 0, 0, NULL), "group");
    EXPECT_REFUSED(convoy_group_create(NULL, "a", &self, 1, &group), "member");
    EXPECT_REFUSED(convoy_group_create(member, long_name, &self, 1, &group), "name");
    EXPECT_REFUSED(convoy_group_create(member, "a", NULL, 1, &group), "ids");
    EXPECT_REFUSED(convoy_group_create(member, "a", &job->next, 1, &group), "ids");
    EXPECT_REFUSED(convoy_group_create(member, "a", (convoy_id[]){self, self}, 2, &group), "ids");
    EXPECT_REFUSED(convoy_group_create(member, "a", (convoy_id[]){self, 999}, 2, &group), "ids");
    EXPECT_REFUSED(convoy_group_create(member, "a", &self, 1, NULL), "group");
    EXPECT_REFUSED(convoy_enter(NULL, "a", &group), "member");
    EXPECT_REFUSED(convoy_enter(member, NULL, &group), "name");
    EXPECT_REFUSED(convoy_enter(member, "world", &group), "world");
    EXPECT_REFUSED(convoy_enter(member, "a", NULL), "group");
    expect_commit(world, true, true);
}

static void parts(struct job *job)
{
    convoy_group *world = job->world;
    convoy_tensor whole = convoy_vector(memory, CONVOY_INT32, 8),
                  part = convoy_vector(memory + 8, CONVOY_INT32, 4);
    convoy_request *request = (convoy_request *)job;
    EXPECT_REFUSED(convoy_allgather(NULL, &part, &whole, NULL, &request), "group");
    EXPECT(!request);
    EXPECT_REFUSED(convoy_reduce(NULL, &part, &part, CONVOY_SUM, 0, NULL), "group");
    EXPECT_REFUSED(convoy_reduce_scatter(NULL, &whole, &part, NULL, CONVOY_SUM, NULL), "group");
    EXPECT_REFUSED(convoy_gather(NULL, &part, &whole, NULL, 0, NULL), "group");
    EXPECT_REFUSED(convoy_scatter(NULL, &whole, &part, NULL, 0, NULL), "group");
    EXPECT_REFUSED(convoy_reduce(world, &part, &part, (convoy_op)0, 0, NULL), "`op`");
    EXPECT_REFUSED(convoy_reduce_scatter(world, &whole, &part, NULL, (convoy_op)14, NULL), "`op`");
    for (int root = -1; root <= job->size; root += job->size + 1) {
        EXPECT_REFUSED(convoy_reduce(world, &part, &part, CONVOY_SUM, root, NULL), "root");
        EXPECT_REFUSED(convoy_gather(world, &part, &whole, NULL, root, NULL), "root");
        EXPECT_REFUSED(convoy_scatter(world, &whole, &part, (int64_t[]){3, 5}, root, NULL), "root");
    }

    /* This rank's count and the other's, and the argument to blame. */
    static const struct {
        int64_t own, other;
        const char *argument;
    } cuts[] = {{3, 5, "counts"}, {4, -4, "counts"}, {4, INT64_MAX, "counts"}, {4, 5, "whole"}};
    for (size_t i = 0; i < LENGTH(cuts); i++) {
        describe_trial("cut %zu", i);
        int64_t counts[2];
        counts[job->rank] = cuts[i].own;
        counts[job->next] = cuts[i].other;
        EXPECT_REFUSED(convoy_allgather(world, &part, &whole, counts, NULL), cuts[i].argument);
        EXPECT_REFUSED(convoy_scatter(world, &whole, &part, counts, job->rank, NULL),
                       cuts[i].argument);
    }

    const convoy_tensor misfits[] = {
        convoy_vector(memory + 8, CONVOY_INT32, 3),
        convoy_vector(memory + 8, CONVOY_UINT32, 4),
        convoy_vector(memory + 4 * job->next, CONVOY_INT32, 4), /* the other rank's place */
        convoy_vector(memory + 2, CONVOY_INT32, 4),
        {memory + 4 * (size_t)job->rank, CONVOY_INT32, .ndim = 2, .shape = {2, 2},
         .strides = {1, 2}},
    };
    for (size_t i = 0; i < LENGTH(misfits); i++) {
        describe_trial("part %zu", i);
        EXPECT_REFUSED(convoy_gather(world, &misfits[i], &whole, NULL, job->rank, NULL), "whole");
        EXPECT_REFUSED(convoy_reduce_scatter(world, &whole, &misfits[i], NULL, CONVOY_SUM, NULL),
                       "whole");
    }
    expect_commit(world, true, true);
}

static void alltoall(struct job *job)
{
    convoy_group *world = job->world;
    convoy_tensor in = convoy_vector(memory, CONVOY_INT32, 8),
                  out = convoy_vector(memory + 8, CONVOY_INT32, 8);
    convoy_tensor odd_in = convoy_vector(memory, CONVOY_INT32, 7),
                  odd_out = convoy_vector(memory + 8, CONVOY_INT32, 7);
    convoy_tensor floats = convoy_vector(memory + 8, CONVOY_FLOAT32, 8);
    const int64_t even[] = {4, 4}, uneven[] = {3, 5}, negative[] = {-1, 9};
    EXPECT_REFUSED(convoy_alltoall(NULL, &in, NULL, &out, NULL, NULL), "group");
    EXPECT_REFUSED(convoy_alltoall(world, &in, NULL, &in, NULL, NULL), "overlaps");
    EXPECT_REFUSED(convoy_alltoall(world, &odd_in, NULL, &odd_out, NULL, NULL), "`in`");
    EXPECT_REFUSED(convoy_alltoall(world, &in, NULL, &odd_out, NULL, NULL), "`out`");
    EXPECT_REFUSED(convoy_alltoall(world, &in, NULL, &floats, NULL, NULL), "`out`");
    EXPECT_REFUSED(convoy_alltoall(world, &in, even, &out, NULL, NULL), "out_counts");
    EXPECT_REFUSED(convoy_alltoall(world, &in, NULL, &out, even, NULL), "in_counts");
    EXPECT_REFUSED(convoy_alltoall(world, &in, negative, &out, even, NULL), "in_counts");
    EXPECT_REFUSED(convoy_alltoall(world, &in, even, &out, negative, NULL), "out_counts");
    EXPECT_REFUSED(convoy_alltoall(world, &in, even, &out, uneven, NULL), "out_counts");
    EXPECT_REFUSED(convoy_alltoall(world, &odd_in, even, &out, even, NULL), "`in`");
    EXPECT_REFUSED(convoy_alltoall(world, &in, even, &odd_out, even, NULL), "`out`");
    expect_commit(world, true, true);
}

static void lists(struct job *job)
{
    convoy_group *world = job->world;
    const convoy_tensor in[] = {convoy_vector(memory, CONVOY_INT32, 4),
                                convoy_vector(memory + 4, CONVOY_FLOAT32, 4)};
    EXPECT_REFUSED(convoy_allreduce_list(NULL, in, in, 2, CONVOY_SUM, NULL), "group");
    EXPECT_REFUSED(convoy_allreduce_list(world, in, in, SIZE_MAX, CONVOY_SUM, NULL), "count");
    EXPECT_REFUSED(convoy_allreduce_list(world, in, in, 2, CONVOY_XOR, NULL), "`op`");
    EXPECT_REFUSED(convoy_allreduce_list(world, in, in, 0, (convoy_op)0, NULL), "`op`");

    const convoy_tensor seconds[] = {
        convoy_vector(memory + 12, CONVOY_FLOAT32, 3),
        convoy_vector(memory + 12, CONVOY_INT32, 4),
        convoy_vector(memory + 11, CONVOY_FLOAT32, 4), /* on the first output */
        convoy_vector(memory, CONVOY_FLOAT32, 4),      /* on the first input */
        {memory + 7, CONVOY_FLOAT32, .ndim = 1, .shape = {4}, .strides = {-1}},
    };
    for (size_t i = 0; i < LENGTH(seconds); i++) {
        describe_trial("output %zu", i);
        const convoy_tensor out[] = {convoy_vector(memory + 8, CONVOY_INT32, 4), seconds[i]};
        EXPECT_REFUSED(convoy_allreduce_list(world, in, out, 2, CONVOY_SUM, NULL), "out[1]");
    }
    const convoy_tensor twice[] = {in[0], in[0]};
    EXPECT_REFUSED(convoy_allreduce_list(world, twice, twice, 2, CONVOY_SUM, NULL), "overlaps");
    expect_commit(world, true, true);
}

static void members(struct job *job)
{
    convoy_member *member;
    convoy_config *config = config_for(0, "secret", "the secret of no job at all");
    char name[CONVOY_MAX_NAME];
    size_t count;
    EXPECT_REFUSED(convoy_create(NULL, NULL), "member");
    EXPECT_REFUSED(convoy_join(NULL, config, &member), "where");
    EXPECT_REFUSED(convoy_join("", config, &member), "where");
    EXPECT_REFUSED(convoy_join("127.0.0.1", config, &member), "where");
    EXPECT_REFUSED(convoy_join("127.0.0.1:port", config, &member), "where");
    EXPECT_REFUSED(convoy_join("file:/nonexistent/job", config, NULL), "member");
    EXPECT_REFUSED(convoy_leave(NULL), "member");
    EXPECT_REFUSED(convoy_members(NULL, NULL, 0, &count), "member");
    EXPECT_REFUSED(convoy_members(job->member, NULL, 1, &count), "ids");
    EXPECT_REFUSED(convoy_members(job->member, NULL, 0, NULL), "count");
    EXPECT_REFUSED(convoy_name_of(NULL, 0, name), "member");
    EXPECT_REFUSED(convoy_name_of(job->member, 999, name), "id");
    EXPECT_REFUSED(convoy_name_of(job->member, 0, NULL), "name");
    EXPECT_REFUSED(convoy_next_event(NULL, 0, &(convoy_event){0}), "member");
    EXPECT_REFUSED(convoy_next_event(job->member, 0, NULL), "event");
    EXPECT(!convoy_path_to(job->member, 999));
    convoy_config_free(config);
}

/* Functions that return no status survive NULL, and answer with what stands for nothing. */
static void null_handles(struct job *job)
{
    (void)job;
    convoy_config_free(NULL);
    convoy_interrupt(NULL);
    convoy_message_discard(NULL);
    convoy_group_free(NULL);
    convoy_retire(NULL);
    EXPECT(convoy_self(NULL) == CONVOY_ANY_PEER && convoy_id_of(NULL, 0) == CONVOY_ANY_PEER);
    EXPECT(!convoy_world(NULL) && !convoy_path_to(NULL, 0));
    EXPECT(convoy_event_fd(NULL) == -1 && convoy_rank(NULL) == -1 && convoy_size(NULL) <= 0);
    EXPECT(!convoy_sync_needed(NULL));
    EXPECT(convoy_message_count(NULL) == 0 && !convoy_message_meta(NULL, NULL));
    EXPECT(convoy_message_envelope(NULL).peer == CONVOY_ANY_PEER);
    EXPECT(convoy_message_tensor(NULL, 0).dtype == 0);
}

static void descriptions(struct job *job)
{
    (void)job;
    static const struct {
        const char *name;
        size_t size;
    } dtypes[] = {{"bool", 1},       {"int8", 1},        {"int16", 2},       {"int32", 4},
                  {"int64", 8},      {"uint8", 1},       {"uint16", 2},      {"uint32", 4},
                  {"uint64", 8},     {"float8_e4m3", 1}, {"float8_e5m2", 1}, {"float16", 2},
                  {"bfloat16", 2},   {"float32", 4},     {"float64", 8},     {"complex64", 8},
                  {"complex128", 16}};
    for (convoy_dtype dtype = CONVOY_BOOL; dtype <= CONVOY_COMPLEX128; dtype++) {
        EXPECT_TEXT(convoy_dtype_name(dtype), dtypes[dtype - CONVOY_BOOL].name);
        EXPECT_EQUAL(convoy_dtype_size(dtype), dtypes[dtype - CONVOY_BOOL].size);
    }
    EXPECT(!convoy_dtype_name((convoy_dtype)0) && convoy_dtype_size((convoy_dtype)22) == 0);

    static const char *const errors[] = {"ARGUMENT",    "MISMATCH",    "PEER_LOST", "TIMEOUT",
                                         "UNREACHABLE", "DENIED",      "EXPELLED",  "STATE_LOST",
                                         "RESOURCE",    "UNSUPPORTED", "CANCELLED", "DEVICE"};
    EXPECT_TEXT(convoy_status_name(CONVOY_OK), "CONVOY_OK");
    for (convoy_status status = CONVOY_ERR_ARGUMENT; status <= CONVOY_ERR_DEVICE; status++) {
        char name[32];
        snprintf(name, sizeof name, "CONVOY_ERR_%s", errors[status - CONVOY_ERR_ARGUMENT]);
        EXPECT_TEXT(convoy_status_name(status), name);
    }
    EXPECT(convoy_status_name((convoy_status)99));
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", CONVOY_VERSION_MAJOR, CONVOY_VERSION_MINOR,
             CONVOY_VERSION_PATCH);
    EXPECT_TEXT(convoy_version(), version);

    convoy_tensor array = convoy_array(memory, CONVOY_INT8, 3, (int64_t[]){2, 3, 4});
    EXPECT(array.data == memory && array.dtype == CONVOY_INT8 && array.ndim == 3);
    EXPECT(array.shape[1] == 3 && array.strides[0] == 12 && array.strides[2] == 1);

    array.dtype = CONVOY_FLOAT32;
    array.strides[0] = 0;
    EXPECT_EQUAL(convoy_tensor_size(&array), 96);
    array.shape[0] = array.shape[1] = INT64_MAX;
    EXPECT_EQUAL(convoy_tensor_size(&array), SIZE_MAX);
    for (array.shape[2] = 0; array.shape[2] >= -1; array.shape[2]--)
        EXPECT_EQUAL(convoy_tensor_size(&array), 0);
    array.ndim = 0;
    EXPECT_EQUAL(convoy_tensor_size(&array), 4);
    array.ndim = CONVOY_MAX_DIMS + 1;
    EXPECT(convoy_tensor_size(&array) == 0 && convoy_tensor_size(NULL) == 0);
}

const struct test_case argument_cases[] = {
    {"argument.malformed_tensors", malformed_tensors, 2, 2},
    {"argument.overlaps", overlaps, 2, 2},
    {"argument.cuda_memory", cuda_memory, 2, 2},
    {"argument.transfers", transfers, 1, 2},
    {"argument.requests", requests, 1, 1},
    {"argument.groups", groups, 2, 2},
    {"argument.parts", parts, 2, 2},
    {"argument.alltoall", alltoall, 2, 2},
    {"argument.lists", lists, 2, 2},
    {"argument.members", members, 1, 1},
    {"argument.null_handles", null_handles, 1, 1},
    {"argument.descriptions", descriptions, 1, 1},
    {0},
};
