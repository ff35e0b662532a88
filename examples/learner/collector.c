/* A collector: fetches the weights, plays an episode with them, and sends what happened. */
#include "protocol.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POSITION, VELOCITY, ANGLE, SPIN };

/* Advances the cart and its pole by 20 ms. Returns false once the pole has tipped, or the cart has
 * left the track. */
static bool push(float cart[FEATURES], bool right)
{
    const float gravity = 9.8F, mass = 1.1F, pole_mass = 0.1F, half_pole = 0.5F, tick = 0.02F;
    float sine = sinf(cart[ANGLE]), cosine = cosf(cart[ANGLE]), lever = pole_mass * half_pole;
    float drive = ((right ? 10.0F : -10.0F) + lever * cart[SPIN] * cart[SPIN] * sine) / mass;
    float tipping = (gravity * sine - cosine * drive) /
                    (half_pole * (4.0F / 3 - pole_mass * cosine * cosine / mass));
    cart[POSITION] += tick * cart[VELOCITY];
    cart[VELOCITY] += tick * (drive - lever * tipping * cosine / mass);
    cart[ANGLE] += tick * cart[SPIN];
    cart[SPIN] += tick * tipping;
    return fabsf(cart[POSITION]) < 2.4F && fabsf(cart[ANGLE]) < 0.21F;
}

static void play(const float weights[FEATURES], struct trajectory *trajectory)
{
    float cart[FEATURES];
    for (int i = 0; i < FEATURES; i++)
        cart[i] = (float)(drand48() - 0.5) / 10;
    bool right;
    trajectory->length = 0;
    do {
        right = drand48() < chance_of_right(weights, cart);
        memcpy(trajectory->observations[trajectory->length], cart, sizeof cart);
        trajectory->actions[trajectory->length++] = right;
    } while (push(cart, right) && trajectory->length < LONGEST_EPISODE);
}

static bool collect_one(convoy_member *member)
{
    float weights[FEATURES];
    convoy_tensor answer = convoy_vector(weights, CONVOY_FLOAT32, FEATURES);
    if (convoy_send_message(member, LEARNER, TAG_REQUEST, NULL, 0, NULL, 0, NULL) != CONVOY_OK ||
        convoy_recv(member, LEARNER, TAG_WEIGHTS, &answer, NULL, NULL) != CONVOY_OK)
        return false;

    struct trajectory trajectory;
    convoy_tensor tensors[2];
    play(weights, &trajectory);
    describe(&trajectory, tensors);
    return convoy_send_message(member, LEARNER, TAG_TRAJECTORY, tensors, 2, NULL, 0, NULL) ==
           CONVOY_OK;
}

/* A call to the learner fails whether it died or just finished. The events tell which. */
static bool learner_finished(convoy_member *member)
{
    convoy_event event;
    while (convoy_next_event(member, 1000, &event) == CONVOY_OK)
        if (event.peer == LEARNER && event.kind != CONVOY_EVENT_JOINED)
            return event.kind == CONVOY_EVENT_LEFT;
    return false;
}

bool collect(convoy_member *member, long episodes)
{
    srand48((long)convoy_self(member));
    long sent = 0;
    for (; sent < episodes && !stopping(); sent++) {
        if (collect_one(member))
            continue;
        printf("stopping: %s\n", convoy_last_error());
        if (!learner_finished(member))
            return false;
        break;
    }
    printf("sent %ld episodes\n", sent);
    return true;
}
