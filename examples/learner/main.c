/* Reinforcement learning with collectors that come and go. It needs no MPI, no launcher and no
 * group: only messages between peers. */
#include "protocol.h"

#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: learner serve ADDRESS-FILE [EPISODES]\n"
    "       learner collect ADDRESS-FILE [EPISODES]\n"
    "Start one of the first kind and any number of the second, in any order.\n"
    "Without EPISODES a process runs until SIGTERM or SIGINT.\n";

static volatile sig_atomic_t signalled;

static void on_signal(int signal)
{
    signalled = signal;
}

bool stopping(void)
{
    return signalled;
}

static convoy_status create_job(const char *address_file, convoy_member **member)
{
    convoy_config *config;
    convoy_status status = convoy_config_create(&config);
    if (status != CONVOY_OK)
        return status;
    status = convoy_config_set(config, "address_file", address_file);
    if (status == CONVOY_OK)
        status = convoy_create(config, member);
    convoy_config_free(config);
    return status;
}

static convoy_status join_job(const char *address_file, convoy_member **member)
{
    char where[sizeof "file:" + PATH_MAX];
    snprintf(where, sizeof where, "file:%s", address_file);
    return convoy_join(where, NULL, member);
}

int main(int argc, char **argv)
{
    char *rest = "";
    long episodes = argc == 4 ? strtol(argv[3], &rest, 10) : LONG_MAX;
    bool serves = argc > 1 && strcmp(argv[1], "serve") == 0;
    if (argc < 3 || argc > 4 || *rest || episodes < 1 ||
        (!serves && strcmp(argv[1], "collect") != 0)) {
        fputs(usage, stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);

    convoy_member *member;
    if ((serves ? create_job : join_job)(argv[2], &member) != CONVOY_OK) {
        fprintf(stderr, "learner: %s\n", convoy_last_error());
        return 1;
    }
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);

    bool ok = (serves ? serve : collect)(member, episodes);
    convoy_leave(member);
    return !ok;
}
