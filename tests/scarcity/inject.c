/* Chooses the call that fails, and keeps account of what the library holds. */
#include "scarcity.h"

#include "base/macros.h"
#include "base/table.h"

#include <execinfo.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

enum { MAX_HELD = 1024, MAX_OWN_FRAMES = 4 };

static struct sweep *sweep;
static struct trial *trial;
static int side;
static _Atomic bool active, exhausted[OTHER + 1];

static pthread_mutex_t held_lock = PTHREAD_MUTEX_INITIALIZER;
static struct held {
    const void *thing;
    struct stack call;
} held[MAX_HELD];
static size_t held_count;

void inject_begin(struct sweep *new_sweep, struct trial *new_trial, int new_side)
{
    side = new_side;
    sweep = new_sweep;
    trial = new_trial;
    active = true;
}

/* Up to `depth` callers of the wrapper. A sanitizer adds frames of its own below that. */
static struct stack trace(const char *function, const void *wrapper, int depth)
{
    void *frames[MAX_OWN_FRAMES + MAX_DEPTH];
    struct stack stack = {.function = function};
    int count = backtrace(frames, MAX_OWN_FRAMES + depth), next = 0;
    while (next < count && frames[next++] != wrapper)
        continue;
    while (next < count && stack.depth < depth)
        stack.frames[stack.depth++] = frames[next++];
    return stack;
}

void stack_print(const struct stack *stack)
{
    fprintf(stderr, "%s, called from\n", stack->function);
    backtrace_symbols_fd(stack->frames, stack->depth, STDERR_FILENO);
}

bool inject_end(void)
{
    active = false;
    for (size_t i = 0; i < held_count; i++) {
        fprintf(stderr, "leaked: ");
        stack_print(&held[i].call);
    }
    return held_count == 0;
}

/* The slot that has this hash, or else the free one that it would get. */
static _Atomic uint64_t *find_stack(uint64_t hash)
{
    size_t index = hash % MAX_STACKS;
    while (sweep->stacks[index] && sweep->stacks[index] != hash)
        index = (index + 1) % MAX_STACKS;
    return &sweep->stacks[index];
}

bool inject_fails(const char *function, enum resource resource)
{
    if (!active || trial->injected || (sweep->lasts && resource == OTHER))
        return active && exhausted[resource];
    struct stack call = trace(function, __builtin_return_address(0), MAX_DEPTH);
    uint64_t hash = 0;
    for (int i = 0; i < MIN(call.depth, sweep->depth); i++)
        hash = hash_mix(hash, (uintptr_t)call.frames[i]);
    _Atomic uint64_t *slot = find_stack(hash);
    if (*slot || atomic_exchange(&trial->injected, true))
        return false;
    *slot = hash; /* if another trial takes the slot too, one call fails a second time */
    trial->call = call;
    trial->victim = side;
    exhausted[resource] = sweep->lasts;
    return true;
}

void *inject_hold(const char *function, void *thing)
{
    if (!active || !thing)
        return thing;
    struct held entry = {thing, trace(function, __builtin_return_address(0), 3)};
    pthread_mutex_lock(&held_lock);
    if (held_count == MAX_HELD) {
        fprintf(stderr, "the library holds more than %d things\n", MAX_HELD);
        _exit(1);
    }
    held[held_count++] = entry;
    pthread_mutex_unlock(&held_lock);
    return thing;
}

bool inject_release(const void *thing)
{
    pthread_mutex_lock(&held_lock);
    size_t index = 0;
    while (index < held_count && held[index].thing != thing)
        index++;
    bool found = index < held_count;
    if (found)
        held[index] = held[--held_count];
    pthread_mutex_unlock(&held_lock);
    return found;
}
