/* Messages between two members.
 *
 * A message opens with FRAME_MESSAGE. Unless it is one vector, a preamble follows that describes
 * it. A small one then brings its tensors along (eager); a large one waits until a receive pulls
 * them (rendezvous). Either way only the receiver's own thread writes to its buffers. */
#ifndef CONVOY_ENGINE_TRANSFER_H
#define CONVOY_ENGINE_TRANSFER_H

#include "engine/request.h"

/* Bits in the variant of FRAME_MESSAGE. */
enum {
    MESSAGE_DESCRIBED = 1, /* `count` is the size of the preamble, not a number of elements */
    MESSAGE_RENDEZVOUS = 2,
    MESSAGE_WANTED = 4, /* in answer to FRAME_WANT */
};

#define EAGER_MAX (128 * KIB)
#define PREAMBLE_MAX (8 + CONVOY_MAX_META + (size_t)CONVOY_MAX_TENSORS * (2 + 8 * CONVOY_MAX_DIMS))

struct convoy_message {
    struct queue_item peer_item, member_item;
    struct peer *peer;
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
    bool unpulled;  /* its receive waits for a CUDA stream */
    bool unwanted;  /* the rest of it goes nowhere */
    bool withdrawn; /* a claimed one whose rest will never come */
    bool revoked;   /* some of what was read may not be what was sent */
    char *buffer;   /* an eager one's tensors, until it has a receive */
    convoy_request *receive;
};

/* Whom a transfer is with, and under which name. */
struct route {
    convoy_member *member;
    convoy_group *group; /* NULL between peers */
    struct peer *peer;   /* NULL for any */
    uint64_t space;
    convoy_tag tag;
};

/* The key of sends, receives and messages in their queues. */
static inline struct queue_key match_key(uint64_t space, convoy_tag tag)
{
    return (struct queue_key){space, tag};
}

static inline convoy_request *request_of(struct queue_item *item)
{
    return item ? container_of(item, convoy_request, transfer.item) : NULL;
}

/* Takes a message off its queues and lists. */
static inline void message_unlist(convoy_message *message)
{
    queue_remove(&message->peer_item);
    queue_remove(&message->member_item);
}

/* ---- send.c ---- */

/* Starts a request whose tensors, preamble, peer, space and tag are set. */
void send_start(convoy_request *request);

/* Sends one tensor as a vector, if it is small and nothing is in the way. That needs no request. */
bool send_at_once(const struct route *route, const struct layout *vector);

/* As send_start, for one vector. */
void send_start_vector(convoy_request *request);

void send_cancel(convoy_request *request);

/* Ends a send at any stage. */
void send_withdraw(convoy_request *request, const struct fault *fault);

/* Writes a bounded number of frames. Returns whether it wrote any. */
bool send_flush(struct peer *peer);

/* Ends the sends whose loans have all come back. Returns whether there were any. */
bool send_settle(struct peer *peer);

void send_tend(struct peer *peer);

void send_take_frame(struct peer *peer, const struct frame *frame);

/* Ends the sends in one space, or with NULL in all. */
void send_fail(struct peer *peer, const uint64_t *space, const struct fault *fault);

/* Ends all sends without a word, for a member that leaves: their receives are to fail for that. */
void send_abandon(struct peer *peer, const struct fault *fault);

void send_destroy(struct peer *peer);

/* ---- match.c ---- */

/* Starts a receive or probe whose tensors, peer, space and tag are set. */
void receive_start(convoy_request *request);
void receive_cancel(convoy_request *request);

/* Takes a receive off its list and ends it. */
void receive_finish(convoy_request *request, const struct fault *fault);

/* The oldest posted receive or probe for such a message, or NULL. */
convoy_request *match_posted(struct peer *peer, uint64_t space, convoy_tag tag);

/* The oldest send or message of a queue that such a receive would take, or NULL. With
 * CONVOY_ANY_TAG this takes time for each older one of another space. */
struct queue_item *match_find(struct queue *queue, uint64_t space, convoy_tag tag);

/* Gives a message whose description is complete to a receive, or else keeps it. */
void match_message(convoy_message *message);

/* Puts back a receive whose message was withdrawn. */
void match_again(convoy_request *request);

/* `group` may be NULL. */
convoy_envelope match_envelope(const convoy_group *group, const struct peer *peer, convoy_tag tag);

static inline void match_fill_envelope(const convoy_request *request, const struct peer *peer,
                                       convoy_tag tag)
{
    if (request->transfer.envelope)
        *request->transfer.envelope = match_envelope(request->group, peer, tag);
}

/* Whether `tensor` can take the message's tensor of this index. If not, sets `fault`. */
bool match_tensor(const convoy_message *message, size_t index, const struct layout *tensor,
                  struct fault *fault);

/* Ends the posted receives of a peer or a member in one space, or with NULL in all. */
void match_fail(struct queue *posted, const uint64_t *space, const struct fault *fault);

void match_set_stalled(struct peer *peer, bool stalled);

/* Names all posted receives to a stalled peer, now or once the notes to it have drained. */
void match_name_wants(struct peer *peer);

void match_renew_wants(struct peer *peer, uint64_t space, convoy_tag tag);

/* ---- receive.c ---- */

/* False if the frame makes no sense. */
bool receive_take_frame(struct peer *peer, const struct frame *frame, const void *payload);

/* For a call that would wait: takes a small vector for this receive straight from its link, if that
 * has come or is about to. That needs no request. */
bool receive_at_once(const struct route *route, const struct layout *tensor,
                     convoy_envelope *envelope);

/* Moves the message's tensors into the request's. */
void receive_bind(convoy_message *message, convoy_request *request);

void receive_discard(convoy_message *message);

/* False while the next FRAME_DATA must wait for a GPU. */
bool receive_has_room(const struct peer *peer);

/* Nothing more will come from the peer. Whole messages stay to be received. */
void receive_fail(struct peer *peer);

/* Ends the receives, and drops the messages, of one space. */
void receive_drop_space(struct peer *peer, uint64_t space, const struct fault *fault);

/* Drops the unreceived messages of all spaces that have no more use. */
void receive_drop_outdated(convoy_member *member);

/* Of the messages whose sends have completed without a receive. */
size_t receive_count_unreceived(const struct peer *peer);

/* Drops the messages that no probe has claimed, and returns how many of them had come whole. */
size_t receive_drop_unreceived(struct peer *peer);

void receive_destroy(struct peer *peer);

/* ---- preamble.c ---- */

/* The tensors have been checked. */
void preamble_write(struct writer *preamble, const convoy_tensor *tensors, size_t count,
                    const void *meta, size_t meta_size);

/* Checks a whole preamble, and sets the message's description from it. */
enum preamble_result { PREAMBLE_GOOD, PREAMBLE_MALFORMED, PREAMBLE_NO_MEMORY };
enum preamble_result preamble_parse(convoy_message *message);

const void *preamble_meta(const convoy_message *message);
convoy_tensor preamble_tensor(const convoy_message *message, size_t index, int64_t *count);

#endif
