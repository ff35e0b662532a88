/* What becomes of a packet between two members. Each has a host of its own, with an address on each
 * of the run's networks. */
#include "sim.h"

enum { MAX_BLOCKS = 64 };

static struct {
    struct block blocks[MAX_BLOCKS];
    int count;
    enum fate always[MAX_NETWORKS];
    uint32_t proxied;
} wires;

/* One network works. Any other may have a firewall in it. */
void wires_begin(void)
{
    int working = (int)random_between(0, world.networks - 1);
    wires.count = 0;
    for (int network = 0; network < world.networks; network++) {
        static const char *const names[] = {"works", "drops everything", "rejects everything"};
        wires.always[network] = network == working ? PASSES : (enum fate)random_between(0, 2);
        trace(NULL, "network %d %s", network, names[wires.always[network]]);
    }
    wires.proxied = world.weather == WEATHER_STORM && one_in(8) ? draw_members() : 0;
    if (wires.proxied)
        trace(NULL, "members %#x are behind a proxy", wires.proxied);
}

static bool covers(const struct block *block, const struct member *from, const struct member *to)
{
    return block->from >> from->id & 1 && block->to >> to->id & 1;
}

void wires_block(struct block block)
{
    static const char *const names[] = {"", "dropped", "rejected"};
    require(wires.count < MAX_BLOCKS, NULL, "the simulator's needs: too many faults");
    trace(NULL, "  %s from members %#x to %#x on networks %#x: %s until %" PRId64,
          block.only_syns ? "SYNs" : "packets", block.from, block.to, block.networks,
          names[block.fate], block.end);
    wires.blocks[wires.count++] = block;
    /* Frames need both directions, and come through afterwards. */
    each_member (from) {
        each_member (to) {
            if (from == to || block.only_syns || !covers(&block, from, to))
                continue;
            network_hold(from, to, block.end);
            network_hold(to, from, block.end);
        }
    }
}

enum fate wires_fate(const struct member *from, const struct member *to, int network, bool is_syn)
{
    if (from->powerless || to->powerless)
        return DROPPED;
    for (int i = 0; i < wires.count; i++) {
        const struct block *block = &wires.blocks[i];
        if (world.now < block->end && covers(block, from, to) && block->networks >> network & 1 &&
            (is_syn || !block->only_syns))
            return block->fate;
    }
    return wires.always[network];
}

bool wires_have_proxy(const struct member *one, const struct member *other)
{
    return (wires.proxied >> one->id ^ wires.proxied >> other->id) & 1;
}
