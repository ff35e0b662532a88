/* Cases that take gigabytes or measure memory. They run only when named, so that they can have a
 * process whose heap no other case has grown. */
#include "reference.h"
#include "suite.h"

#include <stdio.h>
#include <sys/mman.h>

enum { MOST_EXTRA = 32 * MIB };

static int64_t status_bytes(const char *field)
{
    FILE *file = fopen("/proc/self/status", "r");
    char line[256];
    int64_t bytes = 0;
    EXPECT(file);
    while (fgets(line, sizeof line, file))
        if (strncmp(line, field, strlen(field)) == 0)
            bytes = strtoll(line + strlen(field), NULL, 10) * KIB;
    fclose(file);
    EXPECT(bytes > 0);
    return bytes;
}

/* Resets the peak of resident memory, and returns it. */
static int64_t start_measuring(void)
{
    FILE *file = fopen("/proc/self/clear_refs", "w");
    EXPECT(file);
    fputs("5", file);
    EXPECT_EQUAL(fclose(file), 0);
    return status_bytes("VmHWM:");
}

static void expect_little_extra(int64_t baseline)
{
    int64_t extra = status_bytes("VmHWM:") - baseline;
    if (extra >= MOST_EXTRA)
        FAIL("resident memory grew by %lld KiB", (long long)extra / KIB);
}

/* The measurement spans the life of a job, so that it includes the shared window. */
static void allreduce_memory(struct job *parent)
{
    enum { COUNT = 32 * MIB };
    struct sample in = sample_vector(CONVOY_BFLOAT16, COUNT);
    struct sample out = sample_vector(CONVOY_BFLOAT16, COUNT);
    uint16_t *ones = in.tensor.data, *results = out.tensor.data;
    for (size_t i = 0; i < COUNT; i++)
        ones[i] = 0x3f80;
    convoy_tensor transposed = {results, CONVOY_BFLOAT16, .ndim = 3, .shape = {32, KIB, KIB},
                                .strides = {KIB, INT64_C(32) * KIB, 1}};

    int64_t baseline = start_measuring();
    struct job job = job_found(parent, NULL, NULL);
    /* Whatever the others send ahead to a late rank counts too. */
    if (job.rank == 0)
        sleep_us(100000);
    EXPECT_OK(convoy_allreduce(job.world, &in.tensor, &out.tensor, CONVOY_SUM, NULL));
    EXPECT_OK(convoy_allreduce(job.world, &transposed, &transposed, CONVOY_AVG, NULL));
    expect_little_extra(baseline);
    job_leave(&job);

    uint64_t sum = reference_encode(CONVOY_BFLOAT16, job.size);
    for (size_t i = 0; i < COUNT; i++)
        EXPECT(results[i] == sum);
    sample_free(&in);
    sample_free(&out);
}

/* Sends `count` numbered messages to rank 0 as fast as it allows, and says so on another tag
 * once it is held up. */
static void flood(const struct job *job, int64_t *numbers, int64_t length, int64_t count)
{
    convoy_tensor tensor = convoy_vector(numbers, CONVOY_INT64, length);
    bool held_up = false;
    for (int64_t i = 0; i < count; i++) {
        convoy_request *request;
        numbers[0] = numbers[length - 1] = i;
        EXPECT_OK(convoy_send(job->member, 0, 0, &tensor, &request));
        if (!held_up && ends_within(request, 100))
            continue;
        if (!held_up)
            send_number(job, 0, 1, i);
        held_up = true;
        EXPECT_OK(convoy_wait(request));
    }
    EXPECT(held_up);
}

/* Fast senders, and a receiver that listens but takes nothing until they can go no further. */
static void slow_receiver(struct job *job)
{
    static const int64_t shapes[][2] = {{1, 150000}, {500, 16000}, {4000, 2000}};
    int64_t *numbers = allocate(4000 * sizeof *numbers), baseline = start_measuring();
    for (size_t shape = 0; shape < LENGTH(shapes); shape++) {
        int64_t length = shapes[shape][0], count = shapes[shape][1];
        describe_trial("%lld messages of %lld numbers", (long long)count, (long long)length);
        convoy_tensor tensor = convoy_vector(numbers, CONVOY_INT64, length);
        if (job->rank != 0)
            flood(job, numbers, length, count);
        for (int from = 1; from < job->size && job->rank == 0; from++)
            EXPECT(recv_number(job, CONVOY_ANY_PEER, 1) * length * 8 < MOST_EXTRA);
        for (int from = 1; from < job->size && job->rank == 0; from++) {
            for (int64_t i = 0; i < count; i++) {
                EXPECT_OK(convoy_recv(job->member, (convoy_id)from, 0, &tensor, NULL, NULL));
                EXPECT(numbers[0] == i && numbers[length - 1] == i);
            }
        }
        expect_little_extra(baseline);
        side_barrier();
    }
    free(numbers);
}

