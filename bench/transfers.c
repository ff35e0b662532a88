/* Work for two ranks: latency, bw and bibw, after osu_latency, osu_bw and osu_bibw, and matching.
 */
#include "workload.h"

enum {
    WINDOW_BYTES = 64 << 20, /* each receive under way needs memory of its own */
    MATCHED_BYTES = 8,
};

static void check(const struct workload *workload)
{
    for (int part = 0; part < workload->shape.output_parts; part++)
        workload_expect(workload, part, 1 - workload->rank, 0);
}

static struct shape latency_shape(const struct workload *workload, size_t bytes)
{
    (void)workload;
    return (struct shape){bytes, 1, 1, .messages = 2, .traffic = (double)bytes};
}

static void ping_pong(const struct workload *workload)
{
    const struct library *library = workload->library;
    if (workload->rank == 0) {
        library->send(&workload->in, 1, TAG);
        library->receive(workload->out_parts, 1, TAG);
    } else {
        library->receive(workload->out_parts, 0, TAG);
        library->send(&workload->in, 0, TAG);
    }
}

const struct work latency_work = {latency_shape, ping_pong, check, .paired = true};

static int window_for(const struct workload *workload, size_t bytes)
{
    size_t fitting = bytes > WINDOW_BYTES ? 1 : WINDOW_BYTES / (bytes ? bytes : 1);
    return fitting < (size_t)workload->options->window ? (int)fitting : workload->options->window;
}

static struct shape bw_shape(const struct workload *workload, size_t bytes)
{
    int window = window_for(workload, bytes);
    bool sends = workload->rank == 0;
    return (struct shape){bytes, sends, sends ? 0 : window, window, (double)bytes};
}

static struct shape bibw_shape(const struct workload *workload, size_t bytes)
{
    int window = window_for(workload, bytes);
    return (struct shape){bytes, 1, window, window, 2.0 * (double)bytes};
}

static void stream_window(const struct workload *workload)
{
    const struct library *library = workload->library;
    struct shape shape = workload->shape;
    int peer = 1 - workload->rank;
    for (int i = 0; i < shape.output_parts; i++)
        library->start_receive(&workload->out_parts[i], peer, TAG);
    for (int i = 0; i < shape.input_parts * shape.messages; i++)
        library->start_send(&workload->in, peer, TAG);
    library->wait_all();
}

/* A completed send need not have arrived, so a one-way window ends with a reply. */
static void stream_and_reply(const struct workload *workload)
{
    stream_window(workload);
    char memory[4] = {0};
    struct buffer reply = describe(memory, sizeof memory, 1, CONVOY_UINT8);
    if (workload->rank == 0)
        workload->library->receive(&reply, 1, TAG);
    else
        workload->library->send(&reply, 0, TAG);
}

const struct work bw_work = {bw_shape, stream_and_reply, check, .figure = BANDWIDTH,
                             .paired = true};
const struct work bibw_work = {bibw_shape, stream_window, check, .figure = BANDWIDTH,
                               .paired = true};

/* A ping-pong whose receives are each the last of `posted`. The others have tags of their own, and
 * get their messages after the round. */
static struct shape matching_shape(const struct workload *workload, size_t posted)
{
    (void)workload;
    if (posted < 1 || posted > MAX_POSTED)
        quit(EXIT_USAGE, "matching posts from 1 to %d receives, not %zu", MAX_POSTED, posted);
    return (struct shape){MATCHED_BYTES, 1, (int)posted, .messages = 2, .traffic = MATCHED_BYTES};
}

static void post_bystanders(const struct workload *workload)
{
    for (int i = 1; i < workload->shape.output_parts; i++)
        workload->library->start_receive(&workload->out_parts[i], 1 - workload->rank, TAG + i);
}

static void serve_bystanders(const struct workload *workload)
{
    for (int i = 1; i < workload->shape.output_parts; i++)
        workload->library->send(&workload->in, 1 - workload->rank, TAG + i);
    workload->library->wait_all();
}

const struct work matching_work = {matching_shape,  ping_pong,        check,
                                   post_bystanders, serve_bystanders, .unit = "receives",
                                   .paired = true};
