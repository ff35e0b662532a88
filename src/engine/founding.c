/* Founds a job among the processes of a launcher.
 *
 * Founders gather once, and do the rest over the control plane, which notices a death as a launcher
 * may not. One that has failed still takes part, so that all fail together and can say why. */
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

/* The version stays first, so that any two can tell each other apart. */
struct introduction {
    uint32_t version;
    int32_t rank, size;
    uint8_t has_listen, listens_beyond_host, quorum;
    uint8_t job_id[JOB_ID_SIZE], random_key[JOB_KEY_SIZE]; /* rank 0's are the job's */
    uint8_t fingerprint[JOB_KEY_SIZE];                     /* of the secret, with that id */
    uint8_t card[CARD_MAX_SIZE];
    struct outcome outcome;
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

static void take_fingerprint(uint8_t fingerprint[JOB_KEY_SIZE], const convoy_member *member,
                             const uint8_t id[JOB_ID_SIZE])
{
    struct job job = member->job;
    memcpy(job.id, id, JOB_ID_SIZE);
    handshake_fingerprint(fingerprint, &job);
}

/* It listens before it knows where the others are, since its card must have the port. */
static convoy_status introduce(convoy_member *member, struct introduction *mine)
{
    member->card.id = (convoy_id)mine->rank;
    convoy_status status = control_listen(member->control, mine->size > 1, &member->card);
    if (status != CONVOY_OK)
        return status;
    mine->has_listen = member->settings.listen_host[0] != '\0';
    mine->listens_beyond_host = listens_beyond_host(&member->settings);
    mine->quorum = member->settings.quorum;
    handshake_random(mine->job_id, sizeof mine->job_id);
    handshake_random(mine->random_key, sizeof mine->random_key);
    handshake_derive_key(member->job.key, member->settings.secret);
    take_fingerprint(mine->fingerprint, member, mine->job_id);
    struct writer card = {0};
    card_put(&card, &member->card);
    if (card.failed)
        status = fail_memory();
    else
        memcpy(mine->card, card.data, card.size);
    writer_free(&card);
    return status;
}

static convoy_status read_card(const convoy_member *member, const struct introduction *all,
                               int rank, struct card *card)
{
    int own = (int)member->card.id;
    uint8_t fingerprint[JOB_KEY_SIZE];
    take_fingerprint(fingerprint, member, all[rank].job_id);
    if (all[rank].quorum != all[0].quorum)
        return fail_peer(CONVOY_ERR_MISMATCH, (convoy_id)rank,
                         "ranks 0 and %d differ in the setting `quorum`", rank);
    if (memcmp(fingerprint, all[rank].fingerprint, sizeof fingerprint) != 0)
        return fail_peer(CONVOY_ERR_DENIED, (convoy_id)(rank ? rank : own),
                         "ranks %d and %d differ in the setting `secret`", MIN(own, rank),
                         MAX(own, rank));
    struct reader reader = reader_of(all[rank].card, CARD_MAX_SIZE);
    card_get(&reader, card);
    if (reader.failed || card->id != (convoy_id)rank)
        return fail(CONVOY_ERR_MISMATCH, "the launcher's allgather garbled rank %d's part", rank);
    return CONVOY_OK;
}

/* Founders of one host keep to loopback, unless one of them is told to listen further. */
static convoy_status keep_to_host(convoy_member *member, const struct introduction *all,
                                  struct card *cards, int size)
{
    for (int rank = 0; rank < size; rank++)
        if (all[rank].listens_beyond_host || cards[rank].network != cards->network)
            return CONVOY_OK;
    for (int rank = 0; rank < size; rank++) {
        const char *colon = strrchr(cards[rank].address, ':');
        long port = colon ? strtol(colon + 1, NULL, 10) : 0;
        if (!all[rank].has_listen)
            text_format(cards[rank].address, ADDRESS_SIZE, "127.0.0.1:%ld", port);
    }
    member->card = cards[member->card.id];
    return size > 1 && !member->settings.listen_host[0] ? control_keep_to_host(member->control)
                                                        : CONVOY_OK;
}

/* The first founder that has an address file writes it, and all share in the outcome. */
static convoy_status meet(convoy_member *member, const struct card *cards, int size)
{
    int rank = (int)member->card.id, announcer = 0;
    while (announcer < size && !cards[announcer].keeps_file)
        announcer++;
    announcer %= size;
    convoy_status status =
        control_found(member->control, &member->job, cards, size, rank, announcer);
    if (status != CONVOY_OK)
        return status;
    struct fault outcome = {.status = CONVOY_OK};
    if (rank == announcer && member->card.keeps_file &&
        (status = keeper_begin(member)) != CONVOY_OK)
        fault_set(&outcome, status, member->card.id, "rank %d cannot start: %s", rank,
                  convoy_last_error());
    return control_meet_founders(member->control, rank == announcer ? &outcome : NULL);
}

static convoy_status adopt_job(convoy_member *member, const struct introduction *all, int size)
{
    struct card *cards = calloc((size_t)size, sizeof *cards);
    convoy_status status = cards ? CONVOY_OK : fail_memory();
    for (int rank = 0; rank < size && status == CONVOY_OK; rank++)
        status = read_card(member, all, rank, &cards[rank]);
    memcpy(member->job.id, all->job_id, JOB_ID_SIZE);
    if (!member->settings.secret[0])
        memcpy(member->job.key, all->random_key, JOB_KEY_SIZE);
    member->job.born = clock_now();
    if (status == CONVOY_OK)
        status = keep_to_host(member, all, cards, size);
    if (status == CONVOY_OK)
        status = meet(member, cards, size);
    free(cards);
    return status;
}

static convoy_status gather(convoy_member *member, convoy_status own,
                            const convoy_launcher *launcher)
{
    struct introduction mine;
    memset(&mine, 0, sizeof mine);
    mine.version = PROTOCOL_VERSION;
    mine.rank = launcher->rank;
    mine.size = launcher->size;
    if (own == CONVOY_OK)
        own = introduce(member, &mine);
    set_outcome(&mine.outcome, own);
    struct introduction *all = calloc((size_t)launcher->size, sizeof *all);
    if (!all)
        return fail_memory();
    convoy_status status = CONVOY_OK;
    if (launcher->allgather(launcher->context, &mine, all, sizeof mine) != 0)
        status = fail(CONVOY_ERR_RESOURCE, "the launcher's allgather failed");
    for (int rank = 0; rank < launcher->size && status == CONVOY_OK; rank++)
        status = check_introduction(&all[rank], rank, &mine);
    if (status == CONVOY_OK)
        status = own == CONVOY_OK ? adopt_job(member, all, launcher->size) : own;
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
    convoy_status status = gather(member, creation, launcher);
    if (status == CONVOY_OK)
        status = member_start(member);
    return status == CONVOY_OK ? found_world(member, launcher->size) : status;
}
