/* Settings, as lines of KEY=VALUE: each is refused in one printable line, or is within its range.
 */
#include "fuzz.h"

#include "base/clock.h"
#include "base/settings.h"
#include "topo/fabric.h"

static bool is_duration(int64_t time)
{
    return time >= MILLISECOND && time <= 36000000 * SECOND;
}

static void check_ranges(const struct settings *settings)
{
    REQUIRE(settings->paths > 0 && settings->paths < 1 << PATH_COUNT);
    REQUIRE(is_duration(settings->timeout) && is_duration(settings->peer_timeout));
    REQUIRE(settings->listen_port >= 0 && settings->listen_port <= UINT16_MAX);
    REQUIRE(settings->port_low >= 0 && settings->port_low <= settings->port_high);
    REQUIRE(settings->port_high <= UINT16_MAX);
    REQUIRE(is_printable(settings->listen_host) && text_is_name(settings->log.name));
}

/* The entries of `interfaces` are parsed only once the host's devices are known. */
static void check_interfaces(const struct settings *settings)
{
    static const struct fabric fabric = {
        .count = 1, .ports = {{.name = "mlx5_0:1", .interface = "lo", .active = true}}};
    struct interfaces interfaces;
    struct fabric_plan plan;
    interfaces_scan(&interfaces, settings->interfaces);
    if (fabric_plan(&plan, settings, &fabric, &interfaces, &(struct fabric_software){0}))
        REQUIRE(strstr(convoy_last_error(), "`interfaces`") && is_printable(convoy_last_error()));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = text_of(data, size);
    convoy_config *config = NULL;
    REQUIRE(convoy_config_create(&config) == CONVOY_OK);
    for (char *rest = text; rest;) {
        char *value = strsep(&rest, "\n");
        const char *key = strsep(&value, "=");
        convoy_status status = convoy_config_set(config, key, value);
        REQUIRE(status == CONVOY_OK ||
                (status == CONVOY_ERR_ARGUMENT && is_printable(convoy_last_error())));
    }
    struct settings settings;
    REQUIRE(settings_load(&settings, config) == CONVOY_OK);
    check_ranges(&settings);
    if (settings.interfaces[0])
        check_interfaces(&settings);
    convoy_config_free(config);
    free(text);
    return 0;
}
