/* Founds a job among the processes of a launcher.
 *
 * Founders gather twice: to learn how far each must listen, and then to exchange cards. A founder
 * that has failed still takes part, so that all fail together and can say why. */
#include "engine/groups.h"

#include "base/text.h"
#include "control/handshake.h"
#include "control/net.h"

#include <stdlib.h>
#include <string.h>

struct outcome {
    uint32_t status;
    char error[380];
};

struct introduction {
    uint32_t version;
    int32_t rank, size;
    uint8_t listens_beyond_host, keeps_file, quorum;
    uint64_t network;
    uint8_t job_id[JOB_ID_SIZE], random_key[JOB_KEY_SIZE]; /* rank 0's are the job's */
    struct outcome outcome;
};

struct credentials {
    uint8_t fingerprint[JOB_KEY_SIZE];
    uint8_t card[CARD_MAX_SIZE];
    struct outcome outcome;
};

struct founding {
    const convoy_launcher *launcher;
    convoy_member *member;
    convoy_status status; /* this founder's own */
    bool beyond_host, writes_file;
};

static void set_outcome(struct outcome *outcome, convoy_status status)
{
    outcome->status = status;
    if (status != CONVOY_OK)
        text_copy(outcome->error, sizeof outcome->error, convoy_last_error());
}

static convoy_status check_outcome(const struct outcome *outcome, int rank)
{
    if (outcome->status == CONVOY_OK)
        return CONVOY_OK;
    char error[sizeof outcome->error];
    text_escape(error, sizeof error, outcome->error, strnlen(outcome->error, sizeof error));
    return fail_peer((convoy_status)MIN(outcome->status, (uint32_t)CONVOY_ERR_CANCELLED),
                     (convoy_id)rank, "rank %d cannot start: %s", rank, error);
}

/* NULL on failure. */
static void *gather(const convoy_launcher *launcher, const void *mine, size_t size)
{
    void *all = calloc((size_t)launcher->size, size);
    if (!all) {
        error_record(CONVOY_ANY_PEER, "out of memory");
    } else if (launcher->allgather(launcher->context, mine, all, size) != 0) {
        error_record(CONVOY_ANY_PEER, "the launcher's allgather failed");
        free(all);
        all = NULL;
    }
    return all;
}

static bool listens_beyond_host(const struct settings *settings)
{
    union endpoint endpoints[MAX_ENDPOINTS];
    const char *error;
    return settings->listen_host[0] &&
           net_resolve(settings->listen_host, 0, endpoints, &error) > 0 &&
           !net_is_loopback(&endpoints[0]);
}

static convoy_status check_introduction(const struct introduction *theirs, int rank,
                                        const struct introduction *mine)
{
    convoy_id id = (convoy_id)rank;
    if (theirs->version != mine->version && theirs->version != 0)
        return fail_peer(CONVOY_ERR_DENIED, id,
                         "rank %d speaks protocol version %u, but rank %d speaks %u", rank,
                         theirs->version, mine->rank, mine->version);
    if (theirs->size != mine->size)
        return fail_peer(CONVOY_ERR_MISMATCH, id,
                         "ranks disagree on the job's size: rank %d says %d, but rank %d says %d",
                         rank, theirs->size, mine->rank, mine->size);
    if (theirs->rank != rank)
        return fail_peer(CONVOY_ERR_MISMATCH, id,
                         "the process at position %d of the launcher says that it is rank %d", rank,
                         theirs->rank);
    return check_outcome(&theirs->outcome, rank);
}

static convoy_status adopt_job(struct founding *founding, const struct introduction *all)
{
    convoy_member *member = founding->member;
    int keeper = -1;
    for (int rank = 0; rank < founding->launcher->size; rank++) {
        if (all[rank].quorum != all[0].quorum)
            return fail_peer(CONVOY_ERR_MISMATCH, (convoy_id)rank,
                             "ranks 0 and %d differ in the setting `quorum`", rank);
        founding->beyond_host |= all[rank].listens_beyond_host || all[rank].network != all->network;
        if (keeper < 0 && all[rank].keeps_file)
            keeper = rank;
    }
    founding->writes_file = keeper == founding->launcher->rank;
    memcpy(member->job.id, all->job_id, JOB_ID_SIZE);
    memcpy(member->job.key, all->random_key, JOB_KEY_SIZE);
    if (member->settings.secret[0])
        handshake_derive_key(member->job.key, member->settings.secret);
    return CONVOY_OK;
}

