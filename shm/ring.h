/* A message ring in a memfd: one writer, many readers. See docs/architecture.md#the-ring.
 * cffi reads this file too, so it holds declarations only. */
#ifndef STEPRING_RING_H
#define STEPRING_RING_H

#include <stdbool.h>
#include <stdint.h>

enum {
    RING_MIN_CAPACITY = 64,
    RING_MAX_CAPACITY = 1 << 30,
    RING_MAX_MESSAGE = 1 << 28,
    RING_MAX_READERS = 256,
    RING_WRITER = 0,     /* the writer's slot; reader i has slot i + 1 */
    RING_WATCH_MS = 200, /* how often a waiter checks that its peers are alive */
};

enum {
    RING_OK = 0,
    RING_AGAIN = -1, /* not finished: let other work run, then resume */
    RING_ARMED = -2, /* not finished: resume when the eventfd is readable, or at the deadline */
    RING_TIMEOUT = -3,
    RING_PEER_CLOSED = -4,
    RING_PEER_DIED = -5,
    RING_CLOSED = -6, /* this end was closed or evicted */
    RING_TOO_LARGE = -7,
    RING_CORRUPT = -8,
    RING_TAKEN = -9,
    RING_ERRNO = -10,
};

/* One process's view of a ring. Sizes are checked copies, never read from the memfd again. */
struct ring {
    struct ring_header *header;
    char *data;
    uint32_t capacity;
    uint32_t readers;
    char label[64];
    int fds[RING_MAX_READERS + 2]; /* the memfd, then an eventfd per slot */
};

/* The private state of the writer or of one reader. Zero it and fill in the first three fields. */
struct ring_end {
    uint32_t slot;
    bool blocking; /* sleep on the futex, instead of returning RING_ARMED */
    double spin;   /* seconds to spin before sleeping */
    /* If set, gives the memory that a long message is received into, or null if there is none. */
    char *(*lend)(void *lender, uint32_t size);
    void *lender;

    bool idle;       /* the last sleep outlasted a spin, so the next wait has none */
    double deadline; /* of the operation under way, in seconds of CLOCK_MONOTONIC */
    uint64_t cursor; /* bytes written or read since the ring was made */
    uint64_t limit;  /* the cursor may advance to here without a look at the peers */
    uint32_t total;  /* size of the message being received */
    uint32_t done;   /* bytes of the current message that have been moved */
    char *message;   /* the buffer, or memory that was lent */
    char *buffer;
    uint32_t allocated;
    uint32_t peer; /* the slot and process behind RING_PEER_CLOSED or RING_PEER_DIED */
    int peer_pid;
};

/* Makes a ring and maps it. The caller keeps the sizes within the limits above. */
int ring_create(struct ring *ring, const char *label, uint32_t capacity, uint32_t readers);
/* Maps a ring and takes over its descriptors, or returns what is wrong with it. */
const char *ring_attach(struct ring *ring, const int *fds, uint32_t count);
/* Unmaps the ring and closes its descriptors. No call on it may be under way. */
void ring_destroy(struct ring *ring);
void ring_evict(struct ring *ring, uint32_t slot);
/* Offers a slot again, from the writer's next message on. Only the writer may call it, between
 * messages, and only when no process can still use the slot. */
void ring_readmit(struct ring *ring, const struct ring_end *writer, uint32_t slot);

/* Takes the end's slot for this process. A slot can be taken once, until it is readmitted. */
int ring_claim(struct ring *ring, struct ring_end *end);
/* Marks dead peers as such and wakes whoever waits for them. Returns whether this end's bell has
 * been rung: a peer that is killed while it rings may never write the eventfd. */
bool ring_watch(struct ring *ring, const struct ring_end *end);
/* Clears the eventfd after it has woken an event loop. */
void ring_acknowledge(struct ring *ring, const struct ring_end *end);
/* May be called while another thread waits on this end. */
void ring_close_end(struct ring *ring, const struct ring_end *end);
void ring_free_end(struct ring_end *end);

/* After RING_AGAIN or RING_ARMED, repeat the call with `resume` set. A null ring gives
 * RING_CLOSED. ring_recv returns the size of end->message, which is valid until the next call. */
int ring_send(struct ring *ring, struct ring_end *end, const char *message, uint64_t size,
              double timeout, bool resume);
int ring_recv(struct ring *ring, struct ring_end *end, double timeout, bool resume);

#endif
