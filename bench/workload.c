/* The memory and the timing that all kinds of work share, after the OSU micro-benchmarks. */
#include "workload.h"

#include "gpu.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    PART_SHIFT = 1009, /* between the phases of neighbouring parts */
    MOST_ITERATIONS = 1 << 20,
    UNCACHED_BYTES = 64 << 20, /* from here on, an iteration warms nothing up for the next */
};

void workload_check_options(const struct options *options)
{
    const struct mode *mode = options->mode;
    int ranks;
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (mode->work->many_pairs && (ranks < 2 || options->pairs > ranks / 2))
        quit(EXIT_USAGE, "%s needs two ranks for each pair, and has %d", mode->name, ranks);
    if (mode->work->paired && !mode->work->many_pairs && ranks != 2)
        quit(EXIT_USAGE, "%s needs 2 ranks, not %d: start it with mpirun -n 2", mode->name, ranks);
    if (!options->versus_mpi && !options->versus_nccl)
        return;
    if (options->versus_mpi && (mode->work->sums || mode->work->typed) &&
        mpi_datatype(options->dtype) == MPI_DATATYPE_NULL)
        quit(EXIT_USAGE, "--vs-mpi: MPI has no %s", convoy_dtype_name(options->dtype));
    for (int i = 0; i < options->size_count; i++)
        if (options->sizes[i] > INT_MAX)
            quit(EXIT_USAGE, "--vs-%s takes sizes below 2 GiB, since MPI counts in int",
                 options->versus_mpi ? "mpi" : "nccl");
}

static void provide(const struct workload *workload, struct memory *memory)
{
    const struct options *options = workload->options;
    if (options->library_memory)
        memory->host = memset(workload->library->allocate(memory->bytes), 0xff, memory->bytes);
    else
        memory->host = allocate(memory->bytes);
    memory->place = gpu_place(memory->host, memory->bytes, options->placements[workload->rank > 0]);
}

static void release(const struct workload *workload, const struct memory *memory)
{
    if (workload->options->library_memory)
        workload->library->release(memory->host);
    else
        free(memory->host);
}

static void grow(struct memory *memory, size_t bytes)
{
    memory->bytes = bytes > memory->bytes ? bytes : memory->bytes;
}

static void provide_buffers(struct workload *workload)
{
    const struct options *options = workload->options;
    workload->input.bytes = workload->output.bytes = 1;
    for (int i = 0; i < options->size_count; i++) {
        struct shape shape = workload->work->shape(workload, options->sizes[i]);
        grow(&workload->input, shape.part_bytes * (size_t)shape.input_parts);
        grow(&workload->output, shape.part_bytes * (size_t)shape.output_parts);
    }
    provide(workload, &workload->input);
    if (options->in_place)
        workload->output = workload->input;
    else
        provide(workload, &workload->output);
}

void workload_create(struct workload *workload, const struct options *options,
                     const struct library *library, convoy_dtype dtype,
                     const struct workload *rival)
{
    *workload = (struct workload){
        .options = options,
        .work = options->mode->work,
        .library = library,
        .dtype = dtype,
        .sum = pattern_of_sum(dtype),
    };
    MPI_Comm_rank(MPI_COMM_WORLD, &workload->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &workload->ranks);
    int rank = workload->rank,
        pairs = workload->pairs = options->pairs ? options->pairs : workload->ranks / 2;
    workload->partner = rank < pairs ? rank + pairs : rank < 2 * pairs ? rank - pairs : -1;
    workload->sent = allocate((size_t)workload->ranks * sizeof *workload->sent);
    for (int sender = 0; sender < workload->ranks; sender++)
        workload->sent[sender] = workload->work->sums
                                     ? pattern_of_term(dtype, sender, workload->ranks)
                                     : pattern_of_sender(dtype, sender);
    workload->owns_memory = !rival || options->library_memory;
    if (workload->owns_memory) {
        provide_buffers(workload);
    } else {
        workload->input = rival->input;
        workload->output = rival->output;
    }
}

void workload_destroy(struct workload *workload)
{
    for (int rank = 0; rank < workload->ranks; rank++)
        pattern_free(&workload->sent[rank]);
    pattern_free(&workload->sum);
    free(workload->sent);
    free(workload->out_parts);
    free(workload->times);
    if (workload->owns_memory)
        release(workload, &workload->input);
    if (workload->owns_memory && !workload->options->in_place)
        release(workload, &workload->output);
}

