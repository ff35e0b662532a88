/* A long cable, for kernels without netem: delay MICROSECONDS
 *
 * It makes the devices far1 and far2, says so on stdout, and gives each packet that leaves by one
 * to the other after that time. It ends with its parent. */
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { PACKET_MAX = 1 << 16, PACKETS = 512, BILLION = 1000000000 };

struct direction {
    int from, to;
    unsigned taken, given;
    struct packet {
        int64_t due;
        ssize_t size;
        char bytes[PACKET_MAX];
    } packets[PACKETS];
};

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * BILLION + time.tv_nsec;
}

static int make_device(int number)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    (void)snprintf(request.ifr_name, sizeof request.ifr_name, "far%d", number);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) != 0) {
        perror("delay: /dev/net/tun");
        exit(1);
    }
    return fd;
}

/* Returns how long nothing more is due. A device that is down loses the packet. */
static int64_t relay(struct direction *direction, int64_t delay)
{
    while (direction->taken - direction->given < PACKETS) {
        struct packet *packet = &direction->packets[direction->taken % PACKETS];
        if ((packet->size = read(direction->from, packet->bytes, PACKET_MAX)) <= 0)
            break;
        packet->due = now() + delay;
        direction->taken++;
    }
    for (; direction->given != direction->taken; direction->given++) {
        const struct packet *packet = &direction->packets[direction->given % PACKETS];
        int64_t left = packet->due - now();
        if (left > 0)
            return left;
        (void)!write(direction->to, packet->bytes, (size_t)packet->size);
    }
    return BILLION - 1;
}

int main(int argc, char **argv)
{
    static struct direction directions[2];
    int64_t delay = argc == 2 ? 1000 * strtoll(argv[1], NULL, 10) : 0;
    if (delay <= 0 || delay >= BILLION) {
        (void)fputs("usage: delay MICROSECONDS\n", stderr);
        return 2;
    }
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    struct pollfd devices[2];
    for (int i = 0; i < 2; i++)
        devices[i] =
            (struct pollfd){directions[i].from = directions[!i].to = make_device(i + 1), POLLIN, 0};
    puts("ready");
    (void)fclose(stdout);
    for (;;) {
        int64_t first = relay(&directions[0], delay), second = relay(&directions[1], delay);
        ppoll(devices, 2, &(struct timespec){.tv_nsec = first < second ? first : second}, NULL);
    }
}
