/* Settings: what is accepted and what it means, what is refused, and which source wins. */
#include "unit/unit.h"

#include "base/clock.h"
#include "base/settings.h"
#include "base/text.h"

#include <unistd.h>

static void unset_variables(void)
{
    for (char **entry = environ; *entry; entry++) {
        if (strncmp(*entry, "CONVOY_", 7) == 0 && strchr(*entry, '=')) {
            char name[256];
            text_copy(name, MIN(sizeof name, strcspn(*entry, "=") + 1), *entry);
            unsetenv(name);
            unset_variables(); /* the entries have moved */
            return;
        }
    }
}

static struct settings loaded_with(const char *key, const char *value)
{
    convoy_config *config = NULL;
    struct settings settings;
    if (convoy_config_create(&config) || convoy_config_set(config, key, value) ||
        settings_load(&settings, config))
        fail_msg("%s", convoy_last_error());
    convoy_config_free(config);
    return settings;
}

static const char *text_of_length(size_t length)
{
    static char text[PATH_MAX + 1];
    memset(text, 'x', length);
    text[length] = '\0';
    return text;
}

static void assert_refused(const char *key, const char *const *values)
{
    convoy_config *config = NULL;
    assert_int_equal(convoy_config_create(&config), CONVOY_OK);
    for (; *values; values++) {
        if (convoy_config_set(config, key, *values) != CONVOY_ERR_ARGUMENT)
            fail_msg("%s took \"%s\"", key, *values);
        assert_contains(convoy_last_error(), key);
        assert_null(strchr(convoy_last_error(), '\n'));
    }
    convoy_config_free(config);
}

#define REFUSED(key, ...) assert_refused(key, (const char *[]){__VA_ARGS__, NULL})

TEST(defaults)
{
    struct settings settings;
    assert_int_equal(settings_load(&settings, NULL), CONVOY_OK);
    assert_int_equal(settings.paths,
                     1 << PATH_SHM | 1 << PATH_RDMA | 1 << PATH_MPI | 1 << PATH_TCP);
    assert_true(settings.quorum);
    assert_int_equal(settings.peer_timeout, 10 * SECOND);
    assert_int_equal(settings.timeout, 600 * SECOND);
    assert_int_equal(settings.log.level, LOG_WARNING);
    assert_false(settings.listen_host[0] || settings.secret[0] || settings.address_file[0]);
    assert_true(text_is_name(settings.log.name));
    assert_int_equal(strtol(strrchr(settings.log.name, ':') + 1, NULL, 10), getpid());
}

TEST(durations)
{
    assert_int_equal(loaded_with("timeout", "1ms").timeout, MILLISECOND);
    assert_int_equal(loaded_with("timeout", "0.001s").timeout, MILLISECOND);
    assert_int_equal(loaded_with("timeout", "2.5s").timeout, 2500 * MILLISECOND);
    assert_int_equal(loaded_with("timeout", "0.3s").timeout, 300 * MILLISECOND);
    assert_int_equal(loaded_with("timeout", "10min").timeout, 600 * SECOND);
    assert_int_equal(loaded_with("peer_timeout", "10000h").peer_timeout, 36000000 * SECOND);
    REFUSED("timeout", "", "10", "s", ".s", "0s", "0.9ms", "-1s", "1 0s", "1e3s", "1,5s", "1.2.3s",
            "1s1s", "1s1m", "1m30", "1mo", "10001h", "99999999999999999999999999s", "infs",
            "1s\n2s");
}

TEST(paths_and_words)
{
    assert_int_equal(loaded_with("paths", "tcp").paths, 1 << PATH_TCP);
    assert_int_equal(loaded_with("paths", "rdma,shm").paths, 1 << PATH_SHM | 1 << PATH_RDMA);
    REFUSED("paths", "", ",", "tcp,", ",tcp", "shm,,tcp", "sh", "shmem", "shm tcp");
    assert_false(loaded_with("quorum", "none").quorum);
    assert_true(loaded_with("quorum", "majority").quorum);
    REFUSED("quorum", "", "all", "no ne");
    assert_int_equal(loaded_with("log", "error").log.level, LOG_ERROR);
    assert_int_equal(loaded_with("log", "debug").log.level, LOG_DEBUG);
    REFUSED("log", "", "war", "3");
}