/* Senders that do not wait: neither their messages nor notices of them may pile up at rank 0. */
static void unreceived_memory(struct job *job)
{
    enum { COUNT = 4000, META = 16 * KIB };
    convoy_request **requests = allocate(COUNT * sizeof(convoy_request *));
    struct sample sample = sample_bytes(META, 1);
    int64_t baseline = start_measuring();
    for (size_t i = 0; i < COUNT && job->rank != 0; i++)
        EXPECT_OK(convoy_send_message(job->member, 0, i, &sample.tensor, 1, sample.tensor.data,
                                      META, &requests[i]));
    EXPECT_OK(convoy_barrier(job->world, NULL));
    for (int i = 0; i < COUNT * (job->size - 1) && job->rank == 0; i++) {
        convoy_message *message;
        EXPECT_OK(convoy_probe(job->member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, -1, &message));
        convoy_message_discard(message);
    }
    if (job->rank == 0)
        expect_little_extra(baseline);
    for (size_t i = 0; i < COUNT && job->rank != 0; i++)
        EXPECT_OK(convoy_wait(requests[i]));
    sample_free(&sample);
    free(requests);
}

/* Counts the words that are not `(index * first) ^ (index * second)`, and sets each to
 * `index * next`. The factors are odd or zero, so a word in the wrong place shows. */
__attribute__((no_sanitize("address", "undefined"))) static size_t
renumber(uint64_t *words, size_t count, uint64_t first, uint64_t second, uint64_t next)
{
    size_t wrong = 0;
    for (size_t i = 0; i < count; i++) {
        wrong += words[i] != ((i * first) ^ (i * second));
        words[i] = i * next;
    }
    return wrong;
}

/* One buffer of more than 2^31 elements goes through a send and three collectives. */
static void beyond_32_bits(struct job *job)
{
    const size_t size = ((size_t)1 << 31) + (size_t)3 * MIB + 8, count = size / sizeof(uint64_t);
    uint64_t *words = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(words != MAP_FAILED);
    madvise(words, size, MADV_HUGEPAGE);
    convoy_tensor tensor = convoy_vector(words, CONVOY_UINT8, (int64_t)size);
    uint64_t keys[4];
    for (size_t i = 0; i < LENGTH(keys); i++)
        keys[i] = draw(&job->common) | 1;

    describe_trial("send");
    renumber(words, count, 0, 0, job->rank == 0 ? keys[0] : 0);
    int64_t baseline = start_measuring();
    EXPECT_OK(job->rank == 0 ? convoy_send(job->member, 1, 0, &tensor, NULL)
                             : convoy_recv(job->member, 0, 0, &tensor, NULL, NULL));
    EXPECT_EQUAL(renumber(words, count, keys[0], 0, keys[1 + job->rank]), 0);

    describe_trial("allreduce");
    EXPECT_OK(convoy_allreduce(job->world, &tensor, &tensor, CONVOY_XOR, NULL));
    EXPECT_EQUAL(renumber(words, count, keys[1], keys[2], job->rank == 1 ? keys[3] : 0), 0);

    describe_trial("broadcast");
    EXPECT_OK(convoy_broadcast(job->world, &tensor, 1, NULL));
    EXPECT_EQUAL(renumber(words, count, keys[3], 0, keys[job->rank]), 0);

    /* The first part is longer than 2^31 elements, so the second starts beyond that. */
    describe_trial("allgather");
    const size_t second = MIB, first = size - second, first_count = first / sizeof(uint64_t);
    convoy_tensor part = convoy_vector(words + (job->rank ? first_count : 0), CONVOY_UINT8,
                                       (int64_t)(job->rank ? second : first));
    EXPECT_OK(convoy_allgather(job->world, &part, &tensor,
                               (int64_t[]){(int64_t)first, (int64_t)second}, NULL));
    EXPECT_EQUAL(renumber(words, first_count, keys[0], 0, 0), 0);
    for (size_t i = first_count; i < count; i++)
        EXPECT(words[i] == i * keys[1]);

    expect_path(job, job->next);
    expect_little_extra(baseline);
    munmap(words, size);
}

const struct test_case heavy_cases[] = {
    {"heavy.allreduce_memory", allreduce_memory, 2, MANY},
    {"heavy.slow_receiver", slow_receiver, 2, MANY},
    {"heavy.unreceived_memory", unreceived_memory, 2, MANY},
    {"heavy.beyond_32_bits", beyond_32_bits, 2, 2},
    {0},
};
