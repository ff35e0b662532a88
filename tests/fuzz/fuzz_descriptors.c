/* The preamble that describes a message's tensors: one that is accepted is the very one that its
 * description would be sent as, and its sizes add up. */
#include "fuzz.h"

#include "message/message.h"

static void check_description(const convoy_message *message)
{
    convoy_tensor *tensors = calloc(message->tensor_count + 1, sizeof *tensors);
    size_t total = 0;
    REQUIRE(tensors);
    for (size_t i = 0; i < message->tensor_count; i++) {
        int64_t count;
        tensors[i] = preamble_tensor(message, i, &count);
        size_t element = convoy_dtype_size(tensors[i].dtype);
        REQUIRE(count >= 0 && element > 0 && (size_t)count <= (SIZE_MAX - total) / element);
        total += (size_t)count * element;
    }
    REQUIRE(total == message->size);
    struct writer again = {0};
    preamble_write(&again, tensors, message->tensor_count, preamble_meta(message),
                   message->meta_size);
    REQUIRE(again.size == message->preamble_size);
    REQUIRE(memcmp(again.data, message->preamble, again.size) == 0);
    writer_free(&again);
    free(tensors);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    convoy_message message = {.preamble = copy_of(data, size), .preamble_size = size};
    if (preamble_parse(&message) == PREAMBLE_GOOD)
        check_description(&message);
    free(message.descriptors);
    free(message.preamble);
    return 0;
}
