/* What the GPU cases share. They run on the stand-in and on real GPUs alike. */
#ifndef GPU_CASES_H
#define GPU_CASES_H

#include "support/gpu.h"
#include "support/rig.h"

/* In words. A large tensor takes more pieces than a pipeline holds. */
enum { SMALL = 1000, MEDIUM = 100000, LARGE = 700000 };

/* Cases named standin_* count calls or plant errors, which takes the stand-in. */
extern const rig_case stream_cases[], bit_cases[], loss_cases[], standin_cases[], window_cases[],
    nccl_cases[], direct_cases[];

enum { ERROR_OUT_OF_MEMORY = 2, ERROR_LAUNCH_FAILED = 719, ERROR_CAPTURE_UNSUPPORTED = 900 };

/* Whether the driver is the stand-in. The four after it are its functions: see standin.h. */
bool on_standin(void);
long standin_count(const char *counter);
long standin_calls_of(const char *function);
void standin_plant(const char *function, int after_calls, int error);
void *standin_function(const char *name);

/* As rig_found and rig_finish, on a host that seems to have a driver's kernel module. */
void start_members(int count, rig_role *role);
void run_members(int count, rig_role *role);

/* A bit for each device that has a context. */
unsigned contexts(void);

/* Words in CUDA memory, on a stream of their own. */
struct words {
    struct gpu_memory memory;
    convoy_tensor tensor;
};

/* Loads the driver if need be. `device` wraps around the number of devices. */
struct words words_allocate(int device, enum gpu_kind kind, size_t count);

/* Queues the upload of first, first + step, ... */
void words_fill(const struct words *words, uint64_t first, uint64_t step);
void words_check(const struct words *words, uint64_t first, uint64_t step);

/* As words_fill, but behind a gate in the stream, which opens when it is set to 1. */
typedef _Atomic uint32_t gate;
gate *gate_close(const struct words *words, uint64_t first, uint64_t step);

/* Rank 0 sends a pattern to rank 1, which checks it. */
void pass_words(convoy_member *member, const struct words *words, uint64_t pattern);

void sum_words(convoy_member *member, const struct words *words);

/* Fails unless each of so many collectives gives the same bits on the GPU as on the host. */
enum { COMPARED_CALLS = 9 };
struct comparison {
    convoy_dtype dtype; /* bfloat16, float32 or float64 */
    size_t bytes;
    bool is_inexact; /* so that the order of a sum shows */
    bool is_strided;
};
void compare_collectives(convoy_member *member, struct comparison how);

/* Fails unless the request stays unfinished for a while. */
void expect_pending(convoy_request *request);

static inline int my_rank(void)
{
    return rig_self->number;
}

#endif
