/* The ways into a job, and the way out. */
#include "api/entry.h"

#include "base/text.h"
#include "observe/observe.h"

#include <string.h>
#include <unistd.h>

/* An address file is used again later, when the working directory may have changed. */
static void make_absolute(char file[PATH_MAX])
{
    char path[PATH_MAX];
    if (!file[0] || file[0] == '/' || !getcwd(path, sizeof path) ||
        strlen(path) + strlen(file) + 1 >= sizeof path)
        return;
    text_append(path, sizeof path, "/%s", file);
    text_copy(file, PATH_MAX, path);
}

static convoy_status create(const convoy_config *config, struct transport *mpi,
                            convoy_member **created)
{
    convoy_status status = member_create(config, mpi, created);
    return status != CONVOY_OK || observe_member(*created) ? status : fail_memory();
}

static convoy_status conclude(convoy_member *created, convoy_status status, convoy_member **member)
{
    if (status == CONVOY_OK && member)
        *member = created;
    else if (created)
        member_destroy(created);
    return status;
}

static int gather_alone(void *context, const void *mine, void *all, size_t size)
{
    (void)context;
    memcpy(all, mine, size);
    return 0;
}

static convoy_status found(const convoy_launcher *launcher, const convoy_config *config,
                           convoy_member **member)
{
    convoy_member *created = NULL;
    convoy_status status =
        member ? create(config, launcher->internal, &created) : fail_null("member");
    if (status == CONVOY_OK)
        make_absolute(created->settings.address_file);
    if (status == CONVOY_OK && launcher->allgather == gather_alone && created->settings.role[0])
        return conclude(created, member_anchor(created), member);
    return conclude(created, member_found(created, status, launcher), member);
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

convoy_status convoy_create(const convoy_config *config, convoy_member **member)
{
    if (!member)
        return fail_null("member");
    *member = NULL;
    return found(&(convoy_launcher){.size = 1, .allgather = gather_alone}, config, member);
}

static convoy_status seek_anchor(convoy_member *member, const char *where)
{
    const char *path = control_file_of(where);
    if (!path)
        return control_seek_anchor(member->control, where);
    char absolute[sizeof "file:" - 1 + PATH_MAX];
    text_copy(absolute, sizeof absolute, where);
    make_absolute(absolute + (path - where));
    return control_seek_anchor(member->control, absolute);
}

static convoy_status join(convoy_member *member, const char *where)
{
    /* Whoever came by the file helps to keep it current. */
    struct settings *settings = &member->settings;
    const char *path = control_file_of(where);
    if (path && !settings->address_file[0])
        text_copy(settings->address_file, sizeof settings->address_file, path);
    member->card.keeps_file = settings->address_file[0];
    make_absolute(settings->address_file);
    convoy_status status = control_join(member->control, where, &member->card, &member->job);
    if (status == CONVOY_OK && member->job.is_anchored)
        status = seek_anchor(member, where);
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
    convoy_status status = create(config, NULL, &created);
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
