/* One member's GPUs, and the memory that it keeps for moving their tensors.
 *
 * A GPU is named by its ordinal plus one, as in struct layout, so that 0 is the host. It is opened
 * when a tensor first lies on it. Memory is kept until the member goes, because allocating it is
 * slow and freeing it waits for the whole GPU. */
#ifndef CONVOY_GPU_DEVICES_H
#define CONVOY_GPU_DEVICES_H

#include "base/error.h"
#include "base/list.h"
#include "base/settings.h"
#include "gpu/driver.h"

enum { GPU_LIMIT = 64, BLOCK_CLASSES = 32 };

/* Of pinned host memory. */
struct block {
    struct list node; /* among the spares, or its user's */
    char *memory;
    size_t size;
};

struct gpu {
    struct context *context;
    struct mark *spare_marks;
    struct window *window;
    int64_t next_try; /* to make one */
    struct direct *direct;
};

struct devices {
    const struct driver *driver;
    const struct settings *settings;
    convoy_id self;
    struct gpu gpus[GPU_LIMIT];              /* but the first */
    struct list spare_blocks[BLOCK_CLASSES]; /* by the logarithm of their size */
    struct slab *slabs;
    size_t pinned_in_use;
    size_t silent_waits; /* for things that ring no bell: marks, tickets, threads */

    struct list views;
    struct fault obstacle; /* the latest reason why a window could not be made or mapped */
    bool has_warned;       /* of that */

    struct list delegates;
    const struct delegation *delegating; /* the collective that has this member's vote for NCCL */
    bool has_warned_of_nccl;
};

bool devices_have_module(void);

/* Loads the module. On failure returns NULL and sets `fault`. */
struct devices *devices_create(const struct settings *settings, convoy_id self,
                               struct fault *fault);

bool devices_open(struct devices *devices, int gpu, struct fault *fault);

/* Copies between an open GPU and any host memory, and waits for that. Any thread may call it. */
int devices_copy(const struct devices *devices, int gpu, char *on_gpu, void *on_host, size_t size,
                 enum layout_access access);

/* Waits for all that was queued on the library's own streams. */
void devices_drain(struct devices *devices);

/* All blocks and all fences have been given back, and no window or view is left. */
void devices_destroy(struct devices *devices);

/* Returns whether `error` is none. Otherwise describes it in `fault`, unless that is set. */
bool devices_check(const struct devices *devices, int error, int gpu, const char *action,
                   struct fault *fault);

/* At least `size` bytes, pinned through an open GPU. NULL on failure. */
struct block *block_take(struct devices *devices, size_t size, struct fault *fault);
void block_give_back(struct devices *devices, struct block *block);

#endif
