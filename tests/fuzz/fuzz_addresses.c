/* HOST:PORT, lists of them as on a card, and subnets. Nothing is resolved or dialled. */
#include "fuzz.h"

#include "control/net.h"

static void check_split(const uint8_t *data, size_t size)
{
    char host[HOST_SIZE], again[HOST_SIZE], written[HOST_SIZE + 16];
    int port, port_again;
    if (!settings_split_address((const char *)data, size, host, &port))
        return;
    REQUIRE(host[0] && is_printable(host) && !strpbrk(host, " ,"));
    REQUIRE(port >= 0 && port <= UINT16_MAX);
    text_format(written, sizeof written, strchr(host, ']') ? "%s:%d" : "[%s]:%d", host, port);
    REQUIRE(settings_split_address(written, strlen(written), again, &port_again));
    REQUIRE(strcmp(host, again) == 0 && port == port_again);
}

static void check_card(const char *text, bool is_remote)
{
    static const struct settings settings;
    struct card peer = {.network = is_remote};
    union endpoint endpoints[MAX_ENDPOINTS];
    text_copy(peer.address, sizeof peer.address, text);
    int count = net_candidates(&settings, &(struct card){0}, &peer, endpoints);
    REQUIRE(count >= 0 && count <= MAX_ENDPOINTS);
    for (int i = 0; i < count; i++)
        REQUIRE(ip_of(&endpoints[i].any).size > 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = text_of(data, size);
    struct ip subnet;
    int prefix;
    check_split(data, size);
    check_card(text, size % 8 == 0); /* which lists the host's interfaces, and so is slow */
    if (ip_parse_subnet(text, &subnet, &prefix))
        REQUIRE(prefix >= 0 && (size_t)prefix <= 8 * subnet.size);
    free(text);
    return 0;
}
