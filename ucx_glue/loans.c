/* Loans over RDMA: the card reads a payload from a registered region, where it lies.
 *
 * UCX cannot take such a send back, so the card may read after the lender has revoked and written
 * again. The receiver therefore holds the frame until a verdict follows, which says whether the
 * loan still stood when UCX had finished reading. A freed region stays until then, too. */
#include "rdma.h"

#include "base/process.h"

#include <stdlib.h>

/* A verdict costs a round trip, which is about as long as copying this takes. */
#define LOAN_MIN_BYTES (32 * KIB)

struct registration {
    struct list region_node, rdma_node;
    struct rdma *rdma;
    ucp_mem_h memory; /* NULL if it was refused */
};

struct loan {
    struct list node;
    struct network_link *link;
    struct lender *lender; /* NULL once revoked; its mark counts its loans */
    const struct region *region;
    struct run_header header;
    ucs_status_t status;
};

static struct registration *find_registration(const struct rdma *rdma, const struct region *region)
{
    list_each (struct registration, registration, &region->registrations, region_node)
        if (registration->rdma == rdma)
            return registration;
    return NULL;
}

static ucs_status_t map(struct rdma *rdma, void *base, size_t size, ucp_mem_h *memory)
{
    ucp_mem_map_params_t parameters = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                     UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                       .address = base,
                                       .length = size,
                                       .memory_type = UCS_MEMORY_TYPE_HOST};
    ucx_capture(rdma->ucx.log);
    ucs_status_t status = ucp_mem_map(rdma->ucx.context, &parameters, memory);
    ucx_capture(NULL);
    return status;
}

static void unmap(struct rdma *rdma, ucp_mem_h memory)
{
    ucx_capture(rdma->ucx.log);
    ucp_mem_unmap(rdma->ucx.context, memory);
    ucx_capture(NULL);
}

/* UCX caches registrations, and drops those of memory that has gone only when it makes another. */
void loans_drop_stale_pins(struct rdma *rdma)
{
    ucp_mem_h memory;
    if (rdma->has_stale_pins && map(rdma, rdma, 1, &memory) == UCS_OK)
        unmap(rdma, memory);
    rdma->has_stale_pins = false;
}

/* It leaves room under the limit on locked memory for UCX's own buffers, which UCX needs. */
static ucp_mem_h register_region(struct rdma *rdma, const struct region *region)
{
    loans_drop_stale_pins(rdma);
    ucp_mem_h memory = NULL;
    const char *obstacle = "the locked-memory limit (ulimit -l) is too low";
    if (process_can_pin(region->size + PINNED_FOR_PORT)) {
        ucs_status_t status = map(rdma, region->base, region->size, &memory);
        if (status == UCS_OK)
            return memory;
        obstacle = ucs_status_string(status);
    }
    log_line(rdma->ucx.log, rdma->warned_of_pinning ? LOG_INFO : LOG_WARNING,
             "%zu bytes from convoy_alloc cannot be registered for RDMA, and go by copy: %s",
             region->size, obstacle);
    rdma->warned_of_pinning = true;
    return NULL;
}

static bool pin(struct link *base, struct region *region, size_t size)
{
    if (size < LOAN_MIN_BYTES)
        return false;
    struct rdma *rdma = rdma_of(&link_of(base)->network->transport);
    struct registration *registration = find_registration(rdma, region);
    if (!registration && (registration = malloc(sizeof *registration))) {
        registration->rdma = rdma;
        registration->memory = register_region(rdma, region);
        list_append(&region->registrations, &registration->region_node);
        list_append(&rdma->registrations, &registration->rdma_node);
    }
    return registration && registration->memory;
}

static void unpin(struct registration *registration)
{
    if (registration->memory)
        unmap(registration->rdma, registration->memory);
    list_remove(&registration->region_node);
    list_remove(&registration->rdma_node);
    free(registration);
}

static void read_out(void *request, ucs_status_t status, void *argument)
{
    ((struct loan *)argument)->status = status;
    ucp_request_free(request);
}

static bool lend(struct link *base, const struct frame *frame, const struct region *region,
                 const void *payload, struct lender *lender)
{
    struct network_link *link = link_of(base);
    struct rdma *rdma = rdma_of(&link->network->transport);
    if (!batches_reserve(base, 0))
        return false;
    struct loan *loan = malloc(sizeof *loan);
    if (!loan) {
        base->error = "out of memory";
        return false;
    }
    batches_push(link);
    *loan = (struct loan){
        .link = link, .lender = lender, .region = region, .header = batches_head_loan(link, frame)};
    list_append(&rdma->loans, &loan->node);
    lender->mark++;
    link->loan_count++;
    link->network->transport.unfinished++;
    ucp_request_param_t parameters = {.op_attr_mask =
                                          UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                          UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                                          UCP_OP_ATTR_FIELD_MEMH,
                                      .flags = UCP_AM_SEND_FLAG_EAGER,
                                      .cb.send = read_out,
                                      .user_data = loan,
                                      .memory_type = UCS_MEMORY_TYPE_HOST,
                                      .memh = find_registration(rdma, region)->memory};
    ucx_capture(rdma->ucx.log);
    void *request = ucp_am_send_nbx(rdma_link_of(link)->endpoint, ACTIVE_MESSAGE_ID, &loan->header,
                                    sizeof loan->header, payload, frame->length, &parameters);
    ucx_capture(NULL);
    loan->status = UCS_PTR_STATUS(request);
    return true;
}

static bool returned(struct link *link, struct lender *lender)
{
    (void)link;
    return lender->mark == 0;
}

void loans_revoke(struct link *base, struct lender *lender)
{
    list_each (struct loan, loan, &rdma_of(&link_of(base)->network->transport)->loans, node)
        if (loan->link == link_of(base) && (!lender || loan->lender == lender))
            loan->lender = NULL;
}

const struct lending_methods loans_methods = {.lend = lend,
                                              .returned = returned,
                                              .revoke = loans_revoke,
                                              .stands = batches_stands,
                                              .pin = pin};

static void drop_loan(struct loan *loan)
{
    loan->link->loan_count--;
    loan->link->network->transport.unfinished--;
    list_remove(&loan->node);
    free(loan);
}

bool loans_judge(struct rdma *rdma)
{
    bool judged = false;
    list_each_safe (struct loan, loan, &rdma->loans, node) {
        struct network_link *link = loan->link;
        if (loan->status == UCS_INPROGRESS)
            continue;
        note_error(link, loan->status);
        /* On a broken link a loan never comes back, so its operation fails with the link. */
        if (!link->closed && !link->link.error) {
            if (!batches_send_verdict(link, loan->header.header.number, loan->lender))
                continue;
            if (loan->lender)
                loan->lender->mark--;
        }
        drop_loan(loan);
        judged = true;
    }
    return judged;
}

bool loans_let_go(struct transport *transport, struct region *region)
{
    struct rdma *rdma = rdma_of(transport);
    list_each (struct loan, loan, &rdma->loans, node)
        if (loan->region == region)
            return false;
    struct registration *registration = find_registration(rdma, region);
    if (registration)
        unpin(registration);
    rdma->has_stale_pins = true;
    return true;
}

void loans_unpin_all(struct rdma *rdma)
{
    list_each_safe (struct registration, registration, &rdma->registrations, rdma_node)
        unpin(registration);
}

void loans_destroy(struct rdma *rdma)
{
    list_each_safe (struct loan, loan, &rdma->loans, node)
        drop_loan(loan);
}
