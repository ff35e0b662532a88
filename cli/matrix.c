/* Draws the pairs. A few hosts get tables of figures. Many get one character a pair, in which a bad
 * host is a cross and a bad switch a block, beside each host's median figures. */
#include "pairs.h"

#include "json.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_TABLE_HOSTS = 8, CELL_WIDTH = 10, GRID_COLUMNS = 64, NAME_WIDTH = 16 };

static const struct {
    char sign;
    const char *name, *meaning;
} marks[MARKS] = {
    [MARK_SLOW_START] = {'L', "latency", "high latency"},
    [MARK_NARROW] = {'B', "bandwidth", "low bandwidth"},
    [MARK_DETOUR] = {'F', "fallback", "fell back to a slower path"},
    [MARK_STALLED] = {'S', "stalled", "stopped carrying data"},
    [MARK_NO_PATH] = {'X', "no-path", "no data path"},
    [MARK_NO_CONTROL] = {'#', "no-control", "no connection at all"},
    [MARK_GONE] = {'G', "gone", "a member went away"},
};

static bool is_void(const struct pairs *pairs, int a, int b)
{
    return a == b && pairs->hosts[a].member_count == 1;
}

/* The table for MARK_DETOUR is that of paths, and so on. */
static struct words cell_text(const struct pair *pair, enum mark table, bool is_back)
{
    uint64_t bandwidth = pair_bandwidth(pair, is_back);
    const struct path_record *record = &pair->record;
    struct words cell = {"?"};
    if (pair->tested && !pair_works(pair))
        text_copy(cell.text, sizeof cell.text, table == MARK_DETOUR ? "none" : "-");
    else if (pair->tested && table == MARK_DETOUR)
        text_copy(cell.text, sizeof cell.text, record->path);
    else if (record->latency > 0 && table == MARK_SLOW_START)
        text_format(cell.text, sizeof cell.text, "%.*f", record->latency < 10 * MICROSECOND ? 2 : 0,
                    (double)record->latency / MICROSECOND);
    else if (record->latency > 0)
        text_format(cell.text, sizeof cell.text, "%.*f", bandwidth < 100000000 ? 3 : 2,
                    (double)bandwidth / 1e9);
    return cell;
}

static void print_table(const struct pairs *pairs, const char *title, enum mark table)
{
    printf("\n%-*s", NAME_WIDTH + 2, title);
    for (int b = 0; b < pairs->host_count; b++)
        printf("%*d", CELL_WIDTH, b);
    for (int a = 0; a < pairs->host_count; a++) {
        printf("\n%d %-*.*s", a, NAME_WIDTH, NAME_WIDTH, pairs->hosts[a].name);
        for (int b = 0; b < pairs->host_count; b++) {
            const struct pair *pair = pair_at(pairs, a, b);
            char cell[40];
            text_format(cell, sizeof cell, "%s%s", MIN(pair->mark, MARK_DETOUR) == table ? "*" : "",
                        is_void(pairs, a, b) ? "." : cell_text(pair, table, a > b).text);
            printf("%*s", CELL_WIDTH, cell);
        }
    }
    putchar('\n');
}

static char sign_of(const struct pairs *pairs, int a, int b)
{
    const struct pair *pair = pair_at(pairs, a, b);
    if (!pair->tested)
        return is_void(pairs, a, b) ? '.' : '?';
    if (pair->mark != MARK_NONE)
        return marks[pair->mark].sign;
    return pair->record.path[0];
}

static int compare_figures(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Over a host's measured paths to others; 0 if there is none. */
static double median_of(const struct pairs *pairs, int host, bool of_latency)
{
    double *figures = allocate((size_t)pairs->host_count, sizeof *figures);
    size_t count = 0;
    for (int other = 0; other < pairs->host_count; other++) {
        const struct pair *pair = pair_at(pairs, host, other);
        if (other != host && pair_works(pair) && pair->record.latency > 0)
            figures[count++] =
                of_latency ? (double)pair->record.latency : (double)pair_narrowest(pair);
    }
    qsort(figures, count, sizeof *figures, compare_figures);
    double median = figures[count / 2];
    free(figures);
    return median;
}

static void print_grid(const struct pairs *pairs, int from, int to)
{
    printf("\n     ");
    for (int b = from; b < to; b += 8)
        printf("%-*d", MIN(8, to - b), b);
    printf("  latency  bandwidth  host\n");
    for (int a = 0; a < pairs->host_count; a++) {
        printf("%4d ", a);
        for (int b = from; b < to; b++)
            putchar(sign_of(pairs, a, b));
        int64_t latency = (int64_t)median_of(pairs, a, true);
        if (latency > 0)
            printf(" %8s %8s/s", format_duration(latency).text,
                   format_bytes(median_of(pairs, a, false)).text);
        else
            printf(" %8s %10s", "-", "-");
        printf("  %s\n", pairs->hosts[a].name);
    }
}

static void print_grid_legend(const struct pairs *pairs)
{
    putchar('\n');
    for (size_t path = 0; path < PATH_COUNT; path++)
        printf("%c %s, ", path_names[path][0], path_names[path]);
    puts("? not tested, . one member only. Figures are each host's medians.");
    for (int mark = MARK_NONE + 1; mark < MARKS; mark++) {
        size_t count = 0;
        for (size_t i = 0; i < pairs_count(pairs); i++)
            count += pairs->items[i].mark == (enum mark)mark;
        if (count > 0)
            printf("%c %s: %s\n", marks[mark].sign, marks[mark].meaning,
                   format_count(count, "pair").text);
    }
}

void pairs_print(const struct pairs *pairs)
{
    if (pairs->host_count <= MAX_TABLE_HOSTS) {
        print_table(pairs, "path", MARK_DETOUR);
        print_table(pairs, "latency, us", MARK_SLOW_START);
        print_table(pairs, "bandwidth, GB/s", MARK_NARROW);
        puts(
            "\n* has a finding, ? not tested, . one member only. Bandwidth is from row to column.");
        return;
    }
    for (int from = 0; from < pairs->host_count; from += GRID_COLUMNS)
        print_grid(pairs, from, MIN(from + GRID_COLUMNS, pairs->host_count));
    print_grid_legend(pairs);
}

static void print_pair_json(const struct pair *pair, int a, int b)
{
    json_open_object(NULL);
    json_open_array("hosts");
    json_count(NULL, (uint64_t)a);
    json_count(NULL, (uint64_t)b);
    json_close();
    json_text("mark", pair->tested ? marks[pair->mark].name : "untested");
    json_text("path", pair->record.path);
    json_text("transport", pair->record.transport);
    json_text("device", pair->record.device);
    json_number("latency_seconds", clock_seconds(pair->record.latency));
    json_number("bytes_per_second", (double)pair->record.bandwidth);
    json_number("bytes_per_second_back", (double)pair->bandwidth_back);
    json_text("remark", pair->record.remark);
    json_close();
}

void pairs_print_json(const struct pairs *pairs)
{
    json_open_array("hosts");
    for (int a = 0; a < pairs->host_count; a++) {
        json_open_object(NULL);
        json_text("name", pairs->hosts[a].name);
        json_text("address", pairs->hosts[a].first->card.address);
        json_count("members", pairs->hosts[a].member_count);
        json_close();
    }
    json_close();
    json_open_array("pairs");
    for (int a = 0; a < pairs->host_count; a++)
        for (int b = a; b < pairs->host_count; b++)
            if (!is_void(pairs, a, b))
                print_pair_json(pair_at(pairs, a, b), a, b);
    json_close();
}
