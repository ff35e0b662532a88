/* The collectives as work. A size is that of one rank's part. */
#include "workload.h"

/* How many parts a buffer has, and where. */
enum extent { NOTHING, ONE, ONE_AT_ROOT, ONE_BUT_AT_ROOT, ALL, ALL_AT_ROOT };

static const struct {
    enum extent input, output;
} extents[COLLECTIVE_COUNT] = {
    [ALLREDUCE] = {ONE, ONE},       [REDUCE] = {ONE, ONE_AT_ROOT},
    [REDUCE_SCATTER] = {ALL, ONE},  [BROADCAST] = {ONE_AT_ROOT, ONE_BUT_AT_ROOT},
    [ALLGATHER] = {ONE, ALL},       [ALLTOALL] = {ALL, ALL},
    [GATHER] = {ONE, ALL_AT_ROOT},  [SCATTER] = {ALL_AT_ROOT, ONE},
    [BARRIER] = {NOTHING, NOTHING},
};

static bool has_all(enum extent extent)
{
    return extent == ALL || extent == ALL_AT_ROOT;
}

static int parts_in(const struct workload *workload, enum extent extent)
{
    bool absent = workload->rank == ROOT ? extent == ONE_BUT_AT_ROOT
                                         : extent == ONE_AT_ROOT || extent == ALL_AT_ROOT;
    if (absent || extent == NOTHING)
        return 0;
    return has_all(extent) ? workload->ranks : 1;
}

/* Bus bandwidth counts the parts that the busiest rank of an ideal algorithm must send or get. */
static double bus_parts(enum collective collective, int ranks)
{
    if (collective == ALLREDUCE)
        return 2.0 * (ranks - 1) / ranks;
    if (has_all(extents[collective].input) || has_all(extents[collective].output))
        return ranks - 1;
    return ranks > 1;
}

struct shape collective_shape(const struct workload *workload, size_t bytes)
{
    enum collective collective = workload->work->collective;
    return (struct shape){
        .part_bytes = bytes,
        .input_parts = parts_in(workload, extents[collective].input),
        .output_parts = parts_in(workload, extents[collective].output),
        .messages = 1,
        .traffic = bus_parts(collective, workload->ranks) * (double)bytes,
    };
}

static void call(const struct workload *workload)
{
    workload->library->collectives[workload->work->collective](&workload->in, &workload->out);
}

void collective_check(const struct workload *workload)
{
    enum collective collective = workload->work->collective;
    int source_part = has_all(extents[collective].input) ? workload->rank : 0;
    for (int part = 0; part < workload->shape.output_parts; part++)
        workload_expect(workload, part, has_all(extents[collective].output) ? part : ROOT,
                        source_part);
}

static struct memory within(struct memory memory, size_t offset)
{
    return (struct memory){memory.host + offset, memory.place + offset, memory.bytes - offset};
}

struct workload collective_in_place(const struct workload *workload)
{
    struct workload copy = *workload;
    struct shape shape = workload->shape;
    enum collective collective = workload->work->collective;
    bool cuts_input = has_all(extents[collective].input),
         cuts_output = has_all(extents[collective].output);
    size_t own = (size_t)workload->rank * shape.part_bytes;
    if (shape.input_parts == 0 || shape.output_parts == 0 || (cuts_input && cuts_output))
        return copy;
    if (cuts_output)
        copy.input = within(copy.output, own);
    else
        copy.output = within(copy.input, cuts_input ? own : 0);
    workload_describe_buffers(&copy);
    return copy;
}

#define WORK(which, ...)                                                             \
    {                                                                                \
        collective_shape, call, collective_check, .collective = (which), __VA_ARGS__ \
    }

const struct work allreduce_work =
    WORK(ALLREDUCE, .figure = LATENCY_AND_BUS_BANDWIDTH, .sums = true);
const struct work reduce_work = WORK(REDUCE, .figure = LATENCY_AND_BUS_BANDWIDTH, .sums = true);
const struct work reduce_scatter_work =
    WORK(REDUCE_SCATTER, .figure = LATENCY_AND_BUS_BANDWIDTH, .sums = true);
const struct work broadcast_work = WORK(BROADCAST, .figure = LATENCY_AND_BUS_BANDWIDTH);
const struct work allgather_work = WORK(ALLGATHER, .figure = LATENCY_AND_BUS_BANDWIDTH);
const struct work alltoall_work = WORK(ALLTOALL, .figure = LATENCY_AND_BUS_BANDWIDTH);
const struct work gather_work = WORK(GATHER, .figure = LATENCY_AND_BUS_BANDWIDTH);
const struct work scatter_work = WORK(SCATTER, .figure = LATENCY_AND_BUS_BANDWIDTH);
const struct work barrier_work = WORK(BARRIER, .figure = LATENCY);
