/* Finds out whether a card should read and write a GPU's window itself: GPUDirect RDMA.
 *
 * That takes a kernel module, and between a card and a GPU that are far apart it can work and
 * crawl. So a thread has the card read from its own host, by a rail to itself: into the window and
 * out of it, and for comparison twice between host buffers, which no staging could beat. */
#include "gpu/remote.h"

#include "base/process.h"
#include "base/text.h"
#include "wire/transport.h"

#include <stdlib.h>
#include <string.h>

#define PROBE_SIZE NETWORK_PIECE
#define PROBE_PATIENCE (10 * SECOND)

/* The two copies that staging adds are worth more than this. */
#define TOLERANCE 1.25

enum { TRIALS = 3 };

struct direct {
    struct far_memory memory;
    const struct devices *devices;
    int gpu;
    char port[DEVICE_SIZE];
    pthread_t thread;
    bool has_thread;
    _Atomic bool is_faster;
};

enum end { SOURCE, WINDOW, SINK, ENDS };

struct probe {
    struct rail_user user;
    const struct direct *direct;
    struct transport *transport;
    struct rail *rail;
    struct read read;
    struct {
        struct region region;
        void *pin;
    } ends[ENDS];
};

static bool fetch(struct far_memory *memory, void *to, const void *from, size_t size)
{
    const struct direct *direct = container_of(memory, struct direct, memory);
    return devices_copy(direct->devices, direct->gpu, (char *)from, to, size, LAYOUT_READ) == 0;
}

static void ignore_batch(struct rail_user *user, const char *bytes, size_t size)
{
    (void)user, (void)bytes, (void)size;
}

static void ignore_notice(struct rail_user *user)
{
    (void)user;
}

/* These return NULL, or the obstacle. */
static const char *set_up(struct probe *probe)
{
    const struct devices *devices = probe->direct->devices;
    struct transport *transport = probe->transport =
        transport_open(PATH_RDMA, probe->direct->port, 0, devices->settings, 1);
    struct writer offer = {0};
    if (transport && (probe->rail = transport->methods->prepare(transport, devices->self, &offer)))
        probe->rail->user = &probe->user;
    bool is_connected =
        probe->rail && transport->methods->connect(probe->rail, reader_of(offer.data, offer.size));
    writer_free(&offer);
    if (!is_connected)
        return convoy_last_error();
    for (int i = 0; i < ENDS; i++) {
        struct region *region = &probe->ends[i].region;
        if (!(probe->ends[i].pin = transport->methods->pin(transport, region, &region->key)))
            return region->far ? "the card cannot reach the GPU (is nvidia-peermem loaded?)"
                               : "memory cannot be pinned";
    }
    return NULL;
}

static const char *time_read(struct probe *probe, enum end to, enum end from, int64_t *total)
{
    const struct region *source = &probe->ends[from].region;
    int64_t start = clock_now();
    probe->read = (struct read){.to = probe->ends[to].region.base,
                                .pin = probe->ends[to].pin,
                                .size = PROBE_SIZE,
                                .is_far = to == WINDOW};
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the lack of a rail is an obstacle */
    probe->rail->network->read(probe->rail, &probe->read, (uintptr_t)source->base,
                               reader_of(source->key.data, source->key.size));
    while (!probe->read.has_ended && !probe->rail->error && clock_now() < start + PROBE_PATIENCE)
        probe->transport->methods->progress(probe->transport);
    *total += clock_now() - start;
    return probe->rail->error ? probe->rail->error : probe->read.has_ended ? NULL : "a read hangs";
}