static size_t phase_of(const struct workload *workload, int part)
{
    return workload->phase + (size_t)part * PART_SHIFT;
}

static void write_parts(const struct workload *workload)
{
    size_t bytes = workload->shape.part_bytes;
    for (int part = 0; part < workload->shape.input_parts; part++)
        pattern_fill(&workload->sent[workload->rank], phase_of(workload, part),
                     workload->input.host + (size_t)part * bytes, bytes);
}

void workload_reject(const struct workload *workload, int64_t element, int part)
{
    quit(1, "%s gave rank %d a wrong result at element %" PRId64 " of part %d, at size %zu",
         workload->library->name, workload->rank, element, part, workload->size);
}

void workload_expect(const struct workload *workload, int part, int sender, int source_part)
{
    workload_expect_bytes(workload, part, sender, source_part, workload->shape.part_bytes);
}

void workload_expect_bytes(const struct workload *workload, int part, int sender, int source_part,
                           size_t bytes)
{
    const struct pattern *pattern = workload->work->sums ? &workload->sum : &workload->sent[sender];
    int64_t wrong = pattern_find_error(
        pattern, phase_of(workload, source_part),
        workload->output.host + (size_t)part * workload->shape.part_bytes, bytes);
    if (wrong >= 0)
        workload_reject(workload, wrong, part);
}

static void write_input(struct workload *workload)
{
    workload->phase++;
    write_parts(workload);
    gpu_copy(workload->input.place, workload->input.host,
             workload->shape.part_bytes * (size_t)workload->shape.input_parts);
}

/* Each library uses its own. A rank that spun in MPI's would take the core from one that is still
 * being timed in Convoy, where ranks outnumber cores. */
static void barrier(const struct workload *workload)
{
    workload->library->collectives[BARRIER](NULL, NULL);
}

/* Seconds for `count` iterations back to back, from a common start. `each` may be NULL. */
static double time_iterations(const struct workload *workload, int count, double *each)
{
    barrier(workload);
    double start = now(), last = start;
    for (int i = 0; i < count; i++) {
        workload->work->iterate(workload);
        if (each) {
            each[i] = now() - last;
            last += each[i];
        }
    }
    return now() - start;
}

static size_t output_bytes(const struct workload *workload)
{
    return workload->shape.part_bytes * (size_t)workload->shape.output_parts;
}

static void check_output(const struct workload *workload)
{
    gpu_copy(workload->output.host, workload->output.place, output_bytes(workload));
    workload->work->check(workload);
}

static double run(struct workload *workload, int count, double *each)
{
    bool rewrite = workload->options->rewrite;
    if (workload->work->paired && !rewrite)
        return time_iterations(workload, count, each);
    double seconds = 0;
    for (int i = 0; i < count; i++) {
        if (rewrite) {
            /* Nobody competes for memory bandwidth with a rank that is still being timed. */
            barrier(workload);
            write_input(workload);
        }
        seconds += time_iterations(workload, 1, each ? each + i : NULL);
        if (workload->options->validates_each) {
            barrier(workload);
            check_output(workload);
        }
    }
    return seconds;
}

static void begin_round(struct workload *workload)
{
    memset(workload->output.host, 0xff, output_bytes(workload));
    gpu_copy(workload->output.place, workload->output.host, output_bytes(workload));
    if (!workload->options->rewrite)
        write_input(workload);
    if (workload->work->begin)
        workload->work->begin(workload);
}

static void end_round(const struct workload *workload)
{
    barrier(workload);
    if (workload->work->end)
        workload->work->end(workload);
    check_output(workload);
}

static double try_iterations(struct workload *workload, int count)
{
    double start = now();
    run(workload, count, NULL);
    barrier(workload);
    return max_over_ranks(now() - start);
}

/* A trial may open a path, touch pages or be preempted, and rounds sized by it would be too short
 * to time. So one that seems long enough is repeated, and the fastest counts. */
