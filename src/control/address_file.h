/* The file through which a joiner finds a job. Version 1 is these lines:
 *
 *   convoy-address-file 1
 *   job HEX
 *   secret HEX
 *   member HOST:PORT[,HOST:PORT...]     one or more
 *
 * Readers skip blank lines, comments (#) and keys that they do not know, and ignore case. */
#ifndef CONVOY_CONTROL_ADDRESS_FILE_H
#define CONVOY_CONTROL_ADDRESS_FILE_H

#include "control/card.h"

enum { ADDRESS_FILE_MEMBERS = 32, ADDRESS_LIST_SIZE = ADDRESS_FILE_MEMBERS * ADDRESS_SIZE };

struct address_file {
    struct job job;
    int count;
    char members[ADDRESS_FILE_MEMBERS][ADDRESS_SIZE];
};

/* Puts the file in place atomically, with mode 0600. It replaces only an empty file, one of its own
 * job, or one of a dead job, and may block for seconds to find that out. *lock is -1 on failure;
 * otherwise a guarded descriptor, to be kept open while this member lives. */
convoy_status address_file_write(const char *path, const struct address_file *file, int *lock);

/* For an anchor with this role. If the file is a dead predecessor's, sets the job's key from it,
 * and *claim to a guarded descriptor that keeps other successors off. Otherwise *claim is -1. With
 * `has_key`, a predecessor is only one that had the job's present key. */
convoy_status address_file_inherit(const char *path, const char *role, bool has_key,
                                   struct job *job, int *claim);

/* Sets errno on failure. */
bool address_file_print(int fd, const struct address_file *file);

/* CONVOY_ERR_TIMEOUT if the file is missing or empty, and so may yet come. */
convoy_status address_file_read(const char *path, struct address_file *file);

/* Changes `text`. `path` is for errors. */
convoy_status address_file_parse(const char *path, char *text, size_t size,
                                 struct address_file *file);

#endif
