/* Runs the steps of one collective for all ranks, on symbols.
 *
 * Element i of rank r's input is a(r) + b(r) * i, modulo 2^64. Sums and slices of such lines are
 * lines, so two numbers stand for a frame of any length, unless it packs several parts. */
#include "trial.h"

#include "sim.h"

#include "tensor/dtype.h"

#include <stdlib.h>
#include <string.h>

/* The fewest with which no schedule deadlocks. */
enum { LINK_FRAMES = 4 };

struct line {
    uint64_t first, slope;
};

struct symbols {
    struct line line;
    uint64_t *elements; /* NULL if `line` gives them */
    uint64_t order;
};

struct sent {
    struct sent *next;
    struct symbols symbols;
    int64_t count, claim, round;
    uint64_t heard;
    bool partial;
    int *unread; /* of the frames that carry the same result */
};

struct player {
    struct collective collective;
    struct exchange exchange;
    struct layout tensor;
    struct line running_sum; /* of the inputs up to its own */
    int64_t *starts, *output_starts;
    struct sent **inbox; /* by source */
    uint8_t *linked;
    uint64_t *buffers[2];
    uint64_t buffer_orders[2];
    bool partial_buffers[2], done, queued;
    int backlog;
    int64_t round, stored;
    uint64_t coverage, bytes_sent;
    uint64_t heard; /* a bit for each rank, modulo 64 */
};

static const struct trial *trial;
static struct player *players;
static struct atlas atlas;
static int64_t *starts, *seat_starts;
static struct line sum_of_inputs;
static uint64_t *bytes_off_host;
static int *ready, ready_count;
static const char *algorithm;
static uint64_t order;

const char *pattern_name(enum pattern pattern)
{
    static const char *const names[] = {
        "allreduce", "reduce",         "broadcast", "sync",    "scan",    "exclusive scan",
        "allgather", "reduce-scatter", "gather",    "scatter", "alltoall"};
    return names[pattern];
}

#define check(condition, rank, text)                                                               \
    require(condition, NULL,                                                                       \
            "collectives: in %s by %s of %" PRId64 "%s %s, %d ranks on %d hosts, "                 \
            "root %d, rank %d %s",                                                                 \
            pattern_name(trial->pattern), algorithm, trial->count, trial->uneven ? " uneven" : "", \
            convoy_dtype_name(trial->dtype), trial->size, atlas.host_count, trial->root, rank,     \
            text)

static struct line advance(struct line line, int64_t elements)
{
    return (struct line){line.first + line.slope * (uint64_t)elements, line.slope};
}

static struct line input_of(int rank)
{
    return (struct line){hash_mix(1, (uint64_t)rank), hash_mix(2, (uint64_t)rank)};
}

static uint64_t element_of(const struct symbols *symbols, int64_t index)
{
    return symbols->elements ? symbols->elements[index] : advance(symbols->line, index).first;
}

static int64_t part_size(int from, int to)
{
    uint64_t draw = hash_mix((uint64_t)from << 32 | (uint64_t)to, (uint64_t)trial->size);
    if (!trial->uneven)
        return trial->count;
    return draw % 4 == 0 ? 0 : (int64_t)(draw / 4 % (uint64_t)(2 * trial->count + 1));
}

/* ---- What the output must be ---- */

static int64_t output_count(int rank)
{
    switch (trial->pattern) {
    case PATTERN_REDUCE:
        return rank == trial->root ? trial->count : 0;
    case PATTERN_BROADCAST:
    case PATTERN_SPREAD:
        return rank == trial->root ? 0 : trial->count;
    case PATTERN_EXCLUSIVE_SCAN:
        return rank == 0 ? 0 : trial->count;
    case PATTERN_GATHER:
        return rank == trial->root ? starts[trial->size] : 0;
    case PATTERN_ALLGATHER:
        return starts[trial->size];
    case PATTERN_REDUCE_SCATTER:
    case PATTERN_SCATTER:
        return starts[rank + 1] - starts[rank];
    case PATTERN_ALLTOALL:
        return players[rank].output_starts[trial->size];
    default:
        return trial->count;
    }
}

