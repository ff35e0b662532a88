/* A link is the ordered stream of frames to one peer. It finds the paths that carry bytes, spreads
 * its frames over them, outlives them, and lends memory over them.
 *
 * This folder sees no socket, clock or thread. Its host feeds it messages, polls and ticks, acts
 * for it through a port, and asks which links have changed. The member is one host and the
 * simulator is another. Other folders use the functions below, and none of the fields. */
#ifndef CONVOY_LINK_LINK_H
#define CONVOY_LINK_LINK_H

#include "base/alarm.h"
#include "base/clock.h"
#include "base/table.h"
#include "control/ways.h"
#include "topo/fabric.h"
#include "wire/transport.h"

#define TEND_INTERVAL (50 * MILLISECOND) /* between ticks */

struct track;
struct link;
struct links;
struct stream;

/* No method calls back into the links. */
struct link_port {
    /* As control_send and control_watch. */
    void (*send)(struct links *links, convoy_id to, enum topic topic, const struct writer *message);
    void (*watch)(struct links *links, convoy_id id);
    /* Whether a message would get there. If not, that is tried, and counts against nobody. */
    bool (*sound)(struct links *links, convoy_id id);
    /* As ways_toward, ways_allow and transport_open. */
    unsigned (*find_ways)(struct links *links, const struct card *peer, int family,
                          struct way ways[MAX_ENDPOINTS]);
    bool (*allows)(struct links *links, const struct ip *to);
    struct transport *(*open_transport)(struct links *links, enum path path, const char *device,
                                        int family);
    /* A rail from this member to itself. NULL if memory ran out. */
    struct rail *(*open_loop)(struct links *links);
    int64_t (*now)(struct links *links);
    /* As topo_rank_ports, always with the same answer; and as fabric_port_mark. */
    const struct port_ranking *(*rank_ports)(struct links *links);
    uint64_t (*mark_port)(struct links *links, const char *port);
};

/* What the host gives its links. All of it outlives them. */
struct link_host {
    const struct link_port *port;
    const struct settings *settings;
    const struct card *card;
    const struct fabric_plan *plan;
    struct alarm *alarm;
    struct transport *shm, *mpi;   /* or NULL */
    const struct fault *shm_fault; /* why there is none */
};

/* Is shown frames that have just come in, and may consume them: see links_progress. */
typedef void link_reader(struct link *link);

enum { REMEMBERED_WARNINGS = 8 };

/* All of one member's. */
struct links {
    struct list open;
    struct list backlogged; /* their users have something to send */
    struct list active;     /* they search or measure */
    struct list changed;    /* the host has yet to hear of them */
    struct list due;        /* streams with something to do at the next flush */
    struct list networks;   /* transports that need progress */
    struct list resting;    /* and those that have no rail */
    struct list dead_ends;  /* see route.c */
    struct link_host host;
    size_t allowance;
    bool leaving;

    /* A transport is running, and must not be called again from within. */
    bool is_progressing, has_closing_link;
    link_reader *reader;

    unsigned warned_paths;
    struct warning {
        uint64_t subject;
        int64_t time;
    } warnings[REMEMBERED_WARNINGS];

    void *regions; /* a tree for tsearch */
    uint64_t regions_made;
    struct table landings; /* areas, by key */
    size_t reads;          /* that are yet to be confirmed */
    struct list spare_blocks;
    size_t spare_block_count, window_grants;
    bool has_sent_ballast; /* on this tick */

    uint64_t measurements; /* begun so far */
    int measuring_ticks;   /* for which this end or a peer may go on with one */
    char *scratch;
};

/* See search.c. */
struct search {
    bool needed;      /* by this member's own calls */
    bool is_due;      /* to begin at the next poll */
    bool begun;       /* attempts are under way, or have ended in an open link */
    bool spent;       /* this end has no attempt left, and waits to hear the same of the other */
    bool failed;      /* the last search found nothing, but nobody needed the link */
    bool unreachable; /* or somebody did */
    bool ended;       /* the link will not open again */
    bool mpi_tried, shuns_mpi;
    unsigned outlook; /* what this end said when it was spent */
    char failures[512];

    /* Before one that the job does not need. */
    int64_t sounds_until; /* 0 unless it waits for the control plane to reach the peer */
    bool was_knocked;