static int count_iterations(struct workload *workload)
{
    double wanted = workload->options->round_ms / 1e3;
    int trials = workload->size >= UNCACHED_BYTES        ? 1
                 : workload->size >= UNCACHED_BYTES / 16 ? 2
                                                         : 4;
    for (int count = 1;; count *= 4) {
        double seconds = INFINITY;
        for (int trial = 0; trial < trials && seconds >= wanted / 4; trial++)
            seconds = fmin(seconds, try_iterations(workload, count));
        if (seconds >= wanted / 4 || count >= MOST_ITERATIONS)
            return (int)fmin(ceil(count * wanted / seconds), MOST_ITERATIONS);
    }
}

void workload_describe_buffers(struct workload *workload)
{
    struct shape shape = workload->shape;
    char *input = workload->input.place, *output = workload->output.place;
    workload->in = describe(input, shape.part_bytes, shape.input_parts, workload->dtype);
    workload->out = describe(output, shape.part_bytes, shape.output_parts, workload->dtype);
    if (!workload->work->paired)
        return;
    free(workload->out_parts);
    workload->out_parts = allocate((size_t)shape.output_parts * sizeof *workload->out_parts);
    for (int part = 0; part < shape.output_parts; part++)
        workload->out_parts[part] = describe(output + (size_t)part * shape.part_bytes,
                                             shape.part_bytes, 1, workload->dtype);
}

void workload_describe_size(struct workload *workload, int size_index)
{
    workload->size_index = size_index;
    workload->size = workload->options->sizes[size_index];
    workload->shape = workload->work->shape(workload, workload->size);
    workload->time_count = 0;
    workload_describe_buffers(workload);
}

void workload_set_size(struct workload *workload, int size_index)
{
    const struct options *options = workload->options;
    workload_describe_size(workload, size_index);
    if (workload->iterations[size_index] > 0)
        return;
    begin_round(workload);
    if (options->iterations > 0)
        run(workload, options->iterations, NULL);
    workload->iterations[size_index] =
        options->iterations > 0 ? options->iterations : count_iterations(workload);
    end_round(workload);
}

/* Turns each rank's seconds for iterations into the mean for one message. As in OSU, that is over
 * the senders of a bandwidth, and never over ranks that are left without a partner. */
static void average(const struct workload *workload, double *seconds, int count)
{
    const struct work *work = workload->work;
    int counted =
        !work->paired ? workload->ranks : workload->pairs * (work->figure == BANDWIDTH ? 1 : 2);
    for (int i = 0; i < count; i++)
        seconds[i] = workload->rank < counted ? seconds[i] / workload->shape.messages / counted : 0;
    MPI_Allreduce(MPI_IN_PLACE, seconds, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static double *make_room_for_times(struct workload *workload, int count)
{
    workload->time_count += (size_t)count;
    workload->times = reallocarray(workload->times, workload->time_count, sizeof *workload->times);
    if (!workload->times)
        quit(1, "cannot keep the times of %zu iterations", workload->time_count);
    return memset(workload->times + workload->time_count - count, 0,
                  (size_t)count * sizeof(double));
}

double workload_round(struct workload *workload)
{
    int iterations = workload->iterations[workload->size_index], warmup = workload->options->warmup;
    if (warmup < 0)
        warmup = iterations / 10 + (workload->size < UNCACHED_BYTES);
    double *each =
        workload->options->tail_count > 0 ? make_room_for_times(workload, iterations) : NULL;
    begin_round(workload);
    run(workload, warmup, NULL);
    double seconds = run(workload, iterations, each) / iterations;
    end_round(workload);
    if (each)
        average(workload, each, iterations);
    workload->least = -max_over_ranks(-seconds) / workload->shape.messages;
    workload->greatest = max_over_ranks(seconds) / workload->shape.messages;
    average(workload, &seconds, 1);
    /* Of one pair, the slower rank's clock is the one that has seen every message arrive. */
    return workload->work->paired && !workload->work->many_pairs ? workload->greatest : seconds;
}

double workload_stream(struct workload *workload, int warmup, int iterations)
{
    begin_round(workload);
    time_iterations(workload, warmup, NULL);
    double seconds = time_iterations(workload, iterations, NULL);
    barrier(workload);
    return seconds / iterations;
}

void workload_check_once(struct workload *workload)
{
    begin_round(workload);
    time_iterations(workload, 1, NULL);
    end_round(workload);
}