static int64_t input_count(int rank)
{
    switch (trial->pattern) {
    case PATTERN_ALLGATHER:
    case PATTERN_GATHER:
        return starts[rank + 1] - starts[rank];
    case PATTERN_SCATTER:
        return rank == trial->root ? starts[trial->size] : 0;
    case PATTERN_REDUCE_SCATTER:
    case PATTERN_ALLTOALL:
        return players[rank].starts[trial->size];
    default:
        return trial->count;
    }
}

static int owner_of(const int64_t *list, int64_t index)
{
    int low = 0, high = trial->size;
    while (high - low > 1)
        *(list[(low + high) / 2] <= index ? &low : &high) = (low + high) / 2;
    return low;
}

static struct line expected_at(int rank, int64_t index)
{
    const int64_t *list = players[rank].output_starts;
    int from = owner_of(list, index);
    switch (trial->pattern) {
    case PATTERN_BROADCAST:
    case PATTERN_SPREAD:
        return advance(input_of(trial->root), index);
    case PATTERN_ALLGATHER:
    case PATTERN_GATHER:
        return advance(input_of(from), index - list[from]);
    case PATTERN_REDUCE_SCATTER:
        return advance(sum_of_inputs, starts[rank] + index);
    case PATTERN_SCATTER:
        return advance(input_of(trial->root), starts[rank] + index);
    case PATTERN_ALLTOALL:
        return advance(input_of(from), players[from].starts[rank] + index - list[from]);
    case PATTERN_SCAN:
    case PATTERN_EXCLUSIVE_SCAN:
        return advance(players[rank - (trial->pattern == PATTERN_EXCLUSIVE_SCAN)].running_sum,
                       index);
    default:
        return advance(sum_of_inputs, index);
    }
}

static void store_output(int rank, const struct step *step, const struct symbols *result)
{
    struct player *player = &players[rank];
    check(!step->partial_result && step->to >= 0 && step->to + step->count <= output_count(rank),
          rank, "stores a partial result, or outside its output");
    /* Two points fix a line. */
    for (int64_t i = 0; i < step->count;
         i += result->elements || i > 0 ? 1 : MAX(step->count - 1, 1))
        check(element_of(result, i) == expected_at(rank, step->to + i).first, rank,
              "stores a wrong result");
    /* Ranges that tile the output cancel out, but for its two ends. */
    uint64_t range =
        hash_mix(3, (uint64_t)(step->to + step->count)) - hash_mix(3, (uint64_t)step->to);
    player->coverage += range;
    order += range * hash_mix(result->order, (uint64_t)rank);
    player->stored += step->count;
}

/* ---- Steps ---- */

static void wake(int rank)
{
    if (!players[rank].queued)
        ready[ready_count++] = rank;
    players[rank].queued = true;
}

static bool can_run(int rank, const struct step *step)
{
    for (int i = 0; i < step->source_count; i++)
        if (step->sources[i] >= 0 && !players[rank].inbox[step->sources[i]])
            return false;
    if (players[rank].collective.schedule->in_pieces)
        return step->target_count == 0 || players[rank].backlog < BACKLOG;
    for (int i = 0; i < step->target_count; i++) {
        int frames = 0;
        for (const struct sent *sent = players[step->targets[i]].inbox[rank]; sent;
             sent = sent->next)
            frames++;
        bool is_far = atlas.hosts[rank] != atlas.hosts[step->targets[i]];
        if (frames == LINK_FRAMES + is_far * 2 * players[step->targets[i]].exchange.depth)
            return false;
    }
    return true;
}

