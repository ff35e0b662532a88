/* Shards between hosts that have RDMA. These cases run in the guest of `make check-rdma`.
 *
 * GPUDirect is imitated where the kernel would do it: UCX is shown the module's sign, and the card
 * is given the stand-in's bytes under the GPU's addresses. The processor still faults on those. */
#include "cases.h"

#include "support/rdma.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORDS = 1 << 19, BYTES = WORDS * 8 };

static enum { ABSENT, REFUSING, LYING, SLOW, FAST } modules[2];
static _Atomic size_t read_bytes, read_into_gpu, sent_bytes;
static _Atomic bool cuts_at_next_read;
static void (*take_port)(void);

/* ---- This program exports these, so the library and UCX call them in place of the real ones ----
 */

void *ibv_reg_mr_iova2(void *domain, void *address, size_t size, uint64_t iova, unsigned access);
void *ibv_reg_mr(void *domain, void *address, size_t size, int access);
void *ucp_get_nbx(void *endpoint, void *to, size_t size, uint64_t from, void *key,
                  const void *parameters);
void *ucp_am_send_nbx(void *endpoint, unsigned id, const void *header, size_t header_size,
                      const void *bytes, size_t size, const void *parameters);

#define REAL(function, library) \
    ((__typeof__(function) *)dlsym(dlopen(library, RTLD_LAZY), #function))

static void *on_bus(const void *address)
{
    return rig_current_fabric == RIG_RDMA
               ? ((void *(*)(const void *))standin_function("standin_bus_address"))(address)
               : NULL;
}

void *ibv_reg_mr_iova2(void *domain, void *address, size_t size, uint64_t iova, unsigned access)
{
    static _Alignas(4096) char elsewhere[1 << 20];
    void *bytes = on_bus(address);
    if (bytes && modules[my_rank() % 2] == REFUSING) {
        errno = EFAULT;
        return NULL;
    }
    if (bytes && modules[my_rank() % 2] == LYING)
        bytes = elsewhere;
    return REAL(ibv_reg_mr_iova2, "libibverbs.so.1")(domain, bytes ? bytes : address, size, iova,
                                                     access);
}

void *ibv_reg_mr(void *domain, void *address, size_t size, int access)
{
    return ibv_reg_mr_iova2(domain, address, size, (uintptr_t)address, (unsigned)access);
}

static bool is_probing(void)
{
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof name);
    return strcmp(name, "convoy-direct") == 0;
}

void *ucp_get_nbx(void *endpoint, void *to, size_t size, uint64_t from, void *key,
                  const void *parameters)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    bool touches_gpu = on_bus(to) || on_bus((void *)from);
    if (!is_probing()) {
        if (atomic_exchange(&cuts_at_next_read, false)) {
            rig_mark("reading");
            rig_await("cut", 1);
        }
        read_bytes += size;
        read_into_gpu += on_bus(to) ? size : 0;
    } else if (touches_gpu == (modules[my_rank() % 2] == SLOW)) {
        rig_sleep_ms(400);
    }
    return REAL(ucp_get_nbx, "libucp.so.0")(endpoint, to, size, from, key, parameters);
}

void *ucp_am_send_nbx(void *endpoint, unsigned id, const void *header, size_t header_size,
                      const void *bytes, size_t size, const void *parameters)
{
    sent_bytes += size;
    return REAL(ucp_am_send_nbx, "libucp.so.0")(endpoint, id, header, header_size, bytes, size,
                                                parameters);
}

/* ---- The job ---- */

/* Soft-RoCE works in one network namespace only, so an IPC namespace makes each end of the cable a
 * host. */
static void join_host(void)
{
    char path[64];
    if (my_rank() < 2) {
        EXPECT(unshare(CLONE_NEWIPC) == 0);
        rig_shell(RIG_NO_HOST, "touch /run/ipc-%d && mount --bind /proc/self/ns/ipc /run/ipc-%d",
                  my_rank(), my_rank());
        rig_mark("host");
        return;
    }
    rig_await("host", 2);
    snprintf(path, sizeof path, "/run/ipc-%d", my_rank() % 2);
    EXPECT(setns(open(path, O_RDONLY | O_CLOEXEC), CLONE_NEWIPC) == 0);
}

