/* A strict stand-in for the CUDA driver, built as standin/libcuda.so.1 and never installed.
 *
 * It has eight devices. Their memory faults when host code touches it. A stream runs as late as
 * CUDA allows: only when somebody waits for it, or asks about it a second time. Kernels are the
 * real ones, compiled for the host, and each of their accesses is checked. What a GPU would answer
 * with undefined behaviour aborts here.
 *
 *   STANDIN_PEERS=none|garbage   devices cannot reach each other, or only claim to
 *   STANDIN_PINNING=waits        pinning memory waits for all kernels
 *   STANDIN_DRIVER=11040         the driver is for this CUDA, and refuses the code of a later one
 */
#ifndef STANDIN_H
#define STANDIN_H

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

enum { DEVICES = 8 };

struct CUstream_st {
    CUcontext context;
    struct operation *first, **last;
    uint64_t queued, done;
    CUstream next; /* of its context */
    bool is_captured;
};

struct CUctx_st {
    int device, holders;
    struct CUstream_st legacy; /* heads the list of streams */
};

/* ---- contexts.c ---- */

/* Begins a call: takes the one lock until the end of the scope, counts the call, and returns the
 * error that a test has planted for it, if any. */
#define CALL(needs_context)                                                                    \
    __attribute__((cleanup(call_end))) CUresult refusal = call_begin(__func__, needs_context); \
    if (refusal)                                                                               \
    return refusal
CUresult call_begin(const char *function, bool needs_context);
void call_end(const CUresult *refusal);

/* Lets other threads in for a moment. */
void call_pause(void);

CUcontext current_context(void);
CUcontext context_of(CUdevice device);

_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Whether the environment variable has this value. */
bool is_set(const char *variable, const char *value);

/* False if the call would spoil a capture, which it then has. */
bool capture_allows(const char *function);

/* For tests, which find them with dlsym. `function` is a symbol, such as "cuMemAlloc_v2". */
long standin_calls(const char *function);
void standin_fail(const char *function, int after_calls, int error); /* once */
long standin_host_bytes(void); /* that GPUs have read or written in host memory */
long standin_mappings(void);
long standin_pending(void); /* operations in all streams */

/* Where a card finds the bytes of memory that was mapped by hand; NULL for any other. */
void *standin_bus_address(const void *address);

/* Has `hook` called when a later kernel is half done. */
void standin_interrupt_kernel(int after_launches, void (*hook)(void));

/* ---- memory.c ---- */

bool is_pageable(const void *address);
bool is_on_host(const void *address);

void count_host_bytes(size_t size);

/* Where the stand-in itself can touch these bytes, for that device's kernel or copy engine. */
void *standin_reach(const void *address, size_t size, int device, bool by_kernel);

/* ---- streams.c ---- */

/* Queues `run`, with a copy of `size` bytes for it. */
CUresult standin_queue(CUstream stream, bool (*run)(void *data), const void *data, size_t size);

void context_finish(CUcontext context);

#endif
