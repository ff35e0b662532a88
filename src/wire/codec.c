/* Control messages as bytes. */
#include "wire/codec.h"

#include "base/text.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

void *put_space(struct writer *writer, size_t size)
{
    if (writer->failed)
        return NULL;
    if (!writer->data || size > writer->capacity - writer->size) {
        size_t capacity = 2 * writer->size + size + 64;
        uint8_t *data = size < SIZE_MAX / 4 ? realloc(writer->data, capacity) : NULL;
        if (!data) {
            writer->failed = true;
            return NULL;
        }
        writer->data = data;
        writer->capacity = capacity;
    }
    writer->size += size;
    return writer->data + writer->size - size;
}

void put_bytes(struct writer *writer, const void *bytes, size_t size)
{
    void *space = size ? put_space(writer, size) : NULL;
    if (space)
        memcpy(space, bytes, size);
}

void put_u8(struct writer *writer, unsigned value)
{
    put_bytes(writer, &(uint8_t){(uint8_t)value}, 1);
}

void put_u32(struct writer *writer, uint32_t value)
{
    put_bytes(writer, &(uint32_t){htole32(value)}, sizeof value);
}

void put_u64(struct writer *writer, uint64_t value)
{
    put_bytes(writer, &(uint64_t){htole64(value)}, sizeof value);
}

void put_block(struct writer *writer, const void *bytes, size_t size)
{
    put_u32(writer, (uint32_t)size);
    put_bytes(writer, bytes, size);
}

void put_text(struct writer *writer, const char *text)
{
    put_block(writer, text, strlen(text));
}

void writer_drop(struct writer *writer, size_t size)
{
    writer->size -= size;
    if (size && writer->size)
        memmove(writer->data, writer->data + size, writer->size);
}

void writer_free(struct writer *writer)
{
    free(writer->data);
    *writer = (struct writer){0};
}

const void *get_span(struct reader *reader, size_t size)
{
    reader->failed |= size > reader->left;
    if (reader->failed)
        return NULL;
    const uint8_t *span = reader->data;
    if (size)
        reader->data += size;
    reader->left -= size;
    return span;
}

void get_bytes(struct reader *reader, void *to, size_t size)
{
    const void *span = get_span(reader, size);
    if (span)
        memcpy(to, span, size);
    else
        memset(to, 0, size);
}

unsigned get_u8(struct reader *reader)
{
    uint8_t value;
    get_bytes(reader, &value, sizeof value);
    return value;
}

uint32_t get_u32(struct reader *reader)
{
    uint32_t value;
    get_bytes(reader, &value, sizeof value);
    return le32toh(value);
}

uint64_t get_u64(struct reader *reader)
{
    uint64_t value;
    get_bytes(reader, &value, sizeof value);
    return le64toh(value);
}

unsigned get_enum(struct reader *reader, unsigned limit)
{
    unsigned value = get_u8(reader);
    reader->failed |= value >= limit;
    return reader->failed ? 0 : value;
}

size_t get_count(struct reader *reader, size_t item_size)
{
    size_t count = get_u32(reader);
    reader->failed |= count > reader->left / item_size;
    return reader->failed ? 0 : count;
}

struct reader get_block(struct reader *reader)
{
    size_t size = get_count(reader, 1);
    const void *span = get_span(reader, size);
    return (struct reader){.data = span, .left = size, .failed = reader->failed};
}

void get_text(struct reader *reader, char *to, size_t size)
{
    struct reader block = get_block(reader);
    text_escape(to, size, (const char *)block.data, block.left);
}
