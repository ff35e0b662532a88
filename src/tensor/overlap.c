/* Decides whether strided tensors share memory.
 *
 * Comparing address ranges would refuse the even and odd columns of a matrix. The exact question is
 * whether  stride[0] * x[0] + stride[1] * x[1] + ... = target  has a solution in whole numbers with
 * 0 <= x[i] <= bound[i]. That is NP-hard, but for slices and transpositions of an array a pruned
 * search takes a few steps. One that uses up its steps counts as an overlap: a refusal does less
 * harm than a hang or a wrong result. */
#include "tensor/overlap.h"

#include "base/macros.h"
#include "tensor/dtype.h"

#include <stdlib.h>

enum { MAX_TERMS = 2 * CONVOY_MAX_DIMS + 1, MAX_STEPS = 1 << 20 };

struct term {
    int64_t stride, bound;
};

struct sum {
    int count;
    struct term terms[MAX_TERMS]; /* by falling stride */
};

static void sum_add(struct sum *sum, int64_t stride, int64_t bound)
{
    if (stride == 0 || bound == 0)
        return;
    int i = sum->count++;
    for (; i > 0 && sum->terms[i - 1].stride < stride; i--)
        sum->terms[i] = sum->terms[i - 1];
    sum->terms[i] = (struct term){stride, bound};
}

static void sum_add_dimensions(struct sum *sum, const struct layout *layout)
{
    for (int i = 0; !layout->contiguous && i < layout->ndim; i++)
        sum_add(sum, llabs(layout->strides[i]), layout->shape[i] - 1);
}

/* The greatest value of the terms from `first` on. */
static int64_t sum_reach(const struct sum *sum, int first)
{
    int64_t reach = 0;
    for (int i = first; i < sum->count; i++)
        reach += sum->terms[i].stride * sum->terms[i].bound;
    return reach;
}

/* Where a finer term fills the gaps of a coarser one, the two are a single term. */
static void sum_simplify(struct sum *sum)
{
    struct sum simple;
    simple.count = 0;
    for (int i = sum->count - 1; i >= 0; i--) {
        struct term coarse = sum->terms[i];
        for (int j = 0; j < simple.count && coarse.bound; j++) {
            struct term *fine = &simple.terms[j];
            int64_t ratio = coarse.stride / fine->stride;
            if (coarse.stride % fine->stride == 0 && fine->bound >= ratio - 1) {
                fine->bound += ratio * coarse.bound;
                coarse.bound = 0;
            }
        }
        sum_add(&simple, coarse.stride, coarse.bound);
    }
    *sum = simple;
}

static int64_t common_divisor(int64_t a, int64_t b)
{
    while (a) {
        int64_t remainder = b % a;
        b = a;
        a = remainder;
    }
    return b;
}

/* Coarse terms yield only multiples of their common divisor; the rest must make up the remainder.
 */
static bool remainders_fit(const struct sum *sum, int first, int64_t target)
{
    int64_t divisor = 0, rest = sum_reach(sum, first);
    for (int i = first; i < sum->count; i++) {
        divisor = common_divisor(divisor, sum->terms[i].stride);
        rest -= sum->terms[i].stride * sum->terms[i].bound;
        if (target % divisor > rest)
            return false;
    }
    return true;
}

static bool search(const struct sum *sum, int first, int64_t target, int *steps)
{
    if (first == sum->count)
        return target == 0;
    if (!remainders_fit(sum, first, target))
        return false;
    struct term term = sum->terms[first];
    int64_t rest = sum_reach(sum, first + 1);
    int64_t x = MIN(target / term.stride, term.bound);
    for (; x >= 0 && target - x * term.stride <= rest && ++*steps < MAX_STEPS; x--)
        if (search(sum, first + 1, target - x * term.stride, steps))
            return true;
    return false;
}

static enum overlap sum_can_equal(struct sum *sum, int64_t target)
{
    int steps = 0;
    sum_simplify(sum);
    return search(sum, 0, target, &steps) ? OVERLAP_FOUND
           : steps >= MAX_STEPS           ? OVERLAP_UNDECIDED
                                          : OVERLAP_NONE;
}

/* Two indices meet if they differ first in some dimension, by 1 or more, and the finer dimensions
 * undo that with differences from -bound to bound. Both ranges are shifted to start at 0. */
