/* Puts questions to many members at once, each over a connection of its own and by a deadline. */
#ifndef CONVOY_CONTROL_QUERY_H
#define CONVOY_CONTROL_QUERY_H

#include "control/handshake.h"
#include "control/net.h"

struct query {
    union endpoint endpoints[MAX_ENDPOINTS]; /* the member's; they are tried in turn */
    int endpoint_count;
    struct writer question;
    int64_t thinking_time; /* that the member gets for its answer, beyond the timeout */

    convoy_status status; /* CONVOY_ERR_TIMEOUT or CONVOY_ERR_DENIED on failure */
    char error[160];
    bool is_mute, is_of_other_version; /* what accepted a connection, at any endpoint */
    struct writer answer;
    int answered_by; /* the endpoint */
};

/* Makes it ask for the directory, at "HOST:PORT[,HOST:PORT...]" of one member. */
void query_aim(struct query *query, const char *list);

/* With `one_suffices` it returns at the first answer. A shortage is noted: see base/process.h. */
void queries_run(const struct job *job, struct query *queries, size_t count, int64_t timeout,
                 bool one_suffices);

void queries_free(struct query *queries, size_t count);

#endif
