/* What a process of the rig logs. */
#ifndef TESTS_LOG_H
#define TESTS_LOG_H

/* Fails unless `text` has each of the phrases. */
#define EXPECT_PHRASES(text, ...) expect_phrases(text, (const char *[]){__VA_ARGS__, NULL})
void expect_phrases(const char *text, const char *const *phrases);

/* Keeps what this process logs from now on. */
void keep_log(void);

/* In what has been kept so far. */
int count_warnings(void);

/* Stops keeping the log, which must have this many warnings, and returns it. */
const char *expect_warnings(int count);

#endif
