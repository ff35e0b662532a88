/* Convoy: tensor send, receive and collectives among processes that may come and go.
 *
 * Rules that hold for every function unless its own comment says otherwise:
 *
 *  - Any thread may call it. Collectives on one group must be issued in the same order everywhere.
 *  - On failure it returns a status and leaves one line in convoy_last_error(). A NULL or malformed
 *    argument is CONVOY_ERR_ARGUMENT, and the line names the argument.
 *  - If it takes `convoy_request **request`, it blocks when that is NULL. Otherwise it returns at
 *    once, and the operation advances in the background until convoy_wait or one of its kin
 *    collects it. When the call itself fails, *request is NULL.
 *  - Descriptors are copied. The memory that they describe belongs to the library until the
 *    operation ends, with success or not; nothing touches it afterwards.
 *  - A call that depends on a dead, frozen or unreachable member fails and names that member.
 *  - In the child of a fork, calls on the parent's objects fail with CONVOY_ERR_UNSUPPORTED.
 *  - `reserved` fields must be zero. */
#ifndef CONVOY_H
#define CONVOY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct convoy_config convoy_config;
typedef struct convoy_member convoy_member;   /* this process's place in a job */
typedef struct convoy_group convoy_group;     /* ranked members that run collectives together */
typedef struct convoy_request convoy_request; /* an operation under way */
typedef struct convoy_message convoy_message; /* announced by its sender, not yet received */
typedef uint64_t convoy_id;                   /* a founder's is its launch rank; never reused */
typedef uint64_t convoy_tag;                  /* any value but CONVOY_ANY_TAG */

/* Of this header; convoy_version gives the library's. Releases with one soname only add to it. */
#define CONVOY_VERSION_MAJOR 0
#define CONVOY_VERSION_MINOR 2
#define CONVOY_VERSION_PATCH 0

#define CONVOY_ANY_PEER UINT64_MAX
#define CONVOY_ANY_TAG UINT64_MAX
#define CONVOY_NO_COLOR (-1)

/* A transfer with nobody succeeds at once, and its tensor is ignored. */
#define CONVOY_NO_PEER (UINT64_MAX - 1)
#define CONVOY_NO_RANK (-1002)

/* MPIs disagree on what -1 and -2 mean, so neither macro has such a value. A member that came from
 * convoy_init_mpi also takes its MPI's MPI_ANY_SOURCE and MPI_PROC_NULL for these two ranks; any
 * other takes Open MPI's. */
#define CONVOY_ANY_RANK (-1001)

/* Tags for layers built on Convoy, where `n` is below 2^32; feeds take those from 2^31. Between
 * members, their messages stay out of the program's way: CONVOY_ANY_TAG does not match them, a send
 * ends only when it is received or discarded, convoy_leave does not miss them, and convoy_cancel
 * ends a send or a convoy_recv even in mid-transfer. */
#define CONVOY_LAYER_TAG(n) (UINT64_C(0xc0a70e1a00000000) | (uint32_t)(n))

#define CONVOY_MAX_DIMS 12
#define CONVOY_MAX_TENSORS 65536 /* in one message */
#define CONVOY_MAX_META 4194304  /* bytes of metadata in one message */
#define CONVOY_MAX_NAME 64       /* bytes in a name or a role, with the final NUL */

/* ---- Errors ---- */

typedef enum {
    CONVOY_OK = 0,
    CONVOY_ERR_ARGUMENT = 1,
    CONVOY_ERR_MISMATCH = 2,    /* members disagree on an operation, dtype, count, root or size */
    CONVOY_ERR_PEER_LOST = 3,   /* the member died, fell silent or left */
    CONVOY_ERR_TIMEOUT = 4,     /* a live member did not arrive in time, or nothing did */
    CONVOY_ERR_UNREACHABLE = 5, /* the member lives, but no path carries data to it */
    CONVOY_ERR_DENIED = 6,      /* wrong or missing secret, another job, or another protocol */
    CONVOY_ERR_EXPELLED = 7,    /* the group went on without this member, or has no quorum here */
    CONVOY_ERR_STATE_LOST = 8,  /* no member that holds the group's state is left */
    CONVOY_ERR_RESOURCE = 9,    /* out of memory, sockets, threads or the like */
    CONVOY_ERR_UNSUPPORTED = 10,
    CONVOY_ERR_CANCELLED = 11,
    CONVOY_ERR_DEVICE = 12, /* CUDA reported an error, here or on the member that is named */
} convoy_status;

/* This thread's last failure in one line: who, what, over which path, and what to try. Never NULL.
 * Read it right after the failure: the thread's next call may change it, even one that succeeds. */
const char *convoy_last_error(void);

/* The member that this thread's last failure is about, or CONVOY_ANY_PEER. */
convoy_id convoy_last_error_peer(void);

/* Makes `text` this thread's last failure and returns `status`. For layers built on Convoy, such as
 * launchers, so that their users have one place to look. */
convoy_status convoy_set_error(convoy_status status, const char *text);

