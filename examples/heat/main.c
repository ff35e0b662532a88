/* Heat spreads through a cube that is cut up over an MPI Cartesian communicator:
 *
 *     mpirun -n 4 heat [--gpu] [EDGE [STEPS]]
 *
 * Each step exchanges six strided faces by a plan. The cube wraps around along its first axis, and
 * is cold beyond the others. The checksum is of every cell's bits, and is the same for any number
 * of ranks, on GPUs or not. */
#include "processor.h"

#include <convoy_mpi.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* This rank's part of the cube. */
struct part {
    MPI_Comm cartesian;
    int64_t edge, first[3];
    struct step shape;
    size_t count; /* cells, with the halo */
};

static void check(convoy_status status)
{
    if (status != CONVOY_OK)
        die(convoy_last_error());
}

static struct part cut_cube(int64_t edge)
{
    int ranks, rank, cuts[3] = {0}, wraps[3] = {1, 0, 0}, place[3];
    struct part part = {.edge = edge, .count = 1};
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Dims_create(ranks, 3, cuts);
    if (cuts[0] > edge)
        die("there are more ranks along an edge than cells");
    MPI_Cart_create(MPI_COMM_WORLD, 3, cuts, wraps, 1, &part.cartesian);
    MPI_Comm_rank(part.cartesian, &rank);
    MPI_Cart_coords(part.cartesian, rank, 3, place);
    for (int axis = 2; axis >= 0; axis--) {
        part.first[axis] = edge * place[axis] / cuts[axis];
        part.shape.size[axis] = edge * (place[axis] + 1) / cuts[axis] - part.first[axis];
        part.shape.strides[axis] = (int64_t)part.count;
        part.count *= (size_t)part.shape.size[axis] + 2;
    }
    return part;
}

/* The number in the whole cube of the cell at `offset`, or -1 in the halo. */
static int64_t cell_at(const struct part *part, size_t offset)
{
    int64_t number = 0;
    for (int axis = 0; axis < 3; axis++) {
        int64_t size = part->shape.size[axis];
        int64_t index = (int64_t)offset / part->shape.strides[axis] % (size + 2) - 1;
        if (index < 0 || index == size)
            return -1;
        number = number * part->edge + part->first[axis] + index;
    }
    return number;
}

/* The layer at `index` along `axis`, where 0 is the lower halo. */
static convoy_edge face(const struct part *part, double *cells, int axis, int64_t index, int rank,
                        int tag)
{
    convoy_tensor tensor = {.dtype = CONVOY_FLOAT64, .stream = processor_stream(), .ndim = 3};
    for (int i = 0; i < 3; i++) {
        tensor.shape[i] = i == axis ? 1 : part->shape.size[i];
        tensor.strides[i] = part->shape.strides[i];
        cells += (i == axis ? index : 1) * tensor.strides[i];
    }
    tensor.data = cells;
    return (convoy_edge){rank, (convoy_tag)tag, .tensor = tensor};
}

static convoy_plan *plan_halos(const struct part *part, convoy_group *group, double *cells)
{
    convoy_edge sends[6], receives[6];
    for (int axis = 0; axis < 3; axis++) {
        int below, above, down = 2 * axis, up = down + 1;
        int64_t size = part->shape.size[axis];
        MPI_Cart_shift(part->cartesian, axis, 1, &below, &above);
        sends[down] = face(part, cells, axis, 1, below, down);
        sends[up] = face(part, cells, axis, size, above, up);
        receives[down] = face(part, cells, axis, size + 1, above, down);
        receives[up] = face(part, cells, axis, 0, below, up);
    }
    convoy_plan *plan;
    check(convoy_plan_create(group, sends, 6, receives, 6, &plan));
    return plan;
}

static uint64_t scramble(uint64_t bits)
{
    bits *= 0x9e3779b97f4a7c15U;
    return bits ^ bits >> 29;
}

static uint64_t checksum(const struct part *part, convoy_group *group, const double *cells)
{
    uint64_t sum = 0, bits;
    for (size_t offset = 0; offset < part->count; offset++) {
        int64_t number = cell_at(part, offset);
        memcpy(&bits, &cells[offset], sizeof bits);
        sum += number < 0 ? 0 : scramble(bits ^ scramble((uint64_t)number));
    }
    convoy_tensor tensor = convoy_vector(&sum, CONVOY_UINT64, 1);
    check(convoy_allreduce(group, &tensor, &tensor, CONVOY_SUM, NULL));
    return sum;
}

static void simulate(const struct part *part, convoy_group *group, int64_t steps)
{
    static double *grids[2];
    double *cells = calloc(part->count, sizeof *cells);
    if (!cells)
        die("out of memory");
    for (size_t offset = 0; offset < part->count; offset++)
        cells[offset] = (double)(scramble((uint64_t)(cell_at(part, offset) + 1)) % 1000);
    convoy_plan *plans[2];
    for (int i = 0; i < 2; i++) {
        grids[i] = processor_copy(cells, part->count);
        plans[i] = plan_halos(part, group, grids[i]);
    }

    /* Nothing waits for a GPU here: a plan follows the stream that the last update is in. */
    double start = MPI_Wtime();
    struct step step = part->shape;
    for (int64_t i = 0; i < steps; i++) {
        check(convoy_plan_start(plans[i % 2]));
        check(convoy_plan_wait(plans[i % 2]));
        step.old = grids[i % 2];
        step.next = grids[1 - i % 2];
        processor_update(step);
    }
    processor_fetch(cells, grids[steps % 2], part->count);
    double seconds = MPI_Wtime() - start;

    uint64_t sum = checksum(part, group, cells);
    if (convoy_rank(group) == 0)
        printf("checksum %016" PRIx64 " after %" PRId64 " steps in %.3f s\n", sum, steps, seconds);
    convoy_plan_free(plans[0]);
    convoy_plan_free(plans[1]);
    free(cells);
}

static int64_t parse_count(const char *text, int64_t most)
{
    char *end;
    int64_t count = strtoll(text, &end, 10);
    if (*end || count < 1 || count > most)
        die("usage: heat [--gpu] [EDGE [STEPS]], with an edge of 1 to 4096 cells");
    return count;
}

static int rank_on_host(void)
{
    int rank;
    MPI_Comm host;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &rank);
    MPI_Comm_free(&host);
    return rank;
}

int main(int argc, char **argv)
{
    int on_gpu = argc > 1 && strcmp(argv[1], "--gpu") == 0;
    int64_t edge = argc > 1 + on_gpu ? parse_count(argv[1 + on_gpu], 4096) : 64;
    int64_t steps = argc > 2 + on_gpu ? parse_count(argv[2 + on_gpu], INT32_MAX) : 100;
    MPI_Init(&argc, &argv);
    if (on_gpu)
        use_gpu(rank_on_host());
    struct part part = cut_cube(edge);
    convoy_member *member;
    check(convoy_init_mpi(part.cartesian, NULL, &member));
    simulate(&part, convoy_world(member), steps);
    check(convoy_leave(member));
    MPI_Comm_free(&part.cartesian);
    MPI_Finalize();
    return 0;
}
