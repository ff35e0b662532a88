/* Messages between two members, over their link.
 *
 * A message opens with FRAME_MESSAGE. Unless it is one vector, a preamble follows that describes
 * it. A small one then brings its bytes along (eager); a large one waits until a receive pulls them
 * (rendezvous). Either way only the receiver's own thread writes to its buffers.
 *
 * This folder knows no path, layout or group. It moves bytes from sources to sinks, and puts each
 * transfer that ends on a queue, which its host drains after every call. */
#ifndef CONVOY_MESSAGE_MESSAGE_H
#define CONVOY_MESSAGE_MESSAGE_H

#include "base/queue.h"
#include "link/link.h"
#include "message/payload.h"
#include "message/spares.h"

/* What a frame costs in credit beyond its payload: about what its receiver spends to keep it. */
enum { FRAME_OVERHEAD = 256 };

/* Bits in the variant of FRAME_MESSAGE. */
enum {
    MESSAGE_DESCRIBED = 1, /* `count` is the size of the preamble, not a number of elements */
    MESSAGE_RENDEZVOUS = 2,
    MESSAGE_WANTED = 4, /* in answer to FRAME_WANT */
    MESSAGE_KEYED = 8,  /* its payload begins with its source's key */
};

/* The variant of a FRAME_DATA whose payload is a ticket, for as many bytes as its `tag` says. */
enum { DATA_TICKET = 1 };

/* The spaces that are no group's. For the second, see CONVOY_LAYER_TAG. */
enum { SPACE_PEERS, SPACE_LAYERS, SPACE_GROUPS };

#define EAGER_MAX (128 * KIB)
#define PREAMBLE_MAX (8 + CONVOY_MAX_META + (size_t)CONVOY_MAX_TENSORS * (2 + 8 * CONVOY_MAX_DIMS))

/* Messages that nobody will receive: see receipts.c. */
struct losses {
    uint64_t count, of_first;
    struct fault first;
};

/* All of one member's. */
struct messages {
    struct list ended;       /* transfers that the host has yet to hear of */
    struct queue posted;     /* receives from any peer */
    struct queue unexpected; /* messages that no receive has matched, from all peers */
    struct list stalled;     /* mailboxes whose peers are out of credit here */
    uint64_t posts;
    size_t goodbyes_expected;
    const struct fault *fault; /* with which every receive fails from now on; or NULL */

    struct list mailboxes;
    struct spares spares;
    const struct settings *settings;
    struct alarm *alarm;
    bool leaving;
    struct losses discards;    /* here, and not yet warned of */
    struct losses undelivered; /* from here */
    size_t leftovers;          /* see parting.c */
    int64_t full_since;        /* 0 unless room for those has been lacking, and none made since */
};

/* Counts of the messages from one member to another: see receipts.c. */
struct receipt {
    uint64_t arrived, discarded;
};

/* Messages to the peer: see send.c. Each list holds transfers. */
struct outbound {
    int64_t credit;
    size_t eager_limit; /* 0 unless the link is open and needed */
    uint64_t opened, completed;
    struct queue held;        /* not yet opened; by space and tag */
    struct list wanted;       /* to be opened without credit */
    struct transfer *opening; /* its first frames are being written */
    struct queue offered;     /* wait to be pulled; by number */
    struct list pulled;       /* the first is being written */
    struct list lent;         /* written, but not yet all read from this member's memory */
    bool stalled;
    struct queue wants; /* bare items: the receives that the peer has named during a stall */
    size_t want_count;
    bool wants_dropped, must_ask;    /* there were too many; and a send has been held since */
    struct receipt receipt, excused; /* the peer's latest, and what needs no report any more */
    bool found_no_room;              /* for what this member left behind */
};

/* Messages from the peer: see receive.c. */
struct inbound {
    convoy_message *opening;
    uint64_t opened;
    size_t grant, freed; /* the credit that the peer has in all, and what is owed back to it */
    struct receipt receipt, receipted; /* the present one, and the last that was sent */
    struct queue unexpected;           /* messages */
    struct queue posted;               /* transfers */
    struct list claimed, pulled;       /* messages */
    convoy_message *kept_last;         /* see mailbox_take_frame */
    size_t kept;                       /* what its messages here cost */
    size_t leftover;                   /* its share of the member's leftovers */
    int64_t goodbye_waits_since;       /* 0 unless it lacks its answer */
    bool had_no_room;
    struct list stalled_node;
    uint64_t wants_open; /* sent, and not answered by a message */
    size_t wants_named;  /* when all posted receives last were */
    bool wants_owed;     /* they wait for the notes to drain */
};

/* All that is under way with one peer. */
struct mailbox {
    struct link *link;
    unsigned parked; /* see channel.h */
    bool is_open;    /* as the link was when last looked at */
    bool has_ended, is_mute;
    struct outbound out;
    struct inbound in;
    struct list channels;
    struct table channels_by_space;

