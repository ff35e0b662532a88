/* Two jobs, each as a careful program would run it: it leaves at its first error. */
#include "scarcity.h"

#include "base/macros.h"
#include "base/text.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

enum { SMALL = 100, LARGE = 80000, PIECES = 5 };

static struct trial *trial;
static struct side *self, *other;
static int side;
static convoy_member *member;
static convoy_id peer;
static int32_t outgoing[LARGE], incoming[LARGE];

static void expect(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "after %s, %s is false (last error: %s)\n", self->doing, what,
            convoy_last_error());
    _exit(1);
}

#define EXPECT(condition) expect(condition, #condition)

static bool says(const char *phrase)
{
    return strstr(convoy_last_error(), phrase) != NULL;
}

/* A shortage must not be blamed on the program, the network or the other side. */
static bool succeeds(convoy_status status)
{
    if (status == CONVOY_OK)
        return true;
    EXPECT(status != CONVOY_ERR_ARGUMENT && status != CONVOY_ERR_MISMATCH &&
           status != CONVOY_ERR_DENIED && status != CONVOY_ERR_UNSUPPORTED);
    EXPECT(convoy_last_error()[0]);
    EXPECT(!says("makes no sense") && !says("out of order") && !says("another host"));
    EXPECT(!says("has declared this member lost") || !trial->injected || trial->victim == side);
    self->status = status;
    text_format(self->error, sizeof self->error, "%s: %s", self->doing, convoy_last_error());
    return false;
}

static void announce(const char *call)
{
    self->doing = call;
    (void)convoy_set_error(CONVOY_OK, "");
}

#define TRY(call) (announce(#call), succeeds(call))

static convoy_tensor fresh_inbox(int64_t count)
{
    memset(incoming, 0, (size_t)count * sizeof *incoming);
    return convoy_vector(incoming, CONVOY_INT32, count);
}

/* Side 0 sends 1, 2, 3..., and side 1 twice that. */
static bool check_inbox(int count, int factor)
{
    for (int i = 0; i < count; i++)
        EXPECT(incoming[i] == (i + 1) * factor);
    return true;
}

static bool exchange(convoy_id with, int32_t *from, int count)
{
    convoy_tensor out = convoy_array(from, CONVOY_INT32, 2, (int64_t[]){2, count / 2});
    convoy_tensor in = fresh_inbox(count);
    convoy_request *send;
    return TRY(convoy_send(member, with, 1, &out, &send)) &&
           TRY(convoy_recv(member, with, 1, &in, NULL, NULL)) && TRY(convoy_wait(send)) &&
           check_inbox(count, with == peer ? 2 - side : 1 + side);
}

/* The probe makes the message arrive before its receive. */
static bool exchange_described(void)
{
    convoy_tensor out[PIECES], in[PIECES];
    for (size_t i = 0; i < PIECES; i++) {
        out[i] = convoy_vector(outgoing + i * SMALL, CONVOY_INT32, SMALL);
        in[i] = convoy_vector(incoming + i * SMALL, CONVOY_INT32, SMALL);
    }
    fresh_inbox(LARGE);
    convoy_message *message;
    if (!TRY(convoy_send_message(member, peer, 2, out, PIECES, "meta", 5, NULL)) ||
        !TRY(convoy_probe(member, peer, 2, -1, &message)))
        return false;
    EXPECT(strcmp(convoy_message_meta(message, NULL), "meta") == 0);
    return TRY(convoy_message_recv(message, in, PIECES, NULL)) &&
           check_inbox(PIECES * SMALL, 2 - side);
}

/* The second time the peer has mapped the memory. */
static bool exchange_shared(void)
{
    void *memory;
    return TRY(convoy_alloc(member, sizeof outgoing, &memory)) &&
           exchange(peer, memcpy(memory, outgoing, sizeof outgoing), LARGE) &&
           exchange(peer, memory, LARGE) && TRY(convoy_free(member, memory));
}

static bool allreduce(convoy_group *group, int count)
{
    convoy_tensor out = convoy_vector(outgoing, CONVOY_INT32, count), in = fresh_inbox(count);
    return TRY(convoy_allreduce(group, &out, &in, CONVOY_SUM, NULL)) &&
           check_inbox(count, convoy_size(group) == 2 ? 3 : 1 + side);
}

static bool use_subgroup(convoy_group *world)
{
    convoy_group *group;
    if (!TRY(convoy_group_split(world, "both", 0, 0, &group)) || !allreduce(group, SMALL))
        return false;
    convoy_group_free(group);
    return true;
}

