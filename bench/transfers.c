/* Work for pairs of ranks: latency and bandwidth after OSU's, and matching. */
#include "workload.h"

enum {
    WINDOW_BYTES = 64 << 20, /* each receive under way needs memory of its own */
    MATCHED_BYTES = 8,
};

static void check(const struct workload *workload)
{
    for (int part = 0; part < workload->shape.output_parts; part++)
        workload_expect(workload, part, workload->partner, 0);
}

static struct shape latency_shape(const struct workload *workload, size_t bytes)
{
    int takes_part = workload->partner >= 0;
    return (struct shape){bytes, takes_part, takes_part, .messages = 2, .traffic = (double)bytes};
}

static void ping_pong(const struct workload *workload)
{
    const struct library *library = workload->library;
    int partner = workload->partner;
    if (workload->rank < partner) {
        library->send(&workload->in, partner, TAG);
        library->receive(workload->out_parts, partner, TAG);
    } else if (partner >= 0) {
        library->receive(workload->out_parts, partner, TAG);
        library->send(&workload->in, partner, TAG);
    }
}

const struct work latency_work = {latency_shape, ping_pong, check, .paired = true};
const struct work multi_lat_work = {latency_shape, ping_pong, check, .paired = true,
                                    .many_pairs = true};

static int window_for(const struct workload *workload, size_t bytes)
{
    size_t fitting = bytes > WINDOW_BYTES ? 1 : WINDOW_BYTES / (bytes ? bytes : 1);
    return fitting < (size_t)workload->options->window ? (int)fitting : workload->options->window;
}

static struct shape bw_shape(const struct workload *workload, size_t bytes)
{
    int window = window_for(workload, bytes);
    bool sends = workload->rank < workload->partner, receives = !sends && workload->partner >= 0;
    return (struct shape){bytes, sends, receives ? window : 0, window,
                          (double)bytes * workload->pairs};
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
    int peer = workload->partner;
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
    if (workload->rank < workload->partner)
        workload->library->receive(&reply, workload->partner, TAG);
    else if (workload->partner >= 0)
        workload->library->send(&reply, workload->partner, TAG);
}

const struct work bw_work = {bw_shape, stream_and_reply, check, .figure = BANDWIDTH,
                             .paired = true};
const struct work mbw_mr_work = {bw_shape,       stream_and_reply,  check, .figure = BANDWIDTH,
                                 .paired = true, .many_pairs = true};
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
