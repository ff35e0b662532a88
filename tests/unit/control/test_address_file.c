/* The address file: its format, what a reader tolerates and refuses, and how it is replaced. */
#include "unit/unit.h"

#include "base/process.h"
#include "base/text.h"
#include "control/address_file.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define TITLE "convoy-address-file 1\n"
#define ID "000102030405060708090a0b0c0d0e0f"
#define JOB "job " ID "\n"
#define SECRET "secret " ID "101112131415161718191a1b1c1d1e1f\n"
#define MEMBERS "member 127.0.0.1:7000\nmember [::1]:1,localhost:65535\n"
#define WHOLE TITLE JOB SECRET MEMBERS

static struct address_file file;

static convoy_status parse_bytes(const char *bytes, size_t size)
{
    char *text = calloc(size + 1, 1);
    assert_non_null(text);
    memset(&file, 0xff, sizeof file);
    convoy_status status = address_file_parse("where", memcpy(text, bytes, size), size, &file);
    free(text);
    return status;
}

static convoy_status parse(const char *text)
{
    return parse_bytes(text, strlen(text));
}

static void assert_whole(convoy_status status)
{
    assert_int_equal(status, CONVOY_OK);
    for (int i = 0; i < JOB_KEY_SIZE; i++) {
        assert_int_equal(file.job.id[i % JOB_ID_SIZE], i % JOB_ID_SIZE);
        assert_int_equal(file.job.key[i], i);
    }
    assert_int_equal(file.count, 2);
    assert_string_equal(file.members[0], "127.0.0.1:7000");
    assert_string_equal(file.members[1], "[::1]:1,localhost:65535");
}

TEST(a_file_may_have_been_through_an_editor)
{
    assert_whole(parse(WHOLE));
    assert_whole(parse_bytes(WHOLE, sizeof WHOLE - 2));
    assert_whole(parse("\xef\xbb\xbf# note\r\n\r\nconvoy-address-file\t1 \r\n" MEMBERS "  " SECRET
                       "colour blue\n" JOB));
    assert_whole(parse("Convoy-Address-File 1\rJOB 000102030405060708090A0B0C0D0E0F # ours\r" SECRET
                       "Member  127.0.0.1:7000#login\nMEMBER [::1]:1,localhost:65535\t"));
    assert_int_equal(parse(WHOLE "member a:1, b:2\n"), CONVOY_OK);
    assert_string_equal(file.members[2], "a:1, b:2");
}

/* In the form that release 0.1.0 writes, for a job on two hosts. */
TEST(a_released_file_opens)
{
    assert_int_equal(
        parse("convoy-address-file 1\n"
              "job 5b0c2a7f6d1e48c39a70e2b4d8f61c05\n"
              "secret 9e1f04c7b2a35d68f0c41e7a93b8d2561a7c0e94f3b6285dc9e07a41b5d3f862\n"
              "member 10.77.0.1:40213,172.17.0.1:40213,[fd77::1]:40213\n"
              "member 10.77.0.2:35871\n"),
        CONVOY_OK);
    assert_true(file.job.id[0] == 0x5b && file.job.key[JOB_KEY_SIZE - 1] == 0x62);
    assert_int_equal(file.count, 2);
    assert_string_equal(file.members[0], "10.77.0.1:40213,172.17.0.1:40213,[fd77::1]:40213");
}

