/* Control messages as bytes: little-endian integers and counted strings.
 *
 * Both ends remember a failure and carry on harmlessly, so a caller checks `failed` once, after the
 * last field. */
#ifndef CONVOY_WIRE_CODEC_H
#define CONVOY_WIRE_CODEC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A growing buffer. Zeros are an empty one. */
struct writer {
    uint8_t *data;
    size_t size, capacity;
    bool failed; /* memory ran out */
};

/* Appends `size` bytes for the caller to fill. NULL on failure. */
void *put_space(struct writer *writer, size_t size);
void put_bytes(struct writer *writer, const void *bytes, size_t size);
void put_u8(struct writer *writer, unsigned value);
void put_u32(struct writer *writer, uint32_t value);
void put_u64(struct writer *writer, uint64_t value);
void put_block(struct writer *writer, const void *bytes, size_t size); /* with its length */
void put_text(struct writer *writer, const char *text);
void writer_drop(struct writer *writer, size_t size); /* from the front */
void writer_free(struct writer *writer);

struct reader {
    const uint8_t *data;
    size_t left;
    bool failed; /* a field was cut short or out of range; later ones read as zeros */
};

static inline struct reader reader_of(const void *data, size_t size)
{
    return (struct reader){.data = data, .left = size};
}

/* Passes over `size` bytes and returns them. NULL on failure. */
const void *get_span(struct reader *reader, size_t size);
void get_bytes(struct reader *reader, void *to, size_t size);
unsigned get_u8(struct reader *reader);
uint32_t get_u32(struct reader *reader);
uint64_t get_u64(struct reader *reader);
unsigned get_enum(struct reader *reader, unsigned limit); /* one byte, below `limit` */
struct reader get_block(struct reader *reader);

/* A u32 count of items that follow, each of at least `item_size` bytes. */
size_t get_count(struct reader *reader, size_t item_size);

/* The text arrives escaped and cut to fit, so it is safe to print. */
void get_text(struct reader *reader, char *to, size_t size);

#endif
