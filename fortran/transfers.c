/* Members, groups, transfers and plans for convoy.f90, whose interfaces are the only prototypes.
 * A handle is a type that holds one pointer, and an absent argument is NULL. */
#include "array.h"

#include "api/private.h"

#include <convoy_mpi.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

_Static_assert(sizeof(convoy_edge) == 38 * sizeof(int64_t), "convoy.f90 has its size");

void convoy_f_init_from_handle(int comm, convoy_member **member, int *status)
{
    convoy_status outcome = convoy_private_check_mpi();
    int initialized = 0;
    if (outcome == CONVOY_OK) {
        MPI_Initialized(&initialized);
        outcome = convoy_init_mpi(initialized ? MPI_Comm_f2c(comm) : MPI_COMM_NULL, NULL, member);
    }
    conclude(outcome, status);
}

void convoy_f_init_from_type(const int *comm, convoy_member **member, int *status)
{
    convoy_f_init_from_handle(*comm, member, status);
}

void convoy_f_leave(convoy_member **member, int *status)
{
    convoy_status outcome = convoy_leave(*member);
    *member = NULL;
    conclude(outcome, status);
}

void convoy_f_last_error(const CFI_cdesc_t *text)
{
    memset(text->base_addr, ' ', text->elem_len);
    memcpy(text->base_addr, convoy_last_error(), strnlen(convoy_last_error(), text->elem_len));
}

struct group_handle {
    convoy_group *pointer;
};

struct group_handle convoy_f_world(convoy_member *const *member)
{
    return (struct group_handle){convoy_world(*member)};
}

int convoy_f_rank(convoy_group *const *group)
{
    return convoy_rank(*group);
}

int convoy_f_size(convoy_group *const *group)
{
    return convoy_size(*group);
}

void convoy_f_group_split(convoy_group *const *parent, int color, int key, convoy_group **group,
                          int *status)
{
    color = color == MPI_UNDEFINED ? CONVOY_NO_COLOR : color;
    conclude(convoy_group_split(*parent, NULL, color, key, group), status);
}

void convoy_f_group_free(convoy_group **group)
{
    convoy_group_free(*group);
    *group = NULL;
}

/* ---- Transfers ---- */

static convoy_tag tag_of(int tag)
{
    return tag == MPI_ANY_TAG ? CONVOY_ANY_TAG : (convoy_tag)tag;
}

void convoy_f_group_send(convoy_group *const *group, int to, int tag, const CFI_cdesc_t *array,
                         convoy_request **request, int *status)
{
    convoy_tensor tensor;
    describe_array(array, NULL, false, &tensor);
    conclude(convoy_group_send(*group, to, tag_of(tag), &tensor, request), status);
}

void convoy_f_group_recv(convoy_group *const *group, int from, int tag, const CFI_cdesc_t *array,
                         convoy_envelope *envelope, convoy_request **request, int *status)
{
    convoy_tensor tensor;
    describe_array(array, NULL, false, &tensor);
    tensor.at_most = true;
    conclude(convoy_group_recv(*group, from, tag_of(tag), &tensor, envelope, request), status);
}

void convoy_f_group_probe(convoy_group *const *group, int from, int tag, convoy_message **message,
                          convoy_envelope *envelope, int *status)
{
    convoy_status outcome = convoy_group_probe(*group, from, tag_of(tag), -1, message);
    *envelope = *message
                    ? convoy_message_envelope(*message)
                    : (convoy_envelope){CONVOY_NO_PEER, CONVOY_ANY_TAG, .rank = CONVOY_NO_RANK};
    conclude(outcome, status);
}

/* A probe of no rank leaves no message, and nothing to receive. */
void convoy_f_message_recv(convoy_message **message, const CFI_cdesc_t *array,
                           convoy_request **request, int *status)
{
    convoy_tensor tensor;
    describe_array(array, NULL, false, &tensor);
    if (request)
        *request = NULL;
    convoy_status outcome =
        *message ? convoy_message_recv(*message, &tensor, 1, request) : CONVOY_OK;
    if (outcome != CONVOY_ERR_ARGUMENT && outcome != CONVOY_ERR_MISMATCH)
        *message = NULL;
    conclude(outcome, status);
}

/* ---- Requests ---- */

void convoy_f_wait(convoy_request **request, int *status)
{
    conclude(convoy_wait_all(request, 1), status);
}

void convoy_f_test(convoy_request **request, bool *done, int *status)
{
    *done = true;
    convoy_status outcome = *request ? convoy_test(*request, done) : CONVOY_OK;
    if (*done)
        *request = NULL;
    conclude(outcome, status);
}

static size_t length_of(const CFI_cdesc_t *vector)
{
    return vector->dim[0].extent > 0 ? (size_t)vector->dim[0].extent : 0;
}

void convoy_f_wait_all(const CFI_cdesc_t *requests, int *status)
{
    conclude(convoy_wait_all(requests->base_addr, length_of(requests)), status);
}

void convoy_f_wait_any(const CFI_cdesc_t *requests, int *index, int *status)
{
    convoy_request **list = requests->base_addr;
    size_t count = length_of(requests), ended = 0;
    while (ended < count && !list[ended])
        ended++;
    convoy_status outcome = ended < count ? convoy_wait_any(list, count, &ended) : CONVOY_OK;
    *index = ended < count ? (int)ended + 1 : 0;
    conclude(outcome, status);
}

/* ---- Plans ---- */

convoy_edge convoy_f_edge(int rank, int tag, const CFI_cdesc_t *array)
{
    convoy_edge edge = {.rank = rank, .tag = tag_of(tag)};
    describe_array(array, NULL, false, &edge.tensor);
    return edge;
}

void convoy_f_plan_create(convoy_group *const *group, const CFI_cdesc_t *sends,
                          const CFI_cdesc_t *receives, convoy_plan **plan, int *status)
{
    conclude(convoy_plan_create(*group, sends->base_addr, length_of(sends), receives->base_addr,
                                length_of(receives), plan),
             status);
}

void convoy_f_plan_start(convoy_plan *const *plan, int *status)
{
    conclude(convoy_plan_start(*plan), status);
}

void convoy_f_plan_wait(convoy_plan *const *plan, int *status)
{
    conclude(convoy_plan_wait(*plan), status);
}

void convoy_f_plan_free(convoy_plan **plan)
{
    convoy_plan_free(*plan);
    *plan = NULL;
}
