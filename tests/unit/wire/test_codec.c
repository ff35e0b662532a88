/* The encoding of control messages, and a reader's bounds. */
#include "unit/unit.h"

#include "wire/codec.h"

static const char encoded[] = "\x07"
                              "\x04\x03\x02\x01"
                              "\x08\x07\x06\x05\x04\x03\x02\xf1"
                              "\x02\0\0\0"
                              "a\n"
                              "\0\0\0\0"
                              "\x01\0\0\0"
                              "\x09";

TEST(fields_are_little_endian_and_counted)
{
    struct writer writer = {0};
    put_u8(&writer, 7);
    put_u32(&writer, 0x01020304);
    put_u64(&writer, 0xf102030405060708);
    put_text(&writer, "a\n");
    put_block(&writer, NULL, 0);
    put_block(&writer, "\x09", 1);
    assert_false(writer.failed);
    assert_int_equal(writer.size, sizeof encoded - 1);
    assert_memory_equal(writer.data, encoded, writer.size);
    writer_free(&writer);
}

TEST(fields_past_any_cut_read_as_zeros)
{
    for (size_t size = 0; size < sizeof encoded; size++) {
        char *copy = malloc(size + 1), text[16] = "old";
        assert_non_null(copy);
        struct reader reader = reader_of(memcpy(copy + 1, encoded, size), size);
        assert_int_equal(get_u8(&reader), size >= 1 ? 7 : 0);
        assert_int_equal(get_u32(&reader), size >= 5 ? 0x01020304 : 0);
        assert_int_equal(get_u64(&reader), size >= 13 ? 0xf102030405060708 : 0);
        get_text(&reader, text, sizeof text);
        assert_string_equal(text, size >= 19 ? "a\\x0a" : "");
        assert_int_equal(get_block(&reader).failed, size < 23);
        struct reader block = get_block(&reader);
        assert_int_equal(get_u8(&block), size == 28 ? 9 : 0);
        assert_int_equal(reader.failed, size < 28);
        free(copy);
    }
}

TEST(a_block_is_read_no_further_than_its_end)
{
    struct reader reader = reader_of("\x01\0\0\0"
                                     "abcd",
                                     8),
                  block = get_block(&reader);
    assert_int_equal(get_u32(&block), 0);
    assert_true(block.failed);
    assert_int_equal(get_u8(&reader), 'b');
}

TEST(a_count_must_be_backed_by_bytes)
{
    struct reader reader = reader_of("\x02\0\0\0"
                                     "abcdef",
                                     10);
    assert_int_equal(get_count(&reader, 3), 2);
    reader = reader_of("\x02\0\0\0"
                       "abcde",
                       9);
    assert_int_equal(get_count(&reader, 3), 0);
    assert_true(reader.failed);
    reader = reader_of("\xff\xff\xff\xff", 4);
    assert_int_equal(get_count(&reader, SIZE_MAX), 0);
    reader = reader_of("a", 1);
    assert_null(get_span(&reader, SIZE_MAX));
}

TEST(an_enum_out_of_range_fails_the_reader)
{
    struct reader reader = reader_of("\x02\x03\x01", 3);
    assert_int_equal(get_enum(&reader, 3), 2);
    assert_false(reader.failed);
    assert_int_equal(get_enum(&reader, 3), 0);
    assert_int_equal(get_enum(&reader, 3), 0);
    assert_true(reader.failed);
}

TEST(a_writer_serves_as_a_queue)
{
    static uint8_t stream[1 << 18];
    random_fill(stream, sizeof stream);
    struct writer writer = {0};
    for (size_t head = 0, tail = 0; tail < sizeof stream - 1000;) {
        size_t added = (size_t)random_between(0, 1000);
        put_bytes(&writer, stream + tail, added);
        tail += added;
        size_t dropped = (size_t)random_between(0, (int64_t)(tail - head));
        writer_drop(&writer, dropped);
        head += dropped;
        assert_int_equal(writer.size, tail - head);
        assert_memory_equal(writer.data, stream + head, writer.size);
    }
    writer_free(&writer);
}

TEST(a_writer_that_failed_takes_no_more)
{
    struct writer writer = {0};
    put_u8(&writer, 1);
    assert_null(put_space(&writer, SIZE_MAX - 8));
    put_u32(&writer, 2);
    assert_true(writer.failed);
    assert_int_equal(writer.size, 1);
    writer_free(&writer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fields_are_little_endian_and_counted),
        cmocka_unit_test(fields_past_any_cut_read_as_zeros),
        cmocka_unit_test(a_block_is_read_no_further_than_its_end),
        cmocka_unit_test(a_count_must_be_backed_by_bytes),
        cmocka_unit_test(an_enum_out_of_range_fails_the_reader),
        cmocka_unit_test(a_writer_serves_as_a_queue),
        cmocka_unit_test(a_writer_that_failed_takes_no_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
