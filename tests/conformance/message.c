/* Cases for messages that describe themselves: probe, receive and discard. */
#include "suite.h"

enum { MOST_PARTS = 6 };

struct parcel {
    size_t count;
    struct sample parts[MOST_PARTS], meta;
    convoy_tensor tensors[MOST_PARTS];
};

/* Sender and receiver draw the same parcel from one key. */
static struct parcel draw_parcel(uint64_t key)
{
    struct dice dice = {key};
    struct parcel parcel = {.count = (size_t)draw_below(&dice, MOST_PARTS + 1)};
    int bits = one_in(&dice, 2) ? 8 : 19;
    size_t meta_size = one_in(&dice, 3) ? 0 : (size_t)draw_count(&dice, CONVOY_UINT8, bits);
    parcel.meta = sample_on_host(sample_bytes(meta_size, key));
    for (size_t i = 0; i < parcel.count; i++) {
        convoy_dtype dtype = draw_dtype(&dice);
        parcel.parts[i] = sample_random(&dice, dtype, draw_count(&dice, dtype, bits));
        parcel.tensors[i] = parcel.parts[i].tensor;
        sample_fill(&parcel.parts[i], key + i);
    }
    return parcel;
}

static void finish_parcel(struct parcel *parcel, uint64_t key)
{
    for (size_t i = 0; i < parcel->count; i++)
        sample_finish(&parcel->parts[i], key + i);
    sample_free(&parcel->meta);
}

static void expect_description(const convoy_message *message, size_t index,
                               const convoy_tensor *sent)
{
    convoy_tensor described = convoy_message_tensor(message, index);
    EXPECT(!described.data);
    EXPECT_EQUAL(described.dtype, sent->dtype);
    EXPECT_EQUAL(described.ndim, sent->ndim);
    int64_t stride = 1;
    for (int axis = sent->ndim - 1; axis >= 0; axis--) {
        EXPECT_EQUAL(described.shape[axis], sent->shape[axis]);
        if (stride > 0)
            EXPECT_EQUAL(described.strides[axis], stride);
        stride *= sent->shape[axis];
    }
}

static void expect_meta(const convoy_message *message, const struct sample *sent)
{
    size_t size = SIZE_MAX;
    const void *meta = convoy_message_meta(message, &size);
    EXPECT_EQUAL(size, sent->size);
    EXPECT_EQUAL((uintptr_t)meta % 8, 0);
    EXPECT(convoy_message_meta(message, NULL) == meta);
    EXPECT(size == 0 || memcmp(meta, sent->tensor.data, size) == 0);
}

static convoy_message *claim(const struct job *job, convoy_tag tag)
{
    convoy_message *message;
    EXPECT_OK(convoy_probe(job->member, job->previous, tag, -1, &message));
    convoy_envelope envelope = convoy_message_envelope(message);
    EXPECT(envelope.peer == job->previous && envelope.tag == tag);
    EXPECT_EQUAL(envelope.rank, CONVOY_ANY_RANK);
    return message;
}

static void take_parcel(struct job *job, convoy_tag tag, uint64_t key)
{
    struct parcel parcel = draw_parcel(key);
    convoy_message *message = claim(job, tag);
    EXPECT_EQUAL(convoy_message_count(message), parcel.count);
    expect_meta(message, &parcel.meta);
    convoy_tensor beyond = convoy_message_tensor(message, parcel.count);
    EXPECT(beyond.dtype == 0 && beyond.ndim == 0 && !beyond.data && beyond.shape[0] == 0);

    bool discarding = one_in(&job->own, 5);
    for (size_t i = 0; i < parcel.count; i++) {
        struct sample *part = &parcel.parts[i];
        expect_description(message, i, &part->tensor);
        if (discarding)
            continue;
        sample_free(part);
        *part = sample_random(&job->own, part->tensor.dtype, part->count);
        parcel.tensors[i] = part->tensor;
    }

    convoy_request *request;
    if (discarding) {
        convoy_message_discard(message);
    } else if (one_in(&job->own, 2)) {
        EXPECT_OK(convoy_message_recv(message, parcel.tensors, parcel.count, NULL));
    } else {
        EXPECT_OK(convoy_message_recv(message, parcel.tensors, parcel.count, &request));
        explicit_bzero(parcel.tensors, sizeof parcel.tensors);
        EXPECT_OK(convoy_wait(request));
    }
    finish_parcel(&parcel, key);
}

