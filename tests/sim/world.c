/* The simulated world: its members, virtual time, chance and the trace. */
#include "sim.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct world world;
bool tracing;

struct event {
    int64_t time;
    uint64_t order;
    void (*action)(void *);
    void *subject;
};

/* A binary heap. */
static struct {
    struct event *events;
    size_t count, capacity;
    uint64_t scheduled;
} agenda;

static uint64_t random_state;

static void *or_exit(void *memory)
{
    if (!memory) {
        fputs("sim: out of memory\n", stderr);
        exit(2);
    }
    return memory;
}

void *allocate(size_t count, size_t size)
{
    return or_exit(calloc(count, size));
}

void world_begin(void)
{
    world.members = allocate((size_t)world.capacity, sizeof *world.members);
    world.last_step = world.last_instance = UINT64_MAX;
    kernel_begin();
    for (int id = 0; id < world.founders; id++)
        host_start(NULL);
}

void world_end(void)
{
    each_member (member)
        host_free(member);
    kernel_end();
    network_end();
    oracle_end();
    free(world.members);
    free(agenda.events);
    agenda.events = NULL;
    agenda.count = agenda.capacity = 0;
}

static bool precedes(const struct event *a, const struct event *b)
{
    return a->time != b->time ? a->time < b->time : a->order < b->order;
}

void world_schedule(int64_t time, void (*action)(void *), void *subject)
{
    if (agenda.count == agenda.capacity) {
        agenda.capacity = 2 * agenda.capacity + 256;
        agenda.events = or_exit(realloc(agenda.events, agenda.capacity * sizeof *agenda.events));
    }
    struct event event = {MAX(time, world.now), agenda.scheduled++, action, subject};
    size_t hole = agenda.count++;
    for (; hole > 0 && precedes(&event, &agenda.events[(hole - 1) / 2]); hole = (hole - 1) / 2)
        agenda.events[hole] = agenda.events[(hole - 1) / 2];
    agenda.events[hole] = event;
}

bool world_step(void)
{
    if (agenda.count == 0)
        return false;
    struct event *events = agenda.events, next = events[0], last = events[--agenda.count];
    size_t hole = 0;
    for (size_t child; (child = 2 * hole + 1) < agenda.count; hole = child) {
        child += child + 1 < agenda.count && precedes(&events[child + 1], &events[child]);
        if (!precedes(&events[child], &last))
            break;
        events[hole] = events[child];
    }
    events[hole] = last;
    world.now = next.time;
    next.action(next.subject);
    return true;
}

void random_seed(uint64_t seed)
{
    random_state = hash_mix(0, seed);
}

int64_t random_between(int64_t low, int64_t high)
{
    uint64_t bits = hash_mix(0, ++random_state) >> 32;
    return low + (int64_t)(bits * (uint64_t)(high - low + 1) >> 32);
}

bool one_in(int chances)
{
    return random_between(1, chances) == 1;
}

uint32_t draw_members(void)
{
    return (uint32_t)random_between(0, INT32_MAX);
}

static void print_line(const struct member *member, const char *lead, const char *format,
                       va_list arguments)
{
    printf("%7" PRId64 "  ", world.now);
    if (member)
        printf("m%-3" PRIu64 " %s", member->id, lead);
    else
        printf("     %s", lead);
    vprintf(format, arguments);
    putchar('\n');
    fflush(stdout); /* the code under test may be about to crash */
}

void trace_line(const struct member *member, const char *format, ...)
{
    /* A member that dies inside a handler runs to its end, but to no effect. */
    if (member && !member->alive)
        return;
    va_list arguments;
    va_start(arguments, format);
    print_line(member, "", format, arguments);
    va_end(arguments);
}

void violation(const struct member *member, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (tracing || !world.has_seed)
        print_line(member, "VIOLATION of ", format, arguments);
    va_end(arguments);
    _Exit(1);
}
