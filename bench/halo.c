/* halo: each rank has a cube with a layer of ghost cells, and exchanges all six faces. Along every
 * axis its neighbours are the ranks before and after it, in a ring. A size is that of one face. */
#include "workload.h"

#include <math.h>

enum layer { GHOST, BORDER };

static int64_t edge_of(const struct workload *workload, size_t bytes)
{
    size_t elements = bytes / convoy_dtype_size(workload->dtype);
    return llround(sqrt((double)elements));
}

/* The cube is the input, and holds the output too. */
static struct shape shape(const struct workload *workload, size_t bytes)
{
    size_t element = convoy_dtype_size(workload->dtype), edge = (size_t)edge_of(workload, bytes);
    if (edge < 2 || edge * edge * element != bytes)
        quit(EXIT_USAGE, "halo: %zu bytes are no square of 2 by 2 or more %s elements", bytes,
             convoy_dtype_name(workload->dtype));
    size_t cube = (edge + 2) * (edge + 2) * (edge + 2) * element;
    return (struct shape){cube, 1, 0, .messages = 1, .traffic = MAX_EDGES * (double)bytes};
}

/* Faces 2a and 2a + 1 are the low and the high end of axis a. */
static convoy_tensor face_of(const struct workload *workload, int face, enum layer layer)
{
    int64_t edge = edge_of(workload, workload->size), pitch = edge + 2;
    int64_t strides[3] = {pitch * pitch, pitch, 1};
    int axis = face / 2;
    int64_t outer = strides[axis == 0 ? 1 : 0], inner = strides[axis == 2 ? 1 : 2];
    int64_t depth = face % 2 ? pitch - 1 - layer : layer;
    int64_t first = depth * strides[axis] + outer + inner;
    return (convoy_tensor){
        .data = workload->input.host + (size_t)first * convoy_dtype_size(workload->dtype),
        .dtype = workload->dtype,
        .ndim = 2,
        .shape = {edge, edge},
        .strides = {outer, inner},
    };
}

static int neighbour(const struct workload *workload, int face)
{
    return (workload->rank + (face % 2 ? 1 : workload->ranks - 1)) % workload->ranks;
}

/* The whole cube was filled with one pattern, so a cell's value follows from its place. */
static void check(const struct workload *workload)
{
    int64_t element = (int64_t)convoy_dtype_size(workload->dtype);
    for (int face = 0; face < MAX_EDGES; face++) {
        convoy_tensor ghost = face_of(workload, face, GHOST);
        convoy_tensor source = face_of(workload, face ^ 1, BORDER);
        const struct pattern *pattern = &workload->sent[neighbour(workload, face)];
        int64_t first = ((char *)source.data - workload->input.host) / element,
                edge = ghost.shape[0];
        for (int64_t i = 0; i < edge * edge; i++) {
            int64_t offset = i / edge * ghost.strides[0] + i % edge * ghost.strides[1];
            size_t phase = workload->phase + (size_t)(first + offset);
            if (pattern_find_error(pattern, phase, (char *)ghost.data + offset * element,
                                   (size_t)element) >= 0)
                workload_reject(workload, i, face);
        }
    }
}

static void create_plan(const struct workload *workload)
{
    convoy_edge sends[MAX_EDGES], receives[MAX_EDGES];
    for (int face = 0; face < MAX_EDGES; face++) {
        int rank = neighbour(workload, face);
        sends[face] =
            (convoy_edge){rank, (convoy_tag)face, .tensor = face_of(workload, face, BORDER)};
        receives[face] =
            (convoy_edge){rank, (convoy_tag)(face ^ 1), .tensor = face_of(workload, face, GHOST)};
    }
    workload->library->plan_create(sends, receives);
}

static void run_plan(const struct workload *workload)
{
    workload->library->plan_run();
}

static void free_plan(const struct workload *workload)
{
    workload->library->plan_free();
}

const struct work halo_work = {shape, run_plan, check, create_plan, free_plan, .typed = true};
