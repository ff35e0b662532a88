/* Collectives checked against the reference. */
#include "exercise.h"

const char *kind_name(enum kind kind)
{
    static const char *const names[KINDS] = {"allreduce",      "broadcast", "reduce",  "allgather",
                                             "reduce_scatter", "gather",    "scatter", "alltoall"};
    return names[kind];
}

convoy_op draw_op(struct dice *dice, convoy_dtype dtype)
{
    for (;;) {
        convoy_op op = (convoy_op)(CONVOY_SUM + draw_below(dice, CONVOY_XOR));
        if (reference_defines(dtype, op))
            return op;
    }
}

/* ---- What each rank holds ---- */

/* Elements in part `part` of the input of `rank`. Only an alltoall's parts differ by rank. */
static int64_t part_count(const struct exercise *exercise, int rank, int part)
{
    const struct outline *outline = &exercise->outline;
    struct dice dice = {derive(exercise->seed, outline->kind == ALLTOALL ? (uint64_t)rank : 0)};
    int longest = draw_below(&dice, exercise->ranks);
    dice.state = derive(dice.state, (uint64_t)part);
    switch (outline->cut) {
    case UNEVEN:
        return (int64_t)(draw(&dice) % (uint64_t)(2 * outline->count + 1));
    case MOSTLY_EMPTY:
        return one_in(&dice, 3) ? outline->count : 0;
    case LOPSIDED:
        return part == longest ? outline->count * exercise->ranks : 1;
    default:
        return outline->count;
    }
}

static int64_t own_part_start(const struct exercise *exercise)
{
    int64_t start = 0;
    for (int earlier = 0; earlier < exercise->rank; earlier++)
        start += exercise->in_counts[earlier];
    return start;
}

/* A row of elements, for the holder to free. */
struct values {
    unsigned char *bytes;
    int64_t count;
};

enum { RESULT = -1, EACH = -2 };

static size_t bytes_in(const struct exercise *exercise, int64_t count)
{
    return (size_t)count * convoy_dtype_size(exercise->outline.dtype);
}

/* A part of the input of `rank`, or of the reduction of all. An uncut tensor is part 0. */
static struct values part_of(const struct exercise *exercise, int rank, int part)
{
    const struct outline *outline = &exercise->outline;
    int64_t count = outline->kind < ALLGATHER ? outline->count : part_count(exercise, rank, part);
    struct problem problem = {outline->dtype, outline->op, count, exercise->ranks,
                              derive(exercise->seed + 2, (uint64_t)part)};
    return (struct values){
        rank == RESULT ? reference_result(&problem) : reference_input(&problem, rank), count};
}

/* As many parts in a row as there are ranks. EACH stands for the place in the row. */
static struct values row_of(const struct exercise *exercise, int rank, int part)
{
    struct values parts[MANY], row = {0};
    int length = exercise->ranks;
    for (int i = 0; i < length; i++) {
        parts[i] = part_of(exercise, rank == EACH ? i : rank, part == EACH ? i : part);
        row.count += parts[i].count;
    }
    unsigned char *end = row.bytes = allocate(bytes_in(exercise, row.count));
    for (int i = 0; i < length; i++) {
        end = mempcpy(end, parts[i].bytes, bytes_in(exercise, parts[i].count));
        free(parts[i].bytes);
    }
    return row;
}

static bool is_root(const struct exercise *exercise)
{
    return exercise->rank == exercise->outline.root;
}

bool only_sends(enum kind kind, bool as_root)
{
    if (as_root)
        return kind == BROADCAST || kind == SCATTER;
    return kind == REDUCE || kind == GATHER;
}

/* These two give no bytes where the rank passes no such tensor. */
static struct values input_of(const struct exercise *exercise)
{
    enum kind kind = exercise->outline.kind;
    if (kind == ALLGATHER || kind == GATHER)
        return part_of(exercise, exercise->rank, exercise->rank);
    if (kind == SCATTER && !is_root(exercise))
        return (struct values){0};
    return kind < ALLGATHER ? part_of(exercise, exercise->rank, 0)
                            : row_of(exercise, exercise->rank, EACH);
}

static struct values output_of(const struct exercise *exercise)
{
    switch (exercise->outline.kind) {
    case ALLREDUCE:
        return part_of(exercise, RESULT, 0);
    case BROADCAST:
        return part_of(exercise, exercise->outline.root, 0);
    case REDUCE:
        return is_root(exercise) ? part_of(exercise, RESULT, 0) : (struct values){0};
    case REDUCE_SCATTER:
        return part_of(exercise, RESULT, exercise->rank);
    case SCATTER:
        return part_of(exercise, exercise->outline.root, exercise->rank);
    case GATHER:
        return is_root(exercise) ? row_of(exercise, EACH, EACH) : (struct values){0};
    case ALLGATHER:
        return row_of(exercise, EACH, EACH);
    default:
        return row_of(exercise, EACH, exercise->rank);
    }
}