/* The enumerator's name, such as "CONVOY_ERR_TIMEOUT". Never NULL. */
const char *convoy_status_name(convoy_status status);

/* The version of the library that is loaded, as "major.minor.patch". */
const char *convoy_version(void);

/* ---- Tensors ---- */

typedef enum {
    CONVOY_BOOL = 1, /* one byte; anything but 0 is true */
    CONVOY_INT8 = 2,
    CONVOY_INT16 = 3,
    CONVOY_INT32 = 4,
    CONVOY_INT64 = 5,
    CONVOY_UINT8 = 6,
    CONVOY_UINT16 = 7,
    CONVOY_UINT32 = 8,
    CONVOY_UINT64 = 9,
    CONVOY_FLOAT8_E4M3 = 10, /* the variant without infinities: a result beyond 448 is NaN */
    CONVOY_FLOAT8_E5M2 = 11,
    CONVOY_FLOAT16 = 12,
    CONVOY_BFLOAT16 = 13,
    CONVOY_FLOAT32 = 14,
    CONVOY_FLOAT64 = 15,
    CONVOY_COMPLEX64 = 16,
    CONVOY_COMPLEX128 = 17,
    /* A value and then an int32_t, as in struct { double value; int index; } and MPI_DOUBLE_INT. */
    CONVOY_INT32_INT = 18,
    CONVOY_INT64_INT = 19,
    CONVOY_FLOAT32_INT = 20,
    CONVOY_FLOAT64_INT = 21,
} convoy_dtype;

/*            SUM  AVG  PROD  MIN  MAX  AND  OR  XOR
 *  bool      or   -    and   and  or   yes  yes yes    results are 0 or 1
 *  integers  yes  yes  yes   yes  yes  yes  yes yes    wrap, but AVG is the true mean,
 *                                                      truncated toward zero
 *  floats    yes  yes  yes   yes  yes  -    -   -      NaN wins MIN and MAX, and -0 < +0
 *  complex   yes  yes  yes   -    -    -    -   -
 *
 * 8- and 16-bit floats accumulate in float32 and round once, to nearest even. A NaN result is the
 * dtype's positive quiet NaN with no payload.
 *
 * AND, OR and XOR are bitwise. LAND, LOR and LXOR take bools and integers, and give 0 or 1. MINLOC
 * and MAXLOC take the dtypes that end in _INT, and nothing else does. They give the pair with the
 * least or greatest value, or with a NaN; of several, that with the lowest index. */
typedef enum {
    CONVOY_SUM = 1,
    CONVOY_AVG = 2,
    CONVOY_PROD = 3,
    CONVOY_MIN = 4,
    CONVOY_MAX = 5,
    CONVOY_AND = 6,
    CONVOY_OR = 7,
    CONVOY_XOR = 8,
    CONVOY_LAND = 9,
    CONVOY_LOR = 10,
    CONVOY_LXOR = 11,
    CONVOY_MINLOC = 12,
    CONVOY_MAXLOC = 13,
} convoy_op;

/* An operation on CUDA memory comes after the work that is queued on its tensor's stream when it is
 * called. Once it ends, every stream sees its result. A build without CUDA refuses memory on a GPU
 * with CONVOY_ERR_UNSUPPORTED. */
typedef enum {
    CONVOY_MEMORY_AUTO = 0, /* found from the pointer */
    CONVOY_MEMORY_HOST = 1, /* the processor may touch it at once; `stream` is ignored */
    CONVOY_MEMORY_CUDA = 2, /* device, managed or pinned memory, of any GPU */
} convoy_memory;

/* Elements travel in row-major order of their indices, whatever the strides. The two ends of a
 * transfer must agree on dtype and element count; their shapes and strides may differ. Strides may
 * be negative, and zero in a tensor that is only read. A tensor that is written must not overlap
 * itself. Strides that are left at zero repeat one element, so start from convoy_vector or
 * convoy_array and change what differs. */
typedef struct convoy_tensor {
    void *data; /* the element at index (0, ..., 0); may be NULL if there are no elements */
    convoy_dtype dtype;
    convoy_memory memory;
    void *stream; /* the CUDA stream whose queued work comes first; NULL is the default stream */
    int ndim;     /* 0 is a scalar */
    int64_t shape[CONVOY_MAX_DIMS];
    int64_t strides[CONVOY_MAX_DIMS]; /* in elements, as in DLPack */
    const int64_t *displacements;     /* for collectives with parts; otherwise NULL */
    bool at_most;                     /* for convoy_recv and convoy_group_recv; otherwise false */
    uint64_t reserved[2];
#ifdef __cplusplus
    /* So that a call takes a temporary, as in convoy_send(m, 1, 0, convoy_vector(...), NULL). */
    operator const convoy_tensor *() const
    {
        return this;
    }
#endif
} convoy_tensor;

/* Describe contiguous memory. They cannot fail: a bad argument yields a tensor that the call which
 * is given it refuses. */
convoy_tensor convoy_vector(void *data, convoy_dtype dtype, int64_t count);
convoy_tensor convoy_array(void *data, convoy_dtype dtype, int ndim, const int64_t *shape);

