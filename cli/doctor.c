/* `convoy doctor`: chooses what to examine, and prints the report. */
#include "doctor.h"

#include "json.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { SILENT_MEMBERS_NAMED = 8 };

convoy_status prepare_own_job(char secret[SECRET_TEXT_SIZE])
{
    uint8_t key[JOB_KEY_SIZE];
    secret[0] = '\0';
    unsetenv("CONVOY_ADDRESS_FILE");
    unsetenv("CONVOY_NAME");
    setenv("CONVOY_LOG", "error", false);
    convoy_status status = handshake_prepare();
    if (status != CONVOY_OK)
        return status;
    handshake_random(key, sizeof key);
    for (size_t i = 0; i < sizeof key; i++)
        text_append(secret, SECRET_TEXT_SIZE, "%02x", key[i]);
    return CONVOY_OK;
}

static void note_silent_members(struct report *report)
{
    static const char remedy[] = "See whether it is stopped or its host is down, and whether a "
                                 "firewall keeps this host from its port.";
    size_t count = 0;
    for (size_t i = 0; i < report->survey.count; i++) {
        const struct subject *subject = &report->survey.subjects[i];
        if (subject->standing == STANDING_LIVE && subject->silence &&
            ++count <= SILENT_MEMBERS_NAMED)
            findings_add(&report->findings, LEVEL_ERROR, "member", remedy,
                         "member %" PRIu64 " (%s) does not answer the doctor at %s: %s",
                         subject->card.id, subject->card.name, subject->card.address,
                         subject->silence);
    }
    if (count > SILENT_MEMBERS_NAMED)
        findings_add(&report->findings, LEVEL_ERROR, "member", remedy,
                     "%zu more members do not answer", count - SILENT_MEMBERS_NAMED);
}

static bool is_crowded(const void *pairs, int host)
{
    return ((const struct pairs *)pairs)->hosts[host].first->crowded;
}

static void note_crowded_hosts(struct report *report)
{
    char hosts[256];
    int count =
        text_ranges(hosts, sizeof hosts, report->pairs.host_count, is_crowded, &report->pairs);
    if (count > 0)
        findings_add(
            &report->findings, LEVEL_NOTE, "placement",
            "Start fewer ranks there, bind them to separate cores, or raise the CPU quota.",
            "members outnumber their processors on host%s %s, which costs speed",
            count == 1 ? "" : "s", hosts);
}

convoy_status report_add_job(struct report *report, const char *address, const char *secret,
                             int64_t timeout)
{
    convoy_status status = survey_take(&report->survey, address, secret, timeout);
    if (status != CONVOY_OK)
        return status;
    report->has_job = true;
    pairs_measure(&report->pairs, &report->survey, timeout);
    note_silent_members(report);
    pairs_explain(&report->pairs, &report->findings);
    note_crowded_hosts(report);
    return CONVOY_OK;
}

enum exit_code report_print(const struct report *report, const struct options *options)
{
    size_t errors = findings_count(&report->findings, LEVEL_ERROR);
    size_t warnings = findings_count(&report->findings, LEVEL_WARNING);
    bool healthy = errors == 0 && (warnings == 0 || !options->strict);
    if (options->json) {
        json_begin("doctor");
        json_bool("healthy", healthy);
        findings_print_json(&report->findings);
        if (report->has_job)
            pairs_print_json(&report->pairs);
        json_end();
    } else {
        if (report->has_job) {
            printf("%s on %s\n", format_count(report->survey.live_count, "member").text,
                   format_count((size_t)report->pairs.host_count, "host").text);
            pairs_print(&report->pairs);
            putchar('\n');
        }
        findings_print(&report->findings, !is_launched());
        printf("%s, %s\n", format_count(errors, "error").text,
               format_count(warnings, "warning").text);
    }
    return healthy ? EXIT_HEALTHY : EXIT_PROBLEM;
}

void report_free(struct report *report)
{
    free(report->findings.items);
    if (report->has_job) {
        pairs_free(&report->pairs);
        survey_free(&report->survey);
    }
}

enum exit_code doctor_run(const struct options *options)
{
    if (!options->address && is_launched())
        return doctor_run_launched(options);
    struct report report = {0};
    convoy_status status = CONVOY_OK;
    if (options->address)
        status = report_add_job(&report, options->address, NULL, options->timeout);
    else
        check_host(&report.findings, true, options->timeout);
    enum exit_code code =
        status == CONVOY_OK ? report_print(&report, options) : report_failure(options, status);
    report_free(&report);
    return code;
}