static convoy_status introduce(struct founding *founding)
{
    const convoy_launcher *launcher = founding->launcher;
    struct introduction mine;
    memset(&mine, 0, sizeof mine);
    mine.version = PROTOCOL_VERSION;
    mine.rank = launcher->rank;
    mine.size = launcher->size;
    set_outcome(&mine.outcome, founding->status);
    if (founding->status == CONVOY_OK) {
        const convoy_member *member = founding->member;
        mine.listens_beyond_host = listens_beyond_host(&member->settings);
        mine.keeps_file = member->card.keeps_file;
        mine.quorum = member->settings.quorum;
        mine.network = member->card.network;
        handshake_random(mine.job_id, sizeof mine.job_id);
        handshake_random(mine.random_key, sizeof mine.random_key);
    }
    struct introduction *all = gather(launcher, &mine, sizeof mine);
    convoy_status status = all ? CONVOY_OK : CONVOY_ERR_RESOURCE;
    for (int rank = 0; rank < launcher->size && status == CONVOY_OK; rank++)
        status = check_introduction(&all[rank], rank, &mine);
    if (status == CONVOY_OK)
        status = founding->status == CONVOY_OK ? adopt_job(founding, all) : founding->status;
    free(all);
    return status;
}

static void write_credentials(struct founding *founding, struct credentials *mine)
{
    convoy_member *member = founding->member;
    member->card.id = (convoy_id)founding->launcher->rank;
    convoy_status status = control_listen(member->control, founding->beyond_host, &member->card);
    if (status == CONVOY_OK && founding->writes_file)
        status = keeper_begin(member);
    struct writer card = {0};
    card_put(&card, &member->card);
    if (card.failed)
        status = fail_memory();
    else
        memcpy(mine->card, card.data, card.size);
    writer_free(&card);
    handshake_fingerprint(mine->fingerprint, &member->job);
    set_outcome(&mine->outcome, status);
}

static convoy_status read_credentials(const struct credentials *all, int rank, struct card *card)
{
    convoy_status status = check_outcome(&all[rank].outcome, rank);
    if (status != CONVOY_OK)
        return status;
    if (memcmp(all[rank].fingerprint, all->fingerprint, JOB_KEY_SIZE) != 0)
        return fail_peer(CONVOY_ERR_DENIED, (convoy_id)rank,
                         "ranks 0 and %d differ in the setting `secret`", rank);
    struct reader reader = reader_of(all[rank].card, CARD_MAX_SIZE);
    card_get(&reader, card);
    if (reader.failed || card->id != (convoy_id)rank)
        return fail(CONVOY_ERR_MISMATCH, "the launcher's allgather garbled rank %d's part", rank);
    return CONVOY_OK;
}

static convoy_status exchange_cards(struct founding *founding)
{
    const convoy_launcher *launcher = founding->launcher;
    convoy_member *member = founding->member;
    struct credentials mine;
    memset(&mine, 0, sizeof mine);
    write_credentials(founding, &mine);
    struct credentials *all = gather(launcher, &mine, sizeof mine);
    struct card *cards = calloc((size_t)launcher->size, sizeof *cards);
    convoy_status status = !cards ? fail_memory() : all ? CONVOY_OK : CONVOY_ERR_RESOURCE;
    for (int rank = 0; rank < launcher->size && status == CONVOY_OK; rank++)
        status = read_credentials(all, rank, &cards[rank]);
    member->job.born = clock_now();
    if (status == CONVOY_OK)
        status =
            control_found(member->control, &member->job, cards, launcher->size, launcher->rank);
    free(cards);
    free(all);
    return status;
}

static convoy_status found_world(convoy_member *member, int size)
{
    uint64_t *ids = calloc((size_t)size, 2 * sizeof *ids);
    if (!ids)
        return fail_memory();
    uint64_t *hosts = ids + size;
    member_lock(member);
    for (int rank = 0; rank < size; rank++) {
        const struct peer *peer = table_get(&member->peers, (convoy_id)rank);
        ids[rank] = peer->id;
        hosts[rank] = card_host(&peer->card);
    }
    member->world = groups_found(member, WORLD_ID, WORLD_NAME, ids, hosts, size);
    member_unlock(member);
    free(ids);
    return member->world ? CONVOY_OK : fail_memory();
}

convoy_status member_found(convoy_member *member, convoy_status creation,
                           const convoy_launcher *launcher)
{
    struct founding founding = {.launcher = launcher, .member = member, .status = creation};
    convoy_status status = introduce(&founding);
    if (status == CONVOY_OK)
        status = exchange_cards(&founding);
    if (status == CONVOY_OK)
        status = member_start(member);
    return status == CONVOY_OK ? found_world(member, launcher->size) : status;
}
