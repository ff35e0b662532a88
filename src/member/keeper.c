/* Keeps the address file current. Of the members that have one, the senior writes it. */
#include "member/peer.h"

#include "base/text.h"
#include "control/address_file.h"

#define FIRST_PAUSE (100 * MILLISECOND)
#define LONGEST_PAUSE (5 * SECOND)

/* A member on the losing side of a partition also finds itself the senior one. It must not point
 * joiners at itself, so it writes nothing after losing touch with as many as it still has. */
void keeper_note_change(convoy_member *member, enum standing standing)
{
    int64_t now = clock_now();
    if (now - member->keeper.doubt_since > 3 * member->settings.peer_timeout)
        member->keeper.doubts = 0;
    if (standing_is_in_doubt(standing)) {
        member->keeper.doubts++;
        member->keeper.doubt_since = now;
    }
    member->keeper.may_write = member->card.keeps_file && standing != STANDING_CUT &&
                               member->keeper.doubts < member->peers.live_count;
    member->keeper.stale = member->keeper.may_write;
}

void keeper_note_quorum(convoy_member *member)
{
    struct keeper *keeper = &member->keeper;
    keeper->stale |= keeper->doubts > 0 && !keeper->may_write && member->card.keeps_file;
    keeper->may_write = member->card.keeps_file;
    keeper->doubts = 0;
}

void keeper_tend(struct keeper *keeper, int64_t now)
{
    if (keeper->retry_at == 0 || now < keeper->retry_at)
        return;
    keeper->retry_at = 0;
    keeper->stale = keeper->may_write;
}

void keeper_end(struct keeper *keeper)
{
    if (keeper->has_lock)
        process_close_guarded(keeper->lock);
    keeper->has_lock = false;
}

/* False if a senior member keeps the file. */
static bool list_members(const convoy_member *member, struct address_file *file)
{
    list_each (struct peer, peer, &member->peers.all, node) {
        if (peer == member->peers.self || !peer->known || peer->standing != STANDING_LIVE)
            continue;
        if (peer->card.keeps_file && peer->id < member->card.id)
            return false;
        if (file->count < ADDRESS_FILE_MEMBERS)
            text_copy(file->members[file->count++], ADDRESS_SIZE, peer->card.address);
    }
    return true;
}

static void list_self(const convoy_member *member, struct address_file *file)
{
    file->job = member->job;
    file->count = 1;
    text_copy(file->members[0], ADDRESS_SIZE, member->card.address);
}

static convoy_status write_file(convoy_member *member, const struct address_file *file)
{
    int lock;
    convoy_status status = address_file_write(member->settings.address_file, file, &lock);
    if (status != CONVOY_OK)
        return status;
    keeper_end(&member->keeper);
    member->keeper.lock = lock;
    member->keeper.has_lock = true;
    return CONVOY_OK;
}

/* Asking after a stopped job takes seconds, in which this thread does nothing else. */
static void plan_retry(convoy_member *member, int64_t began)
{
    struct keeper *keeper = &member->keeper;
    if (keeper->pause == 0)
        log_line(&member->settings.log, LOG_WARNING, "%s; trying again", convoy_last_error());
    int64_t now = clock_now();
    keeper->pause = CLAMP(2 * keeper->pause, FIRST_PAUSE, LONGEST_PAUSE);
    keeper->retry_at = now + MAX(keeper->pause, 10 * (now - began));
}

convoy_status keeper_begin(convoy_member *member)
{
    struct address_file file;
    list_self(member, &file);
    return write_file(member, &file);
}

void keeper_refresh(convoy_member *member)
{
    struct address_file file;
    list_self(member, &file);
    member_lock(member);
    bool writes = member->keeper.stale && list_members(member, &file);
    member->keeper.stale = false;
    lock_release(&member->lock);
    int64_t began = clock_now();
    if (writes && write_file(member, &file) != CONVOY_OK)
        plan_retry(member, began);
    else
        member->keeper.pause = member->keeper.retry_at = 0;
}
