/* Shows that the mpi path keeps to MPI's thread level: mpirun -n 2 threads LEVEL
 *
 * This program stands in for the MPI calls that move frames, as a profiler does, and counts those
 * that come from another thread than the one that initialised MPI. */
#include <convoy_mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WORDS = 1 << 18 };

static _Thread_local bool is_main_thread;
static _Atomic long main_calls, other_calls;

#define WATCH(name, parameters, arguments)                \
    int name parameters                                   \
    {                                                     \
        ++*(is_main_thread ? &main_calls : &other_calls); \
        return P##name arguments;                         \
    }

WATCH(MPI_Isend,
      (const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
       MPI_Request *request),
      (data, count, type, to, tag, comm, request))
WATCH(MPI_Irecv,
      (void *data, int count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
       MPI_Request *request),
      (data, count, type, from, tag, comm, request))
WATCH(MPI_Test, (MPI_Request * request, int *done, MPI_Status *status), (request, done, status))
WATCH(MPI_Get_count, (const MPI_Status *status, MPI_Datatype type, int *count),
      (status, type, count))
WATCH(MPI_Cancel, (MPI_Request * request), (request))
WATCH(MPI_Request_free, (MPI_Request * request), (request))
WATCH(MPI_Comm_free, (MPI_Comm * comm), (comm))

#define EXPECT(condition) expect(condition, #condition)

static void expect(bool holds, const char *what)
{
    if (holds)
        return;
    (void)fprintf(stderr, "%s is false (last error: %s)\n", what, convoy_last_error());
    exit(1);
}

static convoy_member *member;
static _Atomic bool exchanged;

/* The main thread stays out of Convoy meanwhile, which is when the progress thread steps in. */
static void compute(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
}

static void exchange(void (*meanwhile)(void))
{
    static int64_t out[WORDS], in[WORDS];
    convoy_id self = convoy_self(member), peer = 1 - self;
    for (int64_t index = 0; index < WORDS; index++) {
        out[index] = 2 * index + (int64_t)self;
        in[index] = -1;
    }
    convoy_tensor source = convoy_vector(out, CONVOY_INT64, WORDS);
    convoy_tensor target = convoy_vector(in, CONVOY_INT64, WORDS);
    convoy_request *send, *receive;
    EXPECT(convoy_send(member, peer, 1, &source, &send) == CONVOY_OK);
    EXPECT(convoy_recv(member, peer, 1, &target, NULL, &receive) == CONVOY_OK);
    meanwhile();
    EXPECT(convoy_wait(send) == CONVOY_OK && convoy_wait(receive) == CONVOY_OK);
    for (int64_t index = 0; index < WORDS; index++)
        EXPECT(in[index] == 2 * index + (int64_t)peer);
}

static void *exchange_on_another_thread(void *unused)
{
    exchange(compute);
    exchanged = true;
    return unused;
}

int main(int argc, char **argv)
{
    EXPECT(argc == 2);
    int wanted = strcmp(argv[1], "multiple") == 0     ? MPI_THREAD_MULTIPLE
                 : strcmp(argv[1], "serialized") == 0 ? MPI_THREAD_SERIALIZED
                                                      : MPI_THREAD_FUNNELED;
    int level;
    is_main_thread = true;
    MPI_Init_thread(&argc, &argv, wanted, &level);
    EXPECT(level == wanted);
    EXPECT(convoy_init_mpi(MPI_COMM_WORLD, NULL, &member) == CONVOY_OK);
    exchange(compute);
    EXPECT(strcmp(convoy_path_to(member, 1 - convoy_self(member)), "mpi") == 0);

    /* Below MPI_THREAD_MULTIPLE, its frames move only in the main thread's calls. */
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, exchange_on_another_thread, NULL) == 0);
    compute();
    compute();
    for (convoy_event event; level < MPI_THREAD_MULTIPLE && !exchanged;)
        (void)convoy_next_event(member, 10, &event);
    EXPECT(pthread_join(thread, NULL) == 0);

    EXPECT(convoy_leave(member) == CONVOY_OK);
    EXPECT(level == MPI_THREAD_MULTIPLE ? other_calls > 0 : other_calls == 0 && main_calls > 0);
    MPI_Finalize();
    return 0;
}