/* Bytes in all its elements, whatever the strides: what to allocate for a tensor from
 * convoy_message_tensor. 0 if it is NULL or malformed, and SIZE_MAX if they are too many. */
size_t convoy_tensor_size(const convoy_tensor *tensor);

/* Bytes in one element, or 0 if `dtype` is none. */
size_t convoy_dtype_size(convoy_dtype dtype);

/* Such as "bfloat16" or "float8_e4m3", or NULL if `dtype` is none. */
const char *convoy_dtype_name(convoy_dtype dtype);

/* ---- Settings ---- */

/* Each key has an environment variable (peer_timeout: CONVOY_PEER_TIMEOUT=2s); a key set here wins.
 * An unknown key or a bad value is CONVOY_ERR_ARGUMENT. Wherever a config is taken, NULL means the
 * defaults and the environment, and the config may be freed once the call returns. A config is not
 * for several threads at once. */
convoy_status convoy_config_create(convoy_config **config);
convoy_status convoy_config_set(convoy_config *config, const char *key, const char *value);
void convoy_config_free(convoy_config *config);

/* ---- Ways into and out of a job ---- */

/* What convoy_init needs from whatever started the processes. */
typedef struct {
    int rank, size;
    /* Gathers `size` bytes from every rank into `all`, in rank order. Returns 0 on success. Called
     * only inside convoy_init, on the calling thread. */
    int (*allgather)(void *context, const void *mine, void *all, size_t size);
    /* Optional. Called once: from convoy_leave, or before a failed convoy_init returns. */
    void (*release)(void *context);
    void *context;
    void *internal; /* set by convoy_init_mpi; otherwise NULL */
    uint64_t reserved[3];
} convoy_launcher;

/* Founds a job with the launcher's other ranks, which all call this too. If one of them cannot
 * start, for a bad setting say, all fail and name it. convoy_mpi.h has this for MPI. */
convoy_status convoy_init(const convoy_launcher *launcher, const convoy_config *config,
                          convoy_member **member);

/* Founds a job of one, in which this member's id is 0. Others can join it if the setting `secret`
 * or `address_file` is given, and from other hosts if `listen` is too.
 *
 * With the setting `role` this member is the job's anchor, and can be restarted: those that outlive
 * it look for a successor where they joined, and find one that has the same role, and the same
 * secret or address file. An anchor has an id like a joiner's, and the job has no world. */
convoy_status convoy_create(const convoy_config *config, convoy_member **member);

/* Joins a running job. `where` is "host:port[,host:port...]" of any live members, which needs the
 * setting `secret`, or "file:PATH" of the job's address_file. A job that is not there yet is tried
 * again until the setting `timeout` (CONVOY_ERR_TIMEOUT); a refusal is CONVOY_ERR_DENIED. */
convoy_status convoy_join(const char *where, const convoy_config *config, convoy_member **member);

/* Delivers what completed sends and collectives still owe, tells the job, and frees the member with
 * its groups, requests and messages, whatever it returns. Unfinished operations are abandoned. It
 * waits for other members only if a group's last collective succeeded here without them: until they
 * have called it too, so that a mismatch is reported. No other call on the member may be under way,
 * nor any plan.
 *
 * It fails, and says how many, if messages whose sends completed are lost: their receiver was lost
 * before it confirmed them, or left or gave up their group without receiving them. That is not
 * repeated for a member whose loss a failed operation or a commit has reported since. A receiver
 * that holds 64 MiB from former members makes it wait for up to `peer_timeout`, and then discards
 * this member's messages: CONVOY_ERR_RESOURCE. Messages left unreceived here cost a warning. */
convoy_status convoy_leave(convoy_member *member);

/* Signal-safe. Calls on `member` that are blocked at this moment cancel their operation, as
 * convoy_cancel does, and return CONVOY_ERR_CANCELLED. Later calls are not affected. */
void convoy_interrupt(convoy_member *member);

/* For languages that run their signal handlers between calls. While a call on this thread is
 * blocked it asks `check`, holding no lock: about ten times a second, or in convoy_join between
 * attempts. If the answer is true, that call alone ends as after convoy_interrupt. `check` may call
 * Convoy, but must not free what the blocked call uses. NULL removes it. */
void convoy_set_interrupt_check(bool (*check)(void *context), void *context);

/* ---- Members ---- */

convoy_id convoy_self(const convoy_member *member);

/* Where this member can be joined, in the form that convoy_join takes. Valid until it leaves. */
const char *convoy_address(const convoy_member *member);

/* Stores the number of live members that this one knows, itself included, in *count, and the first
 * `capacity` of their ids, in ascending order, in `ids`. */
convoy_status convoy_members(convoy_member *member, convoy_id *ids, size_t capacity, size_t *count);

/* Copies the name of a present or former member: its setting `name`, or "host:pid". Names hold
 * printable ASCII only, and need not be unique. Of former joiners only the latest few hundred are
 * remembered; an event carries its name itself. */
