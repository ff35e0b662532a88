/* The learner: improves the policy with each trajectory, and hands out the latest weights. It
 * never blocks on one collector, so a slow, frozen or dead one holds up no other. */
#include "protocol.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { TRANSFERS = 64 };

/* A send of weights or a receive of a trajectory, with the memory that it needs until it ends. */
struct transfer {
    convoy_request *request; /* NULL if this one is free */
    convoy_tag tag;
    float weights[FEATURES];
    struct trajectory trajectory;
};

struct learner {
    convoy_member *member;
    float weights[FEATURES];
    float mean_length;
    long episodes, next_report;
    struct transfer transfers[TRANSFERS];
};

/* REINFORCE: makes the actions of a longer episode than usual more likely, and the reverse. */
static void learn(struct learner *learner, const struct trajectory *trajectory)
{
    const float rate = 0.3F;
    float length = (float)trajectory->length, slopes[FEATURES] = {0};
    for (int64_t step = 0; step < trajectory->length; step++) {
        const float *seen = trajectory->observations[step];
        float surprise = (float)trajectory->actions[step] - chance_of_right(learner->weights, seen);
        for (int i = 0; i < FEATURES; i++)
            slopes[i] += surprise * seen[i];
    }
    learner->episodes++;
    learner->mean_length += (length - learner->mean_length) / fminf((float)learner->episodes, 20);
    float advantage = (length - learner->mean_length) / (length + learner->mean_length);
    for (int i = 0; i < FEATURES; i++)
        learner->weights[i] += rate * advantage * slopes[i];

    if (learner->episodes == learner->next_report) {
        printf("episode %7ld  mean length %5.1f\n", learner->episodes, learner->mean_length);
        learner->next_report *= 2;
    }
}

/* A message tells its shapes before it is received. If the rest of it is not what a trajectory of
 * that length holds, Convoy refuses the receive. */
static void start_receiving(struct transfer *transfer, convoy_message *message)
{
    int64_t length = convoy_message_tensor(message, 0).shape[0];
    convoy_status status = CONVOY_ERR_MISMATCH;
    if (length >= 1 && length <= LONGEST_EPISODE) {
        convoy_tensor tensors[2];
        transfer->trajectory.length = length;
        describe(&transfer->trajectory, tensors);
        status = convoy_message_recv(message, tensors, 2, &transfer->request);
    }
    if (status == CONVOY_ERR_MISMATCH || status == CONVOY_ERR_ARGUMENT) {
        printf("discarded a message that is no trajectory\n");
        convoy_message_discard(message);
    }
}

static void start_transfer(struct learner *learner, struct transfer *transfer,
                           convoy_message *message)
{
    convoy_envelope envelope = convoy_message_envelope(message);
    transfer->tag = envelope.tag;
    if (envelope.tag == TAG_TRAJECTORY) {
        start_receiving(transfer, message);
        return;
    }
    convoy_message_discard(message);
    if (envelope.tag == TAG_REQUEST) {
        memcpy(transfer->weights, learner->weights, sizeof transfer->weights);
        convoy_tensor answer = convoy_vector(transfer->weights, CONVOY_FLOAT32, FEATURES);
        /* This fails if the collector is gone, which an event will report. */
        convoy_send(learner->member, envelope.peer, TAG_WEIGHTS, &answer, &transfer->request);
    }
}

/* Returns whether the transfer is free. A failed one costs its collector's episode, no more. */
static bool finish_transfer(struct learner *learner, struct transfer *transfer)
{
    if (!transfer->request)
        return true;
    bool done = false;
    convoy_status status = convoy_test(transfer->request, &done);
    if (!done)
        return false;
    transfer->request = NULL;
    if (status == CONVOY_OK && transfer->tag == TAG_TRAJECTORY)
        learn(learner, &transfer->trajectory);
    return true;
}

static void report_events(const struct learner *learner)
{
    static const char *const verbs[] = {
        [CONVOY_EVENT_JOINED] = "joined",
        [CONVOY_EVENT_LEFT] = "left",
        [CONVOY_EVENT_LOST] = "was lost",
    };
    convoy_event event;
    while (convoy_next_event(learner->member, 0, &event) == CONVOY_OK)
        printf("episode %7ld  %s %s\n", learner->episodes, event.name, verbs[event.kind]);
}

bool serve(convoy_member *member, long episodes)
{
    /* Static, because unfinished transfers own their memory until convoy_leave. */
    static struct learner learner = {.next_report = 16};
    learner.member = member;
    while (learner.episodes < episodes && !stopping()) {
        report_events(&learner);
        struct transfer *vacant = NULL;
        bool busy = false;
        for (int i = 0; i < TRANSFERS; i++) {
            if (finish_transfer(&learner, &learner.transfers[i]))
                vacant = &learner.transfers[i];
            else
                busy = true;
        }
        if (!vacant) {
            usleep(1000);
            continue;
        }
        convoy_message *message;
        convoy_status status =
            convoy_probe(member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, busy ? 1 : 100, &message);
        if (status == CONVOY_OK) {
            start_transfer(&learner, vacant, message);
        } else if (status != CONVOY_ERR_TIMEOUT) {
            printf("stopping: %s\n", convoy_last_error());
            return false;
        }
    }
    printf("learned from %ld episodes, mean length %.1f\n", learner.episodes, learner.mean_length);
    return true;
}