static size_t bytes_of(const struct player *player, int64_t count, bool partial)
{
    convoy_dtype dtype = player->collective.schedule->task.dtype;
    return (size_t)count * dtype_size(partial ? dtype_accumulator(dtype) : dtype);
}

static uint64_t *buffer_at(int rank, int place, int64_t start, int64_t count, bool partial)
{
    struct player *player = &players[rank];
    check(player->collective.schedule->needs_scratch && start >= 0 &&
              bytes_of(player, start + count, partial) <= FRAME_MAX,
          rank, "goes outside its scratch buffer");
    uint64_t **buffer = &player->buffers[place == PLACE_PACKET];
    if (!*buffer)
        /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): trials have real dtypes */
        *buffer = allocate(FRAME_MAX / dtype_size(trial->dtype), sizeof **buffer);
    return *buffer + start;
}

static uint64_t *copy_of(const uint64_t *elements, int64_t count)
{
    size_t size = (size_t)count * sizeof *elements;
    return elements ? memcpy(allocate(size + 1, 1), elements, size) : NULL;
}

static struct symbols receive(int rank, int source, int64_t count, int64_t claim, bool partial)
{
    struct player *player = &players[rank];
    struct sent *sent = player->inbox[source];
    check(sent && sent->count == count && sent->claim == claim && sent->partial == partial, rank,
          "gets another frame than it expects");
    struct symbols symbols = sent->symbols;
    player->round = MAX(player->round, sent->round);
    player->heard |= sent->heard;
    player->inbox[source] = sent->next;
    if (sent->unread && --*sent->unread == 0) {
        free(sent->unread);
        players[source].backlog--;
    }
    free(sent);
    wake(source);
    return symbols;
}

static struct symbols take_source(int rank, const struct step *step, int index)
{
    int place = step->sources[index];
    bool partial = step->partial_sources >> index & 1;
    if (place >= 0)
        return receive(rank, place, step->count, step->claim, partial);
    if (step->count == 0)
        return (struct symbols){0};
    if (place == PLACE_INPUT) {
        check(!partial && step->from >= 0 && step->from + step->count <= input_count(rank), rank,
              "reads outside its input");
        return (struct symbols){advance(input_of(rank), step->from), .order = (uint64_t)rank};
    }
    check(place != PLACE_OUTPUT && partial == players[rank].partial_buffers[place == PLACE_PACKET],
          rank, "reads its output, or takes a buffer for what it is not");
    return (struct symbols){
        .elements = copy_of(buffer_at(rank, place, step->from, step->count, partial), step->count),
        .order = players[rank].buffer_orders[place == PLACE_PACKET]};
}

/* Takes over `term`. */
static void add(struct symbols *sum, struct symbols term, int64_t count)
{
    uint64_t *elements = sum->elements ? sum->elements : term.elements;
    for (int64_t i = 0; elements && i < count; i++)
        elements[i] = element_of(sum, i) + element_of(&term, i);
    if (elements != term.elements)
        free(term.elements);
    *sum = (struct symbols){{sum->line.first + term.line.first, sum->line.slope + term.line.slope},
                            elements,
                            hash_mix(hash_mix(4, sum->order), term.order)};
}

static void send(int rank, int target, const struct step *step, const struct symbols *result,
                 int *unread)
{
    struct player *player = &players[rank];
    size_t bytes = bytes_of(player, step->count, step->partial_result);
    check(target != rank && bytes <= (unread ? PIECE_MAX : FRAME_MAX), rank,
          "sends to itself, or too much at once");
    if (step->lands_at >= 0 && step->count > 0)
        check(!step->partial_result && step->lands_at + step->count <= output_count(target) &&
                  element_of(result, 0) == expected_at(target, step->lands_at).first,
              rank, "has a frame land in the wrong place");
    struct sent **end = &players[target].inbox[rank];
    while (*end)
        end = &(*end)->next;
    *end = allocate(1, sizeof **end);
    **end = (struct sent){
        .symbols = {result->line, copy_of(result->elements, step->count), result->order},
        .count = step->count,
        .claim = step->claim,
        .round = player->round + 1,
        .heard = player->heard,
        .partial = step->partial_result};
    (*end)->unread = unread;
    player->linked[target] = players[target].linked[rank] = true;
    player->bytes_sent += bytes;
    if (atlas.hosts[target] != atlas.hosts[rank])
        bytes_off_host[atlas.hosts[rank]] += bytes;
    wake(target);
}

