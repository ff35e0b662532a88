/* Reads and writes the address file. */
#include "control/address_file.h"

#include "base/macros.h"
#include "base/settings.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TITLE "convoy-address-file"
#define BLANKS " \t"
#define MAX_FILE_SIZE (64 * KIB)

static bool write_lines(int fd, const struct address_file *file)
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

convoy_status address_file_write(const char *path, const struct address_file *file)
{
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return fail(CONVOY_ERR_ARGUMENT, "setting `address_file`: %s is not a regular file",
                    text_quote(path).text);
    char temporary[PATH_MAX + 8];
    text_format(temporary, sizeof temporary, "%s.XXXXXX", path);
    int fd = mkostemp(temporary, O_CLOEXEC);
    bool written = fd >= 0 && write_lines(fd, file);
    if (fd >= 0 && close(fd) == 0 && written && rename(temporary, path) == 0)
        return CONVOY_OK;
    int error = errno;
    if (fd >= 0)
        unlink(temporary);
    return fail(error == ENOENT || error == ENOTDIR ? CONVOY_ERR_ARGUMENT : CONVOY_ERR_RESOURCE,
                "setting `address_file`: cannot write %s: %s", text_quote(path).text,
                text_errno(error));
}

static bool parse_hex(uint8_t *bytes, size_t size, const char *text)
{
    size_t parsed;
    return sodium_hex2bin(bytes, size, text, strlen(text), NULL, &parsed, NULL) == 0 &&
           parsed == size;
}

static bool parse_member(struct address_file *file, const char *value)
{
    char host[HOST_SIZE];
    int port;
    const char *entry = value;
    do {
        size_t length = strcspn(entry, ",");
        if (!settings_split_address(entry, length, host, &port) || port == 0)
            return false;
        entry += length;
    } while (*entry++);
    if (file->count < ADDRESS_FILE_MEMBERS)
        text_copy(file->members[file->count++], ADDRESS_SIZE, value);
    return strlen(value) < ADDRESS_SIZE;
}

static convoy_status fail_malformed(const char *path, const char *problem)
{
    return fail(CONVOY_ERR_ARGUMENT, "%s is not a Convoy address file: %s", text_quote(path).text,
                problem);
}

convoy_status address_file_parse(const char *path, char *text, size_t size,
                                 struct address_file *file)
{
    bool titled = false, has_job = false, has_secret = false;
    file->count = 0;
    if (memchr(text, '\0', size))
        return fail_malformed(path, "it is not ASCII or UTF-8 text");
    if (strncmp(text, "\xef\xbb\xbf", 3) == 0)
        text += 3;
    char *lines, *words;
    for (char *line = strtok_r(text, "\r\n", &lines); line; line = strtok_r(NULL, "\r\n", &lines)) {
        const char *key = strtok_r(line, BLANKS, &words);
        if (!key || key[0] == '#')
            continue;
        const char *value = strtok_r(NULL, BLANKS, &words);
        value = value ? value : "";
        if (!titled && strcmp(key, TITLE) != 0)
            return fail_malformed(path, "it does not begin with \"" TITLE "\"");
        if (!titled && strcmp(value, "1") != 0)
            return fail(CONVOY_ERR_UNSUPPORTED,
                        "address file %s has version %s; this Convoy reads 1",
                        text_quote(path).text, text_quote(value).text);
        titled = true;
        if (strcmp(key, "job") == 0)
            has_job = parse_hex(file->job.id, JOB_ID_SIZE, value);
        else if (strcmp(key, "secret") == 0)
            has_secret = parse_hex(file->job.key, JOB_KEY_SIZE, value);
        else if (strcmp(key, "member") == 0 && !parse_member(file, value))
            return fail_malformed(path, "a `member` line is not HOST:PORT");
    }
    if (!titled)
        return fail(CONVOY_ERR_TIMEOUT, "address file %s is empty", text_quote(path).text);
    if (!has_job || !has_secret)
        return fail_malformed(path, has_job ? "its `secret` line is missing or damaged"
                                            : "its `job` line is missing or damaged");
    return file->count ? CONVOY_OK : fail_malformed(path, "it lists no member");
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
        status = fail(errno == ENOENT || errno == ESTALE ? CONVOY_ERR_TIMEOUT
                      : errno == EACCES                  ? CONVOY_ERR_DENIED
                                                         : CONVOY_ERR_ARGUMENT,
                      "cannot read address file %s: %s", text_quote(path).text, text_errno(errno));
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
