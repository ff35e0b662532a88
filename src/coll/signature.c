/* Signatures in words and in control messages. */
#include "coll/signature.h"

#include "base/text.h"
#include "reduce/reduce.h"

#include <inttypes.h>

enum arguments { NONE, TENSOR, ROOTED_TENSOR, LIST };

static const struct {
    const char *name;
    enum arguments arguments;
} kinds[COLLECTIVE_KINDS] = {
    [COLLECTIVE_ALLREDUCE] = {"allreduce", TENSOR},
    [COLLECTIVE_BROADCAST] = {"broadcast", ROOTED_TENSOR},
    [COLLECTIVE_BARRIER] = {"barrier", NONE},
    [COLLECTIVE_SYNC] = {"sync_state", LIST},
    [COLLECTIVE_SPLIT] = {"group_split", NONE},
    [COLLECTIVE_CREATE] = {"group_create", NONE},
    [COLLECTIVE_STRAGGLER] = {"straggler", NONE},
    [COLLECTIVE_COMMIT] = {"commit", NONE},
    [COLLECTIVE_ALLREDUCE_LIST] = {"allreduce_list", LIST},
    [COLLECTIVE_REDUCE] = {"reduce", ROOTED_TENSOR},
    [COLLECTIVE_SCAN] = {"scan", TENSOR},
    [COLLECTIVE_EXCLUSIVE_SCAN] = {"exclusive scan", TENSOR},
    [COLLECTIVE_ALLGATHER] = {"allgather", TENSOR},
    [COLLECTIVE_REDUCE_SCATTER] = {"reduce_scatter", TENSOR},
    [COLLECTIVE_GATHER] = {"gather", ROOTED_TENSOR},
    [COLLECTIVE_SCATTER] = {"scatter", ROOTED_TENSOR},
    [COLLECTIVE_ALLTOALL] = {"alltoall", TENSOR},
    [COLLECTIVE_REFUSED] = {"a call that was refused", NONE},
};

#define append(words, ...) text_append((words)->text, sizeof(words)->text, __VA_ARGS__)

static void append_tensor(struct signature_text *words, const struct frame *signature,
                          unsigned kind)
{
    const char *dtype = convoy_dtype_name(signature->dtype & ~ALL_MARKS);
    uint32_t detail = (uint32_t)(signature->tag >> 32);
    bool uneven = signature->variant & COLLECTIVE_UNEVEN;
    bool rooted = kinds[kind].arguments == ROOTED_TENSOR;
    if (!dtype)
        dtype = "of an unknown dtype";
    if (uneven && kind == COLLECTIVE_ALLTOALL) {
        append(words, "uneven parts of %s", dtype);
        if (signature->count > 0)
            append(words, ", this one of %" PRIu64 " elements", signature->count - 1);
        return;
    }
    append(words, "%" PRIu64 " %s%s", signature->count, dtype,
           kind >= COLLECTIVE_ALLGATHER ? " in all" : "");
    if (uneven)
        append(words, ", %scounts hashing to %08" PRIx32, rooted ? "root and " : "", detail);
    else if (rooted)
        append(words, ", root %" PRIu32, detail);
}

struct signature_text signature_describe(const struct frame *signature)
{
    struct signature_text words = {""};
    unsigned kind = signature->variant & ~(unsigned)COLLECTIVE_UNEVEN;
    if (kind >= COLLECTIVE_KINDS || !kinds[kind].name)
        return (struct signature_text){"an unknown collective"};
    append(&words, "%s", kinds[kind].name);
    if (kinds[kind].arguments == NONE)
        return words;
    const char *op = reduce_op_name(signature->op);
    append(&words, "(%s%s", op ? op : "", op ? ", " : "");
    if (kinds[kind].arguments == LIST)
        append(&words, "%" PRIu64 " bytes, dtypes and counts hashing to %08" PRIx32,
               signature->count, (uint32_t)(signature->tag >> 32));
    else
        append_tensor(&words, signature, kind);
    append(&words, ")");
    return words;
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
