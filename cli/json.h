/* Writes one JSON document, on one line, to stdout. `key` is NULL within an array. */
#ifndef CONVOY_CLI_JSON_H
#define CONVOY_CLI_JSON_H

#include <convoy.h>

/* The document is an object that begins with the versions and the command. */
void json_begin(const char *command);
void json_end(void);

void json_open_object(const char *key);
void json_open_array(const char *key);
void json_close(void);

void json_text(const char *key, const char *text); /* null if it is NULL or empty */
void json_count(const char *key, uint64_t count);
void json_number(const char *key, double number); /* null unless it is above 0 */
void json_bool(const char *key, bool value);

/* As a string, because ids outgrow the integers that most readers hold exactly. */
void json_id(const char *key, convoy_id id);

#endif
