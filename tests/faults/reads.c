/* RDMA at work: what is read in place, a port that goes down under a transfer, and a transport that
 * wakes nobody. All but the last run in the guest of `make check-rdma`. */
#include "faults.h"

#include "support/rdma.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WORDS = LARGE / 2, BYTES = WORDS * sizeof(uint64_t) };

/* Plain memory, which lies at the same address in every member. */
static uint64_t input[WORDS], output[WORDS];

static struct {
    _Atomic size_t into_output, from_tensors, read, sent, armed;
} counts;

static bool imitates_srd, guards_output;

/* ---- This program exports these, so the library and UCX call them in place of the real ones ----
 */

void *ucp_get_nbx(void *endpoint, void *to, size_t size, uint64_t from, void *key,
                  const void *parameters);
void *ucp_am_send_nbx(void *endpoint, unsigned id, const void *header, size_t header_size,
                      const void *bytes, size_t size, const void *parameters);
void ucp_ep_print_info(void *endpoint, FILE *stream);
int ucp_worker_arm(void *worker);

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static bool lies_in(const uint64_t *tensor, uintptr_t address)
{
    return address - (uintptr_t)tensor < BYTES;
}

/* The whole pages of a range. A card writes to pinned pages whatever their rights, and a copy in
 * UCX does not. */
static void protect(void *bytes, size_t size, int rights)
{
    size_t page = (size_t)getpagesize(), skipped = -(uintptr_t)bytes % page;
    EXPECT(mprotect((char *)bytes + skipped, (size - skipped) / page * page, rights) == 0);
}

void *ucp_get_nbx(void *endpoint, void *to, size_t size, uint64_t from, void *key,
                  const void *parameters)
{
    if (guards_output && lies_in(output, (uintptr_t)to))
        protect(to, size, PROT_READ);
    counts.read += size;
    counts.into_output += lies_in(output, (uintptr_t)to) ? size : 0;
    counts.from_tensors += lies_in(input, from) || lies_in(output, from) ? size : 0;
    return REAL(ucp_get_nbx)(endpoint, to, size, from, key, parameters);
}

void *ucp_am_send_nbx(void *endpoint, unsigned id, const void *header, size_t header_size,
                      const void *bytes, size_t size, const void *parameters)
{
    counts.sent += size;
    return REAL(ucp_am_send_nbx)(endpoint, id, header, header_size, bytes, size, parameters);
}

void ucp_ep_print_info(void *endpoint, FILE *stream)
{
    if (imitates_srd)
        (void)fputs("lane[0]:  0:srd/rdmap0s6:1.0 md[0]\n", stream);
    else
        REAL(ucp_ep_print_info)(endpoint, stream);
}

int ucp_worker_arm(void *worker)
{
    counts.armed++;
    return REAL(ucp_worker_arm)(worker);
}

/* ---- Copies ---- */

static void begin_count(convoy_group *world)
{
    memset(&counts, 0, sizeof counts);
    EXPECT_OK(convoy_barrier(world, NULL));
}

/* In hundredths of a tensor. What is neither read from a tensor nor read into one, or reduced where
 * it was read, has been copied. A tail too short for a read always is. */
static void expect_count(const char *what, size_t read, size_t into_output)
{
    (void)fprintf(stderr,
                  "%s on member %d: %zu bytes read, %zu of them from a tensor and %zu into the "
                  "output; %zu sent\n",
                  what, rig_self->number, counts.read, counts.from_tensors, counts.into_output,
                  counts.sent);
    EXPECT(counts.from_tensors == counts.read && counts.read >= BYTES / 100 * read);
    EXPECT(counts.into_output >= BYTES / 100 * into_output);
    EXPECT(counts.sent < BYTES / 50);
}

static void count_copies(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    convoy_tensor in = words_tensor(input, WORDS), out = words_tensor(output, WORDS);
    int rank = convoy_rank(world), size = convoy_size(world);
    convoy_request *request = NULL;
    EXPECT_OK(checked_allreduce(world, SMALL));

    pattern_fill(input, WORDS, 1);
    guards_output = true;
    begin_count(world);
    EXPECT_OK(rank == 0   ? convoy_send(member, 1, 0, &in, NULL)
              : rank == 1 ? convoy_recv(member, 0, 0, &out, NULL, NULL)
                          : CONVOY_OK);
    guards_output = false;
    protect(output, BYTES, PROT_READ | PROT_WRITE);
    expect_count("message", rank == 1 ? 99 : 0, rank == 1 ? 99 : 0);
    if (rank == 1)
        pattern_check(output, WORDS, 1);

    /* What comes before its collective has begun has nowhere to land. */
    pattern_fill(output, WORDS, 2 + (uint64_t)rank);
    begin_count(world);
    if (rank == 0)
        rig_await("posted", size - 1);
    EXPECT_OK(convoy_broadcast(world, &out, 0, &request));
    rig_mark("posted");
    EXPECT_OK(convoy_wait(request));
    expect_count("broadcast", rank ? 99 : 0, rank ? 99 : 0);
    pattern_check(output, WORDS, 2);

    begin_count(world);
    EXPECT_OK(convoy_allreduce(world, &in, &out, CONVOY_MAX, NULL));
    expect_count("allreduce", size == 2 ? 99 : 130, size == 2 ? 0 : 65);
    pattern_check(output, WORDS, 1);
}

