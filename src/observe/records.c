/* The records in answers to observers, as bytes. */
#include "observe/observe.h"

static void counters_put(struct writer *writer, const convoy_counters *counters)
{
    put_bytes(writer, counters, offsetof(convoy_counters, reserved));
}

static void counters_get(struct reader *reader, convoy_counters *counters)
{
    get_bytes(reader, counters, offsetof(convoy_counters, reserved));
    counters->waited_ns &= INT64_MAX;
}

void link_record_put(struct writer *writer, const struct link_record *record)
{
    put_u64(writer, record->peer);
    counters_put(writer, &record->counters);
    put_text(writer, record->path);
    put_block(writer, record->rails.data, record->rails.left);
}

void link_record_get(struct reader *reader, struct link_record *record)
{
    record->peer = get_u64(reader);
    counters_get(reader, &record->counters);
    get_text(reader, record->path, sizeof record->path);
    record->rails = get_block(reader);
}

void rail_record_put(struct writer *writer, const struct rail_report *report)
{
    put_u8(writer, report->path);
    put_u8(writer, report->state);
    put_u64(writer, report->speed);
    put_u64(writer, (uint64_t)report->round_trip);
    put_text(writer, report->device);
    put_text(writer, report->remark);
}

void rail_record_get(struct reader *reader, struct rail_record *record)
{
    record->path = (enum path)get_enum(reader, PATH_COUNT);
    record->state = (enum rail_state)get_enum(reader, RAIL_STATES);
    record->speed = get_u64(reader);
    record->round_trip = (int64_t)get_u64(reader);
    get_text(reader, record->device, sizeof record->device);
    get_text(reader, record->remark, sizeof record->remark);
}

void group_record_put(struct writer *writer, const struct group_record *record)
{
    put_u64(writer, record->id);
    put_u64(writer, record->epoch);
    put_u64(writer, record->round);
    position_put(writer, record->reach);
    position_put(writer, record->position);
    put_u64(writer, (uint64_t)record->stalled);
    put_text(writer, record->name);
    put_text(writer, record->operation.text);
    put_text(writer, record->fault);
    put_block(writer, record->roster.data, record->roster.left);
    counters_put(writer, &record->counters);
    put_block(writer, record->waited_for.data, record->waited_for.left);
}

void group_record_get(struct reader *reader, struct group_record *record)
{
    record->id = get_u64(reader);
    record->epoch = get_u64(reader);
    record->round = get_u64(reader);
    record->reach = position_get(reader);
    record->position = position_get(reader);
    record->stalled = (int64_t)(get_u64(reader) & INT64_MAX);
    get_text(reader, record->name, sizeof record->name);
    get_text(reader, record->operation.text, sizeof record->operation.text);
    get_text(reader, record->fault, sizeof record->fault);
    record->roster = get_block(reader);
    counters_get(reader, &record->counters);
    record->waited_for = get_block(reader);
}

void wait_record_put(struct writer *writer, const struct wait_record *record)
{
    put_u64(writer, record->peer);
    put_u64(writer, record->group);
    put_u8(writer, record->is_transfer);
    put_text(writer, record->operation);
}

void wait_record_get(struct reader *reader, struct wait_record *record)
{
    record->peer = get_u64(reader);
    record->group = get_u64(reader);
    record->is_transfer = get_u8(reader);
    get_text(reader, record->operation, sizeof record->operation);
}

void path_record_put(struct writer *writer, const struct path_record *record)
{
    put_u8(writer, record->outcome);
    put_u64(writer, (uint64_t)record->latency);
    put_u64(writer, record->bandwidth);
    put_u8(writer, record->fell_back);
    put_text(writer, record->path);
    put_text(writer, record->transport);
    put_text(writer, record->device);
    put_text(writer, record->remark);
}

void path_record_get(struct reader *reader, struct path_record *record)
{
    record->outcome = (enum path_outcome)get_enum(reader, OUTCOMES);
    record->latency = (int64_t)(get_u64(reader) & INT64_MAX);
    record->bandwidth = get_u64(reader);
    record->fell_back = get_u8(reader);
    get_text(reader, record->path, sizeof record->path);
    get_text(reader, record->transport, sizeof record->transport);
    get_text(reader, record->device, sizeof record->device);
    get_text(reader, record->remark, sizeof record->remark);
}
