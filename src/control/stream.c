/* Length-prefixed messages over a non-blocking socket. */
#include "control/stream.h"

#include "base/macros.h"
#include "base/process.h"

#include <errno.h>
#include <sys/socket.h>

static bool may_pass(int error)
{
    return error == EAGAIN || error == EINTR || error == ENOBUFS || error == ENOMEM;
}

void stream_put(struct stream *stream, struct writer *message)
{
    put_block(&stream->out, message->data, message->size);
    stream->out.failed |= message->failed;
    writer_free(message);
}

bool stream_flush(struct stream *stream)
{
    /* A stream with a gap is worse than none. */
    if (stream->out.failed)
        stream->error = ENOMEM;
    if (stream->out.size == 0 || stream->out.failed)
        return false;
    ssize_t sent = send(stream->fd, stream->out.data, stream->out.size, MSG_NOSIGNAL);
    if (sent < 0 && may_pass(errno))
        return true;
    /* Only reading ends a stream, since the peer's last words may still wait to be read. */
    writer_drop(&stream->out, sent < 0 ? stream->out.size : (size_t)sent);
    return stream->out.size > 0;
}

bool stream_fill(struct stream *stream)
{
    char buffer[16 * KIB];
    writer_drop(&stream->in, stream->taken);
    stream->taken = 0;
    if (stream->error)
        return false;
    ssize_t size = recv(stream->fd, buffer, sizeof buffer, 0);
    if (size > 0)
        put_bytes(&stream->in, buffer, (size_t)size);
    if (stream->in.failed)
        stream->error = ENOMEM;
    else if (size == 0)
        stream->error = EPIPE;
    else if (size < 0 && !may_pass(errno))
        stream->error = errno;
    return size > 0;
}

bool stream_next(struct stream *stream, struct reader *message)
{
    if (stream->in.size == stream->taken)
        return false;
    struct reader rest =
        reader_of(stream->in.data + stream->taken, stream->in.size - stream->taken);
    size_t length = get_u32(&rest);
    if (length > stream->limit)
        stream->error = EPROTO;
    if (rest.failed || length > stream->limit || length > rest.left)
        return false;
    *message = reader_of(rest.data, length);
    stream->taken += sizeof(uint32_t) + length;
    return true;
}

void stream_close(struct stream *stream)
{
    process_close_guarded(stream->fd);
    stream->fd = -1;
    writer_free(&stream->in);
    writer_free(&stream->out);
    stream->taken = 0;
}