    struct messages *messages;
    struct list node;
    convoy_id id;
    const char *name;
    const struct fault *fault;
    bool goodbye_expected, goodbye_heard, farewell_heard;
};

/* One that has arrived, or begun to. */
struct convoy_message {
    struct queue_item peer_item, member_item;
    struct mailbox *mailbox;
    uint64_t space, number;
    convoy_tag tag;

    uint8_t *preamble; /* NULL for a vector */
    size_t preamble_size, preamble_received;
    uint32_t *descriptors; /* the offset of each tensor's in the preamble */
    size_t tensor_count, meta_size;
    convoy_dtype dtype; /* of the first tensor */
    int64_t count;

    size_t size, received; /* bytes of tensors */
    size_t cost;           /* in credit */
    bool rendezvous, wanted, claimed;
    bool has_landing;
    void *key; /* that its source has offered, or NULL */
    bool takes_tickets;
    bool unpulled;  /* its sink is not ready */
    bool unwanted;  /* the rest of it goes nowhere */
    bool withdrawn; /* a claimed one whose rest will never come */
    bool revoked;   /* some of what was read may not be what was sent */
    char *buffer;   /* an eager one's tensors, until it has a receive */
    struct transfer *receive;
    int rank; /* the host's, while it is claimed */
};

/* Whom a transfer is with, and under which name. A space keeps one group's traffic apart. */
struct address {
    struct mailbox *mailbox; /* NULL for any */
    uint64_t space;
    convoy_tag tag;
};

enum send_stage { SEND_HELD, SEND_OPENING, SEND_OFFERED, SEND_PULLED };

/* A send, a receive or a probe. */
struct transfer {
    /* Its owner sets these, after transfer_init. */
    struct address address;
    struct payload *payload; /* NULL for a probe; it may be replaced until it is first used */
    struct writer preamble;  /* of a send; empty for a vector */
    bool only_looks;         /* of a probe: it claims nothing */
    bool at_most; /* of a receive: its sink's size shrinks to that of a smaller message */

    /* Its owner reads these once it has ended. */
    convoy_status status;
    struct fault *fault;     /* to be freed; NULL on success, or if memory ran out */
    struct address sender;   /* of a message that a receive has met; else the mailbox is NULL */
    int64_t count;           /* in that message's first tensor */
    convoy_message *message; /* that a probe has claimed, or a receive matched */

    struct queue_item item;
    uint64_t number; /* a send's among the peer's messages; a receive's among the posted */

    /* A send's. */
    enum send_stage stage;
    bool rendezvous, is_keyed, gives_tickets;
    size_t preamble_sent, left;
    struct lender lender;

    /* A receive's. */
    struct messages *messages;
    bool from_claim;
    bool cancelled; /* too late, unless its message is withdrawn */
};

static inline void transfer_init(struct transfer *transfer)
{
    queue_item_init(&transfer->item);
    transfer->preamble = (struct writer){0};
    transfer->sender.mailbox = NULL;
    transfer->message = NULL;
    transfer->at_most = false;
}

/* A contiguous tensor of one dimension in host memory. */
struct vector {
    char *data;
    size_t size;
    convoy_dtype dtype;
    int64_t count;
};

/* ---- mailbox.c ---- */

void messages_init(struct messages *messages, const struct settings *settings, struct alarm *alarm);
void messages_destroy(struct messages *messages);

/* The credit for each of this many members, as the links' allowance. */
size_t messages_allowance(size_t members);

/* The queue of events: a transfer that has ended, or NULL. */
static inline struct transfer *messages_next_ended(struct messages *messages)
{
    struct transfer *transfer = list_first(&messages->ended, struct transfer, item.node);
    if (transfer)
        list_remove(&transfer->item.node);
    return transfer;
}

static inline bool messages_have_ended(const struct messages *messages)
{
    return !list_empty(&messages->ended);
}

static inline bool messages_expect_goodbye(const struct messages *messages)
{
    return messages->goodbyes_expected > 0;
}

/* Call on each tick. */
void messages_tend(struct messages *messages, int64_t now);

/* Ends the transfers of one space, and declines its messages; `quit` is as for message_decline. */
void messages_end_space(struct messages *messages, uint64_t space, const struct fault *fault,
                        bool quit);

/* Ends the receives from any peer, and all that are yet to start. `fault` outlives the messages. */
void messages_abandon(struct messages *messages, const struct fault *fault);

/* The name and the fault outlive the mailbox. Once the host sets that fault, no send starts. */
void mailbox_init(struct mailbox *mailbox, struct messages *messages, struct link *link,
                  convoy_id id, const char *name, const struct fault *fault);
void mailbox_destroy(struct mailbox *mailbox);

/* Its link may have opened or closed. */
void mailbox_note_link(struct mailbox *mailbox);