static void random_parcels(struct job *job)
{
    for (int trial = 0; trial < 240 / job->size; trial++) {
        describe_trial("trial %d", trial);
        uint64_t key = draw(&job->common);
        struct parcel parcel = draw_parcel(derive(key, job->next));
        convoy_request *request;
        EXPECT_OK(convoy_send_message(job->member, job->next, 8, parcel.tensors, parcel.count,
                                      parcel.meta.tensor.data, parcel.meta.size, &request));
        /* Both were copied. */
        sample_fill(&parcel.meta, 0);
        explicit_bzero(parcel.tensors, sizeof parcel.tensors);

        take_parcel(job, 8, derive(key, (uint64_t)job->rank));
        EXPECT_OK(convoy_wait(request));
        finish_parcel(&parcel, derive(key, job->next));
    }
}

/* A plain send can be probed, shape and all, and received by the description alone. */
static void probe_plain(struct job *job)
{
    for (int trial = 0; trial < 60; trial++) {
        convoy_dtype dtype = draw_dtype(&job->common);
        int64_t count = draw_count(&job->common, dtype, 19);
        describe_trial("trial %d: %lld of %s", trial, (long long)count, convoy_dtype_name(dtype));
        struct transfer send = {.sample = sample_random(&job->common, dtype, count)};
        sample_fill(&send.sample, 1);
        EXPECT_OK(convoy_send(job->member, job->next, 2, &send.sample.tensor, &send.request));

        convoy_message *message = claim(job, 2);
        EXPECT_EQUAL(convoy_message_count(message), 1);
        expect_meta(message, &(struct sample){.tensor.data = ""});
        expect_description(message, 0, &send.sample.tensor);
        struct sample target = sample_vector(dtype, count);
        convoy_tensor described = convoy_message_tensor(message, 0);
        described.data = target.tensor.data;
        described.stream = target.tensor.stream;
        EXPECT_OK(convoy_message_recv(message, &described, 1, NULL));
        sample_finish(&target, 1);
        finish_transfer(&send, 1);
    }
}

/* convoy_recv takes a message of one tensor and no metadata, and leaves any other to a probe. */
static void plain_recv(struct job *job)
{
    static const struct {
        size_t count, meta_size;
    } table[] = {{1, 0}, {2, 0}, {1, 3}, {0, 0}, {0, 3}};
    for (size_t i = 0; i < LENGTH(table); i++) {
        describe_trial("%zu tensors, %zu bytes of metadata", table[i].count, table[i].meta_size);
        struct sample source = sample_bytes(40, 1), target = sample_bytes(40, 2);
        convoy_tensor tensors[] = {source.tensor, convoy_vector(NULL, CONVOY_UINT8, 0)};
        convoy_request *request;
        EXPECT_OK(convoy_send_message(job->member, job->next, 0, table[i].count ? tensors : NULL,
                                      table[i].count, table[i].meta_size ? "abc" : NULL,
                                      table[i].meta_size, &request));
        EXPECT_STATUS(convoy_recv(job->member, job->previous, 0, &target.tensor, NULL, NULL),
                      i == 0 ? CONVOY_OK : CONVOY_ERR_MISMATCH);
        if (i > 0) {
            convoy_message *message = claim(job, 0);
            tensors[0] = target.tensor;
            EXPECT_OK(convoy_message_recv(message, tensors, table[i].count, NULL));
        }
        EXPECT_OK(convoy_wait(request));
        sample_finish(&target, table[i].count ? 1 : 2);
        sample_free(&source);
    }
}

/* A claimed message is out of other receives' reach, and outlasts refused attempts at it. */
static void claimed(struct job *job)
{
    for (size_t size = 16; size <= LARGE; size *= 64) {
        describe_trial("%zu bytes", size);
        struct transfer first = start_send(job, job->next, 0, size, 1);
        struct transfer second = start_send(job, job->next, 0, size, 2);
        convoy_message *message = claim(job, 0);
        recv_bytes(job, job->previous, 0, size, 2);

        struct sample target = sample_vector(CONVOY_UINT8, (int64_t)size);
        convoy_tensor wrong[] = {target.tensor, target.tensor};
        convoy_status status = convoy_message_recv(message, wrong, 2, NULL);
        EXPECT(status == CONVOY_ERR_MISMATCH || status == CONVOY_ERR_ARGUMENT);
        wrong[0].dtype = CONVOY_INT8;
        wrong[1].shape[0]--;
        convoy_request *request = first.request;
        EXPECT_STATUS(convoy_message_recv(message, &wrong[0], 1, NULL), CONVOY_ERR_MISMATCH);
        EXPECT_STATUS(convoy_message_recv(message, &wrong[1], 1, &request), CONVOY_ERR_MISMATCH);
        EXPECT(!request);
        EXPECT_REFUSED(convoy_message_recv(message, NULL, 1, NULL), "tensors");

        EXPECT_OK(convoy_message_recv(message, &target.tensor, 1, NULL));
        sample_finish(&target, 1);
        finish_transfer(&first, 1);
        finish_transfer(&second, 2);
    }
}

