/* Lists, queues and tables. */
#include "unit/unit.h"

#include "base/list.h"
#include "base/queue.h"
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

static struct queue_item *find_slowly(const struct queue *queue, struct queue_key key)
{
    list_each (struct queue_item, item, &queue->items, node)
        if (item->key.major == key.major && item->key.minor == key.minor)
            return item;
    return NULL;
}

TEST(a_queue_finds_what_a_scan_finds)
{
    static struct queue_item items[600];
    struct queue queue;
    queue_init(&queue);
    for (size_t i = 0; i < COUNT_OF(items); i++)
        queue_item_init(&items[i]);
    for (size_t used = 2; used < COUNT_OF(items); used = used * 3 / 2) {
        for (int round = 0; round < 4000; round++) {
            struct queue_item *item = &items[random_bits() % used];
            struct queue_item *other = &items[random_bits() % used];
            struct queue_key key = {random_bits() % 2, random_bits() % (round % 2 ? 3 : used)};
            if (round % 3 == 0)
                assert_ptr_equal(queue_find(&queue, key), find_slowly(&queue, key));
            else if (!list_empty(&item->node))
                queue_remove(item);
            else if (round % 20 == 1 && !list_empty(&other->node))
                queue_insert(&queue, &other->node, item, key);
            else
                queue_append(&queue, item, key);
        }
        for (size_t i = 0; i < used; i++)
            queue_remove(&items[i]);
        assert_true(queue_empty(&queue));
        assert_null(queue.buckets);
    }
}

/* Small numbers, numbers that differ only in their high bits, and both extremes. */
static uint64_t key_of(uint64_t index)
{
    return index % 3 == 0 ? index : index % 3 == 1 ? index << 48 : UINT64_MAX - (index - 2);
}

TEST(replacing_a_value_takes_no_memory)
{
    struct table table = {0};
    for (uint64_t key = 0; key < 100; key++) {
        assert_true(table_put(&table, key, &table));
        size_t capacity = table.capacity;
        assert_true(table_put(&table, key, &table.count));
        assert_int_equal(table.capacity, capacity);
    }
    table_free(&table);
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

        index = random_bits() % KEYS;
        count -= expected[index] != NULL;
        expected[index] = NULL;
        table_remove(&table, key_of(index));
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
        cmocka_unit_test(a_queue_finds_what_a_scan_finds),
        cmocka_unit_test(replacing_a_value_takes_no_memory),
        cmocka_unit_test(a_table_agrees_with_an_array),
        cmocka_unit_test(a_hash_tells_order_and_boundaries),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
