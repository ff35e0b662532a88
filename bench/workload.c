/* The timed loops, after those of osu_latency, osu_bw, osu_bibw and osu_allreduce. */
#include "workload.h"

#include "gpu.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    WINDOW_BYTES = 64 << 20, /* each receive under way needs memory of its own */
    ROUND_BYTES = 256 << 20, /* moved in a round, unless -i says otherwise */
    FEWEST_ITERATIONS = 4,
    MOST_ITERATIONS = 10000,
};

static int clamp(size_t value, int least, int most)
{
    if (value > (size_t)most)
        return most;
    return value < (size_t)least ? least : (int)value;
}

static int window_for(const struct options *options, size_t bytes)
{
    if (options->mode != MODE_BW && options->mode != MODE_BIBW)
        return 1;
    return clamp(WINDOW_BYTES / (bytes ? bytes : 1), 1, options->window);
}

void workload_create(struct workload *workload, const struct options *options)
{
    memset(workload, 0, sizeof *workload);
    workload->options = options;
    MPI_Comm_rank(MPI_COMM_WORLD, &workload->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &workload->ranks);
    if (options->mode == MODE_ALLREDUCE) {
        workload->sent = pattern_of_term(options->dtype, workload->rank, workload->ranks);
        workload->expected = pattern_of_sum(options->dtype);
    } else {
        workload->sent = pattern_of_sender(options->dtype, workload->rank);
        workload->expected = pattern_of_sender(options->dtype, 1 - workload->rank);
    }

    size_t send_bytes = 0, receive_bytes = 0;
    for (int i = 0; i < options->size_count; i++) {
        size_t bytes = options->sizes[i], all = bytes * (size_t)window_for(options, bytes);
        send_bytes = bytes > send_bytes ? bytes : send_bytes;
        receive_bytes = all > receive_bytes ? all : receive_bytes;
    }
    workload->send_memory = allocate(send_bytes);
    workload->receive_memory = allocate(receive_bytes);
    char placement = options->placements[workload->rank > 0];
    workload->send_place = gpu_place(workload->send_memory, send_bytes, placement);
    workload->receive_place = gpu_place(workload->receive_memory, receive_bytes, placement);
    workload->receives = allocate((size_t)options->window * sizeof(struct buffer));
    workload->acknowledgement = describe(workload->acknowledgement_memory,
                                         sizeof workload->acknowledgement_memory, CONVOY_UINT8);
}

void workload_destroy(struct workload *workload)
{
    pattern_free(&workload->sent);
    pattern_free(&workload->expected);
    free(workload->send_memory);
    free(workload->receive_memory);
    free(workload->receives);
}

void workload_set_size(struct workload *workload, size_t bytes)
{
    const struct options *options = workload->options;
    workload->bytes = bytes;
    workload->window = window_for(options, bytes);
    workload->send = describe(workload->send_place, bytes, options->dtype);
    for (int i = 0; i < workload->window; i++)
        workload->receives[i] =
            describe(workload->receive_place + (size_t)i * bytes, bytes, options->dtype);

    size_t messages = (size_t)clamp(ROUND_BYTES / (bytes ? bytes : 1), 1, MOST_ITERATIONS);
    int suitable = clamp(messages / (size_t)workload->window, FEWEST_ITERATIONS, MOST_ITERATIONS);
    workload->iterations = options->iterations > 0 ? options->iterations : suitable;
    workload->warmup = options->warmup >= 0 ? options->warmup : workload->iterations / 10 + 1;
}

static bool sends(const struct workload *workload)
{
    return workload->options->mode != MODE_BW || workload->rank == 0;
}

static bool receives(const struct workload *workload)
{
    return workload->options->mode != MODE_BW || workload->rank == 1;
}

static void ping_pong(const struct workload *workload, const struct library *library)
{
    if (workload->rank == 0) {
        library->send(&workload->send, 1);
        library->receive(workload->receives, 1);
    } else {
        library->receive(workload->receives, 0);
        library->send(&workload->send, 0);
    }
}

static void stream_window(const struct workload *workload, const struct library *library)
{
    int peer = 1 - workload->rank, slots = 0;
    if (receives(workload))
        for (int i = 0; i < workload->window; i++)
            library->start_receive(&workload->receives[i], peer, slots++);
    if (sends(workload))
        for (int i = 0; i < workload->window; i++)
            library->start_send(&workload->send, peer, slots++);
    library->wait_all(slots);

    /* A completed send need not have arrived, so a one-way window ends with a reply. */
    if (!receives(workload))
        library->receive(&workload->acknowledgement, peer);
    if (!sends(workload))
        library->send(&workload->acknowledgement, peer);
}

/* Seconds for `count` iterations back to back, from a common start. */
static double time_iterations(const struct workload *workload, const struct library *library,
                              int count)
{
    enum mode mode = workload->options->mode;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    for (int i = 0; i < count; i++) {
        if (mode == MODE_ALLREDUCE)
            library->sum(&workload->send, workload->receives);
        else if (mode == MODE_LATENCY)
            ping_pong(workload, library);
        else
            stream_window(workload, library);
    }
    return now() - start;
}

static void write_send_buffer(struct workload *workload)
{
    pattern_fill(&workload->sent, ++workload->phase, workload->send_memory, workload->bytes);
    gpu_copy(workload->send_place, workload->send_memory, workload->bytes);
}

static double run(struct workload *workload, const struct library *library, int count)
{
    if (!workload->options->rewrite)
        return time_iterations(workload, library, count);
    double seconds = 0;
    for (int i = 0; i < count; i++) {
        write_send_buffer(workload);
        seconds += time_iterations(workload, library, 1);
    }
    return seconds;
}

static void validate(const struct workload *workload, const struct library *library)
{
    gpu_copy(workload->receive_memory, workload->receive_place,
             workload->bytes * (size_t)workload->window);
    for (int i = 0; i < workload->window; i++) {
        int64_t wrong = pattern_find_error(&workload->expected, workload->phase,
                                           workload->receive_memory + (size_t)i * workload->bytes,
                                           workload->bytes);
        if (wrong >= 0)
            quit(1, "%s gave rank %d a wrong result at element %" PRId64 " of %zu bytes",
                 library->name, workload->rank, wrong, workload->bytes);
    }
}

double workload_round(struct workload *workload, const struct library *library)
{
    write_send_buffer(workload);
    size_t all = workload->bytes * (size_t)workload->window;
    memset(workload->receive_memory, 0xff, all);
    gpu_copy(workload->receive_place, workload->receive_memory, all);
    run(workload, library, workload->warmup);
    double seconds = run(workload, library, workload->iterations) / workload->iterations;

    /* Nobody competes for memory bandwidth with a rank that is still being timed. */
    MPI_Barrier(MPI_COMM_WORLD);
    if (receives(workload))
        validate(workload, library);

    enum mode mode = workload->options->mode;
    if (mode == MODE_ALLREDUCE)
        return mean_over_ranks(seconds);
    /* The slower rank's clock is the one that has seen every message arrive. */
    return max_over_ranks(seconds) / (mode == MODE_LATENCY ? 2 : workload->window);
}
