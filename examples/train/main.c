/* Elastic data-parallel training: ranks may die, retire and join while the loss keeps falling.
 * Founders and newcomers run the same loop, in train(). */
#include "input.h"
#include "model.h"

#include <convoy_mpi.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* All that a newcomer must be given. It changes only after a committed step. */
struct state {
    int64_t step, steps, batch;
    uint64_t text_checksum;
    double loss; /* a moving average */
    struct model model;
};

/* The loss rides along with the gradient, so a step needs one allreduce. */
struct sums {
    union parameters gradient;
    float loss;
};

struct trainer {
    struct input input;
    uint64_t text_checksum;
    convoy_member *member;
    convoy_group *world;
    struct state state;
    struct sums mine, total;
    double report_start, communicating; /* seconds; the latter since the former */
};

static volatile sig_atomic_t terminated;

static void on_sigterm(int signal)
{
    (void)signal;
    terminated = 1;
}

static void check(convoy_status status)
{
    if (status != CONVOY_OK)
        fail(1, "%s", convoy_last_error());
}

static double seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static uint64_t checksum(const void *data, size_t size)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < size; i++)
        sum = random_at(sum ^ ((const unsigned char *)data)[i]);
    return sum;
}

static uint64_t weights_checksum(const struct state *state)
{
    return checksum(&state->model.weights, sizeof state->model.weights);
}

/* The step alone decides which examples make up the batch, and ranks take turns at them. So the
 * model learns the same whatever the number of ranks, and a step can be tried again. */
static void compute(struct trainer *trainer, int rank, int size)
{
    const struct state *state = &trainer->state;
    struct sums *mine = &trainer->mine;
    float scale = 1 / (float)state->batch;
    *mine = (struct sums){0};
    for (int64_t i = rank; i < state->batch; i += size) {
        uint64_t draw = random_at((uint64_t)(state->step * state->batch + i));
        size_t at = draw % (trainer->input.text_size - CONTEXT);
        mine->loss +=
            scale * model_learn(&state->model, trainer->input.text + at, scale, &mine->gradient);
    }
}

static void apply(struct state *state, const struct sums *total)
{
    state->step++;
    model_update(&state->model, &total->gradient, state->step);
    state->loss += (total->loss - state->loss) / (double)(state->step < 20 ? state->step : 20);
}

/* "Communicating" is all time spent in Convoy, so it includes waiting for slower ranks. */
static void report_progress(struct trainer *trainer)
{
    double now = seconds();
    if (convoy_rank(trainer->world) == 0) {
        const char *path = convoy_path_to(trainer->member, convoy_id_of(trainer->world, 1));
        printf("step %5" PRId64 "  loss %.4f  ranks %d  path %-4s  communicating %4.1f%%\n",
               trainer->state.step, trainer->state.loss, convoy_size(trainer->world),
               path ? path : "none", 100 * trainer->communicating / (now - trainer->report_start));
    }
    trainer->report_start = now;
    trainer->communicating = 0;
}

static void report_change(const struct trainer *trainer, const convoy_verdict *verdict)
{
    if (convoy_rank(trainer->world) == 0)
        printf("step %5" PRId64 "  %d removed, %d entered  ranks %d  weights %016" PRIx64 "\n",
               trainer->state.step, verdict->removed, verdict->entered, convoy_size(trainer->world),
               weights_checksum(&trainer->state));
}

static void train(struct trainer *trainer)
{
    convoy_group *world = trainer->world;
    struct state *state = &trainer->state;
    int64_t count = sizeof(struct sums) / sizeof(float);
    convoy_tensor shared = convoy_vector(state, CONVOY_UINT8, sizeof *state);
    convoy_tensor mine = convoy_vector(&trainer->mine, CONVOY_FLOAT32, count);
    convoy_tensor total = convoy_vector(&trainer->total, CONVOY_FLOAT32, count);
    convoy_verdict verdict;
    int rank;

    trainer->report_start = seconds();
    do {
        double start = seconds(), computing = 0;
        rank = convoy_rank(world);
        if (terminated)
            convoy_retire(world);

        bool ok = convoy_sync_state(world, &shared, 1) == CONVOY_OK;
        if (ok && state->text_checksum != trainer->text_checksum) {
            convoy_leave(trainer->member);
            fail(1, "the job trains on another text; name the same files in the same order");
        }
        if (ok) {
            computing = seconds();
            compute(trainer, rank, convoy_size(world));
            computing = seconds() - computing;
            ok = convoy_allreduce(world, &mine, &total, CONVOY_SUM, NULL) == CONVOY_OK;
        }
        if (!ok)
            printf("rank %d will repeat a step: %s\n", rank, convoy_last_error());
        check(convoy_commit(world, ok, &verdict)); /* no retry can help */
        trainer->communicating += seconds() - start - computing;

        if (verdict.committed) {
            apply(state, &trainer->total);
            if (state->step == 1 || state->step % trainer->input.report == 0)
                report_progress(trainer);
        }
        if (verdict.removed || verdict.entered)
            report_change(trainer, &verdict);
        /* Until a step commits, a newcomer's state may be half copied. */
    } while (!verdict.retired && !(verdict.committed && state->step == state->steps));

    printf("rank %d %s at step %" PRId64 "  loss %.6f  weights %016" PRIx64 "\n", rank,
           verdict.retired ? "retired" : "finished", state->step, state->loss,
           weights_checksum(state));
}

int main(int argc, char **argv)
{
    static struct trainer trainer;
    setvbuf(stdout, NULL, _IOLBF, 0);
    trainer.input = read_input(argc, argv);
    trainer.text_checksum = checksum(trainer.input.text, trainer.input.text_size);

    if (trainer.input.join) {
        check(convoy_join(trainer.input.join, NULL, &trainer.member));
        check(convoy_enter(trainer.member, "world", &trainer.world));
    } else {
        /* Otherwise Open MPI holds a rank in MPI_Finalize until all others get there. */
        setenv("OMPI_MCA_async_mpi_finalize", "1", 0);
        MPI_Init(&argc, &argv);
        check(convoy_init_mpi(MPI_COMM_WORLD, NULL, &trainer.member));
        trainer.world = convoy_world(trainer.member);
        trainer.state.steps = trainer.input.steps;
        trainer.state.batch = trainer.input.batch;
        trainer.state.text_checksum = trainer.text_checksum;
        model_randomize(&trainer.state.model);
    }
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_sigterm, .sa_flags = SA_RESTART}, NULL);
    printf("rank %d %s as process %d, with %zu bytes of text\n", convoy_rank(trainer.world),
           trainer.input.join ? "joins" : "starts", getpid(), trainer.input.text_size);

    train(&trainer);

    check(convoy_leave(trainer.member));
    if (!trainer.input.join)
        MPI_Finalize();
    free(trainer.input.text);
    return 0;
}
