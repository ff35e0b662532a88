/* Being a good guest in the application's process: threads, forks and processors. */
#ifndef CONVOY_BASE_PROCESS_H
#define CONVOY_BASE_PROCESS_H

#include <convoy.h>
#include <pthread.h>
#include <signal.h>

/* Grows by one in the child of each fork. */
extern unsigned process_generation;

/* Gives the calling thread the mask that threads of the library are to inherit. */
void process_block_signals(sigset_t *previous);

/* Starts a thread that takes none of the application's signals. */
convoy_status process_start_thread(pthread_t *thread, const char *name, void *(*run)(void *),
                                   void *argument);

/* A forked child that held this member's sockets would hide its death, so guarded descriptors are
 * closed in every child. Open the descriptor between begin and end, which passes it through; a
 * negative one is not guarded. */
void process_guard_begin(void);
int process_guard_end(int fd);
void process_close_guarded(int fd);

/* Guards a socket that another library has opened since process_guard_begin, and will close. */
void process_guard_foreign(int fd);

/* Keeps the numbers of closed standard streams from going to sockets, which would send whatever is
 * printed to a peer. */
void process_reserve_streams(void);

/* For small files of the kernel. Leaves `text` empty if the file cannot be read. */
void process_read_file(const char *path, char *text, size_t size);

/* How many processors its control groups let this process keep busy; 0 for no limit. */
int process_quota(void);

/* Whether the limit on locked memory lets RDMA pin this much more. */
bool process_can_pin(size_t bytes);

static inline void process_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Whether an errno value means that this process or its host has run out of something. */
bool process_is_shortage(int error);

/* What examines the host takes a failed call for an absence: of a file, a device or an interface.
 * It notes the call's errno, so that a shortage on this thread since process_forget_shortage can be
 * told from that. */
void process_note_failure(int error);
void process_forget_shortage(void);
convoy_status process_check_shortage(void);

#endif
