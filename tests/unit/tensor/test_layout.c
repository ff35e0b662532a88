/* Layouts against the definition: the list of every element's address. */
#include "unit/unit.h"

#include "tensor/layout.h"

enum { ARENA_SIZE = 1 << 17, MAX_COUNT = 1 << 14 };

static char arena[ARENA_SIZE];
static char *const middle = arena + ARENA_SIZE / 2;

static const convoy_dtype one_of_each_size[] = {CONVOY_UINT8, CONVOY_FLOAT16, CONVOY_FLOAT32,
                                                CONVOY_INT64, CONVOY_COMPLEX128};

#define MATRIX(address, type, rows, columns, row_stride, column_stride) \
    ((convoy_tensor){.data = (address),                                 \
                     .dtype = (type),                                   \
                     .ndim = 2,                                         \
                     .shape = {rows, columns},                          \
                     .strides = {row_stride, column_stride}})

static struct layout checked(convoy_tensor tensor, enum layout_access access)
{
    struct layout layout;
    if (layout_init(&layout, &tensor, access, "tensor") != CONVOY_OK)
        fail_msg("%s", convoy_last_error());
    return layout;
}

static void assert_refused(convoy_tensor tensor, convoy_status status, const char *reason)
{
    struct layout layout;
    assert_int_equal(layout_init(&layout, &tensor, LAYOUT_WRITE, "gradient"), status);
    assert_contains(convoy_last_error(), "`gradient`");
    assert_contains(convoy_last_error(), reason);
}

/* Where in the arena each byte of the sequence lies. */
struct places {
    size_t size;
    ptrdiff_t of[MAX_COUNT * 16];
};

static void list_places(const convoy_tensor *tensor, struct places *places)
{
    int64_t count = 1, element = (int64_t)convoy_dtype_size(tensor->dtype);
    for (int i = 0; i < tensor->ndim; i++)
        count *= tensor->shape[i];
    assert_in_range(count, 0, MAX_COUNT);
    places->size = 0;
    for (int64_t n = 0; n < count; n++) {
        ptrdiff_t place = (char *)tensor->data - arena;
        int64_t rest = n;
        for (int i = tensor->ndim - 1; i >= 0; i--) {
            place += rest % tensor->shape[i] * tensor->strides[i] * element;
            rest /= tensor->shape[i];
        }
        assert_in_range(place, 0, ARENA_SIZE - element);
        for (int64_t byte = 0; byte < element; byte++)
            places->of[places->size++] = place + byte;
    }
}

/* Marks the places, and returns whether any already bore the mark `other`. */
static bool mark(const struct places *places, int own, int other)
{
    static int marks[ARENA_SIZE];
    bool met = false;
    for (size_t i = 0; i < places->size; i++) {
        met |= marks[places->of[i]] == other;
        marks[places->of[i]] = own;
    }
    return met;
}

/* Some of its dimensions are nested densely, so that they merge. */
static convoy_tensor random_tensor(int max_stride)
{
    convoy_tensor tensor = {.data = middle + random_between(-200, 200),
                            .dtype = one_of_each_size[random_between(0, 4)],
                            .ndim = (int)random_between(0, 4)};
    int64_t dense = 1;
    for (int i = tensor.ndim - 1; i >= 0; i--) {
        tensor.shape[i] = random_between(0, 30) ? random_between(1, 4) : 0;
        bool nested = random_between(0, 2) == 0 && llabs(dense) < 200;
        tensor.strides[i] = nested ? dense : random_between(-max_stride, max_stride);
        dense = tensor.strides[i] * tensor.shape[i];
    }
    return tensor;
}

static void check_copies(convoy_tensor tensor)
{
    static struct places places;
    static char packed[MAX_COUNT * 16 + 1], expected[ARENA_SIZE];
    list_places(&tensor, &places);
    struct layout layout = checked(tensor, LAYOUT_READ);
    assert_int_equal(layout.size, places.size);
    assert_int_equal((size_t)layout.count * convoy_dtype_size(tensor.dtype), places.size);

    size_t offset = 0, size = layout.size;
    if (random_between(0, 3)) {
        offset = (size_t)random_between(0, (int64_t)size);
        size = (size_t)random_between(0, (int64_t)(size - offset));
    }
    packed[size] = '!';
    layout_read(&layout, offset, size, packed);
    assert_int_equal(packed[size], '!');
    for (size_t i = 0; i < size; i++)
        assert_int_equal(packed[i], arena[places.of[offset + i]]);

    if (layout_init(&layout, &tensor, LAYOUT_WRITE, "tensor") != CONVOY_OK)
        return;
    random_fill(packed, size);
    memcpy(expected, arena, sizeof arena);
    for (size_t i = 0; i < size; i++)
        expected[places.of[offset + i]] = packed[i];
    layout_write(&layout, offset, size, packed);
    assert_true(memcmp(arena, expected, sizeof arena) == 0);
}