convoy_status convoy_name_of(convoy_member *member, convoy_id id, char name[CONVOY_MAX_NAME]);

typedef struct {
    char role[CONVOY_MAX_NAME]; /* its setting `role`; may be empty */
    uint64_t host;              /* equal for members that can share memory */
    uint64_t machine;           /* equal for those on one kernel, in whatever containers */
    uint64_t reserved[8];
} convoy_member_info;

/* Describes a present member, or one that has lately gone. */
convoy_status convoy_info_of(convoy_member *member, convoy_id id, convoy_member_info *info);

/* Waits, up to the setting `timeout`, until a live member has this role, and stores the id of the
 * latest such to have come in. CONVOY_ERR_EXPELLED if the job's anchor has given this member up. */
convoy_status convoy_find(convoy_member *member, const char *role, convoy_id *id,
                          convoy_request **request);

/* The path that carries tensors to `peer`: "self", "shm", "rdma", "mpi" or "tcp". Paths open on
 * first use; NULL means that none is open. */
const char *convoy_path_to(convoy_member *member, convoy_id peer);

/* Only `path` is for programs to compare. The rest is for people, and may be empty. */
typedef struct {
    char path[16];          /* as from convoy_path_to */
    char transport[64];     /* UCX's, such as "rc_mlx5", "tcp" or "sysv" */
    char device[128];       /* such as "mlx5_0:1" or "eth0" */
    char gpu[128];          /* how GPU tensors travel */
    char passed_over[1024]; /* why each better path is not in use */
    uint64_t reserved[8];
} convoy_path_info;

/* Opens the path to `peer` if it is not open, waits for the outcome, and describes it. If no path
 * works, the error tells of each attempt. */
convoy_status convoy_path_report(convoy_member *member, convoy_id peer, convoy_path_info *info);

typedef struct {
    int local_rank, local_size; /* among the live members on this host, by id */
    bool oversubscribed;        /* they have fewer processors than they need */
    /* A GPU near this member's cores, shared with as few others as can be: its position among the
     * host's in PCI order, or -1. That is CUDA's number only if all are visible and
     * CUDA_DEVICE_ORDER=PCI_BUS_ID; otherwise pass `gpu_bus_id` to cudaDeviceGetByPCIBusId. */
    int gpu;
    char gpu_bus_id[24];
    char nic[48]; /* the working RDMA port nearest that GPU, or else the cores; may be empty */
    uint64_t reserved[8];
} convoy_placement;

/* Suggests devices for this member. It binds nothing and touches no GPU. */
convoy_status convoy_placement_of(convoy_member *member, convoy_placement *placement);

typedef enum {
    CONVOY_EVENT_JOINED = 1,
    CONVOY_EVENT_LEFT = 2, /* by convoy_leave; what it sent can still be received */
    CONVOY_EVENT_LOST = 3, /* it died, fell silent, cut this one off, or its messages are lost */
} convoy_event_kind;

typedef struct {
    convoy_event_kind kind;
    convoy_id peer;
    char name[CONVOY_MAX_NAME];
    uint64_t reserved[4];
} convoy_event;

/* Takes the oldest change in the job's membership since this member came in. CONVOY_ERR_TIMEOUT if
 * there is none within `timeout_ms`; a negative timeout waits without limit. The latest 1,024 are
 * kept, and two more for each member of the job at its largest. If older ones were dropped, one
 * call fails with CONVOY_ERR_RESOURCE in their place. */
convoy_status convoy_next_event(convoy_member *member, int timeout_ms, convoy_event *event);

/* A descriptor that polls readable while an event waits. Do not read or close it. -1 on error. */
int convoy_event_fd(convoy_member *member);

/* ---- Shared memory ---- */

/* Allocates zeroed host memory, aligned to a cache line, that members on this host read in place.
 * Large sends and collectives to them skip a copy; it is otherwise like any memory. Nobody else
 * takes part. It lasts until convoy_free or convoy_leave. A forked child gets a copy of the first
 * 64 MiB of such memory, and can only read the rest. */
convoy_status convoy_alloc(convoy_member *member, size_t size, void **memory);

/* `memory` is NULL, or from convoy_alloc on this member and in no unfinished operation. */
convoy_status convoy_free(convoy_member *member, void *memory);

/* ---- Send and receive ---- */

typedef struct {
    convoy_id peer;
    convoy_tag tag;
    int rank;      /* in the group, for a group's receive; otherwise CONVOY_ANY_RANK */
    int64_t count; /* elements in the message's tensor, or in its first */
    uint64_t reserved[3];
} convoy_envelope;

/* Between any two members, whatever groups they are in, or from a member to itself. Messages from
 * one sender with one tag arrive in order, whole or not at all.
 *
 * A completed send means that the buffer is free, not that the message was received. A send may
 * wait for its receive: always if it is large, and otherwise once the receiver holds too much from
 * this sender. So a blocking send to oneself needs its receive posted first. */
convoy_status convoy_send(convoy_member *member, convoy_id to, convoy_tag tag,
                          const convoy_tensor *tensor, convoy_request **request);

