/* Copies in the way that is fastest on this processor for lines that another core has read.
 *
 * A vector store must first fetch its line from that core. A good string instruction claims whole
 * lines without fetching them, which on Zen 5 is 1.6 times as fast within a die and 3 times between
 * dies. On Zen 3 it takes up to twice as long as vector stores, and the C library, which does not
 * know who holds the lines, would use it there. */
#include "reduce/reduce.h"

#include "base/macros.h"
#include "reduce/instruction_set.h"

/* Sanitizers cannot see into assembly. */
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <cpuid.h>

enum { HAS_ERMS = 1 << 9, FAMILY_ZEN_5 = 0x1a };

static bool has_good_strings;

__attribute__((constructor)) static void examine_processor(void)
{
    unsigned signature, features, unused;
    if (!__get_cpuid(1, &signature, &unused, &unused, &unused) ||
        !__get_cpuid_count(7, 0, &unused, &features, &unused, &unused))
        return;
    unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    __builtin_cpu_init();
    has_good_strings = features & HAS_ERMS && (__builtin_cpu_is("intel") || family >= FAMILY_ZEN_5);
}

static bool copy_as_string(void *to, const void *from, size_t size)
{
    if (has_good_strings)
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
    return has_good_strings;
}
#else
#define copy_as_string(to, from, size) false
#endif

void reduce_copy_bulk(void *to, const void *from, size_t size, bool streaming)
{
    if (streaming || !copy_as_string(to, from, size))
        reduce_best->copy(to, from, size, streaming);
}
