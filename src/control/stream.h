/* Length-prefixed messages over a non-blocking socket. */
#ifndef CONVOY_CONTROL_STREAM_H
#define CONVOY_CONTROL_STREAM_H

#include "wire/codec.h"

struct stream {
    int fd;
    struct writer in, out;
    size_t taken; /* of `in`, by stream_next */
    size_t limit; /* on the length of an incoming message */
    int error;    /* an errno value once the stream has ended; EPIPE if it was closed in order */
};

/* Queues a message, and frees it. */
void stream_put(struct stream *stream, struct writer *message);

/* Writes what the socket takes. Returns whether more is left. */
bool stream_flush(struct stream *stream);

/* Reads what has come, up to a bound. False if nothing had. */
bool stream_fill(struct stream *stream);

/* The next whole message, valid until the next fill. */
bool stream_next(struct stream *stream, struct reader *message);

void stream_close(struct stream *stream);

#endif
