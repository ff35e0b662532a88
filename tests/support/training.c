/* The trainees' loop, their ledger and its replay. */
#include "training.h"

#include <inttypes.h>
#include <stdlib.h>

enum { WEIGHTS = 1 << 17, MAX_STEPS = 1 << 24, MAX_EPOCHS = 1 << 20 };

typedef struct {
    uint64_t step;
    uint64_t weights[WEIGHTS];
} model;

typedef struct {
    training_orders orders;
    _Atomic uint64_t crew; /* of its latest committed step; its progress counts the steps */
    _Atomic uint64_t digest;
} trainee;

/* A crew is the sum of its members' keys, which is all that a step's result depends on. */
static struct {
    _Atomic bool stop;
    _Atomic uint64_t crews[MAX_STEPS];
    _Atomic uint64_t verdicts[MAX_EPOCHS];
    trainee trainees[RIG_MAX_PROCESSES];
} * ledger;

static trainee *trainee_of(const rig_process *process)
{
    return &ledger->trainees[process->number];
}

training_orders *training_orders_of(const rig_process *process)
{
    return &trainee_of(process)->orders;
}

/* ---- Arithmetic that wraps, so that the order of a sum does not matter ---- */

static int64_t gradient_length(uint64_t step)
{
    static const int64_t lengths[] = {1, 1, 5, 100, 100, 3000, 20000, WEIGHTS};
    return lengths[rig_mix(step) % (sizeof lengths / sizeof *lengths)];
}

static void fill_gradient(uint64_t *gradient, uint64_t step, uint64_t key)
{
    uint64_t base = rig_mix(step);
    int64_t length = gradient_length(step);
    for (int64_t index = 0; index < length; index++)
        gradient[index] = key * (base + (uint64_t)index);
}

static void apply(model *state, const uint64_t *sum)
{
    int64_t length = gradient_length(state->step++);
    for (int64_t index = 0; index < length; index++)
        state->weights[index] = state->weights[index] * 3 + sum[index];
}

static uint64_t digest(const model *state)
{
    uint64_t value = state->step;
    for (size_t index = 0; index < WEIGHTS; index++)
        value = rig_mix(value ^ state->weights[index]);
    return value;
}

/* ---- A trainee ---- */

/* The word before each gradient counts those who were told to stop, so that all stop together. */
static uint64_t gradient[1 + WEIGHTS], sum[1 + WEIGHTS];
static model own;

static uint64_t crew_of(const convoy_group *group)
{
    uint64_t crew = 0;
    for (int rank = 0; rank < convoy_size(group); rank++)
        crew += rig_mix(convoy_id_of(group, rank));
    return crew;
}

static void write_once(_Atomic uint64_t *entry, uint64_t value, const char *kind, uint64_t number)
{
    uint64_t found = 0;
    if (!atomic_compare_exchange_strong(entry, &found, value) && found != value)
        rig_fail("two histories: another member recorded a different %s %" PRIu64, kind, number);
}

static void record_change(const convoy_group *group, const convoy_verdict *verdict)
{
    uint64_t value = rig_mix(verdict->committed);
    value = rig_mix(value ^ (uint64_t)verdict->entered);
    value = rig_mix(value ^ (uint64_t)verdict->removed);
    for (int rank = 0; rank < convoy_size(group); rank++)
        value = rig_mix(value ^ convoy_id_of(group, rank));
    EXPECT(verdict->epoch < MAX_EPOCHS);
    write_once(&ledger->verdicts[verdict->epoch], value, "verdict of epoch", verdict->epoch);
}

static void record_step(uint64_t crew)
{
    EXPECT(own.step < MAX_STEPS);
    write_once(&ledger->crews[own.step], crew, "crew for step", own.step);
    apply(&own, sum + 1);
    trainee_of(rig_self)->crew = crew;
    rig_self->progress = own.step;
}

/* Returns this member's vote. */
static bool work(convoy_group *group, uint64_t key)
{
    convoy_tensor state[] = {convoy_vector(&own.step, CONVOY_UINT64, 1),
                             convoy_vector(own.weights, CONVOY_UINT64, WEIGHTS)};
    RIG_DOING("convoy_sync_state");
    if (convoy_sync_state(group, state, 2) != CONVOY_OK)
        return false;
    if (atomic_exchange(&training_orders_of(rig_self)->vote_no, false))
        return false;

    gradient[0] = ledger->stop;
    fill_gradient(gradient + 1, own.step, key);
    convoy_tensor in = convoy_vector(gradient, CONVOY_UINT64, 1 + gradient_length(own.step));
    convoy_tensor out = convoy_vector(sum, CONVOY_UINT64, in.shape[0]);
    RIG_DOING("convoy_allreduce");
    if (convoy_allreduce(group, &in, &out, CONVOY_SUM, NULL) != CONVOY_OK)
        return false;

    fill_gradient(gradient + 1, own.step, crew_of(group));
    for (int64_t index = 1; index < in.shape[0]; index++)
        if (sum[index] != gradient[index])
            rig_fail("step %" PRIu64 ": the allreduce succeeded, but element %" PRId64 " is wrong",
                     own.step, index);
    return true;
}

