/* This member's own windows. */
#include "gpu/window.h"

#include "base/process.h"
#include "base/text.h"
#include "shm/handout.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct window {
    char *memory;
    int descriptor;
    struct segment ledger;
    struct handout handout;
    struct window_key key; /* zeros until the handout is open */
    uint64_t taken, issues;
    convoy_id readers[SLOTS];
};

static _Atomic uint64_t *word_of(const struct window *window, unsigned slot)
{
    return &((struct ledger *)window->ledger.contents)->words[slot];
}

static void destroy(const struct devices *devices, int gpu, struct window *window)
{
    if (window->key.name)
        handout_close(&window->handout);
    if (window->memory)
        devices->driver->unmap(devices->gpus[gpu].context, window->memory, WINDOW_SIZE);
    if (window->descriptor >= 0)
        process_close_guarded(window->descriptor);
    segment_release(&window->ledger);
    free(window);
}

static bool allocate(const struct devices *devices, int gpu, struct window *window,
                     struct fault *fault)
{
    const struct driver *driver = devices->driver;
    struct context *context = devices->gpus[gpu].context;
    int error = driver->share(context, WINDOW_SIZE, &window->descriptor);
    process_guard_begin();
    window->descriptor = process_guard_end(error ? -1 : window->descriptor);
    if (!error && window->descriptor >= 0)
        error = driver->map(context, window->descriptor, WINDOW_SIZE, &window->memory);
    return devices_check(devices, error, gpu, "allocate a window", fault) && window->memory;
}

static bool publish(const struct devices *devices, int gpu, struct window *window,
                    struct fault *fault)
{
    if (!segment_make(&window->ledger, sizeof(struct ledger))) {
        fault_set(fault, CONVOY_ERR_RESOURCE, CONVOY_ANY_PEER, "%s", convoy_last_error());
        return false;
    }
    if (!handout_open(&window->handout, window->descriptor)) {
        fault_set(fault, CONVOY_ERR_RESOURCE, CONVOY_ANY_PEER, "cannot offer a window: %s",
                  text_errno(errno));
        return false;
    }
    window->key = (struct window_key){.name = window->handout.name, .owner = devices->self};
    struct writer key = {0};
    segment_put_key(&window->ledger, &key);
    bool has_key = !key.failed && key.size <= sizeof window->key.ledger;
    if (has_key)
        memcpy(window->key.ledger, key.data, key.size);
    writer_free(&key);
    int error = devices_copy(devices, gpu, window->memory + WINDOW_NAME_AT, &window->key.name,
                             sizeof window->key.name, LAYOUT_WRITE);
    return devices_check(devices, error, gpu, "write to its window", fault) && has_key;
}

static struct window *create(struct devices *devices, int gpu)
{
    struct fault fault = {0};
    struct window *window = calloc(1, sizeof *window);
    if (window && allocate(devices, gpu, window, &fault) && publish(devices, gpu, window, &fault)) {
        if (devices->obstacle.peer == CONVOY_ANY_PEER)
            devices->obstacle.status = CONVOY_OK;
        return window;
    }
    if (window)
        destroy(devices, gpu, window);
    if (fault.status == CONVOY_OK)
        fault_set(&fault, CONVOY_ERR_RESOURCE, CONVOY_ANY_PEER, "out of memory");
    windows_note_obstacle(devices, &fault);
    devices->gpus[gpu].next_try = clock_now() + WINDOW_RETRY;
    return NULL;
}

bool window_find_key(struct devices *devices, int gpu, struct window_key *key)
{
    struct gpu *own = &devices->gpus[gpu];
    const struct settings *settings = devices->settings;
    if (!own->window && settings->gpu_mode != GPU_STAGING && settings->paths >> PATH_SHM & 1 &&
        clock_now() >= own->next_try)
        own->window = create(devices, gpu);
    *key = own->window ? own->window->key : (struct window_key){0};
    return own->window;
}

void windows_note_obstacle(struct devices *devices, const struct fault *fault)
{
    devices->obstacle = *fault;
    log_line(&devices->settings->log, devices->has_warned ? LOG_DEBUG : LOG_WARNING,
             "GPU tensors go through host memory, which is slower: %s", fault->text);
    devices->has_warned = true;
}

void windows_destroy(struct devices *devices)
{
    for (int gpu = 1; gpu < GPU_LIMIT; gpu++)
        if (devices->gpus[gpu].window)
            destroy(devices, gpu, devices->gpus[gpu].window);
}

char *window_spare(const struct window *window)
{
    return window->memory + WINDOW_SIZE - MIB;
}

bool window_holds(const struct window *window, const void *address)
{
    return (uintptr_t)address - (uintptr_t)window->memory < WINDOW_SIZE;
}

/* ---- Slots ---- */

uint64_t window_take(struct window *window, size_t size, convoy_id reader)
{
    uint64_t slots = 0;
    for (int slot = ~window->taken ? __builtin_ctzll(~window->taken) : SLOTS;
         slot < SLOTS && size > 0 && !(window->taken >> slot & 1); slot++) {
        slots |= UINT64_C(1) << slot;
        window->readers[slot] = reader;
        size -= MIN(size, SLOT_SIZE);
    }
    window->taken |= slots;
    return slots;
}

bool window_serves(const struct window *window, convoy_id reader)
{
    for (uint64_t slots = window->taken; slots; slots &= slots - 1)
        if (window->readers[__builtin_ctzll(slots)] == reader)
            return true;
    return false;
}

char *window_address(const struct window *window, uint64_t slots)
{
    return window->memory + (size_t)__builtin_ctzll(slots) * SLOT_SIZE;
}

struct ticket window_issue(struct window *window, uint64_t slots, unsigned readers)
{
    struct ticket ticket = {++window->issues, (uint32_t)__builtin_ctzll(slots), 0};
    *word_of(window, ticket.slot) = ticket.issue << READER_BITS | readers;
    return ticket;
}

unsigned window_readers(const struct window *window, const struct ticket *ticket)
{
    return *word_of(window, ticket->slot) & ((1U << READER_BITS) - 1);
}

void window_free(struct window *window, uint64_t slots)
{
    window->taken &= ~slots;
    for (; slots; slots &= slots - 1)
        *word_of(window, (unsigned)__builtin_ctzll(slots)) = 0;
}