TEST(any_range_of_any_tensor_is_copied)
{
    random_fill(arena, sizeof arena);
    for (int round = 0; round < 10000; round++)
        check_copies(random_tensor(40));
}

TEST(transpositions_larger_than_a_tile_are_copied)
{
    random_fill(arena, sizeof arena);
    for (int round = 0; round < 200; round++) {
        int64_t rows = random_between(1, 150), columns = random_between(1, 50);
        check_copies(
            MATRIX(arena, one_of_each_size[round % 5], rows, columns, 1, rows + round % 3));
    }
}

TEST(all_dimensions_can_be_used)
{
    convoy_tensor tensor = {.data = arena, .dtype = CONVOY_INT32, .ndim = CONVOY_MAX_DIMS};
    for (int i = 0; i < CONVOY_MAX_DIMS; i++) {
        tensor.shape[i] = 2;
        tensor.strides[i] = 1 << i;
    }
    assert_int_equal(checked(tensor, LAYOUT_WRITE).ndim, CONVOY_MAX_DIMS);
    for (int round = 0; round < 10; round++)
        check_copies(tensor);
}

TEST(offsets_have_64_bits)
{
    char row[] = "abcdefg", got[9] = "";
    int64_t rows = INT64_C(1) << 40;
    struct layout layout = checked(MATRIX(row, CONVOY_UINT8, rows, 7, 0, 1), LAYOUT_READ);
    assert_int_equal(layout.count, 7 * rows);
    layout_read(&layout, layout.size - 9, 8, got);
    assert_string_equal(got, "fgabcdef");
}

TEST(overlap_is_exact)
{
    static struct places of_a, of_b;
    int selves = 0, pairs = 0, rounds = 60000;
    for (int round = 1; round <= rounds; round++) {
        convoy_tensor a = random_tensor(round % 2 ? 12 : 60), b = random_tensor(30);
        list_places(&a, &of_a);
        list_places(&b, &of_b);
        bool itself = mark(&of_a, round, round), shared = mark(&of_b, -round, round);
        struct layout first = checked(a, LAYOUT_READ), second = checked(b, LAYOUT_READ);
        assert_int_equal(layout_overlap(&first, &second), shared);
        assert_int_equal(layout_overlap(&second, &first), shared);
        assert_int_equal(layout_init(&first, &a, LAYOUT_WRITE, "a") != CONVOY_OK, itself);
        selves += itself;
        pairs += shared;
    }
    assert_in_range(selves, rounds / 20, rounds / 2);
    assert_in_range(pairs, rounds / 20, rounds / 2);
}

/* None of this memory is touched. */
TEST(overlap_is_exact_for_views_of_a_huge_matrix)
{
    const int64_t n = 6000000;
    const struct {
        int64_t row, column, row_step, column_step, rows, columns;
        bool overlaps;
    } views[] = {
        {0, 1, 1, 2, n, n / 2, false},           {1, 0, 2, 1, n / 2, n, false},
        {0, 3, 3, 6, n / 3, n / 6, false},       {0, n / 2, 3, 1, n / 3, n / 2, false},
        {1, 0, 3, 3, n / 3, n / 3, true},        {n - 2, n / 2 - 2, 1, 1, 2, n / 2, true},
        {n - 1, n - 1, -1, -2, n, n / 2, false}, {n - 1, n - 1, -5, -7, n / 5, n / 7, true},
    };
    /* The even rows and even columns of the left half. */
    struct layout even =
        checked(MATRIX(arena, CONVOY_FLOAT32, n / 2, n / 4, 2 * n, 2), LAYOUT_WRITE);
    for (size_t i = 0; i < COUNT_OF(views); i++) {
        uintptr_t address = (uintptr_t)arena + 4 * (uintptr_t)(views[i].row * n + views[i].column);
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        void *data = (void *)address;
        struct layout view = checked(MATRIX(data, CONVOY_FLOAT32, views[i].rows, views[i].columns,
                                            views[i].row_step * n, views[i].column_step),
                                     LAYOUT_WRITE);
        assert_int_equal(layout_overlap(&even, &view), views[i].overlaps);
    }
    assert_refused(MATRIX(arena, CONVOY_FLOAT32, n, n, 3 * n - 3, 3), CONVOY_ERR_ARGUMENT,
                   "overlap");
}