static void discard(struct job *job)
{
    for (size_t size = 16; size <= LARGE; size *= 64) {
        describe_trial("%zu bytes", size);
        struct transfer unwanted = start_send(job, job->next, 0, size, 1);
        struct transfer wanted = start_send(job, job->next, 0, size, 2);
        convoy_message_discard(claim(job, 0));
        finish_transfer(&unwanted, 1);
        recv_bytes(job, job->previous, 0, size, 2);
        finish_transfer(&wanted, 2);
    }
}

static void probe_timeout(struct job *job)
{
    struct transfer send = start_send(job, job->next, 1, 8, 1);
    convoy_message *message;
    int64_t start = now_us();
    EXPECT_STATUS(convoy_probe(job->member, job->previous, 2, 30, &message), CONVOY_ERR_TIMEOUT);
    EXPECT(now_us() - start >= 29000);

    describe_trial("polling with no timeout finds the message");
    while (convoy_probe(job->member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, 0, &message) != CONVOY_OK)
        sleep_us(50);
    EXPECT_EQUAL(convoy_message_envelope(message).tag, 1);
    convoy_message_discard(message);
    finish_transfer(&send, 1);
}

/* One number in each tensor, and every dimension used. */
static convoy_tensor *split_into_scalars(const struct sample *numbers)
{
    static const int64_t shape[CONVOY_MAX_DIMS] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    convoy_tensor *tensors = allocate((size_t)numbers->count * sizeof *tensors);
    for (int64_t i = 0; i < numbers->count; i++) {
        tensors[i] =
            convoy_array((int32_t *)numbers->tensor.data + i, CONVOY_INT32, CONVOY_MAX_DIMS, shape);
        tensors[i].stream = numbers->tensor.stream;
    }
    return tensors;
}

static void limits(struct job *job)
{
    struct sample source = sample_vector(CONVOY_INT32, CONVOY_MAX_TENSORS + 1);
    struct sample target = sample_vector(CONVOY_INT32, CONVOY_MAX_TENSORS);
    struct sample meta = sample_on_host(sample_bytes(CONVOY_MAX_META + 1, 2));
    convoy_tensor *sent = split_into_scalars(&source), *received = split_into_scalars(&target);
    sample_fill(&source, 1);

    EXPECT_REFUSED(
        convoy_send_message(job->member, job->next, 0, sent, CONVOY_MAX_TENSORS + 1, NULL, 0, NULL),
        "count");
    EXPECT_REFUSED(
        convoy_send_message(job->member, job->next, 0, NULL, 0, meta.tensor.data, meta.size, NULL),
        "meta_size");

    convoy_request *request;
    meta.size = CONVOY_MAX_META;
    EXPECT_OK(convoy_send_message(job->member, job->next, 0, sent, CONVOY_MAX_TENSORS,
                                  meta.tensor.data, meta.size, &request));
    convoy_message *message = claim(job, 0);
    EXPECT_EQUAL(convoy_message_count(message), CONVOY_MAX_TENSORS);
    expect_meta(message, &meta);
    for (size_t i = 0; i < CONVOY_MAX_TENSORS; i++)
        expect_description(message, i, &sent[i]);
    EXPECT_OK(convoy_message_recv(message, received, CONVOY_MAX_TENSORS, NULL));
    EXPECT_OK(convoy_wait(request));

    sample_finish(&target, 1);
    sample_free(&source);
    sample_free(&meta);
    free(sent);
    free(received);
}

const struct test_case message_cases[] = {
    {"message.random", random_parcels, 1, MANY},
    {"message.probe_plain", probe_plain, 1, 3},
    {"message.plain_recv", plain_recv, 1, 3},
    {"message.claimed", claimed, 1, 2},
    {"message.discard", discard, 1, 2},
    {"message.probe_timeout", probe_timeout, 1, 2},
    {"message.limits", limits, 1, 2},
    {0},
};
