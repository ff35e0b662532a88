/* Bounded strings, and text from elsewhere made safe to print. */
#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void text_format(char *to, size_t size, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(to, size, format, arguments);
    va_end(arguments);
}

void text_append(char *to, size_t size, const char *format, ...)
{
    size_t used = strlen(to);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(to + used, size - used, format, arguments);
    va_end(arguments);
}

void text_copy(char *to, size_t size, const char *from)
{
    size_t length = strnlen(from, size - 1);
    memmove(to, from, length);
    to[length] = '\0';
}

static bool printable(char character)
{
    return character >= ' ' && character <= '~';
}

void text_escape(char *to, size_t size, const char *from, size_t length)
{
    size_t used = 0;
    for (size_t i = 0; i < length; i++) {
        size_t width = printable(from[i]) ? 1 : 4;
        if (used + width >= size)
            break;
        if (width == 1)
            to[used] = from[i];
        else
            text_format(to + used, size - used, "\\x%02x", (unsigned char)from[i]);
        used += width;
    }
    to[used] = '\0';
}

struct quoted text_quote(const char *text)
{
    struct quoted quoted = {"\""};
    text_escape(quoted.text + 1, sizeof quoted.text - 2, text, strnlen(text, sizeof quoted.text));
    text_append(quoted.text, sizeof quoted.text, "\"");
    return quoted;
}

static bool is_blank(char character)
{
    return character == ' ' || (character >= '\t' && character <= '\r');
}

size_t text_trim(const char **text, size_t length)
{
    for (; length > 0 && is_blank(**text); length--)
        ++*text;
    while (length > 0 && is_blank((*text)[length - 1]))
        length--;
    return length;
}

bool text_is_word(const char *text, size_t length, const char *word)
{
    if (text_trim(&text, length) != strlen(word))
        return false;
    for (; *word; text++, word++)
        if (*word != (*text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text))
            return false;
    return true;
}

bool text_is_name(const char *text)
{
    size_t length = 0;
    while (length < CONVOY_MAX_NAME && printable(text[length]))
        length++;
    return length > 0 && length < CONVOY_MAX_NAME && text[length] == '\0';
}

int text_ranges(char *to, size_t size, int limit, bool (*chosen)(const void *context, int number),
                const void *context)
{
    int count = 0, listed = 0;
    to[0] = '\0';
    for (int first = 0; first < limit; first++) {
        if (!chosen(context, first))
            continue;
        int last = first;
        while (last + 1 < limit && chosen(context, last + 1))
            last++;
        count += last - first + 1;
        if (strlen(to) + sizeof ", 16777214-16777215 and 16777216 more" <= size) {
            text_append(to, size, first == last ? "%s%d" : "%s%d-%d", listed ? ", " : "", first,
                        last);
            listed = count;
        }
        first = last;
    }
    if (listed < count)
        text_append(to, size, " and %d more", count - listed);
    return count;
}

const char *text_errno(int error)
{
    static _Thread_local char buffer[128];
    return strerror_r(error, buffer, sizeof buffer);
}

convoy_status check_name(const char *text, const char *argument)
{
    if (!text)
        return fail_null(argument);
    if (text_is_name(text))
        return CONVOY_OK;
    return fail(CONVOY_ERR_ARGUMENT,
                "argument `%s` is %s, but must be 1 to %d printable ASCII characters", argument,
                text_quote(text).text, CONVOY_MAX_NAME - 1);
}

struct json_byte text_json_byte(char byte)
{
    struct json_byte written = {{byte}};
    if (byte < ' ' || byte > '~')
        text_format(written.text, sizeof written.text, "\\u%04x", (unsigned char)byte);
    else if (byte == '"' || byte == '\\')
        written = (struct json_byte){{'\\', byte}};
    return written;
}