    /* The round of attempts under way. */
    enum path path; /* to which it has come */
    bool is_first_round, met_silence;
    int64_t searched, searched_before; /* time that probes have waited: in all, in earlier rounds */
};

/* See upkeep.c. */
struct upkeep {
    bool was_heard;            /* on some rail, since the last tick */
    bool has_answered;         /* over the control plane, since the last loss */
    int64_t unanswered;        /* since it last did */
    int64_t stalled, stranded; /* since a batch was last acknowledged; and of that, with no rail */
};

struct speed {
    int64_t latency;    /* one way, in nanoseconds */
    uint64_t bandwidth; /* bytes a second */
};

/* What each of two members allows the other. Links only carry the numbers, which are there on
 * opening. */
struct allowances {
    size_t given, got;
};

struct link {
    struct rail *rail;                   /* NULL unless it is open */
    uint64_t bytes_sent, bytes_received; /* of payload */
    struct writer notes;                 /* struct frame: headers that wait for room in the rail */
    struct list open_node, backlog_node, active_node, changed_node;
    struct links *links;
    convoy_id id;
    const struct card *card;
    bool known; /* the card is more than a name */
    bool is_closing;
    struct allowances allowances;

    struct list tracks;    /* that have been tried, best first */
    struct track *track;   /* being tried, or leading; NULL to itself */
    struct stream *stream; /* NULL unless a network has been tried */
    uint16_t depth, their_depth;
    uint8_t turns[PATH_COUNT], ipv4_turns; /* see route.c */

    struct list exposures; /* see bulk.c */
    const struct region *lendable;
    struct measurement *measurement;
    struct speed speed;
    struct search search;
    struct upkeep upkeep;
};

/* ---- All links ---- */

void links_init(struct links *links, const struct link_host *host);

/* Each link has ended, and each region has been removed. Destroys the transports, but `shm`. */
void links_destroy(struct links *links);

/* For links that open from now on; more than 0. */
static inline void links_set_allowance(struct links *links, size_t allowance)
{
    links->allowance = allowance;
}

/* Ends all searches. Open links stay. */
void links_leave(struct links *links);

/* The queue of events: a link that has opened, closed, failed or been measured since it was last
 * returned, or NULL. Adding one raises the alarm. */
struct link *links_next_changed(struct links *links);

/* The body may close `link`, but no other. */
#define each_open_link(name, links) list_each_safe (struct link, name, &(links)->open, open_node)
#define each_backlogged_link(name, links) \
    list_each_safe (struct link, name, &(links)->backlogged, backlog_node)

bool links_progress_networks(struct links *links, link_reader *reader);

/* These two return whether anything happened. The first moves frames through the networks. Those
 * that `reader` consumes at once are spared a copy; it may be NULL. */
static inline bool links_progress(struct links *links, link_reader *reader)
{
    return !list_empty(&links->networks) && links_progress_networks(links, reader);
}

bool links_advance_active(struct links *links);

static inline bool links_advance(struct links *links)
{
    return unlikely(!list_empty(&links->active)) && links_advance_active(links);
}

void links_flush_due(struct links *links);

/* Networks gather frames. Whoever may have written one calls this before it stops polling. */
static inline void links_flush(struct links *links)
{
    if (!list_empty(&links->due))
        links_flush_due(links);
}

/* Call every TEND_INTERVAL. */
void links_tend(struct links *links);

static inline bool links_use_networks(const struct links *links)
{
    return !list_empty(&links->networks);
}

/* Whether all frames that were written have left, and all that arrive do so unaided. */
static inline bool links_need_no_help(const struct links *links)
{
    return list_empty(&links->networks) && list_empty(&links->backlogged);
}

static inline bool links_are_measuring(const struct links *links)
{
    return links->measuring_ticks > 0;
}

/* Whether anything would move if somebody polled long enough. */
static inline bool links_have_work(const struct links *links)
{
    if (!list_empty(&links->backlogged) || !list_empty(&links->active) ||
        !list_empty(&links->due) || links->reads > 0 || links_are_measuring(links))
        return true;
    list_each (struct transport, transport, &links->networks, node)
        if (transport->unfinished > 0)
            return true;
    return false;
}

/* Before sleeping: passes each descriptor that tells of progress to `await`. Returns how long the
 * sleep may last all the same. */