enum overlap layout_overlaps_itself(const struct layout *layout)
{
    if (layout->contiguous)
        return OVERLAP_NONE;
    struct sum all;
    all.count = 0;
    sum_add_dimensions(&all, layout);
    if (all.count < layout->ndim)
        return OVERLAP_FOUND; /* a stride of zero */
    if (sum_reach(&all, 0) + dtype_size(layout->dtype) < layout->size)
        return OVERLAP_FOUND; /* more elements than places */
    for (int i = 0; i < all.count; i++) {
        int64_t target = sum_reach(&all, i + 1) - all.terms[i].stride;
        if (target < 0)
            continue;
        struct sum differences = {0};
        sum_add(&differences, all.terms[i].stride, all.terms[i].bound - 1);
        for (int j = i + 1; j < all.count; j++)
            sum_add(&differences, all.terms[j].stride, 2 * all.terms[j].bound);
        enum overlap overlap = sum_can_equal(&differences, target);
        if (overlap != OVERLAP_NONE)
            return overlap;
    }
    return OVERLAP_NONE;
}

/* The bytes that follow one another at each index of the dimensions. */
static size_t run_size(const struct layout *layout)
{
    return layout->contiguous ? layout->size : dtype_size(layout->dtype);
}

struct span {
    uintptr_t first, last;
};

static inline struct span span_of(const struct layout *layout)
{
    struct span span = {(uintptr_t)layout->data, (uintptr_t)layout->data + run_size(layout) - 1};
    for (int i = 0; !layout->contiguous && i < layout->ndim; i++) {
        uintptr_t reach = (uintptr_t)((layout->shape[i] - 1) * layout->strides[i]);
        span.first += layout->strides[i] < 0 ? reach : 0;
        span.last += layout->strides[i] > 0 ? reach : 0;
    }
    return span;
}

/* Counting up from a's first byte and down from b's last, a shared byte is where the two meet. */
__attribute__((noinline)) static enum overlap meet(const struct layout *a, const struct layout *b,
                                                   int64_t distance)
{
    struct sum sum = {0};
    sum_add(&sum, 1, (int64_t)(run_size(a) - 1 + run_size(b) - 1));
    sum_add_dimensions(&sum, a);
    sum_add_dimensions(&sum, b);
    return sum_can_equal(&sum, distance);
}

static inline enum overlap judge(const struct layout *a, const struct layout *b)
{
    if (a->size == 0 || b->size == 0)
        return OVERLAP_NONE;
    struct span of_a = span_of(a), of_b = span_of(b);
    if (of_a.last < of_b.first || of_b.last < of_a.first)
        return OVERLAP_NONE;
    return a->data == b->data ? OVERLAP_FOUND : meet(a, b, (int64_t)(of_b.last - of_a.first));
}

bool layout_search_overlap(const struct layout *a, const struct layout *b)
{
    return judge(a, b) != OVERLAP_NONE;
}

const char *layout_overlap_verb(const struct layout *a, const struct layout *b)
{
    return judge(a, b) == OVERLAP_UNDECIDED ? OVERLAP_UNDECIDED_TEXT : "overlaps";
}

struct extent {
    struct span span;
    size_t index;
    size_t next_written; /* the place of the first such after this one */
};

static int compare_extents(const void *left, const void *right)
{
    const struct extent *a = left, *b = right;
    return (a->span.first > b->span.first) - (a->span.first < b->span.first);
}

static bool clash(const struct layout *layouts, size_t in_place, size_t later, size_t earlier)
{
    return !(later == earlier + in_place && layout_same(&layouts[later], &layouts[earlier])) &&
           layout_overlap(&layouts[later], &layouts[earlier]);
}

/* In the order of their addresses, a layout can only meet those that begin before it ends. */
bool layout_find_overlap(const struct layout *layouts, size_t count, size_t first_written,
                         size_t in_place, size_t found[2])
{
    struct extent *extents = reallocarray(NULL, count + 1, sizeof *extents);
    if (!extents)
        return false;
    size_t used = 0;
    for (size_t i = 0; i < count; i++)
        if (layouts[i].size > 0)
            extents[used++] = (struct extent){.span = span_of(&layouts[i]), .index = i};
    qsort(extents, used, sizeof *extents, compare_extents);
    for (size_t i = used, next = used; i-- > 0;) {
        extents[i].next_written = next;
        next = extents[i].index >= first_written ? i : next;
    }
    found[0] = found[1] = count;
    for (size_t i = 0; i < used && found[0] == count; i++) {
        bool is_written = extents[i].index >= first_written;
        for (size_t j = i; (j = is_written ? j + 1 : extents[j].next_written) < used &&
                           extents[j].span.first <= extents[i].span.last;) {
            size_t later = MAX(extents[i].index, extents[j].index);
            size_t earlier = MIN(extents[i].index, extents[j].index);
            if (clash(layouts, in_place, later, earlier)) {
                found[0] = later;
                found[1] = earlier;
            }
        }
    }
    free(extents);
    return true;
}
