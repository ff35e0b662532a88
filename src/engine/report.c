/* Words what the search for a path has found, for errors, the log and convoy_path_report. */
#include "engine/peer.h"

#include "base/text.h"

#include <inttypes.h>
#include <string.h>

void path_word_finding(const struct peer *peer, const char *reason, char finding[FINDING_SIZE])
{
    const struct negotiation *negotiation = &peer->negotiation;
    text_format(finding, FINDING_SIZE, "%s%s%.64s", path_names[peer->path],
                negotiation->device[0] ? " on " : "", negotiation->device);
    if (negotiation->caveat != CAVEAT_NONE && negotiation->address.size > 0)
        text_append(finding, FINDING_SIZE, " (%s)", ip_format(&negotiation->address).text);
    text_append(finding, FINDING_SIZE, ": %s", reason);
}

/* Ports tend to fail alike, so a reason is spelt out only once. Rounds add only what is new. */
static void note_finding(struct negotiation *negotiation, const char *finding, bool theirs)
{
    char *failures = negotiation->failures, brief[FINDING_SIZE];
    const char *reason = strstr(finding, ": ");
    bool same = reason && strstr(failures, reason);
    text_format(brief, sizeof brief, "%.*s%s", same ? (int)(reason - finding) : INT_MAX, finding,
                same ? ": likewise" : "");
    if (!strstr(failures, finding) && !strstr(failures, brief))
        text_append(failures, sizeof negotiation->failures, "%s%s%s", failures[0] ? "; " : "",
                    theirs ? "at the peer, " : "", brief);
}

void path_note_failure(struct peer *peer, const char *finding, bool theirs)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (!finding[0])
        return;
    note_finding(negotiation, finding, theirs);
    if (negotiation->caveat != CAVEAT_NONE)
        note_finding(negotiation, caveat_text(negotiation->caveat), false);
    if (negotiation->their_caveat != CAVEAT_NONE)
        note_finding(negotiation, caveat_text(negotiation->their_caveat), true);
}

/* A fallback is worth one warning for each path fallen to, not one for each peer. */
void path_log_choice(const struct peer *peer)
{
    convoy_member *member = peer->member;
    const struct negotiation *negotiation = &peer->negotiation;
    char causes[sizeof negotiation->failures + REASON_SIZE] = "";
    if (member->plan.rdma_is_broken && peer->path > PATH_RDMA)
        text_format(causes, sizeof causes, "rdma: %s", member->plan.reasons[PATH_RDMA]);
    if (negotiation->failures[0])
        text_append(causes, sizeof causes, "%s%s", causes[0] ? "; " : "", negotiation->failures);
    bool warn = causes[0] && !(member->warned_paths >> peer->path & 1);
    member->warned_paths |= (unsigned)warn << peer->path;
    log_line(&member->settings.log, warn ? LOG_WARNING : LOG_INFO,
             "using %s%s%.64s to member %" PRIu64 " (%s)%s%s", path_names[peer->path],
             negotiation->device[0] ? " on " : "", negotiation->device, peer->id, peer->card.name,
             causes[0] ? ", after " : "", causes);
}

void path_set_unreachable(struct peer *peer)
{
    const char *failures = peer->negotiation.failures;
    char untried[sizeof peer->negotiation.failures];
    route_explain(peer, untried, sizeof untried);
    fault_set(&peer->fault, CONVOY_ERR_UNREACHABLE, peer->id,
              "member %" PRIu64 " (%s) is alive, but no path carries data between it and member "
              "%" PRIu64 " (%s): %s",
              peer->id, peer->card.name, peer->member->card.id, peer->member->card.name,
              failures[0] ? failures : untried);
    /* A program that recovers by a commit would never show the cause. */
    log_line(&peer->member->settings.log, peer->member->leaving ? LOG_INFO : LOG_WARNING, "%s",
             peer->fault.text);
}

static bool is_settled(const void *argument)
{
    const struct peer *peer = argument;
    return peer->link || peer->fault.status != CONVOY_OK;
}

void path_describe(const struct peer *peer, convoy_path_info *info)
{
    text_copy(info->path, sizeof info->path, peer->transport ? path_names[peer->path] : "self");
    if (!peer->transport)
        return;
    text_copy(info->device, sizeof info->device, peer->negotiation.device);
    peer->transport->methods->describe(peer->link, info);
    route_explain(peer, info->passed_over, sizeof info->passed_over);
}

convoy_status path_report(struct peer *peer, convoy_path_info *info)
{
    path_open(peer);
    if (member_wait(peer->member, is_settled, peer, NEVER) == WAIT_INTERRUPTED)
        return fail(CONVOY_ERR_CANCELLED, "the search for a path was interrupted");
    if (peer->fault.status != CONVOY_OK)
        return fault_raise(&peer->fault);
    path_describe(peer, info);
    return CONVOY_OK;
}
