/* Other members' windows, as this one maps them. Opening one waits for its owner, and closing one
 * may wait for the whole GPU, so a thread does either. */
#include "gpu/window.h"

#include "base/process.h"
#include "base/text.h"
#include "shm/handout.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

static bool refuse(struct view *view, const char *reason)
{
    fault_set(&view->fault, CONVOY_ERR_UNREACHABLE, view->key.owner,
              "GPU %d cannot read the window of member %" PRIu64 ": %s", view->gpu - 1,
              view->key.owner, reason);
    return false;
}

static bool map(struct view *view)
{
    const struct driver *driver = view->devices->driver;
    struct reader key = reader_of(view->key.ledger, sizeof view->key.ledger);
    if (!segment_map(&view->ledger, sizeof(struct ledger), &key))
        return refuse(view, convoy_last_error());
    int descriptor = handout_fetch(view->key.name);
    if (descriptor < 0)
        return refuse(view, text_errno(errno));
    int error =
        driver->map(view->devices->gpus[view->gpu].context, descriptor, WINDOW_SIZE, &view->memory);
    close(descriptor);
    uint64_t name = 0;
    bool out_of_memory;
    if (!error)
        error = devices_copy(view->devices, view->gpu, view->memory + WINDOW_NAME_AT, &name,
                             sizeof name, LAYOUT_READ);
    if (error)
        return refuse(view, driver->describe(error, &out_of_memory));
    return name == view->key.name ||
           refuse(view, "peer access gives wrong bytes (check ACS and the IOMMU)");
}

static void unmap(struct view *view)
{
    if (view->memory)
        view->devices->driver->unmap(view->devices->gpus[view->gpu].context, view->memory,
                                     WINDOW_SIZE);
    view->memory = NULL;
    segment_release(&view->ledger);
}

static void *run(void *argument)
{
    struct view *view = argument;
    bool opens = view->state == VIEW_OPENING, is_open = opens && map(view);
    if (!is_open)
        unmap(view);
    view->state = is_open ? VIEW_OPEN : opens ? VIEW_FAILED : VIEW_CLOSED;
    return NULL;
}

static bool start_thread(struct view *view, enum view_state state)
{
    enum view_state before = view->state;
    view->state = state;
    view->has_thread = process_start_thread(&view->thread, "convoy-view", run, view) == CONVOY_OK;
    view->devices->silent_waits += view->has_thread;
    if (!view->has_thread)
        view->state = before;
    return view->has_thread;
}

static void join_thread(struct view *view)
{
    pthread_join(view->thread, NULL);
    view->has_thread = false;
    view->devices->silent_waits--;
}

enum view_state view_poll(struct view *view)
{
    enum view_state state = view->state;
    if (likely(!view->has_thread) || state == VIEW_OPENING || state == VIEW_CLOSING)
        return state;
    join_thread(view);
    if (state == VIEW_FAILED)
        windows_note_obstacle(view->devices, &view->fault);
    return state;
}

struct view *view_open(struct devices *devices, int gpu, const struct window_key *key)
{
    if (!key->name || devices->settings->gpu_mode == GPU_STAGING)
        return NULL;
    list_each (struct view, view, &devices->views, node) {
        if (view->key.name == key->name && view->gpu == gpu && view->state < VIEW_CLOSING) {
            view->users++;
            return view;
        }
    }
    struct view *view = malloc(sizeof *view);
    if (!view)
        return NULL;
    *view = (struct view){
        .devices = devices, .key = *key, .gpu = gpu, .users = 1, .begun = clock_now()};
    if (!start_thread(view, VIEW_OPENING)) {
        free(view);
        return NULL;
    }
    list_append(&devices->views, &view->node);
    return view;
}

void view_release(struct view *view)
{
    view->users--;
}

const char *view_find(const struct view *view, const struct ticket *ticket, size_t size)
{
    return ticket->slot < SLOTS && ticket->reader < READER_BITS &&
                   size <= (SLOTS - ticket->slot) * SLOT_SIZE
               ? view->memory + ticket->slot * SLOT_SIZE
               : NULL;
}

bool view_return(struct view *view, const struct ticket *ticket)
{
    _Atomic uint64_t *word = &((struct ledger *)view->ledger.contents)->words[ticket->slot];
    uint64_t seen = *word, bit = UINT64_C(1) << ticket->reader;
    while (seen >> READER_BITS == ticket->issue && seen & bit)
        if (atomic_compare_exchange_weak(word, &seen, seen & ~bit))
            return true;
    return false;
}

/* A dead member's window keeps its place on a GPU until all have closed their views. */
void view_tend(struct view *view, bool owner_is_live, int64_t now)
{
    enum view_state state = view_poll(view);
    if (view->users > 0)
        return;
    if (state == VIEW_OPEN && !owner_is_live) {
        start_thread(view, VIEW_CLOSING);
    } else if (state == VIEW_CLOSED || (state == VIEW_FAILED && now > view->begun + WINDOW_RETRY)) {
        list_remove(&view->node);
        free(view);
    }
}

bool views_reach(const struct devices *devices, convoy_id owner)
{
    list_each (struct view, view, &devices->views, node)
        if (view->key.owner == owner && view->state == VIEW_OPEN)
            return true;
    return false;
}

void views_destroy(struct devices *devices)
{
    list_each_safe (struct view, view, &devices->views, node) {
        if (view->has_thread)
            join_thread(view);
        unmap(view);
        free(view);
    }
}
