/* The roll call, which finds all the ranks that a stalled collective or commit still lacks.
 *
 * The call is flooded, and only those that have not arrived answer, by a flood too. So it needs no
 * connection that a break would not use, however many members wait. It changes nothing but the
 * words of a warning or an error. */
#include "group/internal.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

struct absence {
    uint64_t call; /* the last that the rank has answered */
    char excuse[EXCUSE_SIZE];
};

void position_put(struct writer *writer, struct position position)
{
    put_u64(writer, position.instance);
    put_u64(writer, position.sequence);
}

struct position position_get(struct reader *reader)
{
    uint64_t instance = get_u64(reader);
    return (struct position){instance, get_u64(reader)};
}

struct position group_position(const struct group *group)
{
    bool agrees = list_empty(&group->queue) && group->commit.phase != COMMIT_IDLE;
    return (struct position){group->instance, agrees ? UINT64_MAX : queue_front(group)};
}

struct position group_reach(const struct group *group)
{
    return group->commit.phase == COMMIT_IDLE
               ? (struct position){group->instance, group->next_sequence}
               : (struct position){group->instance + 1, 0};
}

static bool call_is_about_here(const struct group *group)
{
    struct position here = group_position(group), called = group->roll.position;
    return here.instance == called.instance && here.sequence == called.sequence;
}

void roll_reset(struct group *group)
{
    free(group->roll.absences);
    group->roll = (struct roll){0};
}

static void note_absence(struct group *group, int rank, uint64_t call, const char *excuse)
{
    struct roll *roll = &group->roll;
    if (!roll->absences)
        roll->absences = calloc((size_t)group->exchange.size, sizeof *roll->absences);
    if (!roll->absences || roll->absences[rank].call >= call)
        return;
    roll->absences[rank].call = call;
    text_copy(roll->absences[rank].excuse, EXCUSE_SIZE, excuse);
    struct writer message = notice_begin(group, NOTICE_ABSENT);
    put_u64(&message, call);
    put_u32(&message, (uint32_t)rank);
    put_text(&message, excuse);
    notice_flood(group, &message);
}

static void spread_call(struct group *group, uint64_t call, struct position position)
{
    group->roll.call = call;
    group->roll.position = position;
    struct writer message = notice_begin(group, NOTICE_ROLL_CALL);
    put_u64(&message, call);
    position_put(&message, position);
    notice_flood(group, &message);
}

void group_call_roll(struct group *group, bool last_is_recent)
{
    if (!last_is_recent || !call_is_about_here(group))
        spread_call(group, group->roll.call + 1, group_position(group));
    group->roll.trusted = group->roll.call;
}

void roll_receive(struct group *group, struct notice *notice)
{
    char excuse[EXCUSE_SIZE] = "";
    struct reader *body = &notice->body;
    uint64_t call = get_u64(body);
    if (notice->type == NOTICE_ABSENT) {
        uint32_t rank = get_u32(body);
        get_text(body, excuse, sizeof excuse);
        if (!body->failed && rank < (uint32_t)group->exchange.size)
            note_absence(group, (int)rank, call, excuse);
        return;
    }
    struct position position = position_get(body);
    if (body->failed || call <= group->roll.call)
        return;
    spread_call(group, call, position);
    if (position_is_before(position, group_reach(group)))
        return;
    if (group->port->excuse)
        group->port->excuse(group, excuse);
    note_absence(group, group->exchange.rank, call, excuse);
}

static bool is_absent(const void *argument, int rank)
{
    const struct group *group = argument;
    const struct roll *roll = &group->roll;
    return roll->absences && roll->trusted > 0 && roll->absences[rank].call >= roll->trusted &&
           rank != group->exchange.rank && !seat_is_gone(&group->seats[rank]) &&
           call_is_about_here(group);
}

/* As many as fit. The ranks of all have been given. */
static void append_excuses(struct group *group, int count, char text[ERROR_TEXT_SIZE])
{
    static const char rest[] = "; `convoy status` shows the rest";
    for (int rank = 0; rank < group->exchange.size; rank++) {
        if (!is_absent(group, rank) || !group->roll.absences[rank].excuse[0])
            continue;
        char entry[ERROR_TEXT_SIZE];
        text_format(entry, sizeof entry, "; %s %s",
                    count == 1 ? "it" : roster_label(group, group->seats[rank].id).text,
                    group->roll.absences[rank].excuse);
        if (count > 1 && strlen(text) + strlen(entry) + sizeof rest > ERROR_TEXT_SIZE) {
            text_append(text, ERROR_TEXT_SIZE, "%s", rest);
            return;
        }
        text_append(text, ERROR_TEXT_SIZE, "%s", entry);
    }
}

convoy_id group_explain_stall(struct group *group, const char *how_long, char text[ERROR_TEXT_SIZE])
{
    char ranks[160];
    int size = group->exchange.size, first = 0;
    int count = text_ranges(ranks, sizeof ranks, size, is_absent, group);
    while (count > 0 && !is_absent(group, first))
        first++;
    convoy_id culprit = count > 0 ? group->seats[first].id : group_straggler(group);
    if (count > 1)
        text_format(text, ERROR_TEXT_SIZE, "ranks %s are alive, but have", ranks);
    else
        text_format(text, ERROR_TEXT_SIZE, "%s is alive, but has",
                    roster_label(group, culprit).text);
    text_append(text, ERROR_TEXT_SIZE, " not come to %s in %s %s", group_operation(group).text,
                roster_title(group).text, how_long);
    append_excuses(group, count, text);
    return culprit;
}
