/* Device windows: how bytes get from one GPU to another on one host.
 *
 * A member keeps a *window* of memory on each GPU that it uses, and its peers map that once, as a
 * *view*. It puts bytes into free *slots*, and sends *tickets* for them once its GPU is done. A
 * reader's GPU works straight from the view. So no kernel ever waits for a peer, and no peer
 * touches an application's memory.
 *
 * Each slot has a word in the window's *ledger*, in shared host memory, with the number of its
 * issue and a bit for each reader. A reader that is through clears its bit, if the issue is still
 * that of its ticket. In one step that returns the slot and confirms what was read. */
#ifndef CONVOY_GPU_WINDOW_H
#define CONVOY_GPU_WINDOW_H

#include "base/clock.h"
#include "gpu/devices.h"
#include "shm/segment.h"

#include <pthread.h>

enum { SLOTS = 64, READER_BITS = 16 };

#define SLOT_SIZE PIECE_MAX

/* After the slots comes the window's name. A view is used only once that has been read through it,
 * since a bus may claim peer access and deliver garbage. */
#define WINDOW_NAME_AT (SLOTS * SLOT_SIZE)
#define WINDOW_SIZE (WINDOW_NAME_AT + SLOT_SIZE)

/* What has stood in the way, such as a full GPU, may pass. */
#define WINDOW_RETRY (10 * SECOND)

/* Zeros are the key of none. */
struct window_key {
    uint64_t name;
    convoy_id owner;
    uint8_t ledger[32];
};

struct ticket {
    uint64_t issue;
    uint32_t slot, reader;
};

struct ledger {
    _Atomic uint64_t words[SLOTS];
};

/* ---- window.c. A set of slots is a bit for each, and they lie in a row ---- */

struct window;

/* Makes that GPU's window if need be. False, with zeros in `key`, if it has none. */
bool window_find_key(struct devices *devices, int gpu, struct window_key *key);

/* Free slots for up to `size` bytes, or 0. `reader` may be CONVOY_ANY_PEER. */
uint64_t window_take(struct window *window, size_t size, convoy_id reader);

/* Whether slots that were taken for this reader have yet to be freed. */
bool window_serves(const struct window *window, convoy_id reader);

char *window_address(const struct window *window, uint64_t slots);

/* `readers` has a bit for each. Returns the ticket for the one of bit 0. */
struct ticket window_issue(struct window *window, uint64_t slots, unsigned readers);

/* Those that have yet to return the issue's tickets. */
unsigned window_readers(const struct window *window, const struct ticket *ticket);

/* Also revokes their tickets. They need not lie in a row. */
void window_free(struct window *window, uint64_t slots);

/* A megabyte of it that is in no slot. */
char *window_spare(const struct window *window);

bool window_holds(const struct window *window, const void *address);

/* Tensors will take the way through the host, for this reason. */
void windows_note_obstacle(struct devices *devices, const struct fault *fault);

void windows_destroy(struct devices *devices);

/* ---- view.c ---- */

enum view_state { VIEW_OPENING, VIEW_OPEN, VIEW_FAILED, VIEW_CLOSING, VIEW_CLOSED };

struct view {
    struct list node;
    struct devices *devices;
    struct window_key key;
    int gpu; /* that reads */
    unsigned users;
    int64_t begun;

    /* While it opens or closes, these are its thread's. */
    _Atomic enum view_state state;
    char *memory;
    struct segment ledger;
    struct fault fault;

    pthread_t thread;
    bool has_thread;
};

/* Finds the view of that window for one GPU, or begins to open it, and counts a user. NULL if there
 * can be none. */
struct view *view_open(struct devices *devices, int gpu, const struct window_key *key);
void view_release(struct view *view);

/* One of the first three. */
enum view_state view_poll(struct view *view);

/* Where the bytes of a ticket lie in an open view. NULL if it makes no sense. */
const char *view_find(const struct view *view, const struct ticket *ticket, size_t size);

/* Once the GPU has read them. False if the ticket was revoked, so that they may have been others.
 */
bool view_return(struct view *view, const struct ticket *ticket);

/* Call on each tick. May free it. */
void view_tend(struct view *view, bool owner_is_live, int64_t now);

/* Whether a window of that member is mapped. */
bool views_reach(const struct devices *devices, convoy_id owner);

void views_destroy(struct devices *devices);

#endif
