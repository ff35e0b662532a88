/* What the fuzz targets share. Each is a program of libFuzzer's, which tests/fuzz/run builds. */
#ifndef CONVOY_TESTS_FUZZ_H
#define CONVOY_TESTS_FUZZ_H

#include "base/text.h"
#include "wire/codec.h"

#include "support/stand_in.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

_Noreturn static inline void fail_requirement(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: %s is false (last error: %s)\n", file, line, condition,
            convoy_last_error());
    abort();
}

#define REQUIRE(condition) \
    ((condition) ? (void)0 : fail_requirement(__FILE__, __LINE__, #condition))

static inline bool is_printable(const char *text)
{
    while (*text >= ' ' && *text <= '~')
        text++;
    return !*text;
}

/* Of exactly this size, so that AddressSanitizer sees a read past the end. */
static inline void *copy_of(const void *bytes, size_t size)
{
    void *copy = malloc(size ? size : 1);
    REQUIRE(copy);
    return size ? memcpy(copy, bytes, size) : copy;
}

static inline char *text_of(const uint8_t *data, size_t size)
{
    char *text = calloc(size + 1, 1);
    REQUIRE(text);
    return size ? memcpy(text, data, size) : text;
}

/* The input's next piece, which has its length in front. The last one may come short. */
static inline struct reader next_piece(struct reader *input)
{
    size_t size = get_u8(input);
    if (size >= 128)
        size = (size - 128) << 8 | get_u8(input);
    size = size < input->left ? size : input->left;
    const void *bytes = get_span(input, size);
    return bytes ? reader_of(bytes, size) : reader_of("", 0);
}

#endif
