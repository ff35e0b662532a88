/* How two members prove to each other that they hold the job's key, without sending it.
 *
 *   dialler   hello: magic, protocol version, nonce
 *   acceptor  hello
 *   dialler   sealed request: the job and member it expects, and its own card
 *   acceptor  sealed answer; or, if the request's seal is wrong, an empty message
 *
 * A seal is an HMAC over the side, both nonces and the body. The hello's layout never changes, so
 * that any two versions can tell each other apart. */
#ifndef CONVOY_CONTROL_HANDSHAKE_H
#define CONVOY_CONTROL_HANDSHAKE_H

#include "control/card.h"

/* Covers everything that members exchange, on control connections and on links. */
enum { PROTOCOL_VERSION = 2 };

enum { NONCE_SIZE = 32, HANDSHAKE_LIMIT = 1024 /* bytes in a stranger's message */ };

enum side { SIDE_DIALLER, SIDE_ACCEPTOR };

/* An observer holds the key but is no member. Its request has this for the member that it expects,
 * and then a question in place of a card. It gets one answer, and hangs up. */
#define HANDSHAKE_OBSERVER (CONVOY_ANY_PEER - 1)

/* The first byte of a question. The control plane answers the first kind, and src/observe the rest.
 */
enum question { QUESTION_DIRECTORY, QUESTION_STATE, QUESTION_PATH };

enum answer {
    ANSWER_WELCOME,
    ANSWER_OTHER_JOB,
    ANSWER_OTHER_MEMBER,
    ANSWER_CUT,        /* the dialler has been declared lost */
    ANSWER_GOING_AWAY, /* the acceptor cannot take joiners; another member may */
    ANSWERS
};

struct handshake {
    enum side side;
    uint8_t nonces[2][NONCE_SIZE];
};

/* Call this before anything below. */
convoy_status handshake_prepare(void);

void handshake_random(void *bytes, size_t size);
void handshake_derive_key(uint8_t key[JOB_KEY_SIZE], const char *secret);

/* The id of the job that holds this key, and whose anchor has this role. */
void handshake_derive_id(struct job *job, const char *role);

/* The id of a member that comes in at this age of its job. */
convoy_id handshake_draw_id(uint64_t age_ms);

/* Shows whether two members hold the same key, and nothing else about it. */
void handshake_fingerprint(uint8_t fingerprint[JOB_KEY_SIZE], const struct job *job);

struct writer handshake_hello(struct handshake *handshake, enum side side);

/* The other side's protocol version, or 0 if this is no hello. */
uint32_t handshake_take_hello(struct handshake *handshake, struct reader hello);

/* A joiner expects CONVOY_ANY_PEER, and a job id of zeros if it knows none. */
struct writer handshake_request(const struct handshake *handshake, const struct job *job,
                                convoy_id expected, const struct card *card);

void handshake_seal(const struct handshake *handshake, const struct job *job, struct writer *body);

/* Checks the other side's seal, and takes it off. */
bool handshake_open(const struct handshake *handshake, const struct job *job, struct reader *body);

#endif
