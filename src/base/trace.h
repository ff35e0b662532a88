/* A member's events in a file that Perfetto opens, and that all members of a job share. Any thread
 * may add events, and none waits for the disk. */
#ifndef CONVOY_BASE_TRACE_H
#define CONVOY_BASE_TRACE_H

#include <convoy.h>

struct trace;

enum { TRACE_TEXT_SIZE = 256 }; /* enough to describe an operation */

/* Creates the file, or adds to one that is such a trace. */
convoy_status trace_open(const char *path, struct trace **opened);
void trace_close(struct trace *trace);

void trace_name(struct trace *trace, convoy_id id, const char *name);

/* Spans nest on each thread. `detail` may be NULL or empty. */
void trace_begin(struct trace *trace, const char *name, const char *detail);
void trace_end(struct trace *trace, const char *detail);

/* An instant. */
void trace_mark(struct trace *trace, const char *name, const char *detail);

#endif
