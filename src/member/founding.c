/* Founds a job among the processes of a launcher.
 *
 * Founders gather their cards, and do the rest over the control plane, which notices a death as a
 * launcher may not. One that has failed still takes part, so that all fail together and can say
 * why. */
#include "member/groups.h"

#include "base/text.h"
#include "control/handshake.h"
#include "control/net.h"

#include <stdlib.h>
#include <string.h>

/* What each founder gives the launcher. Its size and its first field are the same in every version,
 * so that any two can tell each other apart. */
struct page {
    uint32_t version;
    int32_t rank, size;
    uint32_t length; /* of the introduction; a second gather takes what does not fit here */
    uint8_t start[440];
};

struct introduction {
    bool has_listen, listens_beyond_host, quorum;
    struct job job;                    /* rank 0's id and random key are the job's */
    uint8_t fingerprint[JOB_KEY_SIZE]; /* of the secret, with that id */
};

enum { INTRODUCTION_MAX = 1 + sizeof(struct introduction) + CARD_MAX_SIZE };

struct founding {
    convoy_member *member;
    const convoy_launcher *launcher;
    struct introduction *introductions;
    struct card *cards;
};

static bool listens_beyond_host(const struct settings *settings)
{
    union endpoint endpoints[MAX_ENDPOINTS];
    const char *error;
    return settings->listen_host[0] &&
           net_resolve(settings->listen_host, 0, endpoints, &error) > 0 &&
           !net_is_loopback(&endpoints[0]);
}

static void take_fingerprint(uint8_t fingerprint[JOB_KEY_SIZE], const convoy_member *member,
                             const uint8_t id[JOB_ID_SIZE])
{
    struct job job = member->job;
    memcpy(job.id, id, JOB_ID_SIZE);
    handshake_fingerprint(fingerprint, &job);
}

/* It listens before it knows where the others are, since its card must have the port. */
static convoy_status introduce(convoy_member *member, const convoy_launcher *launcher,
                               struct writer *text)
{
    member->card.id = (convoy_id)launcher->rank;
    convoy_status status = control_listen(member->control, launcher->size > 1, &member->card);
    if (status != CONVOY_OK)
        return status;
    struct job job = {0};
    uint8_t fingerprint[JOB_KEY_SIZE];
    handshake_random(job.id, sizeof job.id);
    handshake_random(job.key, sizeof job.key);
    handshake_derive_key(member->job.key, member->settings.secret);
    take_fingerprint(fingerprint, member, job.id);
    put_u8(text, CONVOY_OK);
    put_u8(text, member->settings.listen_host[0] != '\0');
    put_u8(text, listens_beyond_host(&member->settings));
    put_u8(text, member->settings.quorum);
    put_bytes(text, job.id, sizeof job.id);
    put_bytes(text, job.key, sizeof job.key);
    put_bytes(text, fingerprint, sizeof fingerprint);
    card_put(text, &member->card);
    return text->failed ? fail_memory() : CONVOY_OK;
}

/* In place of an introduction. It needs no memory. */
static void excuse(struct page *page, convoy_status status)
{
    page->start[0] = (uint8_t)status;
    text_copy((char *)page->start + 1, sizeof page->start - 1, convoy_last_error());
}

static convoy_status check_page(const struct page *theirs, int rank, const struct page *mine)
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
    if (theirs->start[0] == CONVOY_OK)
        return CONVOY_OK;
    char error[sizeof theirs->start - 1];
    const char *text = (const char *)theirs->start + 1;
    text_escape(error, sizeof error, text, strnlen(text, sizeof error));
    return fail_peer((convoy_status)MIN(theirs->start[0], (uint8_t)CONVOY_ERR_CANCELLED), id,
                     "rank %d cannot start: %s", rank, error);
}

static convoy_status read_introduction(struct founding *founding, int rank, struct reader text)
{
    struct introduction *theirs = &founding->introductions[rank];
    int own = founding->launcher->rank;
    uint8_t fingerprint[JOB_KEY_SIZE];
    get_u8(&text);
    theirs->has_listen = get_u8(&text);
    theirs->listens_beyond_host = get_u8(&text);
    theirs->quorum = get_u8(&text);
    get_bytes(&text, theirs->job.id, sizeof theirs->job.id);
    get_bytes(&text, theirs->job.key, sizeof theirs->job.key);
    get_bytes(&text, theirs->fingerprint, sizeof theirs->fingerprint);
    card_get(&text, &founding->cards[rank]);
    take_fingerprint(fingerprint, founding->member, theirs->job.id);
    if (text.failed || founding->cards[rank].id != (convoy_id)rank)
        return fail(CONVOY_ERR_MISMATCH, "the launcher's allgather garbled rank %d's part", rank);
    if (theirs->quorum != founding->introductions->quorum)
        return fail_peer(CONVOY_ERR_MISMATCH, (convoy_id)rank,
                         "ranks 0 and %d differ in the setting `quorum`", rank);
    if (memcmp(fingerprint, theirs->fingerprint, sizeof fingerprint) != 0)
        return fail_peer(CONVOY_ERR_DENIED, (convoy_id)(rank ? rank : own),
                         "ranks %d and %d differ in the setting `secret`", MIN(own, rank),
                         MAX(own, rank));
    return CONVOY_OK;
}

