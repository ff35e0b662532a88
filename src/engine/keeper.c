/* Keeps the address file current. Of the members that have one, the senior writes it. */
#include "engine/peer.h"

#include "base/text.h"
#include "control/address_file.h"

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
    member->keeper.stale = member->card.keeps_file && standing != STANDING_CUT &&
                           member->keeper.doubts < member->live_count;
}

void keeper_tend(struct keeper *keeper, int64_t now)
{
    if (keeper->retry_at == 0 || now < keeper->retry_at)
        return;
    keeper->retry_at = 0;
    keeper->stale = true;
}

void keeper_end(struct keeper *keeper)
{
    keeper->retry_at = 0;
}

/* False if a senior member keeps the file. */
static bool list_members(const convoy_member *member, struct address_file *file)
{
    list_each (struct peer, peer, &member->all_peers, node) {
        if (peer == member->self || !peer->known || peer->standing != STANDING_LIVE)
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

convoy_status keeper_begin(convoy_member *member)
{
    struct address_file file;
    list_self(member, &file);
    return address_file_write(member->settings.address_file, &file);
}

void keeper_refresh(convoy_member *member)
{
    struct address_file file;
    list_self(member, &file);
    member_lock(member);
    bool writes = member->keeper.stale && list_members(member, &file);
    member->keeper.stale = false;
    pthread_mutex_unlock(&member->lock);
    if (writes && address_file_write(member->settings.address_file, &file) != CONVOY_OK)
        log_line(&member->settings.log, LOG_WARNING, "%s", convoy_last_error());
}
