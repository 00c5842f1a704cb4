/* One writer and readers that spin, sleep and poll. They are threads on one mapping, because
 * ThreadSanitizer follows memory by its address within a process. */
#define _GNU_SOURCE
#include <assert.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>

#include "ring.h"

enum { CAPACITY = 1024, MESSAGES = 3000, LONGEST = 3 * CAPACITY, READERS = 4, QUITTER = READERS };

static struct ring ring;
static struct ring_end ends[READERS + 1] = {
    {.slot = RING_WRITER, .blocking = true, .spin = 5e-6},
    {.slot = 1, .blocking = true, .spin = 20e-6},
    {.slot = 2, .blocking = true},
    {.slot = 3, .blocking = false},
    {.slot = QUITTER, .blocking = true},
};

static int size_of(int number) { return number * 7919 % (number % 16 ? 100 : LONGEST); }

static char byte_of(int number, int at) { return number * 31 + at * 7 + at / 256; }

static int receive(struct ring_end *end) {
    for (bool resume = false;; resume = true) {
        int status = ring_recv(&ring, end, 60, resume);
        if (status == RING_ARMED) {
            /* Nothing else ends this wait, so a lost wake-up fails the run. */
            struct pollfd eventfd = {.fd = ring.fds[end->slot + 1], .events = POLLIN};
            assert(poll(&eventfd, 1, 20000) == 1);
            ring_acknowledge(&ring, end);
        } else if (status != RING_AGAIN) {
            return status;
        }
    }
}

static void *read_all(void *argument) {
    struct ring_end *end = argument;
    assert(ring_claim(&ring, end) == RING_OK);
    for (int number = 0; number < (end->slot == QUITTER ? MESSAGES / 2 : MESSAGES); number++) {
        assert(receive(end) == size_of(number));
        for (int at = 0; at < size_of(number); at++)
            assert(end->message[at] == byte_of(number, at));
    }
    if (end->slot != QUITTER) assert(receive(end) == RING_PEER_CLOSED);
    ring_close_end(&ring, end);
    ring_free_end(end);
    return NULL;
}

static int send_one(const char *message, int size) {
    int status = ring_send(&ring, ends, message, size, 60, false);
    while (status == RING_AGAIN) status = ring_send(&ring, ends, message, size, 60, true);
    return status;
}

int main(void) {
    pthread_t threads[READERS];
    char message[LONGEST];
    int evictions = 0;
    assert(ring_create(&ring, "stress", CAPACITY, READERS) == RING_OK);
    assert(ring_claim(&ring, ends) == RING_OK);
    for (int i = 0; i < READERS; i++) pthread_create(&threads[i], NULL, read_all, &ends[i + 1]);
    for (int number = 0; number < MESSAGES; number++) {
        for (int at = 0; at < size_of(number); at++) message[at] = byte_of(number, at);
        /* A call moves one lap at most, so this leaves an unfinished message. */
        if (number % 50 == 1) assert(ring_send(&ring, ends, message, LONGEST, 0, false) != RING_OK);
        int status;
        while ((status = send_one(message, size_of(number))) == RING_PEER_CLOSED) {
            ring_evict(&ring, ends->peer);
            evictions++;
        }
        assert(status == RING_OK);
    }
    ring_close_end(&ring, ends);
    for (int i = 0; i < READERS; i++) pthread_join(threads[i], NULL);
    ring_destroy(&ring);
    printf("%d messages, %d evicted\n", MESSAGES, evictions);
}
