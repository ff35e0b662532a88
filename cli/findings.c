/* Collects and prints findings. */
#include "findings.h"

#include "json.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { WIDTH = 100, INDENT = 21, HOSTS_NAMED = 4 };

static const char *const level_names[LEVELS] = {"ok", "note", "warning", "error"};

#define ESCAPE(to, from) text_escape(to, sizeof(to), from, strnlen(from, sizeof(from)))

void findings_adopt(struct findings *findings, const struct finding *foreign)
{
    findings->items = grow(findings->items, findings->count, sizeof *findings->items);
    struct finding *finding = &findings->items[findings->count++];
    finding->level = (unsigned)foreign->level < LEVELS ? foreign->level : LEVEL_ERROR;
    ESCAPE(finding->host, foreign->host);
    ESCAPE(finding->topic, foreign->topic);
    ESCAPE(finding->text, foreign->text);
    ESCAPE(finding->remedy, foreign->remedy);
}

void findings_add(struct findings *findings, enum level level, const char *topic,
                  const char *remedy, const char *format, ...)
{
    struct finding finding = {.level = level};
    text_copy(finding.topic, sizeof finding.topic, topic);
    text_copy(finding.remedy, sizeof finding.remedy, remedy ? remedy : "");
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(finding.text, sizeof finding.text, format, arguments);
    va_end(arguments);
    findings_adopt(findings, &finding);
}

size_t findings_count(const struct findings *findings, enum level level)
{
    size_t count = 0;
    for (size_t i = 0; i < findings->count; i++)
        count += findings->items[i].level == level;
    return count;
}

/* The cursor is at INDENT. */
static void print_wrapped(const char *text)
{
    while (strlen(text) > WIDTH - INDENT) {
        const char *space = memrchr(text, ' ', WIDTH - INDENT + 1);
        if (!space && !(space = strchr(text, ' ')))
            break;
        printf("%.*s\n%*s", (int)(space - text), text, INDENT, "");
        text = space + 1;
    }
    puts(text);
}

static bool are_alike(const struct finding *a, const struct finding *b)
{
    return a->level == b->level && strcmp(a->topic, b->topic) == 0 && strcmp(a->text, b->text) == 0;
}

/* Does nothing if an earlier finding is alike. */
static void print_finding(const struct findings *findings, size_t index)
{
    const struct finding *finding = &findings->items[index];
    char text[sizeof finding->text + 512] = "";
    size_t hosts = 0;
    for (size_t i = 0; i < findings->count; i++) {
        const struct finding *other = &findings->items[i];
        if (!are_alike(finding, other))
            continue;
        if (i < index)
            return;
        if (other->host[0] && ++hosts <= HOSTS_NAMED)
            text_append(text, sizeof text, "%s%s", hosts == 1 ? "on " : ", ", other->host);
    }
    if (hosts > HOSTS_NAMED)
        text_append(text, sizeof text, " and %zu more", hosts - HOSTS_NAMED);
    text_append(text, sizeof text, "%s%s", hosts ? ": " : "", finding->text);
    printf("%-8s %-*s", level_names[finding->level], INDENT - 9, finding->topic);
    print_wrapped(text);
    if (finding->remedy[0]) {
        printf("%*s", INDENT, "-> ");
        print_wrapped(finding->remedy);
    }
}

void findings_print(const struct findings *findings, bool all)
{
    for (size_t i = 0; i < findings->count; i++)
        if (all || findings->items[i].level != LEVEL_OK)
            print_finding(findings, i);
}

void findings_print_json(const struct findings *findings)
{
    json_open_array("findings");
    for (size_t i = 0; i < findings->count; i++) {
        const struct finding *finding = &findings->items[i];
        json_open_object(NULL);
        json_text("level", level_names[finding->level]);
        json_text("topic", finding->topic);
        json_text("host", finding->host);
        json_text("text", finding->text);
        json_text("remedy", finding->remedy);
        json_close();
    }
    json_close();
}