static void run_step(int rank, const struct step *step)
{
    check(step->count >= 0 && step->source_count <= STEP_MAX_PEERS &&
              step->target_count <= STEP_MAX_PEERS &&
              (step->reduce ||
               (step->source_count == 1 && step->partial_sources == step->partial_result)),
          rank, "has a malformed step");
    struct symbols result = take_source(rank, step, 0);
    for (int i = 1; i < step->source_count; i++)
        add(&result, take_source(rank, step, i), step->count);
    int *unread = NULL;
    if (step->target_count > 0 && players[rank].collective.schedule->in_pieces) {
        *(unread = allocate(1, sizeof *unread)) = step->target_count;
        players[rank].backlog++;
    }
    for (int i = 0; i < step->target_count; i++)
        send(rank, step->targets[i], step, &result, unread);
    if (step->count > 0 && step->store == PLACE_OUTPUT) {
        store_output(rank, step, &result);
    } else if (step->count > 0 && step->store != PLACE_NONE) {
        uint64_t *buffer =
            buffer_at(rank, step->store, step->to, step->count, step->partial_result);
        for (int64_t i = 0; i < step->count; i++)
            buffer[i] = element_of(&result, i);
        players[rank].partial_buffers[step->store == PLACE_PACKET] = step->partial_result;
        players[rank].buffer_orders[step->store == PLACE_PACKET] = result.order;
    }
    free(result.elements);
}

/* ---- The whole ---- */

/* Of the parts that one rank sends, or receives. */
static int64_t *list_starts(int rank, bool sent)
{
    int64_t *list = allocate((size_t)trial->size + 1, sizeof *list);
    for (int other = 0; other < trial->size; other++)
        list[other + 1] = list[other] + (sent ? part_size(rank, other) : part_size(other, rank));
    return list;
}

static void seat_player(int rank)
{
    struct player *player = &players[rank];
    bool own_parts = trial->pattern == PATTERN_ALLTOALL && trial->uneven;
    player->starts = own_parts ? list_starts(rank, true) : starts;
    player->output_starts = own_parts ? list_starts(rank, false) : starts;
    player->inbox = allocate((size_t)trial->size, sizeof(struct sent *));
    player->linked = allocate((size_t)trial->size, 1);
    player->heard = UINT64_C(1) << rank % 64;
    player->exchange = (struct exchange){.rank = rank, .size = trial->size, .atlas = atlas};
    player->exchange.depth = task_shares_depth(trial->pattern, trial->size)
                                 ? trial->depth
                                 : (int)random_between(0, trial->depth);
    player->tensor = (struct layout){
        .dtype = trial->dtype, .count = trial->count, .size = trial->depth ? LENDING_MIN_BYTES : 0};

    struct task *task = &player->collective.task;
    collective_describe(&player->collective, trial->pattern, &player->tensor, NULL, 1);
    task->root = trial->root;
    task->allows_pieces = trial->in_pieces;
    if (trial->pattern >= PATTERN_ALLGATHER && !own_parts)
        task->count = starts[trial->size];
    if (trial->uneven) {
        task->starts = player->starts;
        task->output_starts = own_parts ? player->output_starts : NULL;
        task->seat_starts = own_parts ? NULL : seat_starts;
    }
    collective_start(&player->collective, &player->exchange);
    sum_of_inputs.first += input_of(rank).first;
    sum_of_inputs.slope += input_of(rank).slope;
    player->running_sum = sum_of_inputs;
    wake(rank);
}