/* Every `step`th index from `first` on, `count` times. */
struct slice {
    int64_t first, step, count;
};

static struct slice random_slice(int64_t size)
{
    struct slice slice = {random_between(0, random_between(0, 1) ? size - 1 : MIN(size - 1, 3)),
                          random_between(1, random_between(0, 3) ? 4 : 16), 0};
    int64_t most = DIVIDE_UP(size - slice.first, slice.step);
    slice.count = random_between(0, 1) ? most : random_between(1, most);
    return slice;
}

static bool slices_meet(struct slice a, struct slice b)
{
    for (int64_t i = 0, at = a.first; i < a.count; i++, at += a.step)
        if (at >= b.first && (at - b.first) % b.step == 0 && (at - b.first) / b.step < b.count)
            return true;
    return false;
}

/* Of a row-major array, with the view's dimensions rotated by `turn`. */
static struct layout view_of(int ndim, const int64_t *shape, const struct slice *slices, int turn)
{
    convoy_tensor view = {.dtype = CONVOY_FLOAT32, .ndim = ndim};
    uintptr_t address = (uintptr_t)arena;
    int64_t stride = 1;
    for (int i = ndim - 1; i >= 0; stride *= shape[i--]) {
        address += 4 * (uintptr_t)(slices[i].first * stride);
        view.shape[(i + turn) % ndim] = slices[i].count;
        view.strides[(i + turn) % ndim] = slices[i].step * stride;
    }
    view.data = (void *)address; /* NOLINT(performance-no-int-to-ptr) */
    return checked(view, LAYOUT_WRITE);
}

/* Arrays of up to 2^32 elements, none of which is touched. */
TEST(the_search_never_gives_up_on_slices_and_transpositions)
{
    for (int round = 0; round < 20000; round++) {
        int ndim = (int)random_between(2, 6);
        int64_t shape[6];
        struct slice a[6], b[6];
        bool meet = true;
        for (int i = 0; i < ndim; i++) {
            shape[i] = random_between(2, INT64_C(1) << 32 / ndim);
            a[i] = random_slice(shape[i]);
            b[i] = random_between(0, 2) ? random_slice(shape[i]) : a[i];
            meet = meet && slices_meet(a[i], b[i]);
        }
        struct layout first = view_of(ndim, shape, a, 0), second = view_of(ndim, shape, b, round);
        assert_int_equal(layout_overlap(&first, &second), meet);
    }
}

TEST(a_search_that_gives_up_refuses)
{
    convoy_tensor tensor = {.data = arena, .dtype = CONVOY_UINT8, .ndim = CONVOY_MAX_DIMS};
    for (int i = 0; i < CONVOY_MAX_DIMS; i++) {
        tensor.shape[i] = 8;
        /* The low bits are the index's digits, so no two elements meet. */
        tensor.strides[i] = (random_between(1 << 14, 1 << 15) << 36) + (INT64_C(1) << 3 * i);
    }
    assert_refused(tensor, CONVOY_ERR_ARGUMENT, "the search gave up");

    /* No element of the tensor has these low bits with these high ones. */
    struct layout many = checked(tensor, LAYOUT_READ),
                  one = checked(convoy_vector(arena, CONVOY_UINT8, 1), LAYOUT_READ);
    uintptr_t address = (uintptr_t)arena + ((uintptr_t)42 * 3 << 49) + 1;
    one.data = (char *)address; /* NOLINT(performance-no-int-to-ptr) */
    assert_true(layout_overlap(&many, &one));
    assert_contains(layout_overlap_verb(&many, &one), "the search gave up");
    assert_string_equal(layout_overlap_verb(&one, &one), "overlaps");
}