/* The GPU must see what the card has written, too. */
static const char *try_once(struct probe *probe, int trial, int64_t *direct, int64_t *staged)
{
    char *source = probe->ends[SOURCE].region.base, *sink = probe->ends[SINK].region.base;
    const struct region *window = &probe->ends[WINDOW].region;
    const char *obstacle;
    if ((obstacle = time_read(probe, SINK, SOURCE, staged)) ||
        (obstacle = time_read(probe, SOURCE, SINK, staged)))
        return obstacle;
    for (size_t i = 0; i < PROBE_SIZE; i++)
        source[i] = (char)(i % 251 + (size_t)trial + 1);
    if ((obstacle = time_read(probe, WINDOW, SOURCE, direct)) ||
        (obstacle = time_read(probe, SINK, WINDOW, direct)))
        return obstacle;
    bool is_right = memcmp(sink, source, PROBE_SIZE) == 0 &&
                    fetch(window->far, sink, window->base, PROBE_SIZE) &&
                    memcmp(sink, source, PROBE_SIZE) == 0;
    return is_right ? NULL : "it gives wrong bytes";
}

static const char *measure(struct probe *probe)
{
    int64_t best_direct = NEVER, best_staged = NEVER;
    for (int trial = 0; trial < TRIALS; trial++) {
        int64_t direct = 0, staged = 0;
        const char *obstacle = try_once(probe, trial, &direct, &staged);
        if (obstacle)
            return obstacle;
        best_direct = MIN(best_direct, direct);
        best_staged = MIN(best_staged, staged);
    }
    return (double)best_direct < TOLERANCE * (double)best_staged ? NULL : "it is slower";
}

static void tear_down(struct probe *probe)
{
    if (probe->rail)
        probe->rail->methods->close(probe->rail);
    for (int i = 0; i < ENDS; i++) {
        if (probe->ends[i].pin)
            probe->transport->methods->unpin(probe->transport, probe->ends[i].pin);
        writer_free(&probe->ends[i].region.key);
    }
    if (probe->transport)
        probe->transport->methods->destroy(probe->transport);
}

static void *run(void *argument)
{
    struct direct *direct = argument;
    const struct devices *devices = direct->devices;
    struct probe probe = {.user = {ignore_batch, ignore_notice}, .direct = direct};
    char *host = calloc(2, PROBE_SIZE);
    if (!host)
        return NULL;
    probe.ends[SOURCE].region = (struct region){.base = host, .size = PROBE_SIZE};
    probe.ends[SINK].region = (struct region){.base = host + PROBE_SIZE, .size = PROBE_SIZE};
    probe.ends[WINDOW].region =
        (struct region){.base = window_spare(devices->gpus[direct->gpu].window),
                        .size = PROBE_SIZE,
                        .far = &direct->memory};
    const char *obstacle = set_up(&probe);
    obstacle = obstacle ? obstacle : measure(&probe);
    log_line(&devices->settings->log, LOG_INFO, "GPU %d and %s %s GPUDirect%s%s", direct->gpu - 1,
             direct->port, obstacle ? "do without" : "use", obstacle ? ": " : "",
             obstacle ? obstacle : "");
    direct->is_faster = !obstacle;
    tear_down(&probe);
    free(host);
    return NULL;
}

bool direct_is_faster(struct devices *devices, int gpu, const char *port)
{
    struct gpu *own = &devices->gpus[gpu];
    struct window_key key;
    if (own->direct || !window_find_key(devices, gpu, &key))
        return own->direct && own->direct->is_faster;
    struct direct *direct = own->direct = malloc(sizeof *direct);
    if (!direct)
        return false;
    *direct = (struct direct){.memory = {fetch}, .devices = devices, .gpu = gpu};
    text_copy(direct->port, sizeof direct->port, port);
    direct->has_thread =
        process_start_thread(&direct->thread, "convoy-direct", run, direct) == CONVOY_OK;
    return false;
}

struct far_memory *direct_memory(const struct devices *devices, int gpu)
{
    return &devices->gpus[gpu].direct->memory;
}

bool direct_is_used(const struct devices *devices)
{
    for (int gpu = 1; gpu < GPU_LIMIT; gpu++)
        if (devices->gpus[gpu].direct && devices->gpus[gpu].direct->is_faster)
            return true;
    return false;
}

void directs_destroy(struct devices *devices)
{
    for (struct gpu *gpu = devices->gpus; gpu < devices->gpus + GPU_LIMIT; gpu++) {
        if (gpu->direct && gpu->direct->has_thread)
            pthread_join(gpu->direct->thread, NULL);
        free(gpu->direct);
    }
}