/* `from` may be CONVOY_ANY_PEER and `tag` CONVOY_ANY_TAG. `envelope` may be NULL; it is filled when
 * the receive ends, if a message was matched. With `at_most` set in the tensor, a message may have
 * fewer elements: they fill the tensor's first ones, and the envelope says how many came.
 *
 * A message with another dtype or element count, with several tensors or with metadata is refused
 * with CONVOY_ERR_MISMATCH, and stays to be received or probed. After any other failure the
 * tensor's contents are undefined. A loss fails an any-source receive only once it is matched to
 * that peer. */
convoy_status convoy_recv(convoy_member *member, convoy_id from, convoy_tag tag,
                          const convoy_tensor *tensor, convoy_envelope *envelope,
                          convoy_request **request);

/* Sends `count` tensors and `meta_size` bytes of metadata as one message that describes itself.
 * Either may be zero. The metadata is copied before the call returns. */
convoy_status convoy_send_message(convoy_member *member, convoy_id to, convoy_tag tag,
                                  const convoy_tensor *tensors, size_t count, const void *meta,
                                  size_t meta_size, convoy_request **request);

/* Claims the next matching message, from convoy_send or convoy_send_message; no other receive can
 * get it. Pass it to convoy_message_recv or convoy_message_discard. CONVOY_ERR_TIMEOUT if there is
 * none within `timeout_ms`; a negative timeout waits without limit. From CONVOY_NO_PEER it succeeds
 * with NULL. */
convoy_status convoy_probe(convoy_member *member, convoy_id from, convoy_tag tag, int timeout_ms,
                           convoy_message **message);

/* Ends once there is a message that such a probe would claim, and claims nothing. */
convoy_status convoy_await_message(convoy_member *member, convoy_id from, convoy_tag tag,
                                   convoy_request **request);

/* The envelope of a claimed message, and the number of its tensors. */
convoy_envelope convoy_message_envelope(const convoy_message *message);
size_t convoy_message_count(const convoy_message *message);

/* Its metadata, aligned to 8 bytes and valid until the message is received or discarded. `size` may
 * be NULL. */
const void *convoy_message_meta(const convoy_message *message, size_t *size);

/* The dtype and shape of one of its tensors, with row-major strides and NULL data: point `data` at
 * memory to receive into it. An index out of range yields a tensor of zeros. */
convoy_tensor convoy_message_tensor(const convoy_message *message, size_t index);

/* Receives all of a claimed message's tensors and frees the message. Only if the call is refused
 * with CONVOY_ERR_ARGUMENT or CONVOY_ERR_MISMATCH does the message stay claimed. */
convoy_status convoy_message_recv(convoy_message *message, const convoy_tensor *tensors,
                                  size_t count, convoy_request **request);

/* Frees a claimed message without moving its tensors. Its send succeeds. */
void convoy_message_discard(convoy_message *message);

/* Gives up the claim. The message takes its place again, for any receive or probe. */
void convoy_message_unclaim(convoy_message *message);

/* ---- Requests ---- */

/* Waits for the operation to end, frees the request and returns the operation's status. */
convoy_status convoy_wait(convoy_request *request);

/* Never blocks. If the operation has ended, sets *done and acts as convoy_wait. */
convoy_status convoy_test(convoy_request *request, bool *done);

/* Waits for all of `requests`, which belong to one member, frees them and sets their entries to
 * NULL. NULL entries are skipped. The first that fails cancels the rest, and gives the status. */
convoy_status convoy_wait_all(convoy_request **requests, size_t count);

/* Waits for one of `requests`, which belong to one member; NULL entries are skipped, but one must
 * be live. Stores its position in *index, frees it, sets its entry to NULL and returns its status.
 * If the call fails or is interrupted before any has ended, *index is `count` and all stay live. */
convoy_status convoy_wait_any(convoy_request **requests, size_t count, size_t *index);

/* As convoy_wait_any, but it collects nothing, and so returns CONVOY_OK once one has ended, with
 * success or not. Other threads may poll or cancel the same requests meanwhile. CONVOY_ERR_TIMEOUT
 * if none ends within `timeout_ms`; a negative timeout waits without limit. */
convoy_status convoy_poll(convoy_request *const *requests, size_t count, int timeout_ms,
                          size_t *index);

/* Asks for the operation to end early; the request must still be collected. It ends with
 * CONVOY_ERR_CANCELLED if it was withdrawn, and as it otherwise would if its data is already
 * moving. A withdrawn send is never received, but until the receiver has learnt of that, a receive
 * may refuse it or a probe claim it; convoy_message_recv then fails with CONVOY_ERR_CANCELLED.
 * Cancelling a collective breaks its group, on every member, until the next commit. */
convoy_status convoy_cancel(convoy_request *request);

/* For event loops. Has the 8 bytes of `token` written to `fd`, a non-blocking pipe or eventfd, once
 * the operation has ended or was abandoned. The descriptor stays open until then, and the request
 * must still be collected. It can be asked once for each request. */
convoy_status convoy_notify(convoy_request *request, int fd, uint64_t token);