int64_t links_arm(struct links *links, void (*await)(struct links *links, int fd));

/* The payload that has crossed networks, in both directions. */
uint64_t links_count_network_bytes(const struct links *links);

/* Whether some link moves only inside the calls of one thread. */
bool links_are_confined(const struct links *links);

/* ---- One link's life ---- */

/* `card` outlives the link. It has only a name until link_learn. */
void link_init(struct link *link, struct links *links, convoy_id id, const struct card *card);
void link_learn(struct link *link);

/* The job needs this link. Begins to look for a path, unless that has been done. */
void link_need(struct link *link);

/* The same for somebody else. Unless the job comes to need the link, its failure is no fault. */
void link_explore(struct link *link, int64_t deadline);

/* Takes a control message of TOPIC_LINK. If that closes the link, read its frames first. */
bool link_message_closes(struct reader message);
void link_receive(struct link *link, struct reader message);

/* Gives up an open link. If the peer turns out to live, it is unreachable for this reason. */
void link_break(struct link *link, const char *reason);

/* Closes it for good. */
void link_end(struct link *link);
void link_destroy(struct link *link);

enum link_state {
    LINK_IDLE,
    LINK_SEARCHING,
    LINK_OPEN,
    LINK_FAILED,      /* no path was found, but nobody needed one */
    LINK_UNREACHABLE, /* the peer lives, and has given up too */
};

enum link_state link_state(const struct link *link);

static inline bool link_is_open(const struct link *link)
{
    return link->rail;
}

static inline bool link_is_needed(const struct link *link)
{
    return link->search.needed;
}

static inline convoy_id link_own_id(const struct link *link)
{
    return link->links->host.card->id;
}

static inline bool link_is_loop(const struct link *link)
{
    return link->id == link_own_id(link);
}

static inline struct links *links_of(const struct link *link)
{
    return link->links;
}

/* Whether frames cross it while this member's application computes. */
bool link_is_unconfined(const struct link *link);

static inline struct allowances link_allowances(const struct link *link)
{
    return link->allowances;
}

/* A control message to the peer, which does not depend on the link's being open. */
static inline void link_tell(struct link *link, enum topic topic, const struct writer *message)
{
    link->links->host.port->send(link->links, link->id, topic, message);
}

/* ---- Frames. The link is open, unless a function says otherwise. ---- */

/* These four are as in struct rail_methods. */
ALWAYS_INLINE void *link_reserve(struct link *link, size_t length)
{
    return link->rail->methods->reserve(link->rail, length);
}

ALWAYS_INLINE void link_commit(struct link *link, const struct frame *frame)
{
    link->bytes_sent += frame->length;
    link->rail->methods->commit(link->rail, frame);
}

ALWAYS_INLINE const void *link_peek(struct link *link, struct frame *frame)
{
    return link->rail->methods->peek(link->rail, frame);
}

ALWAYS_INLINE void link_consume(struct link *link, size_t length)
{
    link->bytes_received += length;
    link->rail->methods->consume(link->rail);
}

/* These three are as the fields of struct rail. */
static inline size_t link_fragment(const struct link *link)
{
    return link->rail->fragment;
}

static inline struct stores *link_stores(const struct link *link)
{
    return link->rail->stores;
}

static inline const char *link_error(const struct link *link)
{
    return link->rail->error;
}

/* The frames that should be on their way at once, to fill it. The link need not be open. */
static inline int link_depth(const struct link *link)
{
    return MAX(link->depth, link->their_depth);
}

static inline bool link_owns_frame(const struct frame *frame)
{
    return frame->kind < FRAME_COLLECTIVE;
}

/* For such a frame. False if it makes no sense. */
bool link_take_frame(struct link *link, const struct frame *frame, const void *payload);

/* Sends a *note*: a frame without payload, which waits here if there is no room. A link that is
 * not open drops it. */
void link_note(struct link *link, enum frame_kind kind, uint64_t space, uint64_t tag,
               uint64_t count);

/* Returns whether no note is left. */
bool link_flush_notes(struct link *link);

static inline size_t link_count_notes(const struct link *link)
{
    return link->notes.size / sizeof(struct frame);
}

/* A link is *backlogged* while notes or its user's frames wait for room. The user ends that. */
static inline bool link_is_backlogged(const struct link *link)
{
    return !list_empty(&link->backlog_node);
}