static void prepare(void)
{
    take_port();
    join_host();
    EXPECT(unshare(CLONE_NEWNS) == 0);
    if (modules[my_rank() % 2] != ABSENT)
        rig_shell(RIG_NO_HOST,
                  "mount -t tmpfs none /sys/module && mkdir /sys/module/nvidia_peermem && "
                  "echo 1 >/sys/module/nvidia_peermem/version");
}

static void start(int count, rig_role *role)
{
    use_rdma_or("tcp");
    rig_set("paths", "shm,rdma,tcp");
    take_port = rig_prepare;
    rig_prepare = prepare;
    start_members(count, role);
}

static bool has_probing_thread(void)
{
    glob_t threads;
    bool found = false;
    EXPECT(glob("/proc/self/task/*/comm", 0, NULL, &threads) == 0);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char name[32] = "";
        FILE *file = fopen(threads.gl_pathv[i], "re");
        found |= file && fgets(name, sizeof name, file) && strcmp(name, "convoy-direct\n") == 0;
        if (file)
            fclose(file);
    }
    globfree(&threads);
    return found;
}

static struct words probe(convoy_member *member)
{
    struct words words = words_allocate(my_rank(), GPU_PLAIN, WORDS);
    sum_words(member, &words);
    sum_words(member, &words);
    WAIT_UNTIL(!has_probing_thread());
    convoy_path_info info;
    EXPECT_OK(convoy_path_report(member, (convoy_id)(my_rank() ^ 1), &info));
    EXPECT_EQUAL(strstr(info.gpu, "GPUDirect") != NULL, modules[my_rank() % 2] == FAST);
    return words;
}

/* A piece that comes before its landing is there is copied, so a few may be. */
static void count_copies(convoy_member *member)
{
    convoy_group *world = convoy_world(member);
    struct words words = probe(member);
    size_t ranks = (size_t)convoy_size(world), shard = BYTES / (ranks / 2);
    words_fill(&words, 3, 1);
    words_check(&words, 3, 1);
    read_bytes = read_into_gpu = sent_bytes = 0;
    size_t staged = (size_t)standin_count("standin_host_bytes");
    EXPECT_OK(convoy_allreduce(world, &words.tensor, &words.tensor, CONVOY_SUM, NULL));
    staged = (size_t)standin_count("standin_host_bytes") - staged;
    words_check(&words, 3 * ranks, ranks);
    fprintf(stderr, "rank %d: %zu bytes read, %zu of them into the GPU; %zu sent; %zu staged\n",
            my_rank(), read_bytes, read_into_gpu, sent_bytes, staged);
    EXPECT(read_bytes >= shard && sent_bytes < shard / 50);
    EXPECT(modules[my_rank() % 2] == FAST ? staged < shard : staged == 2 * shard);
}

static void cards_read_from_gpu_to_gpu(void)
{
    modules[0] = modules[1] = FAST;
    start(4, count_copies);
}

static void one_end_has_no_module(void)
{
    modules[0] = FAST;
    start(2, count_copies);
}

static void modules_refuse_and_lie(void)
{
    modules[0] = REFUSING;
    modules[1] = LYING;
    start(2, count_copies);
}

static void sum_across_a_cut(convoy_member *member)
{
    struct words words = probe(member);
    EXPECT_OK(convoy_barrier(convoy_world(member), NULL));
    cuts_at_next_read = my_rank() == 1;
    sum_words(member, &words);
    EXPECT(strcmp(convoy_path_to(member, (convoy_id)(my_rank() ^ 1)), "tcp") == 0);
    sum_words(member, &words);
}

/* What was lent from a window goes on over TCP. The other end's card crawls on its GPU. */
static void port_goes_down_under_a_window(void)
{
    modules[0] = FAST;
    modules[1] = SLOW;
    start(2, sum_across_a_cut);
    rig_await("reading", 1);
    rig_shell(RIG_NO_HOST, "ip link set roce2 down");
    rig_mark("cut");
    rig_finish();
    rig_shell(RIG_NO_HOST, "ip link set roce2 up");
}

const rig_case direct_cases[] = {
    RIG_CASE(cards_read_from_gpu_to_gpu, RIG_RDMA),
    RIG_CASE(one_end_has_no_module, RIG_RDMA),
    RIG_CASE(modules_refuse_and_lie, RIG_RDMA),
    RIG_CASE(port_goes_down_under_a_window, RIG_RDMA),
    {0},
};
