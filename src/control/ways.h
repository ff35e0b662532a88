/* The interfaces on which UCX's TCP could meet a peer on another host. */
#ifndef CONVOY_CONTROL_WAYS_H
#define CONVOY_CONTROL_WAYS_H

#include "control/net.h"

/* What about an interface's addresses may keep UCX from a peer that the control plane reaches. */
enum caveat { CAVEAT_NONE, CAVEAT_FIRST_ADDRESS, CAVEAT_LINK_LOCAL, CAVEATS };

/* The cause, and the remedy. */
const char *caveat_text(enum caveat caveat);

struct way {
    char interface[IF_NAMESIZE];
    struct ip address;   /* on which UCX would listen; its size is 0 if there is none */
    const char *refusal; /* why it is not to be tried; or NULL */
    enum caveat caveat;
};

/* In the order of the peer's candidates. Returns how many there are. */
unsigned ways_toward(const struct settings *settings, const struct card *self,
                     const struct card *peer, int family, struct way ways[MAX_ENDPOINTS]);

/* Whether traffic to this address would keep to the setting `interfaces`. */
bool ways_allow(const struct settings *settings, const struct ip *to);

#endif