TEST(sameness_does_not_depend_on_the_shape)
{
    static struct places of_a, of_b;
    int same = 0;
    for (int round = 0; round < 40000; round++) {
        convoy_tensor a = random_tensor(2), b = random_tensor(2);
        b.data = round % 8 ? a.data : b.data;
        b.dtype = a.dtype;
        list_places(&a, &of_a);
        list_places(&b, &of_b);
        bool expected =
            of_a.size == of_b.size && !memcmp(of_a.of, of_b.of, of_a.size * sizeof *of_a.of);
        struct layout first = checked(a, LAYOUT_READ), second = checked(b, LAYOUT_READ);
        assert_int_equal(layout_same(&first, &second), expected);
        same += expected && !first.contiguous;
    }
    assert_true(same > 20);
}

TEST(an_empty_tensor_needs_no_memory)
{
    convoy_tensor tensor =
        convoy_array(NULL, CONVOY_INT64, 3, (int64_t[]){INT64_MAX, INT64_MAX, 0});
    struct layout layout = checked(tensor, LAYOUT_WRITE);
    assert_true(layout.contiguous);
    assert_int_equal(layout.size, 0);
    layout_read(&layout, 0, 0, NULL);
    layout_write(&layout, 0, 0, NULL);
    assert_false(layout_overlap(&layout, &layout));
}

TEST(the_stride_of_a_single_index_does_not_matter)
{
    assert_true(checked(MATRIX(arena, CONVOY_INT64, 1, 5, INT64_MIN, 1), LAYOUT_WRITE).contiguous);
    assert_true(checked(MATRIX(arena, CONVOY_INT64, 5, 1, 1, 0), LAYOUT_WRITE).contiguous);
}

#define assert_refused_with(field, value, status, reason)               \
    do {                                                                \
        convoy_tensor tensor = convoy_vector(arena, CONVOY_FLOAT64, 4); \
        tensor.field = value;                                           \
        assert_refused(tensor, status, reason);                         \
    } while (0)

TEST(each_bad_field_is_named)
{
    struct layout layout;
    assert_int_equal(layout_init(&layout, NULL, LAYOUT_READ, "in"), CONVOY_ERR_ARGUMENT);
    assert_contains(convoy_last_error(), "`in` is NULL");
    assert_refused_with(data, NULL, CONVOY_ERR_ARGUMENT, "NULL data");
    assert_refused_with(dtype, 22, CONVOY_ERR_ARGUMENT, "dtype 22");
    assert_refused_with(memory, 3, CONVOY_ERR_ARGUMENT, "memory 3");
    assert_refused_with(ndim, 13, CONVOY_ERR_ARGUMENT, "ndim 13");
    assert_refused_with(shape[0], -4, CONVOY_ERR_ARGUMENT, "shape[0]");
    assert_refused_with(shape[0], INT64_C(1) << 61, CONVOY_ERR_ARGUMENT, "shape of more than");
    assert_refused_with(strides[0], 0, CONVOY_ERR_ARGUMENT, "overlap");
    assert_refused_with(strides[0], INT64_MAX, CONVOY_ERR_ARGUMENT, "address space");
    assert_refused_with(strides[0], INT64_MIN, CONVOY_ERR_ARGUMENT, "address space");
    assert_refused_with(strides[0], -(INT64_C(1) << 55), CONVOY_ERR_ARGUMENT, "address space");
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    assert_refused_with(data, (void *)(UINTPTR_MAX - 8), CONVOY_ERR_ARGUMENT, "address space");
    for (int i = 0; i < 2; i++)
        assert_refused_with(reserved[i], 1, CONVOY_ERR_ARGUMENT, "reserved");
    assert_refused_with(at_most, true, CONVOY_ERR_ARGUMENT, "at_most");
    assert_refused_with(displacements, (int64_t[]){0}, CONVOY_ERR_ARGUMENT, "displacements");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_range_of_any_tensor_is_copied),
        cmocka_unit_test(transpositions_larger_than_a_tile_are_copied),
        cmocka_unit_test(all_dimensions_can_be_used),
        cmocka_unit_test(offsets_have_64_bits),
        cmocka_unit_test(overlap_is_exact),
        cmocka_unit_test(overlap_is_exact_for_views_of_a_huge_matrix),
        cmocka_unit_test(the_search_never_gives_up_on_slices_and_transpositions),
        cmocka_unit_test(a_search_that_gives_up_refuses),
        cmocka_unit_test(sameness_does_not_depend_on_the_shape),
        cmocka_unit_test(an_empty_tensor_needs_no_memory),
        cmocka_unit_test(the_stride_of_a_single_index_does_not_matter),
        cmocka_unit_test(each_bad_field_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
