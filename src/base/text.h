/* Bounded strings, and text from elsewhere made safe to print. */
#ifndef CONVOY_BASE_TEXT_H
#define CONVOY_BASE_TEXT_H

#include "base/error.h"

/* These cut their result to fit `size`, which is not 0, and always terminate it. */
void text_format(char *to, size_t size, const char *format, ...) PRINTF_LIKE(3);
void text_append(char *to, size_t size, const char *format, ...) PRINTF_LIKE(3);
void text_copy(char *to, size_t size, const char *from);

/* Copies `length` bytes, writing each that is not printable ASCII as \xNN. Text that is already
 * escaped passes unchanged, so it may be relayed. */
void text_escape(char *to, size_t size, const char *from, size_t length);

/* For one use within an expression, as in printf("%s", text_quote(value).text). */
struct quoted {
    char text[160];
};
struct quoted text_quote(const char *text);

/* One byte as it stands within a JSON string. */
struct json_byte {
    char text[8];
};
struct json_byte text_json_byte(char byte);

/* These are for what people type, and ignore the application's locale. */

/* Takes blanks and line ends off both ends of `length` bytes, and returns the new length. */
size_t text_trim(const char **text, size_t length);

/* Whether `length` bytes are the lower-case `word`, in any case and with any blanks around. */
bool text_is_word(const char *text, size_t length, const char *word);

/* Whether `text` is 1 to CONVOY_MAX_NAME - 1 bytes of printable ASCII. */
bool text_is_name(const char *text);

/* The same for an argument, with an error that names it. */
convoy_status check_name(const char *text, const char *argument);

/* Lists the chosen numbers below `limit`, as in "2, 5-7", ending with "and 12 more" where they do
 * not fit. Returns how many are chosen. `size` is at least 64. */
int text_ranges(char *to, size_t size, int limit, bool (*chosen)(const void *context, int number),
                const void *context);

/* The description of an errno value. Safe on any thread. */
const char *text_errno(int error);

#endif