/* ---- Feeds ----
 *
 * A feed takes the newest version of a state, such as a model's weights, from one publisher to any
 * number of subscribers. Each end has a thread, and keeps up to 4 snapshots of the state. A feed is
 * not for several threads at once, and is freed before its member leaves. */

typedef struct convoy_feed convoy_feed;

/* Opens a feed to publish on. The member needs the setting `role`, by which subscribers find it.
 * The first version will be `latest` + 1: after a restart, pass the checkpoint's. */
convoy_status convoy_feed_create(convoy_member *member, const char *name, uint64_t latest,
                                 convoy_feed **feed);

/* Copies what convoy_send_message would send as the next version, and waits for no subscriber.
 * Shapes may differ from version to version. `version` may be NULL. */
convoy_status convoy_publish(convoy_feed *feed, const convoy_tensor *tensors, size_t count,
                             const void *meta, size_t meta_size, uint64_t *version);

/* Follows the feed `name` of whichever member convoy_find gives for `role`, now or later. From here
 * on versions arrive in the background, and this member passes them on to others. */
convoy_status convoy_subscribe(convoy_member *member, const char *role, const char *name,
                               convoy_feed **feed);

/* Claims the newest version that has arrived whole, unless it has been fetched before. It comes as
 * a message from this member to itself, so receiving it waits for nobody. That holds a snapshot
 * until it is received or discarded. `version` may be NULL. CONVOY_ERR_TIMEOUT if there is none
 * within `timeout_ms`; a negative timeout waits without limit.
 *
 * If a restarted publisher's version is no higher than the last one fetched, one call fails with
 * CONVOY_ERR_STATE_LOST, and the next gives it. */
convoy_status convoy_fetch(convoy_feed *feed, int timeout_ms, uint64_t *version,
                           convoy_message **message);

/* Ends once convoy_fetch is worth trying. Freeing the feed does not end it. */
convoy_status convoy_await_version(convoy_feed *feed, convoy_request **request);

void convoy_feed_free(convoy_feed *feed);

/* ---- Groups ---- */

/* The group named "world": the founders in launch order, and whoever entered since. NULL for a
 * joiner until it enters. */
convoy_group *convoy_world(convoy_member *member);

/* These change only in convoy_commit. Once this member is out of the group its rank is -1. */
int convoy_rank(const convoy_group *group);
int convoy_size(const convoy_group *group);

/* CONVOY_NO_PEER for CONVOY_NO_RANK, and CONVOY_ANY_PEER for any other rank out of range. */
convoy_id convoy_id_of(const convoy_group *group, int rank);

/* Collective over `parent`. Members that pass the same `color` (0 or more) form a new group, ranked
 * by `key` and then by their rank in `parent`; with CONVOY_NO_COLOR, *group is NULL. Members of one
 * color pass the same `name`, by which others can enter the group; NULL makes it closed. */
convoy_status convoy_group_split(convoy_group *parent, const char *name, int color, int key,
                                 convoy_group **group);

/* Forms a group of the listed members, ranked as listed. Each of them calls this with the same name
 * and list, and nobody else takes part. A call that is refused fails the others' as a collective
 * does, unless it is the list that is wrong: they then go on waiting. */
convoy_status convoy_group_create(convoy_member *member, const char *name, const convoy_id *ids,
                                  size_t count, convoy_group **group);

/* Gives up the handle, and with it this member's place: unless it retired first, members that go on
 * using the group find it lost. Unfinished operations on the group are cancelled. It waits as
 * convoy_leave does, which then reports a mismatch that this call finds. */
void convoy_group_free(convoy_group *group);

/* As convoy_group_free, but it waits no longer than `timeout_ms`; a negative timeout sets no limit.
 * Members that come to the last collective later still get their data, but this one will not hear
 * if they disagree. */
void convoy_group_free_within(convoy_group *group, int timeout_ms);

/* Takes the place of the setting `timeout` in this member's collectives and commits on `group`,
 * those under way included. 0 brings the setting back. */
convoy_status convoy_group_set_timeout(convoy_group *group, int64_t timeout_ms);

/* As convoy_send, convoy_recv and convoy_probe, but by rank and in a tag space of the group's own.
 * `from` may be CONVOY_ANY_RANK. A change of membership cancels those under way and drops
 * unreceived messages, claimed or not. If any was unreceived or under way, that step does not
 * commit. */
convoy_status convoy_group_send(convoy_group *group, int to, convoy_tag tag,
                                const convoy_tensor *tensor, convoy_request **request);
convoy_status convoy_group_recv(convoy_group *group, int from, convoy_tag tag,
                                const convoy_tensor *tensor, convoy_envelope *envelope,
                                convoy_request **request);
convoy_status convoy_group_probe(convoy_group *group, int from, convoy_tag tag, int timeout_ms,
                                 convoy_message **message);

/* ---- Exchange plans ---- */

typedef struct convoy_plan convoy_plan;

/* One send or receive of a plan, as convoy_group_send and convoy_group_recv would take it. With
 * CONVOY_NO_RANK, for a neighbour that does not exist, it is skipped. */