/* False if the frame makes no sense. If it has described a message that no receive has matched,
 * sets *kept to that, so that the host can judge its space; and else to NULL. */
bool mailbox_take_frame(struct mailbox *mailbox, const struct frame *frame, const void *payload,
                        convoy_message **kept);

/* False while the next FRAME_DATA must wait for its sink. */
bool mailbox_has_room(const struct mailbox *mailbox);

/* For a backlogged link: writes a bounded number of frames. Returns whether it did anything. */
bool mailbox_flush(struct mailbox *mailbox);

/* Notes which loans have come back, before the link closes. */
void mailbox_settle(struct mailbox *mailbox);

/* Nothing more will come from the peer. Whole messages stay to be received. */
void mailbox_end(struct mailbox *mailbox);

bool mailbox_is_awaited(const struct mailbox *mailbox);

/* Whether the peer asks and asks, but reads no answer. `running` counts this member's operations.
 */
bool mailbox_is_flooded(const struct mailbox *mailbox, size_t running);

static inline bool mailbox_holds_messages(const struct mailbox *mailbox)
{
    return mailbox->in.kept > 0;
}

/* ---- send.c ---- */

void send_start(struct transfer *send);

/* Sends a vector, if it is small and nothing is in the way. That needs no transfer. */
bool send_at_once(const struct address *address, const struct vector *vector);

/* Does nothing once the receiver may have begun to take it. */
void send_cancel(struct transfer *send);

/* Ends a send at any stage. */
void send_withdraw(struct transfer *send, const struct fault *fault);

/* ---- match.c and receive.c ---- */

/* Starts a receive or a probe. */
void receive_start(struct messages *messages, struct transfer *receive);

/* Starts a receive for a message that a probe has claimed. */
void receive_claimed(struct transfer *receive, convoy_message *message);

/* Takes a small vector straight from the link, if that is there within so many looks, and no
 * older receive wants it. That needs no transfer. Sets the address's tag. */
bool receive_at_once(struct address *address, const struct vector *vector, int looks);

/* Does nothing once it has matched, unless the message is then withdrawn. */
void receive_cancel(struct transfer *receive);

/* Ends one that has not matched. */
void receive_withdraw(struct transfer *receive, const struct fault *fault);

/* The same with no event, for one that its owner drops. */
static inline void receive_forget(struct transfer *receive)
{
    queue_remove(&receive->item);
}

/* Its sink may have become ready, or have fetched all. */
void receive_resume(struct transfer *receive);

/* Whether a tensor can take the message's one of this index. If not, sets `fault`. */
bool message_fits(const convoy_message *message, size_t index, convoy_dtype dtype, int64_t count,
                  struct fault *fault);

void message_discard(convoy_message *message);

/* Puts back a claimed one. Returns it, unless it has been withdrawn or a receive has matched it. */
convoy_message *message_unclaim(convoy_message *message);

/* For one whose space has no more use. With `quit` that is because this member gave the group up.
 */
void message_decline(convoy_message *message, bool quit);

/* The body may decline `name`, but no other. */
#define each_unexpected_message(name, messages) \
    list_each_safe (convoy_message, name, &(messages)->unexpected.items, member_item.node)

/* ---- preamble.c ---- */

/* The tensors have been checked. */
void preamble_write(struct writer *preamble, const convoy_tensor *tensors, size_t count,
                    const void *meta, size_t meta_size);

/* Checks a whole preamble, and sets the message's description from it. */
enum preamble_result { PREAMBLE_GOOD, PREAMBLE_MALFORMED, PREAMBLE_NO_MEMORY };
enum preamble_result preamble_parse(convoy_message *message);

const void *preamble_meta(const convoy_message *message);
convoy_tensor preamble_tensor(const convoy_message *message, size_t index, int64_t *count);

/* ---- parting.c ---- */

/* Ends all sends, and says goodbye on every open link. */
void messages_leave(struct messages *messages, const struct fault *why, int64_t now);

/* A peer that has yet to answer that, or CONVOY_ANY_PEER. */
convoy_id messages_find_unanswered(const struct messages *messages);

/* Takes a control message of TOPIC_GOODBYE or TOPIC_FAREWELL. */
void mailbox_receive(struct mailbox *mailbox, enum topic topic, struct reader message);

/* For a peer that is gone: keeps its unreceived messages. False if there was no room for them. */
bool mailbox_keep_leftovers(struct mailbox *mailbox);

/* ---- receipts.c ---- */

/* A call has told the program that this peer is lost to it, and with that what it was sent. */
void receipts_excuse(struct mailbox *mailbox);

/* Adds what the peer has not got to the member's losses, once no receipt can come from it. */
void receipts_close(struct mailbox *mailbox);

/* For a member that has said goodbye: warns of what it has not received, and fails if others have
 * not got what it sent. */
convoy_status receipts_conclude(struct messages *messages);

#endif
