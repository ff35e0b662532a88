/* Signatures in words and in control messages. */
#include "coll/signature.h"

#include "base/text.h"
#include "reduce/reduce.h"

#include <inttypes.h>

struct signature_text signature_describe(const struct frame *signature)
{
    static const char *const plain[] = {[COLLECTIVE_BARRIER] = "barrier",
                                        [COLLECTIVE_SPLIT] = "group_split",
                                        [COLLECTIVE_CREATE] = "group_create",
                                        [COLLECTIVE_COMMIT] = "commit"};
    struct signature_text result = {"an unknown collective"};
    const char *dtype = convoy_dtype_name(signature->dtype), *op = reduce_op_name(signature->op);
    uint32_t detail = (uint32_t)(signature->tag >> 32);
    if (signature->variant == COLLECTIVE_ALLREDUCE && dtype && op)
        text_format(result.text, sizeof result.text, "allreduce(%s, %" PRIu64 " %s)", op,
                    signature->count, dtype);
    else if (signature->variant == COLLECTIVE_BROADCAST && dtype)
        text_format(result.text, sizeof result.text, "broadcast(%" PRIu64 " %s, root %" PRIu32 ")",
                    signature->count, dtype, detail);
    else if (signature->variant == COLLECTIVE_SYNC)
        text_format(result.text, sizeof result.text,
                    "sync_state(%" PRIu64 " bytes, dtypes and counts hashing to %08" PRIx32 ")",
                    signature->count, detail);
    else if (signature->variant < COUNT_OF(plain) && plain[signature->variant])
        text_copy(result.text, sizeof result.text, plain[signature->variant]);
    return result;
}

void signature_put(struct writer *writer, const struct frame *signature)
{
    put_bytes(writer, signature, sizeof *signature);
}

struct frame signature_get(struct reader *reader)
{
    struct frame signature;
    get_bytes(reader, &signature, sizeof signature);
    return signature;
}
