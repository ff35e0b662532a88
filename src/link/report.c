/* Words what a link has found of its paths, for errors, the log and convoy_path_report. */
#include "link/internal.h"

#include "base/text.h"

#include <inttypes.h>
#include <string.h>

/* A path that flaps is warned of only so often. */
#define WARNING_INTERVAL (600 * SECOND)

struct name {
    char text[16 + PORT_NAME_SIZE];
};

static struct name name_of(const struct track *track)
{
    struct name name;
    text_format(name.text, sizeof name.text, "%s%s%s", path_names[track->path],
                track->device[0] ? " on " : "", track->device);
    return name;
}

/* Ports tend to fail alike, so a reason is spelt out only once. Rounds add only what is new. */
static void note_finding(struct search *search, const char *finding, bool theirs)
{
    char *failures = search->failures, brief[FINDING_SIZE];
    const char *reason = strstr(finding, ": ");
    bool same = reason && strstr(failures, reason);
    text_format(brief, sizeof brief, "%.*s%s", same ? (int)(reason - finding) : INT_MAX, finding,
                same ? ": likewise" : "");
    if (!strstr(failures, finding) && !strstr(failures, brief))
        text_append(failures, sizeof search->failures, "%s%s%s", failures[0] ? "; " : "",
                    theirs ? "at the peer, " : "", brief);
}

/* Until a loss has been warned of, the attempts after it are of no interest. */
void report_note_failure(struct track *track, const char *finding, bool theirs)
{
    struct search *search = &track->link->search;
    if (!finding[0])
        return;
    if (!track->loss_is_untold)
        text_format(track->remark, sizeof track->remark, "%s%s", theirs ? "at the peer, " : "",
                    finding);
    if (track->link->rail)
        return;
    note_finding(search, finding, theirs);
    if (track->attempt.caveat != CAVEAT_NONE)
        note_finding(search, caveat_text(track->attempt.caveat), false);
    if (track->attempt.their_caveat != CAVEAT_NONE)
        note_finding(search, caveat_text(track->attempt.their_caveat), true);
}

void report_own_failure(struct track *track, const char *reason, char finding[FINDING_SIZE])
{
    text_copy(finding, FINDING_SIZE, name_of(track).text);
    if (track->attempt.caveat != CAVEAT_NONE && track->address.size > 0)
        text_append(finding, FINDING_SIZE, " (%s)", ip_format(&track->address).text);
    text_append(finding, FINDING_SIZE, ": %s", reason);
    report_note_failure(track, finding, false);
}

void report_gather_failures(struct link *link, bool all)
{
    link->search.failures[0] = '\0';
    each_track (track, link) {
        if (!all && track_rank(track) > track_rank(link->track))
            continue;
        if (track->remark[0] && (all || track->state != TRACK_UP))
            note_finding(&link->search, track->remark, false);
    }
}

static bool passed_broken_rdma(const struct link *link)
{
    return host_of(link)->plan->rdma_is_broken && link->track && link->track->path > PATH_RDMA;
}

bool link_fell_back(const struct link *link)
{
    return link->search.failures[0] || passed_broken_rdma(link);
}

/* A fallback is worth one warning for each path fallen to, not one for each peer. */
void report_choice(const struct link *link)
{
    const struct search *search = &link->search;
    char causes[sizeof search->failures + REASON_SIZE] = "";
    if (passed_broken_rdma(link))
        text_format(causes, sizeof causes, "rdma: %s", host_of(link)->plan->reasons[PATH_RDMA]);
    if (search->failures[0])
        text_append(causes, sizeof causes, "%s%s", causes[0] ? "; " : "", search->failures);
    bool warn = causes[0] && !(link->links->warned_paths >> link->track->path & 1);
    link->links->warned_paths |= (unsigned)warn << link->track->path;
    log_line(&host_of(link)->settings->log, warn ? LOG_WARNING : LOG_INFO,
             "using %s to member %" PRIu64 " (%s)%s%s", name_of(link->track).text, link->id,
             link->card->name, causes[0] ? ", after " : "", causes);
}

