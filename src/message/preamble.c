/* A message's description of itself:
 *
 *   u32 tensors, u32 metadata size, metadata, and per tensor: u8 dtype, u8 ndim, u64 shape[ndim] */
#include "message/message.h"

#include "tensor/dtype.h"

#include <stdlib.h>

enum { META_OFFSET = 8, DESCRIPTOR_MIN_SIZE = 2 };

void preamble_write(struct writer *preamble, const convoy_tensor *tensors, size_t count,
                    const void *meta, size_t meta_size)
{
    put_u32(preamble, (uint32_t)count);
    put_block(preamble, meta, meta_size);
    for (size_t i = 0; i < count; i++) {
        put_u8(preamble, tensors[i].dtype);
        put_u8(preamble, (unsigned)tensors[i].ndim);
        put_bytes(preamble, tensors[i].shape, (size_t)tensors[i].ndim * sizeof(int64_t));
    }
}

struct descriptor {
    convoy_dtype dtype;
    int ndim;
    int64_t shape[CONVOY_MAX_DIMS], count, size;
};

static bool read_descriptor(struct reader *reader, struct descriptor *descriptor)
{
    descriptor->dtype = (convoy_dtype)get_enum(reader, DTYPE_LIMIT);
    descriptor->ndim = (int)get_enum(reader, CONVOY_MAX_DIMS + 1);
    descriptor->count = 1;
    bool overflow = false, negative = false, empty = false;
    for (int i = 0; i < descriptor->ndim; i++) {
        int64_t extent = descriptor->shape[i] = (int64_t)get_u64(reader);
        negative |= extent < 0;
        empty |= extent == 0;
        overflow |= __builtin_mul_overflow(descriptor->count, extent, &descriptor->count);
    }
    overflow |=
        __builtin_mul_overflow(descriptor->count, dtype_size(descriptor->dtype), &descriptor->size);
    return !reader->failed && dtype_size(descriptor->dtype) && !negative && (empty || !overflow);
}

enum preamble_result preamble_parse(convoy_message *message)
{
    struct reader reader = reader_of(message->preamble, message->preamble_size);
    message->tensor_count = get_count(&reader, DESCRIPTOR_MIN_SIZE);
    message->meta_size = get_block(&reader).left;
    if (reader.failed || message->tensor_count > CONVOY_MAX_TENSORS ||
        message->meta_size > CONVOY_MAX_META)
        return PREAMBLE_MALFORMED;
    message->descriptors = calloc(message->tensor_count + 1, sizeof *message->descriptors);
    if (!message->descriptors)
        return PREAMBLE_NO_MEMORY;
    for (size_t i = 0; i < message->tensor_count; i++) {
        struct descriptor descriptor;
        message->descriptors[i] = (uint32_t)(message->preamble_size - reader.left);
        if (!read_descriptor(&reader, &descriptor) ||
            __builtin_add_overflow(message->size, descriptor.size, &message->size))
            return PREAMBLE_MALFORMED;
        if (i == 0) {
            message->dtype = descriptor.dtype;
            message->count = descriptor.count;
        }
    }
    return reader.left == 0 ? PREAMBLE_GOOD : PREAMBLE_MALFORMED;
}

const void *preamble_meta(const convoy_message *message)
{
    return message->meta_size ? message->preamble + META_OFFSET : NULL;
}

convoy_tensor preamble_tensor(const convoy_message *message, size_t index, int64_t *count)
{
    *count = message->count;
    if (!message->preamble)
        return convoy_vector(NULL, message->dtype, message->count);
    size_t offset = message->descriptors[index];
    struct reader reader = reader_of(message->preamble + offset, message->preamble_size - offset);
    struct descriptor descriptor = {0};
    read_descriptor(&reader, &descriptor);
    *count = descriptor.count;
    return convoy_array(NULL, descriptor.dtype, descriptor.ndim, descriptor.shape);
}
