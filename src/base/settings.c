/* Parses settings, and implements convoy_config. */
#include "base/settings.h"

#include "base/clock.h"
#include "base/macros.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *const path_names[PATH_COUNT] = {"shm", "rdma", "mpi", "tcp"};

static int find_word(const char *const *words, int count, const char *text, size_t length)
{
    for (int i = 0; i < count; i++)
        if (text_is_word(text, length, words[i]))
            return i;
    return -1;
}

static bool parse_port(const char *text, size_t length, int *port)
{
    *port = 0;
    length = text_trim(&text, length);
    for (size_t i = 0; i < length; i++) {
        if (i == 5 || text[i] < '0' || text[i] > '9')
            return false;
        *port = *port * 10 + (text[i] - '0');
    }
    return length > 0 && *port <= 65535;
}

bool settings_split_address(const char *text, size_t length, char host[HOST_SIZE], int *port)
{
    length = text_trim(&text, length);
    const char *end = text + length, *host_end, *rest;
    if (length > 0 && text[0] == '[') {
        host_end = memchr(++text, ']', length - 1);
        if (!host_end)
            return false;
        rest = host_end + 1;
    } else {
        const char *colon = memchr(text, ':', length);
        rest = host_end = colon ? colon : end;
    }
    size_t host_length = (size_t)(host_end - text);
    if (host_length == 0 || host_length >= HOST_SIZE)
        return false;
    for (size_t i = 0; i < host_length; i++)
        if (text[i] <= ' ' || text[i] > '~' || text[i] == ',')
            return false;
    text_copy(host, host_length + 1, text);
    *port = 0;
    return rest == end || (*rest == ':' && parse_port(rest + 1, (size_t)(end - rest - 1), port));
}

/* By hand, because strtod follows the application's locale. */
static bool parse_duration(const char *text, int64_t *duration)
{
    static const char *const units[] = {"ms", "s", "min", "h"};
    static const int64_t lengths[] = {MILLISECOND, SECOND, 60 * SECOND, 3600 * SECOND};
    double value = 0, place = 1;
    for (; *text >= '0' && *text <= '9'; text++)
        value = value * 10 + (*text - '0');
    if (*text == '.')
        for (text++; *text >= '0' && *text <= '9'; text++)
            value += (place /= 10) * (*text - '0');
    int unit = find_word(units, COUNT_OF(units), text, strlen(text));
    if (unit < 0)
        return false;
    value *= (double)lengths[unit];
    if (value < MILLISECOND || value > 10000.0 * 3600 * SECOND)
        return false;
    *duration = (int64_t)(value + 0.5);
    return true;
}

static bool parse_text(char *to, size_t size, const char *value)
{
    text_copy(to, size, value);
    return value[0] && strlen(value) < size;
}

static bool set_paths(struct settings *settings, const char *value)
{
    settings->paths = 0;
    settings->paths_given = true;
    do {
        size_t length = strcspn(value, ",");
        int path = find_word(path_names, PATH_COUNT, value, length);
        if (path < 0)
            return false;
        settings->paths |= 1U << path;
        value += length;
    } while (*value++);
    return true;
}

/* Whether its entries exist is checked where the host's devices are known. */
static bool set_interfaces(struct settings *settings, const char *value)
{
    return parse_text(settings->interfaces, sizeof settings->interfaces, value);
}

static bool set_quorum(struct settings *settings, const char *value)
{
    settings->quorum = text_is_word(value, strlen(value), "majority");
    return settings->quorum || text_is_word(value, strlen(value), "none");
}

static bool set_listen(struct settings *settings, const char *value)
{
    return settings_split_address(value, strlen(value), settings->listen_host,
                                  &settings->listen_port);
}

static bool set_port_range(struct settings *settings, const char *value)
{
    const char *dash = strchr(value, '-');
    return dash && parse_port(value, (size_t)(dash - value), &settings->port_low) &&
           parse_port(dash + 1, strlen(dash + 1), &settings->port_high) && settings->port_low > 0 &&
           settings->port_low <= settings->port_high;
}

static bool set_secret(struct settings *settings, const char *value)
{
    return parse_text(settings->secret, sizeof settings->secret, value);
}

static bool set_address_file(struct settings *settings, const char *value)
{
    return parse_text(settings->address_file, sizeof settings->address_file, value);
}

static bool set_peer_timeout(struct settings *settings, const char *value)
{
    return parse_duration(value, &settings->peer_timeout);
}

static bool set_timeout(struct settings *settings, const char *value)
{
    return parse_duration(value, &settings->timeout);
}

static bool set_log(struct settings *settings, const char *value)
{
    int level = find_word(log_level_names, LOG_LEVELS, value, strlen(value));
    if (level >= 0)
        settings->log.level = (enum log_level)level;
    return level >= 0;
}

