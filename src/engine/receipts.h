/* What becomes of messages whose sends have completed. */
#ifndef CONVOY_ENGINE_RECEIPTS_H
#define CONVOY_ENGINE_RECEIPTS_H

#include "engine/peer.h"

/* ---- receipts.c ---- */

/* Sends a FRAME_CREDIT or FRAME_GOODBYE with this `count`, and with the present receipt. */
void receipts_send(struct peer *peer, enum frame_kind kind, uint64_t count);
void receipts_take_frame(struct peer *peer, const struct frame *frame);

/* The answer to a goodbye. */
void receipts_send_farewell(struct peer *peer);
void receipts_take_farewell(struct peer *peer, struct reader message);

/* Notes a whole message that nobody will receive, for one warning about all such. */
void receipts_note_discard(struct peer *peer, const char *why);

void receipts_tend(convoy_member *member);

/* A call has told the program that this member is lost to it, and with that what it was sent. */
void receipts_excuse(convoy_member *member, convoy_id id);

/* Adds what the peer has not got to the member's losses, once no receipt can come from it. */
void receipts_close(struct peer *peer);

/* For a member that has said goodbye: warns of what it has not received, and fails if others have
 * not got what it sent. */
convoy_status receipts_conclude(convoy_member *member);

/* ---- leftovers.c ---- */

/* Answers a goodbye, unless that must wait for room for the peer's unreceived messages. */
void leftovers_take_goodbye(struct peer *peer);

/* Answers the goodbyes that can wait no longer, or need not. */
void leftovers_tend(convoy_member *member, int64_t now);

/* For a peer that is gone: keeps its unreceived messages if there is room. */
void leftovers_take(struct peer *peer);

/* One of those has been freed. */
void leftovers_shrink(struct peer *peer);

#endif
