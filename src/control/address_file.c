/* The text of the address file. */
#include "control/address_file.h"

#include "base/macros.h"
#include "base/process.h"
#include "base/settings.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TITLE "convoy-address-file"
#define BLANKS " \t"
#define MAX_FILE_SIZE (64 * KIB)

bool address_file_print(int fd, const struct address_file *file)
{
    char text[ADDRESS_LIST_SIZE + 1024], id[2 * JOB_ID_SIZE + 1], key[2 * JOB_KEY_SIZE + 1];
    text_format(text, sizeof text, TITLE " 1\njob %s\nsecret %s\n",
                sodium_bin2hex(id, sizeof id, file->job.id, JOB_ID_SIZE),
                sodium_bin2hex(key, sizeof key, file->job.key, JOB_KEY_SIZE));
    for (int i = 0; i < file->count; i++)
        text_append(text, sizeof text, "member %s\n", file->members[i]);
    errno = ENOSPC; /* the reason for a short write */
    return write(fd, text, strlen(text)) == (ssize_t)strlen(text);
}

struct parser {
    const char *path;
    struct address_file *file;
    int line;
    bool titled, has_job, has_secret;
};

static convoy_status fail_malformed(const char *path, const char *problem)
{
    return fail(CONVOY_ERR_ARGUMENT, "%s is not a Convoy address file: %s", text_quote(path).text,
                problem);
}

/* The line is never shown, since it may hold the secret. */
static convoy_status fail_line(const struct parser *parser, const char *key, const char *problem)
{
    return fail(CONVOY_ERR_ARGUMENT, "address file %s, line %d: `%s` %s",
                text_quote(parser->path).text, parser->line, key, problem);
}

static convoy_status take_title(struct parser *parser, const char *key, const char *value)
{
    if (!text_is_word(key, strlen(key), TITLE))
        return fail_malformed(parser->path, "it does not begin with \"" TITLE "\"");
    if (strcmp(value, "1") != 0)
        return fail(CONVOY_ERR_UNSUPPORTED, "address file %s has version %s; this Convoy reads 1",
                    text_quote(parser->path).text, text_quote(value).text);
    parser->titled = true;
    return CONVOY_OK;
}

static convoy_status take_hex(struct parser *parser, const char *key, const char *value,
                              uint8_t *bytes, size_t size, bool *taken)
{
    char problem[64];
    size_t parsed;
    if (*taken)
        return fail_line(parser, key, "comes twice; have two files been joined?");
    *taken = sodium_hex2bin(bytes, size, value, strlen(value), NULL, &parsed, NULL) == 0 &&
             parsed == size;
    text_format(problem, sizeof problem, "must have %zu hexadecimal digits", 2 * size);
    return *taken ? CONVOY_OK : fail_line(parser, key, problem);
}

static convoy_status take_member(struct parser *parser, const char *value)
{
    struct address_file *file = parser->file;
    char host[HOST_SIZE];
    int port;
    const char *entry = value;
    do {
        size_t length = strcspn(entry, ",");
        if (!settings_split_address(entry, length, host, &port) || port == 0)
            return fail_line(parser, "member", "must be HOST:PORT[,HOST:PORT...]");
        entry += length;
    } while (*entry++);
    if (strlen(value) >= ADDRESS_SIZE)
        return fail_line(parser, "member", "is too long");
    if (file->count < ADDRESS_FILE_MEMBERS)
        text_copy(file->members[file->count++], ADDRESS_SIZE, value);
    return CONVOY_OK;
}

static char *trim(char *text)
{
    const char *start = text;
    size_t length = text_trim(&start, strlen(text));
    text += start - text;
    text[length] = '\0';
    return text;
}

static convoy_status take_line(struct parser *parser, char *line)
{
    struct job *job = &parser->file->job;
    char *rest = trim(strsep(&line, "#"));
    const char *key = strsep(&rest, BLANKS), *value = rest ? trim(rest) : "";
    size_t length = strlen(key);
    if (length == 0)
        return CONVOY_OK;
    if (!parser->titled)
        return take_title(parser, key, value);
    if (text_is_word(key, length, "job"))
        return take_hex(parser, "job", value, job->id, JOB_ID_SIZE, &parser->has_job);
    if (text_is_word(key, length, "secret"))
        return take_hex(parser, "secret", value, job->key, JOB_KEY_SIZE, &parser->has_secret);
    return text_is_word(key, length, "member") ? take_member(parser, value) : CONVOY_OK;
}

/* Takes the first line off *text, which becomes NULL after the last. */
static char *next_line(char **text)
{
    bool is_crlf = strncmp(*text + strcspn(*text, "\r\n"), "\r\n", 2) == 0;
    char *line = strsep(text, "\r\n");
    if (is_crlf)
        ++*text;
    return line;
}

convoy_status address_file_parse(const char *path, char *text, size_t size,
                                 struct address_file *file)
{
    struct parser parser = {.path = path, .file = file};
    file->count = 0;
    if (memchr(text, '\0', size))
        return fail_malformed(path, "it is not ASCII or UTF-8 text");
    if (strncmp(text, "\xef\xbb\xbf", 3) == 0)
        text += 3;
    for (parser.line = 1; text; parser.line++) {
        convoy_status status = take_line(&parser, next_line(&text));
        if (status != CONVOY_OK)
            return status;
    }
    if (!parser.titled)
        return fail(CONVOY_ERR_TIMEOUT, "address file %s is empty", text_quote(path).text);
    if (!parser.has_job || !parser.has_secret)
        return fail_malformed(path,
                              parser.has_job ? "it has no `secret` line" : "it has no `job` line");
    return file->count ? CONVOY_OK : fail_malformed(path, "it lists no member");
}

static convoy_status status_of_reading(int error)
{
    if (error == ENOENT || error == ESTALE)
        return CONVOY_ERR_TIMEOUT;
    if (process_is_shortage(error) || error == EIO)
        return CONVOY_ERR_RESOURCE;
    return error == EACCES ? CONVOY_ERR_DENIED : CONVOY_ERR_ARGUMENT;
}

convoy_status address_file_read(const char *path, struct address_file *file)
{
    char *text = malloc(MAX_FILE_SIZE + 1);
    if (!text)
        return fail_memory();
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t size = fd < 0 ? -1 : read(fd, text, MAX_FILE_SIZE);
    convoy_status status;
    if (size < 0) {
        int error = errno;
        status = fail(status_of_reading(error), "cannot read address file %s: %s",
                      text_quote(path).text, text_errno(error));
    } else if ((size_t)size == MAX_FILE_SIZE) {
        status = fail_malformed(path, "it is too large");
    } else {
        text[size] = '\0';
        status = address_file_parse(path, text, (size_t)size, file);
    }
    if (fd >= 0)
        close(fd);
    free(text);
    return status;
}
