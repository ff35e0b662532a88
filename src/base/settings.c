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
        if (words[i] && text_is_word(text, length, words[i]))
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

/* By hand, because strtod follows the application's locale. Negative if there is no digit. */
static double take_number(const char **text)
{
    const char *at = *text;
    double value = 0, place = 1;
    bool has_digit = false;
    for (; *at >= '0' && *at <= '9'; at++, has_digit = true)
        value = value * 10 + (*at - '0');
    if (*at == '.')
        for (at++; *at >= '0' && *at <= '9'; at++, has_digit = true)
            value += (place /= 10) * (*at - '0');
    *text = at;
    return has_digit ? value : -1;
}

/* 0 if it is none. */
static int64_t take_unit(const char **text)
{
    static const struct {
        int64_t length;
        const char *names[5];
    } units[] = {{MILLISECOND, {"ms", "msec", "msecs", "millisecond", "milliseconds"}},
                 {SECOND, {"s", "sec", "secs", "second", "seconds"}},
                 {60 * SECOND, {"m", "min", "mins", "minute", "minutes"}},
                 {3600 * SECOND, {"h", "hr", "hrs", "hour", "hours"}},
                 {86400 * SECOND, {"d", "day", "days"}}};
    const char *word = *text;
    size_t length = strcspn(word, "0123456789.");
    *text += length;
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (find_word(units[i].names, COUNT_OF(units[i].names), word, length) >= 0)
            return units[i].length;
    return 0;
}

bool settings_parse_duration(const char *text, int64_t bare_unit, int64_t *duration)
{
    double total = 0;
    text += strspn(text, " \t");
    for (int64_t previous = NEVER; *text;) {
        double number = take_number(&text);
        int64_t unit = !*text && previous == NEVER ? bare_unit : take_unit(&text);
        if (number < 0 || unit == 0 || unit >= previous)
            return false;
        total += number * (double)unit;
        previous = unit;
    }
    if (total < MILLISECOND || total > 10000.0 * 3600 * SECOND)
        return false;
    *duration = (int64_t)(total + 0.5);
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

static bool set_gpu_mode(struct settings *settings, const char *value)
{
    static const char *const names[GPU_MODES] = {"staging", "windows", "nccl"};
    int mode = find_word(names, GPU_MODES, value, strlen(value));
    if (mode >= 0)
        settings->gpu_mode = (enum gpu_mode)mode;
    return mode >= 0;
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

static bool set_trace(struct settings *settings, const char *value)
{
    return parse_text(settings->trace, sizeof settings->trace, value);
}

static bool set_peer_timeout(struct settings *settings, const char *value)
{
    return settings_parse_duration(value, 0, &settings->peer_timeout);
}

static bool set_timeout(struct settings *settings, const char *value)
{
    return settings_parse_duration(value, 0, &settings->timeout);
}

static bool set_log(struct settings *settings, const char *value)
{
    static const char *const short_names[LOG_LEVELS] = {
        [LOG_ERROR] = "err", [LOG_WARNING] = "warn"};
    int level = MAX(find_word(log_level_names, LOG_LEVELS, value, strlen(value)),
                    find_word(short_names, LOG_LEVELS, value, strlen(value)));
    if (level >= 0)
        settings->log.level = (enum log_level)level;
    return level >= 0;
}

static bool set_name(struct settings *settings, const char *value)
{
    return text_is_name(value) && parse_text(settings->log.name, sizeof settings->log.name, value);
}

static bool set_role(struct settings *settings, const char *value)
{
    return text_is_name(value) && parse_text(settings->role, sizeof settings->role, value);
}

static const struct key {
    const char *name, *variable;
    bool (*set)(struct settings *settings, const char *value);
    const char *expected;
    const char *defaults[2]; /* words for a default that no value spells */
} keys[] = {
    {"paths",
     "CONVOY_PATHS",
     set_paths,
     "all, or a comma-separated list of shm, rdma, mpi and tcp",
     {"all", "any"}},
    {"interfaces",
     "CONVOY_INTERFACES",
     set_interfaces,
     "all, or a comma-separated list of interfaces, subnets, RDMA devices and patterns, of up to "
     "511 bytes",
     {"all", "any"}},
    {"gpu_mode", "CONVOY_GPU_MODE", set_gpu_mode, "windows, nccl or staging", {0}},
    {"quorum", "CONVOY_QUORUM", set_quorum, "majority or none", {0}},
    {"listen",
     "CONVOY_LISTEN",
     set_listen,
     "HOST or HOST:PORT, with an IPv6 host in brackets",
     {"auto"}},
    {"port_range",
     "CONVOY_PORT_RANGE",
     set_port_range,
     "any, or LOW-HIGH within 1-65535",
     {"any", "all"}},
    {"secret", "CONVOY_SECRET", set_secret, "1 to 1023 bytes", {"random"}},
    {"address_file",
     "CONVOY_ADDRESS_FILE",
     set_address_file,
     "none, or a path of up to 4095 bytes",
     {"none"}},
    {"peer_timeout", "CONVOY_PEER_TIMEOUT", set_peer_timeout, SETTINGS_DURATION, {0}},
    {"timeout", "CONVOY_TIMEOUT", set_timeout, SETTINGS_DURATION, {0}},
    {"log", "CONVOY_LOG", set_log, "error, warning, info or debug", {0}},
    {"trace", "CONVOY_TRACE", set_trace, "none, or a path of up to 4095 bytes", {"none", "off"}},
    {"name", "CONVOY_NAME", set_name, "1 to 63 printable ASCII characters", {"host:pid"}},
    {"role", "CONVOY_ROLE", set_role, "none, or 1 to 63 printable ASCII characters", {"none"}},
};

struct convoy_config {
    bool skips_meeting;
    char *values[COUNT_OF(keys)];
};

void settings_skip_meeting(convoy_config *config)
{
    config->skips_meeting = true;
}

static bool means_default(const struct key *key, const char *value)
{
    return find_word(key->defaults, COUNT_OF(key->defaults), value, strlen(value)) >= 0;
}

/* `settings` has the default for this key. */
static convoy_status apply(struct settings *settings, const struct key *key, const char *value,
                           bool from_environment)
{
    char trimmed[PATH_MAX];
    const char *start = value;
    size_t length = text_trim(&start, strlen(value));
    text_copy(trimmed, MIN(length + 1, sizeof trimmed), start);
    if ((from_environment && length == 0) || means_default(key, value) ||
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
                                  .gpu_mode = GPU_WINDOWS,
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
    settings->skips_meeting = config && config->skips_meeting;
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
