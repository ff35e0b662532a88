/* Lists and tables. */
#include "unit.h"

#include "base/list.h"
#include "base/table.h"

struct letter {
    char value;
    struct list node;
};

static void assert_spells(struct list *list, const char *word)
{
    assert_int_equal(list_empty(list), !*word);
    list_each (struct letter, letter, list, node) {
        assert_int_equal(letter->value, *word++);
        assert_ptr_equal(letter->node.next->previous, &letter->node);
        assert_ptr_equal(letter->node.previous->next, &letter->node);
    }
    assert_string_equal(word, "");
}

TEST(lists_keep_their_order)
{
    struct letter letters[5];
    struct list first, second;
    list_init(&first);
    list_init(&second);
    assert_null(list_first(&first, struct letter, node));
    for (int i = 0; i < 5; i++) {
        letters[i].value = (char)('a' + i);
        list_append(i < 2 ? &first : &second, &letters[i].node);
    }
    list_splice(&first, &second);
    list_splice(&first, &second);
    assert_spells(&first, "abcde");
    assert_spells(&second, "");

    list_remove(&letters[4].node);
    list_remove(&letters[4].node);
    list_append(&letters[1].node, &letters[4].node);
    assert_spells(&first, "aebcd");

    list_each_safe (struct letter, letter, &first, node) {
        if (letter->value != 'b') {
            list_remove(&letter->node);
            list_append(&second, &letter->node);
        }
    }
    assert_spells(&first, "b");
    assert_spells(&second, "aecd");
}

/* Small numbers, numbers that differ only in their high bits, and both extremes. */
static uint64_t key_of(uint64_t index)
{
    return index % 3 == 0 ? index : index % 3 == 1 ? index << 48 : UINT64_MAX - (index - 2);
}

TEST(a_table_agrees_with_an_array)
{
    enum { KEYS = 3000 };
    static char values[256], *expected[KEYS];
    struct table table = {0};
    size_t count = 0;
    for (int round = 0; round < 10 * KEYS; round++) {
        uint64_t index = random_bits() % KEYS;
        assert_ptr_equal(table_get(&table, key_of(index)), expected[index]);
        count += !expected[index];
        expected[index] = &values[random_bits() % sizeof values];
        assert_true(table_put(&table, key_of(index), expected[index]));
        assert_int_equal(table.count, count);
    }
    table_free(&table);
    assert_null(table_get(&table, 0));
}

TEST(a_hash_tells_order_and_boundaries)
{
    assert_int_not_equal(hash_mix(hash_mix(0, 1), 2), hash_mix(hash_mix(0, 2), 1));
    assert_int_not_equal(hash_mix(hash_mix(0, 0), 0), hash_mix(0, 0));
    assert_int_not_equal(hash_text(hash_text(0, "ab"), "c"), hash_text(hash_text(0, "a"), "bc"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lists_keep_their_order),
        cmocka_unit_test(a_table_agrees_with_an_array),
        cmocka_unit_test(a_hash_tells_order_and_boundaries),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
