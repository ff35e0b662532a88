/* The processes that `recover` harms: 8-byte allreduces without end, in Convoy or in MPI's ULFM. */
#include "bench.h"
#include "recover.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

struct board *board_map(const char *path)
{
    int file = open(path, O_RDWR | O_CLOEXEC);
    void *memory =
        file < 0 ? MAP_FAILED
                 : mmap(NULL, sizeof(struct board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED)
        quit(1, "cannot map %s: %s", path, strerror(errno));
    close(file);
    return memory;
}

/* Every rank gave 1, so the sum is the group's size. */
static void note_allreduce(struct seat *seat, int64_t sum, int size)
{
    if (sum != size)
        quit(1, "%d ones added up to %" PRId64, size, sum);
    if (seat->size != size) {
        seat->size_since = now();
        seat->size = size;
    }
}

static convoy_member *start_member(const struct board *board, const char *sponsor,
                                   convoy_group **world)
{
    convoy_config *config;
    convoy_member *member;
    require(convoy_config_create(&config));
    require(convoy_config_set(config, "secret", board->secret));
    require(convoy_config_set(config, "peer_timeout", board->peer_timeout));
    if (!getenv("CONVOY_LOG")) /* every survivor would warn of every fault */
        require(convoy_config_set(config, "log", "error"));
    if (sponsor) {
        require(convoy_join(sponsor, config, &member));
        require(convoy_enter(member, "world", world));
    } else {
        require(convoy_create(config, &member));
        *world = convoy_world(member);
    }
    convoy_config_free(config);
    return member;
}

static void note_path(struct seat *seat, convoy_member *member, const convoy_group *world)
{
    const char *path = convoy_path_to(member, convoy_id_of(world, convoy_rank(world) == 0));
    if (path && !seat->path[0])
        snprintf(seat->path, sizeof seat->path, "%s", path);
}

static void run_member(struct board *board, struct seat *seat, const char *sponsor)
{
    convoy_group *world;
    convoy_member *member = start_member(board, sponsor, &world);
    snprintf(seat->address, sizeof seat->address, "%s", convoy_address(member));

    int64_t steps = 0, one = 1, sum = 0;
    convoy_tensor state = convoy_vector(&steps, CONVOY_INT64, 1);
    convoy_tensor in = convoy_vector(&one, CONVOY_INT64, 1);
    convoy_tensor out = convoy_vector(&sum, CONVOY_INT64, 1);
    double step_start = now(), admission_start = 0;
    convoy_verdict verdict;
    do {
        int rank = convoy_rank(world), size = convoy_size(world);
        if (board->stop)
            convoy_retire(world);
        bool ok = convoy_sync_state(world, &state, 1) == CONVOY_OK &&
                  convoy_allreduce(world, &in, &out, CONVOY_SUM, NULL) == CONVOY_OK;
        if (ok)
            note_allreduce(seat, sum, size);
        require(convoy_commit(world, ok, &verdict));

        if (verdict.committed) {
            double step_end = now();
            if (step_end - step_start > seat->longest_step)
                seat->longest_step = step_end - step_start;
            if (seat->committed_size != size) {
                seat->joining_steps = step_end - admission_start;
                note_path(seat, member, world);
                seat->rank = rank;
                seat->committed_size = size;
            }
            if (verdict.entered)
                admission_start = step_start;
            step_start = step_end;
            steps++;
        } else if (verdict.entered) {
            admission_start = step_start;
        }
    } while (!verdict.retired);
    require(convoy_leave(member));
}

#ifdef MPIX_ERR_PROC_FAILED

/* The shortest recovery that ULFM allows: revoke and shrink, with no agreement after each step. */
static void run_ulfm_rank(struct board *board)
{
    int rank, size;
    MPI_Comm comm;
    MPI_Init(NULL, NULL);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    if (size != SEATS)
        quit(1, "mpirun started %d ranks, not %d: does it belong to another MPI?", size, SEATS);
    struct seat *seat = &board->seats[rank];
    seat->pid = getpid();
    while (!board->stop) {
        int64_t one = 1, sum;
        if (MPI_Allreduce(&one, &sum, 1, MPI_INT64_T, MPI_SUM, comm) == MPI_SUCCESS) {
            note_allreduce(seat, sum, size);
            seat->committed_size = size;
            continue;
        }
        MPI_Comm broken = comm;
        MPIX_Comm_revoke(broken);
        if (MPIX_Comm_shrink(broken, &comm) != MPI_SUCCESS)
            quit(1, "MPIX_Comm_shrink failed");
        MPI_Comm_size(comm, &size);
    }
    /* Ranks stop in different iterations, so MPI_Finalize could wait for one that is blocked. */
    _exit(0);
}

bool have_ulfm(void)
{
    return true;
}

#else

static void run_ulfm_rank(struct board *board)
{
    (void)board;
    quit(EXIT_USAGE, "this MPI has no ULFM");
}

bool have_ulfm(void)
{
    return false;
}

#endif

bool run_as_worker(int argc, char **argv)
{
    if (argc >= 4 && strcmp(argv[1], MEMBER_COMMAND) == 0) {
        struct board *board = board_map(argv[2]);
        run_member(board, &board->seats[strtoul(argv[3], NULL, 10) % SEATS], argv[4]);
        return true;
    }
    if (argc == 3 && strcmp(argv[1], ULFM_COMMAND) == 0) {
        run_ulfm_rank(board_map(argv[2]));
        return true;
    }
    return false;
}