static convoy_status gather(const convoy_launcher *launcher, const void *mine, void *all,
                            size_t size)
{
    return launcher->allgather(launcher->context, mine, all, size) == 0
               ? CONVOY_OK
               : fail(CONVOY_ERR_RESOURCE, "the launcher's allgather failed");
}

/* `text` has this founder's introduction, and is overwritten. */
static convoy_status exchange(struct founding *founding, struct page *mine,
                              uint8_t text[INTRODUCTION_MAX])
{
    enum { START = sizeof mine->start, REST = INTRODUCTION_MAX - START };
    const convoy_launcher *launcher = founding->launcher;
    struct page *pages = calloc((size_t)launcher->size, sizeof *pages + REST);
    if (!pages)
        return fail_memory();
    uint8_t *rests = (uint8_t *)(pages + launcher->size);
    bool has_rest = false;
    convoy_status status = gather(launcher, mine, pages, sizeof *mine);
    for (int rank = 0; rank < launcher->size && status == CONVOY_OK; rank++) {
        status = check_page(&pages[rank], rank, mine);
        has_rest |= pages[rank].length > START;
    }
    if (status == CONVOY_OK && mine->length == 0)
        status = fail(CONVOY_ERR_MISMATCH, "the launcher's allgather garbled this rank's part");
    if (status == CONVOY_OK && has_rest)
        status = gather(launcher, text + START, rests, REST);
    for (int rank = 0; rank < launcher->size && status == CONVOY_OK; rank++) {
        memcpy(text, pages[rank].start, START);
        memcpy(text + START, rests + (size_t)rank * REST, REST);
        status = read_introduction(
            founding, rank, reader_of(text, MIN(pages[rank].length, (uint32_t)INTRODUCTION_MAX)));
    }
    free(pages);
    return status;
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

static convoy_status adopt_job(const struct founding *founding)
{
    convoy_member *member = founding->member;
    const struct job *job = &founding->introductions->job;
    int size = founding->launcher->size;
    memcpy(member->job.id, job->id, JOB_ID_SIZE);
    if (!member->settings.secret[0])
        memcpy(member->job.key, job->key, JOB_KEY_SIZE);
    member->job.born = clock_now();
    convoy_status status = keep_to_host(member, founding->introductions, founding->cards, size);
    return status == CONVOY_OK ? meet(member, founding->cards, size) : status;
}

static convoy_status found_job(convoy_member *member, convoy_status status,
                               const convoy_launcher *launcher)
{
    struct founding founding = {member, launcher,
                                calloc((size_t)launcher->size, sizeof *founding.introductions),
                                calloc((size_t)launcher->size, sizeof *founding.cards)};
    struct page mine = {PROTOCOL_VERSION, launcher->rank, launcher->size, 0, {0}};
    struct writer introduction = {0};
    uint8_t text[INTRODUCTION_MAX] = {0};
    if (status == CONVOY_OK)
        status = founding.introductions && founding.cards
                     ? introduce(member, launcher, &introduction)
                     : fail_memory();
    if (status == CONVOY_OK) {
        mine.length = (uint32_t)introduction.size;
        memcpy(text, introduction.data, introduction.size);
        memcpy(mine.start, text, sizeof mine.start);
    } else {
        excuse(&mine, status);
    }
    writer_free(&introduction);
    bool is_ready = status == CONVOY_OK;
    status = exchange(&founding, &mine, text);
    if (is_ready && status == CONVOY_OK)
        status = adopt_job(&founding);
    free(founding.introductions);
    free(founding.cards);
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
        const struct peer *peer = table_get(&member->peers.by_id, (convoy_id)rank);
        ids[rank] = peer->id;
        hosts[rank] = card_host(&peer->card);
    }
    member->groups.world = groups_found(member, WORLD_ID, WORLD_NAME, ids, hosts, size);
    member_unlock(member);
    free(ids);
    return member->groups.world ? CONVOY_OK : fail_memory();
}

convoy_status member_found(convoy_member *member, convoy_status creation,
                           const convoy_launcher *launcher)
{
    convoy_status status = found_job(member, creation, launcher);
    if (status == CONVOY_OK)
        status = member_start(member);
    return status == CONVOY_OK ? found_world(member, launcher->size) : status;
}

convoy_status member_anchor(convoy_member *member)
{
    int claim;
    convoy_status status = control_anchor(member->control, &member->card, &member->job, &claim);
    if (status == CONVOY_OK && member->card.keeps_file)
        status = keeper_begin(member);
    process_close_guarded(claim);
    return status == CONVOY_OK ? member_start(member) : status;
}
