/* The ways into a job, and the way out. */
#include "api/entry.h"

#include "base/text.h"
#include "control/handshake.h"
#include "control/net.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Founders gather twice: to learn how far each must listen, and then to exchange cards. A founder
 * that has failed still takes part, so that all fail together and can say why. */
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

/* The file is rewritten later, when the working directory may have changed. */
static void anchor_address_file(struct settings *settings)
{
    char path[PATH_MAX];
    if (!settings->address_file[0] || settings->address_file[0] == '/' ||
        !getcwd(path, sizeof path) ||
        strlen(path) + strlen(settings->address_file) + 1 >= sizeof path)
        return;
    text_append(path, sizeof path, "/%s", settings->address_file);
    text_copy(settings->address_file, sizeof settings->address_file, path);
}

static convoy_status conclude(convoy_member *created, convoy_status status, convoy_member **member)
{
    if (status == CONVOY_OK && member)
        *member = created;
    else if (created)
        member_destroy(created);
    return status;
}

static convoy_status found(const convoy_launcher *launcher, const convoy_config *config,
                           convoy_member **member)
{
    struct founding founding = {.launcher = launcher};
    founding.status =
        member ? member_create(config, launcher->internal, &founding.member) : fail_null("member");
    if (founding.status == CONVOY_OK)
        anchor_address_file(&founding.member->settings);
    convoy_status status = introduce(&founding);
    if (status == CONVOY_OK)
        status = exchange_cards(&founding);
    if (status == CONVOY_OK)
        status = member_start(founding.member);
    if (status == CONVOY_OK)
        status = found_world(founding.member, launcher->size);
    return conclude(founding.member, status, member);
}

static convoy_status check_launcher(const convoy_launcher *launcher)
{
    static const uint64_t zeros[COUNT_OF(launcher->reserved)];
    if (launcher->size < 1 || launcher->size > 1 << JOINER_RANDOM_BITS || launcher->rank < 0 ||
        launcher->rank >= launcher->size)
        return fail(CONVOY_ERR_ARGUMENT, "argument `launcher` has rank %d and size %d",
                    launcher->rank, launcher->size);
    if (!launcher->allgather)
        return fail(CONVOY_ERR_ARGUMENT, "argument `launcher` has no allgather");
    if (memcmp(launcher->reserved, zeros, sizeof zeros) != 0)
        return fail(CONVOY_ERR_ARGUMENT, "argument `launcher` has reserved fields that are not 0");
    return CONVOY_OK;
}

convoy_status convoy_init(const convoy_launcher *launcher, const convoy_config *config,
                          convoy_member **member)
{
    if (member)
        *member = NULL;
    if (!launcher)
        return fail_null("launcher");
    convoy_status status = check_launcher(launcher);
    if (status == CONVOY_OK)
        status = found(launcher, config, member);
    if (status == CONVOY_OK && member)
        (*member)->launcher = *launcher;
    else if (launcher->release)
        launcher->release(launcher->context);
    return status;
}

static int gather_alone(void *context, const void *mine, void *all, size_t size)
{
    (void)context;
    memcpy(all, mine, size);
    return 0;
}

convoy_status convoy_create(const convoy_config *config, convoy_member **member)
{
    if (!member)
        return fail_null("member");
    *member = NULL;
    return found(&(convoy_launcher){.size = 1, .allgather = gather_alone}, config, member);
}

static convoy_status join(convoy_member *member, const char *where)
{
    /* Whoever came by the file helps to keep it current. */
    struct settings *settings = &member->settings;
    const char *path = control_file_of(where);
    if (path && !settings->address_file[0])
        text_copy(settings->address_file, sizeof settings->address_file, path);
    member->card.keeps_file = settings->address_file[0];
    anchor_address_file(settings);
    convoy_status status = control_join(member->control, where, &member->card, &member->job);
    return status == CONVOY_OK ? member_start(member) : status;
}

convoy_status convoy_join(const char *where, const convoy_config *config, convoy_member **member)
{
    if (!member)
        return fail_null("member");
    *member = NULL;
    if (!where)
        return fail_null("where");
    convoy_member *created;
    convoy_status status = member_create(config, NULL, &created);
    if (status == CONVOY_OK)
        status = join(created, where);
    return conclude(created, status, member);
}

convoy_status convoy_leave(convoy_member *member)
{
    if (!member)
        return fail_null("member");
    if (is_inherited(member))
        return fail_inherited();
    convoy_launcher launcher = member->launcher;
    convoy_status status = member_leave(member);
    member_destroy(member);
    if (launcher.release)
        launcher.release(launcher.context);
    return status;
}
