/* Memory that one process makes, and others of its user on its host map. */
#ifndef CONVOY_SHM_SEGMENT_H
#define CONVOY_SHM_SEGMENT_H

#include "base/list.h"
#include "wire/codec.h"

/* Zeros are none. */
struct segment {
    void *contents; /* aligned to a cache line */
    char *start;
    size_t length;
    bool is_file;
    int id; /* System V's, or the maker's descriptor of the file; -1 if it is another's file */
    uint64_t inode;
    struct list bequest_node;
    void *copy; /* for the child of a fork under way */
};

/* These two leave the reason for a failure as the thread's last error. A forked child has neither
 * kind of mapping. */

/* Zeroed. It lasts until the last process has let go of it, or died. */
bool segment_make(struct segment *segment, size_t size);

/* Maps the segment of this size whose key comes next. Its maker may be gone. */
bool segment_map(struct segment *segment, size_t size, struct reader *key);

void segment_put_key(const struct segment *segment, struct writer *key);

/* Lets forked children read a segment that this process made, but never change it. */
void segment_bequeath(struct segment *segment);

void segment_release(struct segment *segment);

#endif