/* ---- Laying it out ---- */

/* Without `dice`, contiguous. */
static struct operand operand_for(const struct exercise *exercise, struct values values,
                                  struct dice *dice)
{
    if (!values.bytes)
        return (struct operand){0};
    convoy_dtype dtype = exercise->outline.dtype;
    struct sample sample =
        dice ? sample_random(dice, dtype, values.count) : sample_vector(dtype, values.count);
    return (struct operand){sample.tensor, sample, values.bytes};
}

static void lay_out_apart(struct exercise *exercise, struct values input, struct values output,
                          struct dice *dice)
{
    exercise->in = operand_for(exercise, input, dice);
    exercise->out = operand_for(exercise, output, dice);
    if (input.bytes)
        sample_store(&exercise->in.sample, input.bytes);
}

static void lay_out_together(struct exercise *exercise, struct values input, struct values output,
                             struct dice *dice)
{
    exercise->out = operand_for(exercise, output, dice);
    exercise->in.tensor = exercise->out.tensor;
    sample_store(&exercise->out.sample, input.bytes);
    free(input.bytes);
}

/* The rank's part lies within the whole, which alone has a sample. */
static void lay_out_within(struct exercise *exercise, struct values input, struct values output)
{
    bool gathers = exercise->outline.kind == ALLGATHER || exercise->outline.kind == GATHER;
    struct values whole = gathers ? output : input, part = gathers ? input : output;
    struct operand outer = operand_for(exercise, whole, NULL), inner = {.tensor = outer.tensor};
    size_t offset = bytes_in(exercise, own_part_start(exercise));
    inner.tensor.data = (char *)outer.tensor.data + offset;
    inner.tensor.shape[0] = part.count;

    EXPECT(whole.bytes);
    if (gathers) {
        unsigned char *before = allocate(outer.sample.size);
        memcpy(before + offset, part.bytes, bytes_in(exercise, part.count));
        sample_store(&outer.sample, before);
        free(before);
    } else {
        sample_store(&outer.sample, whole.bytes);
        memcpy(whole.bytes + offset, part.bytes, bytes_in(exercise, part.count));
    }
    free(part.bytes);
    exercise->in = gathers ? inner : outer;
    exercise->out = gathers ? outer : inner;
}

struct exercise plan_exercise(convoy_group *group, struct dice *dice, struct outline outline)
{
    outline.op = outline.op ? outline.op : CONVOY_SUM; /* by which any kind's values are drawn */
    outline.in_place = outline.kind == BROADCAST || (outline.in_place && outline.kind != ALLTOALL);
    struct exercise exercise = {outline, convoy_rank(group), convoy_size(group),
                                .seed = draw(dice)};
    EXPECT(exercise.ranks <= MANY);
    for (int rank = 0; rank < exercise.ranks; rank++) {
        exercise.in_counts[rank] = part_count(&exercise, exercise.rank, rank);
        exercise.out_counts[rank] = part_count(&exercise, rank, exercise.rank);
    }

    /* Contiguous tensors on all ranks at once are the common case, and must not be a rare one. */
    struct dice own = {derive(~exercise.seed, (uint64_t)exercise.rank)};
    int64_t elements = outline.count * (outline.kind < ALLGATHER ? 1 : exercise.ranks);
    struct dice *layouts = one_in(dice, elements > MIB ? 1 : 2) ? NULL : &own;
    struct values input = input_of(&exercise), output = output_of(&exercise);
    if (!outline.in_place || !input.bytes || !output.bytes)
        lay_out_apart(&exercise, input, output, layouts);
    else if (outline.kind < ALLGATHER)
        lay_out_together(&exercise, input, output, layouts);
    else
        lay_out_within(&exercise, input, output);
    return exercise;
}

struct exercise plan_allreduce(convoy_group *group, struct dice *dice, convoy_dtype dtype,
                               convoy_op op, int64_t count, bool in_place)
{
    return plan_exercise(group, dice,
                         (struct outline){ALLREDUCE, dtype, count, op, .in_place = in_place});
}

struct exercise plan_broadcast(convoy_group *group, struct dice *dice, convoy_dtype dtype,
                               int64_t count, int root)
{
    return plan_exercise(group, dice, (struct outline){BROADCAST, dtype, count, .root = root});
}