TEST(each_kind_of_damage_is_named)
{
    const struct {
        const char *text;
        convoy_status status;
        const char *reason;
    } cases[] = {
        {"", CONVOY_ERR_TIMEOUT, "empty"},
        {"convoy-address-file 2\n" JOB SECRET MEMBERS, CONVOY_ERR_UNSUPPORTED, "version \"2\""},
        {"convoy-address-file \x1b[2J\n", CONVOY_ERR_UNSUPPORTED, "\\x1b[2J"},
        {JOB TITLE SECRET MEMBERS, CONVOY_ERR_ARGUMENT, "does not begin"},
        {TITLE SECRET MEMBERS, CONVOY_ERR_ARGUMENT, "`job`"},
        {TITLE "job 00\n" SECRET MEMBERS, CONVOY_ERR_ARGUMENT, "`job`"},
        {TITLE "job " ID "00\n" SECRET MEMBERS, CONVOY_ERR_ARGUMENT, "`job`"},
        {TITLE "job " ID "z\n" SECRET MEMBERS, CONVOY_ERR_ARGUMENT, "`job`"},
        {TITLE JOB MEMBERS, CONVOY_ERR_ARGUMENT, "`secret`"},
        {TITLE JOB "secret " ID "\n" MEMBERS, CONVOY_ERR_ARGUMENT, "`secret`"},
        {TITLE JOB SECRET, CONVOY_ERR_ARGUMENT, "no member"},
        {WHOLE WHOLE, CONVOY_ERR_ARGUMENT, "line 7: `job` comes twice"},
        {WHOLE "\r\n\r\nmember a:1 b:2\n", CONVOY_ERR_ARGUMENT, "line 8: `member`"},
        {WHOLE "member\n", CONVOY_ERR_ARGUMENT, "`member`"},
        {WHOLE "member localhost\n", CONVOY_ERR_ARGUMENT, "`member`"},
        {WHOLE "member localhost:65536\n", CONVOY_ERR_ARGUMENT, "`member`"},
        {WHOLE "member localhost:1,\n", CONVOY_ERR_ARGUMENT, "`member`"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(parse(cases[i].text), cases[i].status);
        assert_contains(convoy_last_error(), "\"where\"");
        assert_contains(convoy_last_error(), cases[i].reason);
        assert_null(strstr(convoy_last_error(), ID)); /* which is half of the secret */
    }
    assert_int_equal(parse_bytes(WHOLE, sizeof WHOLE), CONVOY_ERR_ARGUMENT);
}

TEST(members_are_bounded_in_number_and_length)
{
    char text[8192] = WHOLE;
    for (int i = 0; i < 2 * ADDRESS_FILE_MEMBERS; i++)
        text_append(text, sizeof text, "member localhost:%d\n", i + 1);
    assert_int_equal(parse(text), CONVOY_OK);
    assert_int_equal(file.count, ADDRESS_FILE_MEMBERS);
    text_format(text, sizeof text, WHOLE "member %0200d:1,%0*d:1\n", 0, ADDRESS_SIZE - 206, 0);
    assert_int_equal(parse(text), CONVOY_OK);
    text_format(text, sizeof text, WHOLE "member %0200d:1,%0*d:1\n", 0, ADDRESS_SIZE - 205, 0);
    assert_int_equal(parse(text), CONVOY_ERR_ARGUMENT);
}

TEST(random_damage_yields_only_printable_text)
{
    for (int round = 0; round < 20000; round++) {
        char text[] = WHOLE;
        for (int64_t i = random_between(1, 3); i > 0; i--)
            text[random_bits() % (sizeof text - 1)] = (char)random_bits();
        bool parsed =
            parse_bytes(text, sizeof text - (round % 2 ? 1 : 1 + random_bits() % sizeof text)) ==
            CONVOY_OK;
        for (const char *at = parsed ? file.members[file.count - 1] : convoy_last_error(); *at;
             at++)
            assert_true((*at >= ' ' && *at <= '~') || (parsed && *at >= '\t' && *at <= '\r'));
    }
}

static convoy_status write_and_exit(const char *path, const struct address_file *contents)
{
    int lock;
    convoy_status status = address_file_write(path, contents, &lock);
    process_close_guarded(lock);
    return status;
}

static char folder[] = "/tmp/convoy-unit-XXXXXX";

static int enter_folder(void **state)
{
    (void)state;
    return mkdtemp(folder) ? chdir(folder) : -1;
}

TEST(a_new_file_is_private_and_leaves_readers_the_old_one)
{
    umask(0);
    int old = open("job", O_CREAT | O_RDWR, 0666);
    assert_int_equal(address_file_read("job", &file), CONVOY_ERR_TIMEOUT);
    assert_whole(parse(WHOLE));
    assert_int_equal(write_and_exit("job", &file), CONVOY_OK);

    char text[sizeof WHOLE + 1] = "";
    int new = open("job", O_RDONLY);
    struct stat status;
    assert_int_equal(read(old, text, sizeof WHOLE), 0);
    assert_int_equal(read(new, text, sizeof WHOLE), sizeof WHOLE - 1);
    assert_string_equal(text, WHOLE);
    assert_int_equal(fstat(new, &status), 0);
    assert_int_equal(status.st_mode & 0777, 0600);
    close(old);
    close(new);

    file = (struct address_file){0};
    assert_whole(address_file_read("job", &file));
    assert_int_equal(unlink("job"), 0);
}

TEST(the_largest_file_is_read_back)
{
    static struct address_file largest = {.count = ADDRESS_FILE_MEMBERS};
    for (int i = 0; i < largest.count; i++)
        text_format(largest.members[i], ADDRESS_SIZE, "%0200d:1,%0*d:1", i, ADDRESS_SIZE - 206, i);
    assert_int_equal(write_and_exit("job", &largest), CONVOY_OK);
    assert_int_equal(address_file_read("job", &file), CONVOY_OK);
    assert_memory_equal(file.members, largest.members, sizeof file.members);

    assert_int_equal(truncate("job", 1 << 20), 0);
    assert_int_equal(address_file_read("job", &file), CONVOY_ERR_ARGUMENT);
    assert_contains(convoy_last_error(), "too large");
    assert_int_equal(unlink("job"), 0);
}

TEST(a_path_that_is_no_file_neither_blocks_nor_is_replaced)
{
    assert_whole(parse(WHOLE));
    assert_int_equal(write_and_exit("missing/job", &file), CONVOY_ERR_ARGUMENT);
    assert_int_equal(write_and_exit(".", &file), CONVOY_ERR_ARGUMENT);
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_int_equal(write_and_exit("pipe", &file), CONVOY_ERR_ARGUMENT);
    assert_int_not_equal(address_file_read("pipe", &file), CONVOY_OK);
    assert_int_equal(address_file_read(".", &file), CONVOY_ERR_ARGUMENT);
    assert_int_equal(address_file_read("missing", &file), CONVOY_ERR_TIMEOUT);
    assert_int_equal(unlink("pipe"), 0);
}

TEST(no_temporary_file_is_left)
{
    assert_int_equal(rmdir(folder), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_file_may_have_been_through_an_editor),
        cmocka_unit_test(a_released_file_opens),
        cmocka_unit_test(each_kind_of_damage_is_named),
        cmocka_unit_test(members_are_bounded_in_number_and_length),
        cmocka_unit_test(random_damage_yields_only_printable_text),
        cmocka_unit_test(a_new_file_is_private_and_leaves_readers_the_old_one),
        cmocka_unit_test(the_largest_file_is_read_back),
        cmocka_unit_test(a_path_that_is_no_file_neither_blocks_nor_is_replaced),
        cmocka_unit_test(no_temporary_file_is_left),
    };
    return cmocka_run_group_tests(tests, enter_folder, NULL);
}