static bool transfer(void)
{
    convoy_path_info info;
    return exchange(peer, outgoing, SMALL) && exchange(peer, outgoing, LARGE) &&
           exchange(convoy_self(member), outgoing, SMALL) && exchange_described() &&
           exchange_shared() && TRY(convoy_path_report(member, peer, &info));
}

/* By calls that never fail here. A founder that gives up hangs up. */
static int allgather(void *context, const void *mine, void *all, size_t size)
{
    (void)context;
    struct iovec out = {(void *)mine, size}, in = {(char *)all + (side ? 0 : size), size};
    memcpy((char *)all + (side ? size : 0), mine, size);
    int fd = trial->launcher[side];
    return sendmsg(fd, &(struct msghdr){.msg_iov = &out, .msg_iovlen = 1}, MSG_NOSIGNAL) < 0 ||
           recvmsg(fd, &(struct msghdr){.msg_iov = &in, .msg_iovlen = 1}, MSG_WAITALL) !=
               (ssize_t)size;
}

static void hang_up(void *context)
{
    (void)context;
    shutdown(trial->launcher[side], SHUT_RDWR);
}

static void begin(struct trial *new_trial, int new_side)
{
    trial = new_trial;
    side = new_side;
    self = &trial->sides[side];
    other = &trial->sides[!side];
    for (int i = 0; i < LARGE; i++)
        outgoing[i] = (i + 1) * (1 + side);
}

/* A member that has dropped out by itself will never hear anything again. */
static void check_that_nothing_waits(void)
{
    convoy_tensor in = fresh_inbox(1);
    convoy_event event;
    announce("a wait after dropping out");
    EXPECT(convoy_recv(member, CONVOY_ANY_PEER, 3, &in, NULL, NULL) == CONVOY_ERR_RESOURCE);
    while (convoy_next_event(member, -1, &event) == CONVOY_OK)
        continue;
    EXPECT(says("dropped out"));
}

static void end(void)
{
    if (member && strstr(self->error, "dropped out"))
        check_that_nothing_waits();
    announce("convoy_leave");
    convoy_status status = member ? convoy_leave(member) : CONVOY_OK;
    if (self->status == CONVOY_OK)
        succeeds(status);
}

void scene_found(struct trial *new_trial, int new_side)
{
    begin(new_trial, new_side);
    peer = (convoy_id)!side;
    convoy_launcher launcher = {
        .rank = side, .size = 2, .allgather = allgather, .release = hang_up};
    convoy_verdict verdict;
    if (TRY(convoy_init(&launcher, NULL, &member)) && transfer() &&
        allreduce(convoy_world(member), SMALL) && allreduce(convoy_world(member), LARGE) &&
        use_subgroup(convoy_world(member)))
        TRY(convoy_commit(convoy_world(member), true, &verdict));
    end();
}

static bool admit(convoy_group *world)
{
    convoy_verdict verdict = {0};
    while (verdict.entered == 0) {
        if (other->done || !TRY(convoy_commit(world, true, &verdict)))
            return false;
        usleep(500);
    }
    return true;
}

static bool train(convoy_group *world)
{
    convoy_verdict verdict;
    convoy_tensor state = fresh_inbox(SMALL);
    if (side == 0)
        memcpy(incoming, outgoing, SMALL * sizeof *incoming);
    peer = convoy_id_of(world, !side);
    return TRY(convoy_sync_state(world, &state, 1)) && check_inbox(SMALL, 1) &&
           TRY(convoy_commit(world, true, &verdict)) && allreduce(world, SMALL);
}

static bool host(void)
{
    convoy_config *config = NULL;
    bool created = TRY(convoy_config_create(&config)) &&
                   TRY(convoy_config_set(config, "address_file", trial->address_file)) &&
                   TRY(convoy_create(config, &member));
    convoy_config_free(config);
    trial->listens = created;
    return created && TRY(convoy_event_fd(member) < 0 ? CONVOY_ERR_RESOURCE : CONVOY_OK) &&
           admit(convoy_world(member));
}

static bool visit(void)
{
    char where[sizeof trial->address_file + 8];
    convoy_group *world;
    text_format(where, sizeof where, "file:%s", trial->address_file);
    while (!trial->listens && !other->done)
        usleep(500);
    return trial->listens && TRY(convoy_join(where, NULL, &member)) &&
           TRY(convoy_enter(member, "world", &world));
}

void scene_join(struct trial *new_trial, int new_side)
{
    begin(new_trial, new_side);
    if ((side == 0 ? host() : visit()) && train(convoy_world(member)) &&
        convoy_size(convoy_world(member)) == 2)
        exchange(peer, outgoing, SMALL);
    end();
}