struct outline draw_outline(convoy_group *group, struct dice *dice, enum kind kind,
                            convoy_dtype dtype, int64_t count)
{
    struct outline outline = {kind, dtype, count, .op = draw_op(dice, dtype)};
    outline.root = draw_below(dice, convoy_size(group));
    outline.in_place = one_in(dice, 3);
    return outline;
}

struct exercise plan_any(convoy_group *group, struct dice *dice, int bits)
{
    enum kind kind = one_in(dice, 4) ? ALLREDUCE : (enum kind)draw_below(dice, KINDS);
    convoy_dtype dtype = draw_dtype(dice);
    int64_t count = draw_count(dice, dtype, bits),
            parts = kind < ALLGATHER ? 1 : convoy_size(group);
    struct outline outline = draw_outline(group, dice, kind, dtype, (count + parts - 1) / parts);
    outline.cut = one_in(dice, 2) ? EQUAL : (enum cut)draw_below(dice, CUTS);
    return plan_exercise(group, dice, outline);
}

/* ---- Running it ---- */

static void describe(const struct exercise *exercise)
{
    const struct outline *outline = &exercise->outline;
    describe_trial("%s of %lld %s on rank %d of %d, with op %d, root %d and cut %d%s",
                   kind_name(outline->kind), (long long)outline->count,
                   convoy_dtype_name(outline->dtype), exercise->rank, exercise->ranks, outline->op,
                   outline->root, outline->cut, outline->in_place ? ", in place" : "");
}

static convoy_status call(convoy_group *group, const struct outline *outline,
                          const convoy_tensor *in, const int64_t *counts, const convoy_tensor *out,
                          const int64_t *out_counts, convoy_request **request)
{
    switch (outline->kind) {
    case ALLREDUCE:
        return convoy_allreduce(group, in, out, outline->op, request);
    case BROADCAST:
        return convoy_broadcast(group, out, outline->root, request);
    case REDUCE:
        return convoy_reduce(group, in, out, outline->op, outline->root, request);
    case ALLGATHER:
        return convoy_allgather(group, in, out, counts, request);
    case REDUCE_SCATTER:
        return convoy_reduce_scatter(group, in, out, counts, outline->op, request);
    case GATHER:
        return convoy_gather(group, in, out, counts, outline->root, request);
    case SCATTER:
        return convoy_scatter(group, in, out, counts, outline->root, request);
    default:
        return convoy_alltoall(group, in, counts, out, out_counts, request);
    }
}

convoy_status try_exercise(struct exercise *exercise, convoy_group *group, bool blocking)
{
    /* An ignored tensor is NULL or malformed, and equal counts are NULL or spelt out. */
    struct dice own = {derive(exercise->seed + 1, (uint64_t)exercise->rank)};
    bool terse = one_in(&own, 2);
    bool counted =
        exercise->outline.cut != EQUAL || (exercise->outline.kind != ALLTOALL && one_in(&own, 3));
    const convoy_tensor *in = &exercise->in.tensor, *out = &exercise->out.tensor;
    convoy_status status =
        call(group, &exercise->outline, in->dtype || !terse ? in : NULL,
             counted ? exercise->in_counts : NULL, out->dtype || !terse ? out : NULL,
             counted ? exercise->out_counts : NULL, blocking ? NULL : &exercise->request);
    /* The library has copies. */
    memset(exercise->in_counts, 0xff, sizeof exercise->in_counts);
    memset(exercise->out_counts, 0xff, sizeof exercise->out_counts);
    return status;
}

void start_exercise(struct exercise *exercise, convoy_group *group, bool blocking)
{
    describe(exercise);
    EXPECT_OK(try_exercise(exercise, group, blocking));
}

static void finish_operand(struct operand *operand, bool defined)
{
    if (!operand->wanted)
        return;
    if (defined)
        sample_expect(&operand->sample, operand->wanted);
    sample_free(&operand->sample);
    free(operand->wanted);
}

void finish_exercise(struct exercise *exercise)
{
    describe(exercise);
    if (exercise->request)
        EXPECT_OK(convoy_wait(exercise->request));
    finish_operand(&exercise->out, true);
    finish_operand(&exercise->in, true);
}

void abandon_exercise(struct exercise *exercise)
{
    finish_operand(&exercise->out, false);
    finish_operand(&exercise->in, !exercise->outline.in_place);
}

void run_exercise(struct exercise exercise, convoy_group *group)
{
    start_exercise(&exercise, group, true);
    finish_exercise(&exercise);
}