static void two_read_without_a_copy(void)
{
    use_rdma_or("tcp");
    rig_found(2, count_copies);
}

static void three_read_without_a_copy(void)
{
    use_rdma_or("tcp");
    rig_found(3, count_copies);
}

/* ---- A port goes down ---- */

static void stream_until_told(convoy_member *member)
{
    convoy_id peer = 1 - convoy_self(member);
    for (uint64_t stop = 0; !stop; rig_self->progress++) {
        EXPECT_OK(peer == 1 ? pattern_send(member, peer, WORDS, rig_self->progress)
                            : pattern_receive(member, peer, WORDS, rig_self->progress));
        EXPECT_OK(checked_allreduce(convoy_world(member), WORDS / 4));
        if (peer == 0)
            rig_mark(convoy_path_to(member, peer));
        if (peer == 0 && counts.read > 0)
            rig_mark("read");
        counts.read = 0;
        stop = (uint64_t)rig_marks("stop");
        convoy_tensor flag = words_tensor(&stop, 1);
        EXPECT_OK(convoy_allreduce(convoy_world(member), &flag, &flag, CONVOY_MAX, NULL));
    }
    EXPECT_PHRASES(expect_warnings(1), "goes on over tcp", "rdma on rxe");
}

static void (*take_port)(void);

static void take_port_and_keep_log(void)
{
    take_port();
    keep_log();
}

static void await_more(const char *mark)
{
    rig_renew_deadline();
    rig_await(mark, rig_marks(mark) + 2);
}

static void port_goes_down_in_mid_transfer_and_comes_back(void)
{
    use_rdma_or("tcp");
    rig_set("paths", "rdma,tcp");
    take_port = rig_prepare;
    rig_prepare = take_port_and_keep_log;
    rig_found(2, stream_until_told);
    await_more("read");
    rig_sleep_us(rig_random(200000));
    EXPECT_EQUAL(rig_marks("tcp"), 0);
    double start = rig_seconds();
    rig_shell(RIG_NO_HOST, "ip link set roce2 down");
    rig_await("tcp", 1);
    (void)fprintf(stderr, "the step ended over tcp after %.1f s\n", rig_seconds() - start);
    await_more("tcp");
    rig_shell(RIG_NO_HOST, "ip link set roce2 up");
    await_more("rdma");
    await_more("read");
    rig_mark("stop");
}

/* ---- No wake-ups ---- */

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The waiter has long gone to sleep when its message comes. */
static void wait_without_wakeups(convoy_member *member)
{
    enum { TRIALS = 21 };
    double delays[TRIALS];
    convoy_id peer = 1 - convoy_self(member);
    expect_route(member, peer, "rdma", NULL);
    for (int i = 0; i < TRIALS; i++) {
        if (peer == 1)
            rig_sleep_us(5000 + rig_random(1000));
        delays[i] = rig_seconds();
        convoy_tensor stamp = convoy_vector(&delays[i], CONVOY_FLOAT64, 1);
        EXPECT_OK(peer == 1 ? convoy_send(member, peer, 0, &stamp, NULL)
                            : convoy_recv(member, peer, 0, &stamp, NULL, NULL));
        delays[i] = rig_seconds() - delays[i];
    }
    qsort(delays, TRIALS, sizeof *delays, compare_times);
    if (peer == 0)
        (void)fprintf(stderr, "a sleeper answers in %.2f ms, and at worst in %.2f\n",
                      delays[TRIALS / 2] * 1e3, delays[TRIALS - 1] * 1e3);
    EXPECT_EQUAL(counts.armed, 0);
}

static void nobody_waits_to_be_woken_by_srd(void)
{
    imitates_srd = true;
    use_rdma_or("tcp");
    rig_found(2, wait_without_wakeups);
}

const rig_case read_cases[] = {
    RIG_CASE(two_read_without_a_copy, RIG_RDMA),
    RIG_CASE(three_read_without_a_copy, RIG_RDMA),
    RIG_CASE(port_goes_down_in_mid_transfer_and_comes_back, RIG_RDMA),
    RIG_CASE(nobody_waits_to_be_woken_by_srd, RIG_TCP),
    {0},
};