typedef struct {
    int rank;
    convoy_tag tag;
    convoy_tensor tensor;
    uint64_t reserved[4];
} convoy_edge;

/* Checks and keeps an exchange that is to be run many times, such as that of a grid's halos. Nobody
 * else takes part. A rank may be the caller's own, and may recur: edges with one rank and tag match
 * in their order. No received tensor may overlap another of the plan. A plan is not for several
 * threads at once, and is freed before its group. */
convoy_status convoy_plan_create(convoy_group *group, const convoy_edge *sends, size_t send_count,
                                 const convoy_edge *receives, size_t receive_count,
                                 convoy_plan **plan);

/* Starts all edges, after the work now queued on their streams, and returns at once. If it fails,
 * none is under way. A change of the group's membership voids the plan: CONVOY_ERR_CANCELLED. */
convoy_status convoy_plan_start(convoy_plan *plan);

/* Waits until all edges have ended. The first that fails cancels the rest, and gives the status. */
convoy_status convoy_plan_wait(convoy_plan *plan);

/* Cancels and waits for what is under way. */
void convoy_plan_free(convoy_plan *plan);

/* ---- Collectives ----
 *
 * Several may be under way on a group; they run in the order of their calls.
 *
 * If members disagree on the operation, dtype, element counts, op or root, the call fails with
 * CONVOY_ERR_MISMATCH, and the error shows both sides. Only a rank that receives nothing in it,
 * such as the root of a broadcast, may succeed: its next collective, commit or leave then fails
 * instead. A live member that does not arrive within the setting `timeout` is CONVOY_ERR_TIMEOUT.
 * These failures and a member's loss break the group: its later collectives fail in the same way
 * until convoy_commit. The output of a failed collective is undefined.
 *
 * A call that is refused here, for whatever reason, returns at once but still takes its place in
 * the order. If every member refuses it, the group goes on. Otherwise the group breaks there, the
 * step does not commit, and the others' error names this rank: CONVOY_ERR_RESOURCE or
 * CONVOY_ERR_DEVICE if that was the cause, and else CONVOY_ERR_MISMATCH. */

/* For layers built on Convoy: takes the place of a collective call that the layer has refused with
 * `status` before it got here. Returns `status`, and leaves the last error as it is. */
convoy_status convoy_refuse(convoy_group *group, convoy_status status);

/* Every rank gets the same bits, as does every run with the same group, placement and paths. `in`
 * may be `out`; otherwise they must not overlap, and `in` is never written, also on failure. */
convoy_status convoy_allreduce(convoy_group *group, const convoy_tensor *in,
                               const convoy_tensor *out, convoy_op op, convoy_request **request);

/* Reduces `in[i]` into `out[i]` for each of `count` tensors, as one collective in which small
 * neighbours of one dtype travel together. `in` may be `out`. An output must overlap no tensor of
 * the lists but its own input. */
convoy_status convoy_allreduce_list(convoy_group *group, const convoy_tensor *in,
                                    const convoy_tensor *out, size_t count, convoy_op op,
                                    convoy_request **request);

/* As convoy_allreduce, but only `root` gets the result. Elsewhere `out` is ignored. */
convoy_status convoy_reduce(convoy_group *group, const convoy_tensor *in, const convoy_tensor *out,
                            convoy_op op, int root, convoy_request **request);

/* As convoy_allreduce, but each rank gets the reduction over the ranks up to its own, or if it is
 * `exclusive` over those before its own; rank 0's `out` then stays as it is. Not for CONVOY_AVG. */
convoy_status convoy_scan(convoy_group *group, const convoy_tensor *in, const convoy_tensor *out,
                          convoy_op op, bool exclusive, convoy_request **request);

/* Copies the tensor of rank `root` into that of every other rank. */
convoy_status convoy_broadcast(convoy_group *group, const convoy_tensor *tensor, int root,
                               convoy_request **request);

/* Ends once every member has called it. */
convoy_status convoy_barrier(convoy_group *group, convoy_request **request);

/* In the calls below a tensor named `whole` is cut into one part for each rank: its elements, in
 * row-major order, are rank 0's part, then rank 1's, and so on. `counts` has the number of elements
 * in each part, is the same on every rank, and is copied. NULL makes the parts equal.
 *
 * With `displacements` set in a contiguous `whole`, part j begins at its element `displacements[j]`
 * instead, and other elements are left alone. That needs `counts`. Each rank may have displacements
 * of its own, or none; they are copied. Parts that are written must not overlap.
 *
 * `part` is the caller's own. It must not overlap `whole`, unless it is exactly the caller's part
 * of a contiguous `whole`: the call is then in place. */

/* Puts every rank's `part` into every rank's `whole`. */
convoy_status convoy_allgather(convoy_group *group, const convoy_tensor *part,
                               const convoy_tensor *whole, const int64_t *counts,
                               convoy_request **request);

/* Reduces `whole` over all ranks, and gives each its `part` of the result. */
convoy_status convoy_reduce_scatter(convoy_group *group, const convoy_tensor *whole,
                                    const convoy_tensor *part, const int64_t *counts, convoy_op op,
                                    convoy_request **request);

