/* Picks the kernel for a reduction, and runs it in the default floating-point mode. */
#include "reduce/reduce.h"

#include "base/macros.h"
#include "reduce/instruction_set.h"

const struct instruction_set *const reduce_instruction_sets[] = {
#ifdef __x86_64__
    &reduce_avx512,
    &reduce_avx2,
#endif
    &reduce_portable,
    NULL,
};

const struct instruction_set *reduce_best = &reduce_portable;

__attribute__((constructor)) static void choose_instruction_set(void)
{
    for (const struct instruction_set *const *set = reduce_instruction_sets; *set; set++) {
        if ((*set)->available()) {
            reduce_best = *set;
            return;
        }
    }
}

/* A caller may flush subnormals to zero, round another way or trap on overflow, and ranks must get
 * the same bits all the same. <fenv.h> cannot see the first, and is too slow for every call. */
#if defined(__x86_64__)
#include <xmmintrin.h>

enum { DEFAULT_MODE = _MM_MASK_MASK, STATUS_FLAGS = _MM_EXCEPT_MASK };

static uint64_t get_mode(void)
{
    return _mm_getcsr();
}

static void set_mode(uint64_t mode)
{
    _mm_setcsr((unsigned)mode);
}
#elif defined(__aarch64__)
enum { DEFAULT_MODE = 0, STATUS_FLAGS = 0 };

static uint64_t get_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_mode(uint64_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
/* Elsewhere the caller's mode applies. */
enum { DEFAULT_MODE = 0, STATUS_FLAGS = 0 };
#define get_mode() DEFAULT_MODE
#define set_mode(mode) ((void)(mode))
#endif

LINKER_INLINE void reduce_run(const struct reduction *reduction)
{
    reduce_kernel *kernel = reduce_best->kernels[reduction->dtype][reduction->op];
    uint64_t mode = get_mode();
    if (likely((mode & ~(uint64_t)STATUS_FLAGS) == DEFAULT_MODE)) {
        kernel(reduction);
        return;
    }
    set_mode(DEFAULT_MODE);
    kernel(reduction);
    set_mode(mode);
}

bool reduce_supports(convoy_dtype dtype, convoy_op op)
{
    return (unsigned)dtype < DTYPE_LIMIT && (unsigned)op < OP_LIMIT &&
           reduce_best->kernels[dtype][op];
}

const char *reduce_op_name(convoy_op op)
{
    static const char *const names[OP_LIMIT] = {
        [CONVOY_SUM] = "sum",       [CONVOY_AVG] = "avg",   [CONVOY_PROD] = "prod",
        [CONVOY_MIN] = "min",       [CONVOY_MAX] = "max",   [CONVOY_AND] = "and",
        [CONVOY_OR] = "or",         [CONVOY_XOR] = "xor",   [CONVOY_LAND] = "land",
        [CONVOY_LOR] = "lor",       [CONVOY_LXOR] = "lxor", [CONVOY_MINLOC] = "minloc",
        [CONVOY_MAXLOC] = "maxloc",
    };
    return (unsigned)op < OP_LIMIT ? names[op] : NULL;
}
