/* The control plane: who is in the job, who is gone, and small ordered messages between members.
 *
 * It runs over plain TCP on a thread of its own, which never waits for the application. So a member
 * that computes still answers, and a broken data path can be talked about. Any thread may call in,
 * and no call blocks unless it says so. */
#ifndef CONVOY_CONTROL_CONTROL_H
#define CONVOY_CONTROL_CONTROL_H

#include "base/error.h"
#include "base/list.h"
#include "base/settings.h"
#include "base/standing.h"
#include "control/card.h"

struct control;

struct wish {
    uint64_t number;             /* grows with each change */
    char group[CONVOY_MAX_NAME]; /* empty if the member does not want to enter one */
};

/* Reads one member's record, as in gossip and in the directory that a joiner or observer gets. */
void news_get(struct reader *news, struct card *card, enum standing *standing, struct wish *wish);

enum control_event_kind {
    CONTROL_JOINED,   /* `card` */
    CONTROL_GONE,     /* `standing`; nothing about the member follows */
    CONTROL_WISH,     /* `wish` */
    CONTROL_MESSAGE,  /* `size` and `data` */
    CONTROL_QUESTION, /* `size` and `data`; `peer` is no member, but a ticket for control_answer */
};

/* The taker frees it. */
struct control_event {
    struct list node;
    enum control_event_kind kind;
    bool past; /* it happened before this member came in */
    convoy_id peer;
    union {
        struct card card;
        enum standing standing;
        struct wish wish;
        size_t size;
    };
    uint8_t data[];
};

/* Called on any thread, with the control plane locked. */
struct control_listener {
    void (*events_wait)(struct control_listener *listener);
    void (*descriptor_ready)(struct control_listener *listener);
};

/* `settings` and `listener` outlive the control plane. NULL if memory ran out. */
struct control *control_create(const struct settings *settings, struct control_listener *listener);

/* A founder listens, which completes its card. Once it knows that all founders are on its host, it
 * may keep to loopback, at the same port. It then starts with all their cards. */
convoy_status control_listen(struct control *control, bool beyond_host, struct card *card);
convoy_status control_keep_to_host(struct control *control);
convoy_status control_found(struct control *control, const struct job *job,
                            const struct card *cards, int size, int rank, int announcer);

/* Blocks until this founder has met its neighbours, and has the announcer's `outcome`, which the
 * others pass as NULL. Fails with that, or if a neighbour is lost first. */
convoy_status control_meet_founders(struct control *control, const struct fault *outcome);

/* The path in "file:PATH", or NULL if `where` has another form. */
const char *control_file_of(const char *where);

/* Blocks until a member admits this one, and it has met some. Completes `card`, and fills `job`. */
convoy_status control_join(struct control *control, const char *where, struct card *card,
                           struct job *job);

/* Listens, and starts as the anchor of the job that the settings lead to. Completes `card`, and
 * fills `job`. The guarded descriptor *claim, or -1, is to be closed once the file is written. */
convoy_status control_anchor(struct control *control, struct card *card, struct job *job,
                             int *claim);

/* For a joiner of an anchored job: whenever it knows no live anchor, looks for one at `where`. */
convoy_status control_seek_anchor(struct control *control, const char *where);

/* Whether the anchor that it has found has given this member up. */
bool control_is_stranded(struct control *control);

/* Sees all messages delivered, and announces this member's leaving. Blocks for a bounded time. */
void control_leave(struct control *control);

/* Closes all sockets, which to the others is an exit. Later calls do nothing of use. */
void control_stop(struct control *control);
void control_destroy(struct control *control);

/* Appends the events since the last call to `events`. False once memory or descriptors have
 * run out, after which this member must drop out of the job. */
bool control_take_events(struct control *control, struct list *events);

/* `channel` becomes the message's first byte. Messages arrive once and in order, until one of the
 * two members finds the other gone. */
void control_send(struct control *control, convoy_id to, unsigned channel,
                  const struct writer *message);

/* Answers an observer, if it still waits, and frees the answer. */
void control_answer(struct control *control, uint64_t ticket, struct writer *answer);

/* Whether packets have lately gone both ways between this member and that one. */
bool control_reaches(struct control *control, convoy_id id);

/* STANDING_LIVE unless the member is known to be gone. Only the latest to go are remembered; an
 * earlier one is STANDING_SILENT, with an empty name. */
enum standing control_recall(struct control *control, convoy_id id, char name[CONVOY_MAX_NAME]);

/* Watches this member directly for a while, because something waits for it. */
void control_watch(struct control *control, convoy_id id);

/* Dials it for a second, so that control_reaches can tell. Neither concludes anything from that. */
void control_sound(struct control *control, convoy_id id);

/* Declares a member gone. From then on it cannot take this member's end for an exit. */
void control_condemn(struct control *control, convoy_id id, enum standing standing);

/* Tells everybody. */
void control_wish(struct control *control, const struct wish *wish);

/* Calls descriptor_ready once, when `fd` polls readable. */
void control_await_descriptor(struct control *control, int fd);

#endif