/* Puts every rank's `part` into the root's `whole`, or the reverse. Elsewhere `whole` is ignored.
 */
convoy_status convoy_gather(convoy_group *group, const convoy_tensor *part,
                            const convoy_tensor *whole, const int64_t *counts, int root,
                            convoy_request **request);
convoy_status convoy_scatter(convoy_group *group, const convoy_tensor *whole,
                             const convoy_tensor *part, const int64_t *counts, int root,
                             convoy_request **request);

/* Part j of rank i's `in` becomes part i of rank j's `out`; the two tensors must not overlap. Each
 * rank has counts of its own, and `in_counts[j]` on rank i is `out_counts[i]` on rank j. For equal
 * parts, every rank passes NULL for both. Either tensor may have displacements. */
convoy_status convoy_alltoall(convoy_group *group, const convoy_tensor *in,
                              const int64_t *in_counts, const convoy_tensor *out,
                              const int64_t *out_counts, convoy_request **request);

/* ---- Where the time goes ---- */

typedef struct {
    uint64_t messages_sent, messages_received, collectives;
    uint64_t bytes_sent, bytes_received;
    int64_t waited_ns; /* in calls, beyond the first microseconds of each wait */
    uint64_t reserved[8];
} convoy_counters;

/* What has passed between this member and one peer, in whatever group, and how long this one has
 * waited for it. Bytes are those on the path, collectives' included; `collectives` is 0. */
convoy_status convoy_peer_counters(convoy_member *member, convoy_id peer,
                                   convoy_counters *counters);

/* What this member has done in the group since its membership last changed. Bytes are those of the
 * tensors that it has put in and got out. */
convoy_status convoy_group_counters(convoy_group *group, convoy_counters *counters);

/* Collective. Names the rank for which the others have waited most since the group's membership
 * last changed, discounting ranks that were only waiting themselves. *lag_ns is how much longer
 * than it the others have waited on average. CONVOY_NO_RANK if there is none. */
convoy_status convoy_straggler(convoy_group *group, int *rank, int64_t *lag_ns);

/* ---- Changing a group's membership ---- */

typedef struct {
    /* All voted ok, all their collectives since the last commit succeeded, and no change of
     * membership has dropped a message. */
    bool committed;
    bool retired;         /* this member is now out of the group */
    uint64_t epoch;       /* grows with each change of membership */
    int entered, removed; /* `removed` counts the retired and the lost */
    uint64_t reserved[4];
} convoy_verdict;

/* Collective. Ends a step: the one place where ranks and size change, and a broken group is mended.
 * All members whose commit returns CONVOY_OK get the same verdict and membership. Those that stay
 * keep their order, and newcomers follow them.
 *
 * A vote of no is legal anywhere in a step, and ends the step's unmatched collectives on every
 * member with CONVOY_ERR_CANCELLED. A vote of yes first waits for the caller's outstanding
 * collectives. If this call is refused, the others wait for this member's next commit.
 *
 * No retry can help after another error. CONVOY_ERR_MISMATCH and CONVOY_ERR_STATE_LOST come on
 * every member. After CONVOY_ERR_EXPELLED, a timeout or an interrupt, this member is out of the
 * group. */
convoy_status convoy_commit(convoy_group *group, bool ok, convoy_verdict *verdict);

/* Waits, up to the setting `timeout`, until a commit of the named group admits this member. A
 * member enters one group at a time, and none that it is in: founders have convoy_world.
 * CONVOY_ERR_PEER_LOST once every other member is gone. */
convoy_status convoy_enter(convoy_member *member, const char *name, convoy_group **group);

/* Signal-safe. Asks to be dropped at the next commit, which costs the others no step. It is put off
 * while it would leave them with no holder of the state. NULL is ignored. */
void convoy_retire(convoy_group *group);

/* Whether any member lacks the state. The same on every member, and constant between commits, so
 * that shapes can be sent first. */
bool convoy_sync_needed(const convoy_group *group);

/* Collective. Copies `state` to the members that lack it, and sends nothing when all have it. They
 * hold it once this step commits. A group's first sync copies from its lowest living founder to all
 * others; a founder that it leaves half overwritten no longer counts as holding anything. */
convoy_status convoy_sync_state(convoy_group *group, const convoy_tensor *state, size_t count);

#ifdef __cplusplus
}

/* Tensors over constant memory, for calls that only read them. Templates, so that NULL is not
 * ambiguous. */
extern "C++" {
template <typename T> convoy_tensor convoy_vector(const T *data, convoy_dtype dtype, int64_t count)
{
    return convoy_vector(const_cast<void *>(static_cast<const void *>(data)), dtype, count);
}

template <typename T>
convoy_tensor convoy_array(const T *data, convoy_dtype dtype, int ndim, const int64_t *shape)
{
    return convoy_array(const_cast<void *>(static_cast<const void *>(data)), dtype, ndim, shape);
}
}
#endif

#endif