static bool set_name(struct settings *settings, const char *value)
{
    return text_is_name(value) && parse_text(settings->log.name, sizeof settings->log.name, value);
}

#define DURATION "a number and a unit, from 1ms to 10000h, such as 500ms, 2.5s, 10min or 1h"

static const struct key {
    const char *name, *variable;
    bool (*set)(struct settings *settings, const char *value);
    const char *expected;
} keys[] = {
    {"paths", "CONVOY_PATHS", set_paths, "a comma-separated list of shm, rdma, mpi and tcp"},
    {"interfaces", "CONVOY_INTERFACES", set_interfaces,
     "a comma-separated list of interfaces, subnets and RDMA devices, of up to 511 bytes"},
    {"quorum", "CONVOY_QUORUM", set_quorum, "majority or none"},
    {"listen", "CONVOY_LISTEN", set_listen, "HOST or HOST:PORT, with an IPv6 host in brackets"},
    {"port_range", "CONVOY_PORT_RANGE", set_port_range, "LOW-HIGH, within 1-65535"},
    {"secret", "CONVOY_SECRET", set_secret, "1 to 1023 bytes"},
    {"address_file", "CONVOY_ADDRESS_FILE", set_address_file, "a path of up to 4095 bytes"},
    {"peer_timeout", "CONVOY_PEER_TIMEOUT", set_peer_timeout, DURATION},
    {"timeout", "CONVOY_TIMEOUT", set_timeout, DURATION},
    {"log", "CONVOY_LOG", set_log, "error, warning, info or debug"},
    {"name", "CONVOY_NAME", set_name, "1 to 63 printable ASCII characters"},
};

struct convoy_config {
    char *values[COUNT_OF(keys)];
};

static convoy_status apply(struct settings *settings, const struct key *key, const char *value,
                           bool from_environment)
{
    char trimmed[PATH_MAX];
    const char *start = value;
    size_t length = text_trim(&start, strlen(value));
    text_copy(trimmed, MIN(length + 1, sizeof trimmed), start);
    if ((from_environment && length == 0) ||
        (length < sizeof trimmed && key->set(settings, trimmed)))
        return CONVOY_OK;
    return fail(CONVOY_ERR_ARGUMENT, "setting `%s` (%s) is %s, but must be %s", key->name,
                from_environment ? key->variable : "argument `value`",
                key->set == set_secret ? "empty or too long" : text_quote(value).text,
                key->expected);
}

static void set_defaults(struct settings *settings)
{
    *settings = (struct settings){.paths = (1U << PATH_COUNT) - 1,
                                  .quorum = true,
                                  .peer_timeout = 10 * SECOND,
                                  .timeout = 600 * SECOND,
                                  .log.level = LOG_WARNING};
    char host[HOST_SIZE] = "", escaped[CONVOY_MAX_NAME - 12];
    gethostname(host, sizeof host - 1);
    text_escape(escaped, sizeof escaped, host, strlen(host));
    text_format(settings->log.name, sizeof settings->log.name, "%s:%d", escaped, (int)getpid());
}

convoy_status settings_load(struct settings *settings, const convoy_config *config)
{
    set_defaults(settings);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        bool from_environment = !config || !config->values[i];
        const char *value = from_environment ? getenv(keys[i].variable) : config->values[i];
        convoy_status status =
            value ? apply(settings, &keys[i], value, from_environment) : CONVOY_OK;
        if (status != CONVOY_OK)
            return status;
    }
    return CONVOY_OK;
}

convoy_status convoy_config_create(convoy_config **config)
{
    if (!config)
        return fail_null("config");
    *config = calloc(1, sizeof **config);
    return *config ? CONVOY_OK : fail_memory();
}

static convoy_status fail_unknown_key(const char *key)
{
    char known[256] = "";
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        text_append(known, sizeof known, "%s%s", i ? ", " : "", keys[i].name);
    return fail(CONVOY_ERR_ARGUMENT, "argument `key` is %s, but the settings are %s",
                text_quote(key).text, known);
}

convoy_status convoy_config_set(convoy_config *config, const char *key, const char *value)
{
    if (!config || !key || !value)
        return fail_null(!config ? "config" : !key ? "key" : "value");
    size_t index = 0;
    while (index < COUNT_OF(keys) && !text_is_word(key, strlen(key), keys[index].name))
        index++;
    if (index == COUNT_OF(keys))
        return fail_unknown_key(key);
    struct settings trial;
    convoy_status status = apply(&trial, &keys[index], value, false);
    if (status != CONVOY_OK)
        return status;
    char *copy = strdup(value);
    if (!copy)
        return fail_memory();
    free(config->values[index]);
    config->values[index] = copy;
    return CONVOY_OK;
}

void convoy_config_free(convoy_config *config)
{
    for (size_t i = 0; config && i < COUNT_OF(keys); i++)
        free(config->values[i]);
    free(config);
}
