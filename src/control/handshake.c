/* The handshake's messages. All cryptography is libsodium's. */
#include "control/handshake.h"

#include "base/error.h"

#include <sodium.h>
#include <string.h>

static const char magic[8] = "CONVOY\r\n";

enum { SEAL_SIZE = crypto_auth_hmacsha256_BYTES };

convoy_status handshake_prepare(void)
{
    return sodium_init() < 0 ? fail(CONVOY_ERR_RESOURCE, "libsodium cannot start") : CONVOY_OK;
}

void handshake_random(void *bytes, size_t size)
{
    randombytes_buf(bytes, size);
}

void handshake_derive_key(uint8_t key[JOB_KEY_SIZE], const char *secret)
{
    static const uint8_t purpose[] = "convoy job key, version 1";
    crypto_generichash(key, JOB_KEY_SIZE, (const uint8_t *)secret, strlen(secret), purpose,
                       sizeof purpose);
}

void handshake_derive_id(struct job *job, const char *role)
{
    crypto_generichash(job->id, sizeof job->id, (const uint8_t *)role, strlen(role), job->key,
                       sizeof job->key);
}

convoy_id handshake_draw_id(uint64_t age_ms)
{
    uint32_t random;
    handshake_random(&random, sizeof random);
    return age_ms << JOINER_RANDOM_BITS | random >> (32 - JOINER_RANDOM_BITS);
}

void handshake_fingerprint(uint8_t fingerprint[JOB_KEY_SIZE], const struct job *job)
{
    crypto_generichash(fingerprint, JOB_KEY_SIZE, job->id, sizeof job->id, job->key,
                       sizeof job->key);
}

struct writer handshake_hello(struct handshake *handshake, enum side side)
{
    struct writer hello = {0};
    handshake->side = side;
    handshake_random(handshake->nonces[side], NONCE_SIZE);
    put_bytes(&hello, magic, sizeof magic);
    put_u32(&hello, PROTOCOL_VERSION);
    put_bytes(&hello, handshake->nonces[side], NONCE_SIZE);
    return hello;
}

uint32_t handshake_take_hello(struct handshake *handshake, struct reader hello)
{
    const void *start = get_span(&hello, sizeof magic);
    uint32_t version = get_u32(&hello);
    get_bytes(&hello, handshake->nonces[!handshake->side], NONCE_SIZE);
    return !hello.failed && memcmp(start, magic, sizeof magic) == 0 ? version : 0;
}

static void compute_seal(uint8_t seal[SEAL_SIZE], const struct handshake *handshake,
                         const struct job *job, enum side author, struct reader body)
{
    crypto_auth_hmacsha256_state state;
    crypto_auth_hmacsha256_init(&state, job->key, sizeof job->key);
    crypto_auth_hmacsha256_update(&state, &(uint8_t){(uint8_t)author}, 1);
    crypto_auth_hmacsha256_update(&state, (const void *)handshake->nonces,
                                  sizeof handshake->nonces);
    crypto_auth_hmacsha256_update(&state, body.data, body.left);
    crypto_auth_hmacsha256_final(&state, seal);
}

void handshake_seal(const struct handshake *handshake, const struct job *job, struct writer *body)
{
    uint8_t seal[SEAL_SIZE];
    compute_seal(seal, handshake, job, handshake->side, reader_of(body->data, body->size));
    put_bytes(body, seal, sizeof seal);
}

bool handshake_open(const struct handshake *handshake, const struct job *job, struct reader *body)
{
    uint8_t seal[SEAL_SIZE];
    if (body->left < SEAL_SIZE)
        return false;
    body->left -= SEAL_SIZE;
    compute_seal(seal, handshake, job, (enum side) !handshake->side, *body);
    return sodium_memcmp(seal, body->data + body->left, SEAL_SIZE) == 0;
}

struct writer handshake_request(const struct handshake *handshake, const struct job *job,
                                convoy_id expected, const struct card *card)
{
    struct writer request = {0};
    put_bytes(&request, job->id, sizeof job->id);
    put_u64(&request, expected);
    card_put(&request, card);
    handshake_seal(handshake, job, &request);
    return request;
}