static bool is_news(struct links *links, uint64_t subject, int64_t now)
{
    struct warning *oldest = links->warnings;
    for (struct warning *warning = oldest; warning < links->warnings + REMEMBERED_WARNINGS;
         warning++) {
        if (warning->subject == subject && now - warning->time < WARNING_INTERVAL)
            return false;
        oldest = warning->time < oldest->time ? warning : oldest;
    }
    *oldest = (struct warning){subject, now};
    return true;
}

/* So is a loss: one warning for each device, whatever the number of peers behind it. */
void report_loss(const struct track *track)
{
    const struct link *link = track->link;
    bool warn = is_news(link->links, hash_text(1, name_of(track).text), now_of(link));
    bool is_back = track->state == TRACK_UP;
    log_line(&host_of(link)->settings->log, warn ? LOG_WARNING : LOG_INFO,
             "the link to member %" PRIu64 " (%s) goes on over %s%s, after %s", link->id,
             link->card->name, name_of(is_back ? track : link->track).text,
             is_back ? " with a new connection" : "", track->remark);
}

void report_arrival(const struct track *track)
{
    const struct link *link = track->link;
    log_line(&host_of(link)->settings->log, LOG_INFO, "the link to member %" PRIu64 " (%s) %s %s%s",
             link->id, link->card->name, track->flow.is_used ? "uses" : "has in reserve",
             name_of(track).text, track->has_worked ? " again" : "");
}

void link_describe_unreachable(const struct link *link, struct fault *fault)
{
    const char *failures = link->search.failures;
    char untried[sizeof link->search.failures];
    route_explain(link, untried, sizeof untried);
    fault_set(fault, CONVOY_ERR_UNREACHABLE, link->id,
              "member %" PRIu64 " (%s) is alive, but no path carries data between it and member "
              "%" PRIu64 " (%s): %s",
              link->id, link->card->name, host_of(link)->card->id, host_of(link)->card->name,
              failures[0] ? failures : untried);
}

const char *link_path_name(const struct link *link)
{
    return !link->rail ? NULL : link->track ? path_names[link->track->path] : "self";
}

void link_describe(const struct link *link, convoy_path_info *info)
{
    const struct track *lead = link->track;
    text_copy(info->path, sizeof info->path, link_path_name(link));
    if (!lead)
        return;
    if (lead->state == TRACK_UP)
        lead->transport->methods->describe(lead->rail, info);
    if (!info->device[0])
        text_copy(info->device, sizeof info->device, lead->device);
    route_explain(link, info->passed_over, sizeof info->passed_over);
}

static enum rail_state state_of(const struct track *track)
{
    if (track->state == TRACK_UP)
        return track->flow.is_used || !track->rail->network ? RAIL_IN_USE : RAIL_IN_RESERVE;
    if (track->state == TRACK_OPENING && !track->remark[0])
        return RAIL_OPENING;
    return track->flaps > 0 && track->tries == 0 && track->age < track->held_off ? RAIL_HELD_OFF
                                                                                 : RAIL_DOWN;
}

bool link_report_rail(const struct link *link, const struct track **cursor,
                      struct rail_report *report)
{
    const struct track *track;
    do {
        track = *cursor = *cursor ? list_next(&link->tracks, *cursor, struct track, node)
                                  : list_first(&link->tracks, struct track, node);
    } while (track && track->state == TRACK_DOWN && !track->remark[0]);
    if (!track)
        return false;
    bool is_up = track->state == TRACK_UP;
    *report = (struct rail_report){.path = track->path,
                                   .state = state_of(track),
                                   .speed = is_up ? (uint64_t)(track->flow.speed * SECOND) : 0,
                                   .round_trip = is_up ? track->flow.round_trip : 0,
                                   .device = track->device,
                                   .remark = is_up ? "" : track->remark};
    return true;
}

void link_describe_search(const struct link *link, char *text, size_t size)
{
    const struct track *track = link->track;
    route_explain(link, text, size);
    if (track && track->state == TRACK_OPENING && track->attempt.connected)
        text_append(text, size, "%s%s: %s", text[0] ? "; " : "", name_of(track).text,
                    track->attempt.probes_heard < PROBES
                        ? probe_diagnosis(&track->attempt)
                        : "data arrives here, but not at the peer");
}
