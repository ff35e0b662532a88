/* Jobs that outlive their founder, the anchor, and take in its successor.
 *
 * Such a job's id follows from its key and the anchor's role, and its age is the calendar's. So a
 * successor founds the very same job without asking anybody, with an id later than all before it.
 * Members that know no live anchor keep asking for a directory where they once joined. When one has
 * an anchor in it, they take it as news and dial that anchor, and gossip makes one job of the two.
 * Nobody waits for the other, so neither a slow name service nor a frozen member splits the job. */
#include "control/internal.h"

#include "base/process.h"
#include "base/text.h"
#include "control/address_file.h"
#include "control/query.h"

#include <stdlib.h>
#include <string.h>

#define FIRST_OF_2026 INT64_C(1767225600) /* ids have room for 34 years from then */
#define SEEK_INTERVAL (200 * MILLISECOND)
#define SEEK_PATIENCE SECOND

static int64_t calendar_age(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return MAX((now.tv_sec - FIRST_OF_2026) * SECOND + now.tv_nsec, MILLISECOND);
}

convoy_status control_anchor(struct control *control, struct card *card, struct job *job,
                             int *claim)
{
    const struct settings *settings = control->settings;
    convoy_status status = CONVOY_OK;
    *claim = -1;
    if (settings->secret[0])
        handshake_derive_key(job->key, settings->secret);
    else
        handshake_random(job->key, sizeof job->key);
    if (settings->address_file[0])
        status = address_file_inherit(settings->address_file, settings->role, settings->secret[0],
                                      job, claim);
    if (status != CONVOY_OK)
        return status;
    int64_t age = calendar_age();
    handshake_derive_id(job, settings->role);
    job->born = clock_now() - age;
    job->is_anchored = card->is_anchor = true;
    card->id = handshake_draw_id((uint64_t)(age / MILLISECOND));
    status = control_listen(control, false, card);
    if (status == CONVOY_OK)
        status = control_found(control, job, card, 1, 0, 0);
    return status == CONVOY_OK ? control_meet_founders(control, &(struct fault){0}) : status;
}

/* ---- The survivors' side ---- */

static bool lacks_anchor(const struct control *control)
{
    for (size_t i = 0; i < control->ring_size; i++)
        if (control->ring[i]->card.is_anchor)
            return false;
    return control->phase == PHASE_RUNNING && !control->seeker.is_stranded;
}

/* Of its latest live anchor, or CONVOY_ANY_PEER. Also finds out whether it has this member gone. */
static convoy_id examine(const struct control *control, struct reader directory, bool *disowns)
{
    convoy_id anchor = CONVOY_ANY_PEER;
    while (directory.left > 0 && !directory.failed) {
        struct card card;
        enum standing standing;
        news_get(&directory, &card, &standing, &(struct wish){0});
        if (card.is_anchor && standing == STANDING_LIVE)
            anchor = card.id;
        *disowns |= card.id == control->self->card.id && standing != STANDING_LIVE;
    }
    return directory.failed ? CONVOY_ANY_PEER : anchor;
}

/* The new line carries only recent news, so all that the other side needs becomes news again. */
static void retell(struct control *control)
{
    for (size_t i = 0; i < control->ring_size; i++)
        directory_publish(control, control->ring[i]);
    list_each (struct contact, former, &control->formers, former_node)
        if (former->standing == STANDING_SILENT)
            directory_publish(control, former);
}

static void take_directory(struct control *control, struct reader directory)
{
    get_span(&directory, JOB_ID_SIZE + 2 * sizeof(uint64_t));
    convoy_id answerer = get_u64(&directory);
    bool disowns = false;
    convoy_id id = examine(control, directory, &disowns);
    /* Another survivor may not have heard yet of the death that this one knows of. */
    if (id != answerer || !lacks_anchor(control))
        return;
    control->horizon = MIN(control->horizon, id); /* its host's clock may be behind */
    enum standing standing = directory_standing(control, id);
    control->seeker.is_stranded = disowns || standing_is_in_doubt(standing);
    if (control->seeker.is_stranded || standing != STANDING_LIVE || directory_is_cut_off(control))
        return;
    retell(control);
    while (directory.left > 0)
        directory_take_news(control, NULL, &directory);
    struct contact *anchor = directory_contact(control, id);
    if (anchor)
        watch_need(control, anchor);
    control_wake(control);
}

/* An anchor writes itself first into its file. */
static size_t aim(struct query queries[ADDRESS_FILE_MEMBERS], const char *where)
{
    const char *path = control_file_of(where);
    struct address_file file;
    if (path && address_file_read(path, &file) != CONVOY_OK)
        return 0;
    if (path) {
        query_aim(queries, file.members[0]);
        return 1;
    }
    size_t count = 0;
    do {
        size_t length = strcspn(where, ",");
        text_copy(file.members[0], MIN(length + 1, (size_t)ADDRESS_SIZE), where);
        query_aim(&queries[count++], file.members[0]);
        where += length;
    } while (*where++ && count < ADDRESS_FILE_MEMBERS);
    return count;
}

static void seek(struct control *control)
{
    struct query *queries = calloc(ADDRESS_FILE_MEMBERS, sizeof *queries);
    if (!queries)
        return;
    size_t count = aim(queries, control->seeker.where);
    queries_run(&control->job, queries, count, SEEK_PATIENCE, false);
    control_lock(control);
    for (const struct query *query = queries; query < queries + count; query++)
        if (query->status == CONVOY_OK)
            take_directory(control, reader_of(query->answer.data, query->answer.size));
    control_unlock(control);
    queries_free(queries, count);
}

/* It has a thread of its own, because a file system or a name service may take seconds. */
static void *run(void *argument)
{
    struct control *control = argument;
    for (;;) {
        uint32_t ticket = bell_arm(&control->seeker.bell);
        control_lock(control);
        bool stops = control->phase == PHASE_STOPPED, seeks = lacks_anchor(control);
        control_unlock(control);
        if (stops)
            return NULL;
        if (seeks)
            seek(control);
        bell_wait(&control->seeker.bell, ticket, SEEK_INTERVAL);
    }
}

convoy_status control_seek_anchor(struct control *control, const char *where)
{
    struct seeker *seeker = &control->seeker;
    if (!(seeker->where = strdup(where)))
        return fail_memory();
    convoy_status status = process_start_thread(&seeker->thread, "convoy-seeker", run, control);
    if (status != CONVOY_OK) {
        free(seeker->where);
        seeker->where = NULL;
    }
    return status;
}

void anchor_stop_seeking(struct control *control)
{
    struct seeker *seeker = &control->seeker;
    if (!seeker->where)
        return;
    bell_ring_surely(&seeker->bell);
    pthread_join(seeker->thread, NULL);
    free(seeker->where);
    seeker->where = NULL;
}

bool control_is_stranded(struct control *control)
{
    control_lock(control);
    bool is_stranded = control->seeker.is_stranded;
    control_unlock(control);
    return is_stranded;
}
