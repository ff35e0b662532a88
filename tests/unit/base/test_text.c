/* Bounded strings, escaping, and the log lines and errors that are made of them. */
#include "unit/unit.h"

#include "base/log.h"
#include "base/text.h"

#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

TEST(results_are_cut_to_fit)
{
    char text[6];
    text_copy(text, sizeof text, "abcdefgh");
    assert_string_equal(text, "abcde");
    text_copy(text, 1, "a");
    assert_string_equal(text, "");
    text_format(text, sizeof text, "%d", 123);
    for (int i = 0; i < 3; i++)
        text_append(text, sizeof text, "%s", "xyz");
    assert_string_equal(text, "123xy");
}

static bool has_bit(const void *bits, int number)
{
    return *(const uint64_t *)bits >> number & 1;
}

TEST(ranges_list_or_count_every_number)
{
    char text[64];
    assert_int_equal(text_ranges(text, sizeof text, 64, has_bit, &(uint64_t){0}), 0);
    assert_string_equal(text, "");
    assert_int_equal(text_ranges(text, sizeof text, 7, has_bit, &(uint64_t){0xf5}), 5);
    assert_string_equal(text, "0, 2, 4-6");
    assert_int_equal(text_ranges(text, sizeof text, 64, has_bit, &(uint64_t){UINT64_MAX / 3}), 32);
    assert_string_equal(text, "0, 2, 4, 6, 8, 10, 12, 14, 16 and 23 more");
}

TEST(an_escape_is_never_cut_in_half)
{
    const char *expected[] = {"",
                              "a",
                              "a",
                              "a",
                              "a",
                              "a\\x00",
                              "a\\x00",
                              "a\\x00",
                              "a\\x00",
                              "a\\x00\\xff",
                              "a\\x00\\xff~",
                              "a\\x00\\xff~"};
    for (size_t size = 1; size <= COUNT_OF(expected); size++) {
        char text[16];
        memset(text, '!', sizeof text);
        text_escape(text, size, "a\0\xff~", 4);
        assert_string_equal(text, expected[size - 1]);
        assert_int_equal(text[size], '!');
    }
}

TEST(every_byte_becomes_printable_and_stays_so)
{
    for (int byte = 0; byte < 256; byte++) {
        char once[8], twice[32];
        text_escape(once, sizeof once, &(char){(char)byte}, 1);
        assert_true(text_is_name(once));
        assert_int_equal(byte >= 0x20 && byte < 0x7f ? once[0] : strtol(once + 2, NULL, 16), byte);
        text_escape(twice, sizeof twice, once, strlen(once));
        assert_string_equal(twice, once);
    }
}

TEST(a_quotation_is_always_closed)
{
    assert_string_equal(text_quote("a\nb").text, "\"a\\x0ab\"");
    char text[400] = "";
    for (size_t length = 0; length < sizeof text - 1; length++) {
        struct quoted quoted = text_quote(text);
        assert_string_equal(strchr(quoted.text + 1, '"'), "\"");
        text[length] = length % 50 ? 'a' : '\n';
    }
}

static void log_to(int descriptor, enum log_level level, const char *text)
{
    int saved = dup(STDERR_FILENO);
    dup2(descriptor, STDERR_FILENO);
    log_line(&(struct log){.level = LOG_WARNING, .name = "learner"}, level, "%s", text);
    dup2(saved, STDERR_FILENO);
    close(saved);
}

TEST(a_log_line_is_one_line_in_one_write)
{
    int ends[2]; /* each write is a packet */
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends), 0);
    char line[4096] = "", breaks[2000] = "";
    log_to(ends[0], LOG_INFO, "below the level");
    log_to(ends[0], LOG_WARNING, "two\nlines");
    assert_true(read(ends[1], line, sizeof line - 1) > 0);
    assert_string_equal(line, "convoy[learner]: warning: two\\x0alines\n");

    memset(breaks, '\n', sizeof breaks - 1);
    log_to(ends[0], LOG_ERROR, breaks);
    ssize_t length = read(ends[1], line, sizeof line - 1);
    assert_ptr_equal(strchr(line, '\n'), line + length - 1);
    close(ends[0]);
    close(ends[1]);
}

TEST(a_log_without_a_reader_raises_no_signal)
{
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    close(ends[0]);
    assert_true(signal(SIGPIPE, SIG_DFL) != SIG_ERR);
    log_to(ends[1], LOG_ERROR, "unheard");
    close(ends[1]);
    sigset_t blocked;
    assert_int_equal(pthread_sigmask(SIG_BLOCK, NULL, &blocked), 0);
    assert_false(sigismember(&blocked, SIGPIPE));
}

static void *fail_elsewhere(void *fault)
{
    convoy_set_error(CONVOY_ERR_DENIED, "another thread's");
    fault_set(fault, CONVOY_ERR_PEER_LOST, 7, "member %d died", 7);
    return NULL;
}

TEST(an_error_belongs_to_its_thread_until_it_is_raised_on_another)
{
    pthread_t thread;
    struct fault fault;
    assert_int_equal(convoy_set_error(CONVOY_ERR_TIMEOUT, "late"), CONVOY_ERR_TIMEOUT);
    assert_int_equal(pthread_create(&thread, NULL, fail_elsewhere, &fault), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_string_equal(convoy_last_error(), "late");
    assert_int_equal(convoy_last_error_peer(), CONVOY_ANY_PEER);

    assert_int_equal(fault_raise(&fault), CONVOY_ERR_PEER_LOST);
    assert_int_equal(convoy_last_error_peer(), 7);
    error_record(7, "in a commit: %s", convoy_last_error());
    assert_string_equal(convoy_last_error(), "in a commit: member 7 died");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(results_are_cut_to_fit),
        cmocka_unit_test(ranges_list_or_count_every_number),
        cmocka_unit_test(an_escape_is_never_cut_in_half),
        cmocka_unit_test(every_byte_becomes_printable_and_stays_so),
        cmocka_unit_test(a_quotation_is_always_closed),
        cmocka_unit_test(a_log_line_is_one_line_in_one_write),
        cmocka_unit_test(a_log_without_a_reader_raises_no_signal),
        cmocka_unit_test(an_error_belongs_to_its_thread_until_it_is_raised_on_another),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
