/* Words what the search for a path has found, for errors, the log and convoy_path_report. */
#include "link/internal.h"

#include "base/text.h"

#include <inttypes.h>
#include <string.h>

void report_word_finding(const struct link *link, const char *reason, char finding[FINDING_SIZE])
{
    const struct search *search = &link->search;
    text_format(finding, FINDING_SIZE, "%s%s%.64s", path_names[link->path],
                search->device[0] ? " on " : "", search->device);
    if (search->caveat != CAVEAT_NONE && search->address.size > 0)
        text_append(finding, FINDING_SIZE, " (%s)", ip_format(&search->address).text);
    text_append(finding, FINDING_SIZE, ": %s", reason);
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

void report_note_failure(struct link *link, const char *finding, bool theirs)
{
    struct search *search = &link->search;
    if (!finding[0])
        return;
    note_finding(search, finding, theirs);
    if (search->caveat != CAVEAT_NONE)
        note_finding(search, caveat_text(search->caveat), false);
    if (search->their_caveat != CAVEAT_NONE)
        note_finding(search, caveat_text(search->their_caveat), true);
}

static bool passed_broken_rdma(const struct link *link)
{
    return host_of(link)->plan->rdma_is_broken && link->path > PATH_RDMA;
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
    bool warn = causes[0] && !(link->links->warned_paths >> link->path & 1);
    link->links->warned_paths |= (unsigned)warn << link->path;
    log_line(&host_of(link)->settings->log, warn ? LOG_WARNING : LOG_INFO,
             "using %s%s%.64s to member %" PRIu64 " (%s)%s%s", path_names[link->path],
             search->device[0] ? " on " : "", search->device, link->id, link->card->name,
             causes[0] ? ", after " : "", causes);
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
    return !link->rail ? NULL : link->transport ? path_names[link->path] : "self";
}

void link_describe(const struct link *link, convoy_path_info *info)
{
    text_copy(info->path, sizeof info->path, link_path_name(link));
    if (!link->transport)
        return;
    text_copy(info->device, sizeof info->device, link->search.device);
    link->transport->methods->describe(link->rail, info);
    route_explain(link, info->passed_over, sizeof info->passed_over);
}

void link_describe_search(const struct link *link, char *text, size_t size)
{
    const struct search *search = &link->search;
    route_explain(link, text, size);
    if (search->connected)
        text_append(text, size, "%s%s%s%.64s: %s", text[0] ? "; " : "", path_names[link->path],
                    search->device[0] ? " on " : "", search->device,
                    search->probes_heard < PROBES ? probe_diagnosis(search)
                                                  : "data arrives here, but not at the peer");
}
