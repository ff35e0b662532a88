/* The bytes of one message, wherever they lie: the source of a send, or the sink of a receive. */
#ifndef CONVOY_MESSAGE_PAYLOAD_H
#define CONVOY_MESSAGE_PAYLOAD_H

#include <convoy.h>

struct payload;
struct stores;

enum { PAYLOAD_KEY_SIZE = 48, PAYLOAD_TICKET_SIZE = 16 };

enum payload_answer { PAYLOAD_UNDECIDED, PAYLOAD_DECLINES, PAYLOAD_ACCEPTS };

/* The bulk operation, for a source and a sink on one host that have a way past the link. The source
 * offers a key with its announcement. If the sink accepts, some frames carry tickets for bytes in
 * place of the bytes. A source that is given up revokes its tickets. */
struct payload_tickets {
    /* A source's. The first may have no key to offer. */
    bool (*offer)(struct payload *payload, void *key);
    void (*note_acceptance)(struct payload *payload, convoy_id reader);
    /* Whether the bytes that are available go by ticket. `issue` writes it, and passes over them.
     */
    bool (*has_ticket)(struct payload *payload);
    void (*issue)(struct payload *payload, void *ticket);
    bool (*has_all_back)(struct payload *payload);

    /* A sink's. While it is undecided, or has yet to fetch all, its owner calls receive_resume
     * later. It never has fetched all if a ticket was revoked. */
    enum payload_answer (*consider)(struct payload *payload, const void *key);
    bool (*fetch)(struct payload *payload, const void *ticket,
                  size_t size); /* false for nonsense */
    bool (*has_fetched_all)(const struct payload *payload);
};

/* Bytes are taken and given in order. No method calls back into the messages. */
struct payload_methods {
    /* A source's. `stores` is as in struct rail. */
    void (*read)(struct payload *payload, void *to, size_t size, struct stores *stores);
    /* How many bytes `read` can give at once. NULL if all. */
    size_t (*available)(struct payload *payload);

    /* Where the next bytes lie in host memory, or NULL; *size is cut to how many do. `skip` passes
     * over such bytes. Both are NULL if there never are any. */
    const char *(*look)(struct payload *payload, size_t *size);
    void (*skip)(struct payload *payload, size_t size);

    /* A sink's. It takes a message of up to EAGER_MAX bytes at any time. */
    void (*write)(struct payload *payload, const void *from, size_t size);
    /* Whether a larger one may be asked for; if not, its owner calls receive_resume later. And
     * whether `write` can take another frame of that. Both are NULL if always. */
    bool (*is_ready)(const struct payload *payload);
    bool (*has_room)(const struct payload *payload);
    /* Starts over, for another message. */
    void (*rewind)(struct payload *payload);

    const struct payload_tickets *tickets; /* or NULL */
};

struct payload {
    const struct payload_methods *methods;
    size_t size;
    convoy_dtype dtype; /* of the first tensor */
    int64_t count;
};

#endif