/* Returns false if it was expelled. */
static bool train_in(convoy_member *member, convoy_group *group)
{
    training_orders *orders = training_orders_of(rig_self);
    for (;;) {
        if (orders->retire)
            convoy_retire(group);
        uint64_t crew = crew_of(group);
        bool ok = work(group, rig_mix(convoy_self(member)));

        convoy_verdict verdict;
        RIG_DOING("convoy_commit");
        convoy_status status = convoy_commit(group, ok, &verdict);
        if (status == CONVOY_ERR_EXPELLED && (orders->expelled || orders->rejoin)) {
            EXPECT_EQUAL(convoy_rank(group), -1);
            return false;
        }
        EXPECT_OK(status);
        EXPECT(ok || !verdict.committed);
        if (verdict.committed)
            record_step(crew);
        if (verdict.retired) {
            EXPECT(orders->retire);
            return true;
        }
        if (verdict.entered + verdict.removed > 0)
            record_change(group, &verdict);
        if (verdict.committed && sum[0] > 0) {
            EXPECT(!orders->expelled);
            trainee_of(rig_self)->digest = digest(&own);
            return true;
        }
    }
}

static void train(convoy_member *member)
{
    training_orders *orders = training_orders_of(rig_self);
    for (;;) {
        convoy_group *group = convoy_world(member);
        if (group == NULL) {
            /* What a newcomer brings along must never spread. */
            for (size_t index = 0; index < WEIGHTS; index++)
                own.weights[index] = index + 1;
            EXPECT_OK(convoy_enter(member, "world", &group));
        }
        if (train_in(member, group) || !orders->rejoin)
            return;
        convoy_id former = convoy_self(member);
        member = rig_rejoin();
        EXPECT(convoy_self(member) != former);
        orders->rejoin = false;
        orders->expelled = false;
    }
}

/* ---- The director ---- */

void training_found(int count)
{
    ledger = rig_shared(sizeof *ledger);
    rig_found(count, train);
    training_settle();
}

rig_process *training_join(void)
{
    return rig_join(RIG_WHERE, train);
}

bool training_is_active(const rig_process *process)
{
    const training_orders *orders = training_orders_of(process);
    return !process->ended && !orders->retire && !orders->expelled;
}

static bool is_settled(uint64_t after_step)
{
    uint64_t crew = 0;
    for (int number = 0; number < rig_started(); number++)
        if (training_is_active(rig_at(number)))
            crew += rig_mix(rig_at(number)->id);
    for (int number = 0; number < rig_started(); number++) {
        const rig_process *process = rig_at(number);
        if (training_is_active(process) &&
            (process->progress <= after_step || trainee_of(process)->crew != crew))
            return false;
    }
    return true;
}

static uint64_t latest_step(void)
{
    uint64_t step = 0;
    for (int number = 0; number < rig_started(); number++)
        if (rig_at(number)->progress > step)
            step = rig_at(number)->progress;
    return step;
}

void training_settle(void)
{
    /* The next step may have been decided already. */
    uint64_t step = latest_step() + 1;
    WAIT_UNTIL(is_settled(step));
}

uint64_t training_stop(void)
{
    static bool survives[RIG_MAX_PROCESSES];
    training_settle();
    for (int number = 0; number < rig_started(); number++)
        survives[number] = training_is_active(rig_at(number));
    ledger->stop = true;
    for (int number = 0; number < rig_started(); number++)
        WAIT_UNTIL(!survives[number] || rig_at(number)->ended);

    model *replay = calloc(1, sizeof *replay);
    if (replay == NULL)
        rig_fail("out of memory");
    while (ledger->crews[replay->step] != 0) {
        fill_gradient(sum, replay->step, ledger->crews[replay->step]);
        apply(replay, sum);
        rig_renew_deadline();
    }
    uint64_t steps = replay->step;
    uint64_t wanted = digest(replay);
    free(replay);

    int survivors = 0;
    for (int number = 0; number < rig_started(); number++) {
        if (!survives[number])
            continue;
        EXPECT_EQUAL(rig_at(number)->progress, steps);
        EXPECT_EQUAL(trainee_of(rig_at(number))->digest, wanted);
        survivors++;
    }
    EXPECT(survivors > 0);
    return steps;
}
