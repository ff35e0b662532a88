/* Writes one JSON document to stdout. */
#include "json.h"

#include "cli.h"

#include <inttypes.h>
#include <stdio.h>

static char closers[8];
static size_t depth;
static bool needs_comma;

static void put_string(const char *text)
{
    putchar('"');
    for (; *text; text++)
        fputs(text_json_byte(*text).text, stdout);
    putchar('"');
}

static void begin_value(const char *key)
{
    if (needs_comma)
        putchar(',');
    needs_comma = true;
    if (key)
        printf("\"%s\":", key);
}

static void open_with(const char *key, char opener, char closer)
{
    begin_value(key);
    putchar(opener);
    closers[depth++] = closer;
    needs_comma = false;
}

void json_open_object(const char *key)
{
    open_with(key, '{', '}');
}

void json_open_array(const char *key)
{
    open_with(key, '[', ']');
}

void json_close(void)
{
    putchar(closers[--depth]);
    needs_comma = true;
}

void json_begin(const char *command)
{
    json_open_object(NULL);
    json_count("format", FORMAT_VERSION);
    json_text("version", CONVOY_VERSION);
    json_text("command", command);
}

void json_end(void)
{
    json_close();
    putchar('\n');
}

void json_text(const char *key, const char *text)
{
    begin_value(key);
    if (text && text[0])
        put_string(text);
    else
        fputs("null", stdout);
}

void json_count(const char *key, uint64_t count)
{
    begin_value(key);
    printf("%" PRIu64, count);
}

void json_number(const char *key, double number)
{
    begin_value(key);
    if (number > 0)
        printf("%.6g", number);
    else
        fputs("null", stdout);
}

void json_bool(const char *key, bool value)
{
    begin_value(key);
    fputs(value ? "true" : "false", stdout);
}

void json_id(const char *key, convoy_id id)
{
    begin_value(key);
    printf("\"%" PRIu64 "\"", id);
}