TEST(addresses_and_ports)
{
    const struct {
        const char *text, *host;
        int port;
    } cases[] = {{"localhost", "localhost", 0},
                 {"127.0.0.1:65535", "127.0.0.1", 65535},
                 {"[::1]", "::1", 0},
                 {"[::1]:80", "::1", 80}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct settings settings = loaded_with("listen", cases[i].text);
        assert_string_equal(settings.listen_host, cases[i].host);
        assert_int_equal(settings.listen_port, cases[i].port);
    }
    REFUSED("listen", "", ":80", "a:", "a:65536", "a:-1", "a:4294967376", "a:80x", "::1", "[", "[]",
            "[::1", "[::1]80", "a b", "a,b", "a\nb", text_of_length(HOST_SIZE));

    struct settings settings = loaded_with("port_range", "1-65535");
    assert_int_equal(settings.port_low, 1);
    assert_int_equal(settings.port_high, 65535);
    assert_int_equal(loaded_with("port_range", "7-7").port_high, 7);
    REFUSED("port_range", "", "7", "-", "7-", "-7", "0-7", "8-7", "1-65536", "1-2-3");
}

TEST(values_may_be_as_people_type_them)
{
    const char *const two_seconds[] = {"2s",      "2000ms",    "2 s",  "2S",
                                       "2000 MS", " 2.0s\r\n", "\t2.s"};
    for (size_t i = 0; i < COUNT_OF(two_seconds); i++)
        assert_int_equal(loaded_with("timeout", two_seconds[i]).timeout, 2 * SECOND);
    assert_int_equal(loaded_with("PEER_TIMEOUT", "1Min").peer_timeout, 60 * SECOND);
    assert_int_equal(loaded_with("paths", "SHM , Tcp\r").paths, 1 << PATH_SHM | 1 << PATH_TCP);
    assert_false(loaded_with("quorum", " None").quorum);
    assert_int_equal(loaded_with("log", "INFO\r").log.level, LOG_INFO);
    assert_int_equal(loaded_with("port_range", "4000 - 4100 ").port_high, 4100);
    assert_int_equal(loaded_with("listen", " [::1]:80\r").listen_port, 80);
    assert_string_equal(loaded_with("interfaces", "Eth0\r").interfaces, "Eth0");
    assert_string_equal(loaded_with("secret", " Two Words\r\n").secret, "Two Words");
    assert_string_equal(loaded_with("address_file", "/My Jobs/a\r").address_file, "/My Jobs/a");
    assert_string_equal(loaded_with("name", "Learner 1\r").log.name, "Learner 1");
    REFUSED("secret", " \r\n");
    REFUSED("timeout", "2");
    assert_contains(convoy_last_error(), "a unit");
}

TEST(units_and_levels_have_several_spellings)
{
    const char *const half_an_hour[] = {"30m",    "30M",       "30 mins",    "30 Minutes",
                                        "0.5h",   ".5 hours",  "1800sec",    "1800 seconds",
                                        "29m60s", "0h 30m 0s", "1800000msec"};
    for (size_t i = 0; i < COUNT_OF(half_an_hour); i++)
        assert_int_equal(loaded_with("timeout", half_an_hour[i]).timeout, 1800 * SECOND);
    assert_int_equal(loaded_with("timeout", "1d12h").timeout, 3600 * SECOND * 36);
    assert_int_equal(loaded_with("log", "WARN").log.level, LOG_WARNING);
    assert_int_equal(loaded_with("log", "Err").log.level, LOG_ERROR);
}