static void set_up(struct costs *costs)
{
    size_t size = (size_t)trial->size;
    require(atlas_build(&atlas, trial->hosts, trial->size), NULL, "the simulator's needs: memory");
    players = allocate(size, sizeof *players);
    ready = allocate(size, sizeof *ready);
    bytes_off_host = allocate(size, sizeof *bytes_off_host);
    starts = list_starts(0, true);
    seat_starts = allocate(size + 1, sizeof *seat_starts);
    for (int seat = 0; seat < trial->size; seat++)
        seat_starts[seat + 1] =
            seat_starts[seat] + part_size(0, atlas_rank_at(&atlas, trial->root, seat));
    sum_of_inputs = (struct line){0};
    for (int rank = 0; rank < trial->size; rank++)
        seat_player(rank);

    struct schedule schedule = {.task = players->collective.task};
    schedule.task.atlas = &atlas;
    schedule.task.dtype = trial->dtype;
    if (trial->pattern < PATTERN_ALLGATHER)
        schedule.task.count = trial->count;
    costs->algorithm = algorithm = schedule_plan(&schedule);
    costs->needs_scratch = schedule.needs_scratch;
}

static void check_end(int rank)
{
    struct player *player = &players[rank];
    int64_t count = output_count(rank);
    check(player->done, rank, "waits for ever");
    check(player->stored == count &&
              player->coverage == hash_mix(3, (uint64_t)count) - hash_mix(3, 0),
          rank, "does not write each element once");
    struct debt debt = {0};
    collective_leave_debt(&player->collective, &debt);
    check(debt.ranks_left == 0 || count == 0 || trial->pattern == PATTERN_SCATTER, rank,
          "receives, but puts off its proof");
    for (int other = 0; other < trial->size; other++) {
        if (debt.ranks_left > 0 && other != rank)
            free(receive(rank, other, 0, 0, false).elements);
        check(!player->inbox[other], rank, "leaves a frame unread");
    }
    check(__builtin_popcountll(player->heard) == MIN(trial->size, 64), rank,
          "ends without having heard from every rank");
}

static void clear_away(struct costs *costs)
{
    for (int rank = 0; rank < trial->size; rank++) {
        struct player *player = &players[rank];
        int links = 0;
        for (int other = 0; other < trial->size; other++)
            links += player->linked[other];
        costs->links = MAX(costs->links, links);
        costs->rounds = MAX(costs->rounds, player->round);
        costs->bytes_sent = MAX(costs->bytes_sent, player->bytes_sent);
        costs->bytes_off_host = MAX(costs->bytes_off_host, bytes_off_host[rank]);
        if (player->starts != starts) {
            free(player->starts);
            free(player->output_starts);
        }
        free(player->inbox);
        free(player->linked);
        free(player->buffers[0]);
        free(player->buffers[1]);
        /* The players share one atlas. */
        player->exchange.atlas = (struct atlas){0};
        exchange_destroy(&player->exchange);
    }
    free(players);
    free(ready);
    free(bytes_off_host);
    free(starts);
    free(seat_starts);
    atlas_free(&atlas);
}

/* Steps wait only for frames and room, so if one order of the ranks ends, all do, and alike. */
struct costs trial_run(const struct trial *wanted)
{
    struct costs costs = {0};
    trial = wanted;
    ready_count = 0;
    order = 0;
    set_up(&costs);
    while (ready_count > 0) {
        int rank = ready[--ready_count];
        struct player *player = &players[rank];
        while (!player->done && can_run(rank, player->collective.step)) {
            run_step(rank, player->collective.step);
            player->done = !collective_next_step(&player->collective, &player->exchange);
        }
        player->queued = false;
    }
    for (int rank = 0; rank < trial->size; rank++)
        check_end(rank);
    clear_away(&costs);
    costs.order = order;
    return costs;
}