static inline void link_begin_backlog(struct link *link)
{
    if (!link_is_backlogged(link))
        list_append(&link->links->backlogged, &link->backlog_node);
}

static inline void link_end_backlog(struct link *link)
{
    list_remove(&link->backlog_node);
}

/* ---- bulk.c: see struct bulk_methods ---- */

/* Gives the region its id. False if memory ran out. */
bool links_add_region(struct links *links, struct region *region);
void links_remove_region(struct links *links, struct region *region);

/* The one that holds `address`, or with NULL any. NULL if there is none. */
struct region *links_find_region(const struct links *links, const void *address);

/* False if these bytes must be copied. The first use of a region asks the peer to map it. */
bool link_can_lend(struct link *link, const void *bytes, size_t size);

/* Only if link_can_lend has just said so. The loan's region is the tensor, or as much of it as its
 * lender will send. */
bool link_lend(struct link *link, const struct frame *frame, struct loan loan);

/* The port of the leading rail, if its card reads loans by itself; or NULL. The link need not be
 * open. */
const char *link_reading_port(const struct link *link);

/* Call just before a commit. If this returns true, the peer may read the copy where it lies, and
 * the lender must wait for it as for a loan. */
bool link_escort(struct link *link, size_t length, struct lender *lender);

/* A *landing* is memory for payloads that are still to come. Those whose loans name its key are put
 * at their place in it, in any order, and are peeked there. If memory runs out they are not. */
void links_expect(struct links *links, uint64_t key, const struct region *region);

/* Whether the payload that was peeked lies in a landing that the processor cannot read. */
bool link_has_peeked_far(const struct link *link);

/* Once this returns nothing more is written there, and frames that lie there count as revoked.
 * Returns whether anything has been written. */
bool links_withdraw(struct links *links, uint64_t key);

static inline bool link_crosses_network(const struct link *link)
{
    return link->stream;
}

static inline bool link_has_borrowed(const struct link *link)
{
    return link->rail->borrowed;
}

/* Call after reading a peeked frame's payload, and before using what was read. */
static inline bool link_confirm(struct link *link)
{
    return likely(!link_has_borrowed(link)) || link->rail->bulk->stands(link->rail);
}

/* For these two the link may have closed. */
static inline bool link_returned(struct link *link, struct lender *lender)
{
    return lender->mark == 0 || (link->rail && link->rail->bulk->returned(link->rail, lender));
}

static inline void link_revoke(struct link *link, struct lender *lender)
{
    if (unlikely(lender->mark != 0) && link->rail)
        link->rail->bulk->revoke(link->rail, lender);
    lender->mark = 0;
}

/* ---- speed.c ---- */

/* Measures an open link, unless that is under way. */
void link_measure(struct link *link, int64_t deadline);

/* What the latest measurement has found so far, which is the latency first; and else zeros. */
static inline struct speed link_speed(const struct link *link)
{
    return link->speed;
}

/* ---- report.c ---- */

struct link_traffic {
    uint64_t sent, received;
};

static inline struct link_traffic link_traffic(const struct link *link)
{
    return (struct link_traffic){link->bytes_sent, link->bytes_received};
}

/* NULL unless it is open. */
const char *link_path_name(const struct link *link);

/* Of an open link. `info` is zeroed. */
void link_describe(const struct link *link, convoy_path_info *info);

enum rail_state {
    RAIL_IN_USE,
    RAIL_IN_RESERVE,
    RAIL_OPENING,
    RAIL_DOWN,
    RAIL_HELD_OFF,
    RAIL_STATES
};

struct rail_report {
    enum path path;
    enum rail_state state;
    uint64_t speed;     /* bytes a second; 0 until it has carried enough to tell */
    int64_t round_trip; /* the shortest, in nanoseconds; or 0 */
    const char *device, *remark;
};

/* Describes the rail that follows *cursor, which is NULL at first. False if there is none. */
bool link_report_rail(const struct link *link, const struct track **cursor,
                      struct rail_report *report);

/* Whether a better path than the open one was tried, and failed. */
bool link_fell_back(const struct link *link);

/* What a search has found so far. */
void link_describe_search(const struct link *link, char *text, size_t size);

void link_describe_unreachable(const struct link *link, struct fault *fault);

#endif