/* They also undo the environment. */
TEST(the_defaults_in_the_docs_are_values)
{
    const char *const rows[][4] = {{"paths", "all", "CONVOY_PATHS", "tcp"},
                                   {"paths", "Any", "CONVOY_PATHS", "tcp"},
                                   {"interfaces", "ALL\r", "CONVOY_INTERFACES", "lo"},
                                   {"listen", "auto", "CONVOY_LISTEN", "localhost:1"},
                                   {"port_range", "any", "CONVOY_PORT_RANGE", "1-2"},
                                   {"secret", "random", "CONVOY_SECRET", "word"},
                                   {"address_file", "none", "CONVOY_ADDRESS_FILE", "job"},
                                   {"name", "HOST:PID", "CONVOY_NAME", "word"}};
    struct settings plain, given;
    assert_int_equal(settings_load(&plain, NULL), CONVOY_OK);
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        setenv(rows[i][2], rows[i][3], true);
        given = loaded_with(rows[i][0], rows[i][1]);
        unset_variables();
        assert_true(given.paths == plain.paths && !given.paths_given && given.port_low == 0);
        assert_false(given.interfaces[0] || given.listen_host[0] || given.secret[0] ||
                     given.address_file[0]);
        assert_string_equal(given.log.name, plain.log.name);
    }
    REFUSED("paths", "all,tcp", "none");
}

TEST(an_address_is_read_no_further_than_its_length)
{
    char host[HOST_SIZE];
    int port = 0;
    assert_true(settings_split_address("a:12,b:34", 4, host, &port));
    assert_string_equal(host, "a");
    assert_int_equal(port, 12);
    assert_false(settings_split_address("[::1]", 4, host, &port));
}

TEST(texts_are_refused_rather_than_cut)
{
    assert_int_equal(strlen(loaded_with("name", text_of_length(63)).log.name), 63);
    REFUSED("name", "", "a\tb", "caf\xc3\xa9", text_of_length(64));
    assert_int_equal(strlen(loaded_with("address_file", text_of_length(200)).address_file), 200);
    REFUSED("address_file", "", text_of_length(PATH_MAX));
    assert_int_equal(strlen(loaded_with("secret", text_of_length(1023)).secret), 1023);
    REFUSED("secret", "", text_of_length(1024));
    assert_null(strstr(convoy_last_error(), "xxx")); /* a secret is never shown */
}

TEST(a_refusal_keeps_the_earlier_value)
{
    convoy_config *config = NULL;
    struct settings settings;
    assert_int_equal(convoy_config_create(&config), CONVOY_OK);
    assert_int_equal(convoy_config_set(config, "paths", "shm"), CONVOY_OK);
    assert_int_equal(convoy_config_set(config, "paths", "tcp"), CONVOY_OK);
    assert_int_equal(convoy_config_set(config, "paths", "shm,udp"), CONVOY_ERR_ARGUMENT);
    assert_int_equal(settings_load(&settings, config), CONVOY_OK);
    assert_int_equal(settings.paths, 1 << PATH_TCP);
    convoy_config_free(config);
    REFUSED("time_out", "1s");
}

TEST(the_program_wins_over_the_environment)
{
    struct settings settings;
    setenv("CONVOY_TIMEOUT", "3s", true);
    setenv("CONVOY_PEER_TIMEOUT", "4s", true);
    setenv("CONVOY_PATHS", "", true); /* these count as unset */
    setenv("CONVOY_LOG", " \r", true);
    settings = loaded_with("timeout", "5s");
    assert_int_equal(settings.timeout, 5 * SECOND);
    assert_int_equal(settings.peer_timeout, 4 * SECOND);

    setenv("CONVOY_TIMEOUT", "soon\x1b", true);
    assert_int_equal(loaded_with("timeout", "5s").timeout, 5 * SECOND);
    assert_int_equal(settings_load(&settings, NULL), CONVOY_ERR_ARGUMENT);
    assert_contains(convoy_last_error(), "CONVOY_TIMEOUT");
    assert_contains(convoy_last_error(), "soon\\x1b");
    unset_variables();
}

int main(void)
{
    unset_variables();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults),
        cmocka_unit_test(durations),
        cmocka_unit_test(paths_and_words),
        cmocka_unit_test(addresses_and_ports),
        cmocka_unit_test(values_may_be_as_people_type_them),
        cmocka_unit_test(units_and_levels_have_several_spellings),
        cmocka_unit_test(the_defaults_in_the_docs_are_values),
        cmocka_unit_test(an_address_is_read_no_further_than_its_length),
        cmocka_unit_test(texts_are_refused_rather_than_cut),
        cmocka_unit_test(a_refusal_keeps_the_earlier_value),
        cmocka_unit_test(the_program_wins_over_the_environment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
