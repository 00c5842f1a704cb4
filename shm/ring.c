/* Every atomic access here is seq_cst, which is the default. A cursor needs release and acquire to
 * hand over bytes, and the sleep handshake needs the total order on top. See
 * docs/architecture.md#the-ring. */
#define _GNU_SOURCE
#include "ring.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MAGIC "stepring"
#define VERSION 2
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
#define CACHE_LINE 128        /* Kunpeng's L3 line, and the pair of lines that x86 prefetches */
#define KEPT_BUFFER (4 << 20) /* a larger receive buffer is freed after use */
#define MAX_RECORD (16 << 10) /* a fragment with its prefix */
#define YIELD_AFTER 20e-6     /* seconds into a spin */

_Static_assert(ATOMIC_INT_LOCK_FREE == 2 && ATOMIC_LLONG_LOCK_FREE == 2,
               "only lock-free atomics work across processes");

enum state { VACANT, ATTACHED, CLOSED, DEAD, EVICTED };
enum bell { AWAKE, ON_FUTEX, ON_EVENTFD };

struct slot {
    alignas(CACHE_LINE) _Atomic uint64_t cursor;
    alignas(CACHE_LINE) _Atomic uint32_t state;
    _Atomic uint32_t bell;
    _Atomic int pid;
};

struct ring_header {
    char magic[8];
    uint32_t version;
    uint32_t capacity;
    uint32_t readers;
    char label[64];
    struct slot slots[]; /* the data follows the last slot */
};

/* Precedes each fragment. Offset 0 starts a message, and cancels one that was left unfinished. */
struct fragment {
    uint32_t total;
    uint32_t offset;
};

static struct slot *slot_at(const struct ring *ring, uint32_t slot) {
    return &ring->header->slots[slot];
}

static uint32_t first_peer(uint32_t slot) { return slot == RING_WRITER ? 1 : RING_WRITER; }

static uint32_t last_peer(const struct ring *ring, uint32_t slot) {
    return slot == RING_WRITER ? ring->readers : RING_WRITER;
}

static bool is_attached(const struct ring *ring, const struct ring_end *end) {
    return ring && atomic_load(&slot_at(ring, end->slot)->state) == ATTACHED;
}

/* ---- Mapping ---- */

static size_t file_size(uint32_t capacity, uint32_t readers) {
    return sizeof(struct ring_header) + (readers + 1) * sizeof(struct slot) + capacity;
}

const char *ring_attach(struct ring *ring, const int *fds, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        if (fcntl(fds[i], F_SETFD, FD_CLOEXEC)) return "a descriptor is not open";
    /* The seals keep a peer from truncating the file, which would be a SIGBUS here. */
    int seals = count ? fcntl(fds[0], F_GET_SEALS) : -1;
    if (seals < 0 || (seals & SEALS) != SEALS) return "the first descriptor is not a sealed memfd";

    struct ring_header header;
    if (pread(fds[0], &header, sizeof header, 0) != sizeof header ||
        memcmp(header.magic, MAGIC, sizeof header.magic))
        return "the magic number is wrong";
    if (header.version != VERSION) return "its layout version is that of another release";
    uint32_t capacity = header.capacity, readers = header.readers;
    struct stat file;
    if (capacity < RING_MIN_CAPACITY || capacity > RING_MAX_CAPACITY || capacity & (capacity - 1) ||
        readers < 1 || readers > RING_MAX_READERS || fstat(fds[0], &file) ||
        (size_t)file.st_size != file_size(capacity, readers))
        return "the sizes in its header do not match the file";
    if (count != readers + 2) return "the number of descriptors does not match its readers";

    /* Populated now, so that the first lap takes no page faults. */
    void *memory =
        mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fds[0], 0);
    if (memory == MAP_FAILED) return strerror(errno);
    *ring = (struct ring){.header = memory, .capacity = capacity, .readers = readers};
    ring->data = (char *)slot_at(ring, readers + 1);
    memcpy(ring->label, header.label, sizeof ring->label - 1);
    memcpy(ring->fds, fds, count * sizeof *fds);
    return NULL;
}

int ring_create(struct ring *ring, const char *label, uint32_t capacity, uint32_t readers) {
    struct ring_header header;
    memset(&header, 0, sizeof header);
    memcpy(header.magic, MAGIC, sizeof header.magic);
    header.version = VERSION;
    header.capacity = capacity;
    header.readers = readers;
    snprintf(header.label, sizeof header.label, "%s", label);

    int fds[RING_MAX_READERS + 2];
    uint32_t count = 0;
    for (; count < readers + 2; count++) {
        fds[count] = count ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
                           : memfd_create(header.label, MFD_CLOEXEC | MFD_ALLOW_SEALING);
        if (fds[count] < 0) break;
    }
    if (count == readers + 2 && !ftruncate(fds[0], file_size(capacity, readers)) &&
        pwrite(fds[0], &header, sizeof header, 0) == sizeof header &&
        !fcntl(fds[0], F_ADD_SEALS, SEALS) && !ring_attach(ring, fds, count))
        return RING_OK;
    int cause = errno;
    while (count) close(fds[--count]);
    errno = cause;
    return RING_ERRNO;
}

void ring_destroy(struct ring *ring) {
    munmap(ring->header, file_size(ring->capacity, ring->readers));
    for (uint32_t i = 0; i < ring->readers + 2; i++) close(ring->fds[i]);
}

/* ---- Waking ---- */

static void wake(struct ring *ring, uint32_t slot) {
    _Atomic uint32_t *bell = &slot_at(ring, slot)->bell;
    if (atomic_load(bell) == AWAKE) return;
    uint32_t sleeper = atomic_exchange(bell, AWAKE);
    if (sleeper == ON_FUTEX) syscall(SYS_futex, bell, FUTEX_WAKE, 1, NULL, NULL, 0);
    if (sleeper == ON_EVENTFD) eventfd_write(ring->fds[slot + 1], 1);
}

static void wake_peers(struct ring *ring, uint32_t slot) {
    for (uint32_t peer = first_peer(slot); peer <= last_peer(ring, slot); peer++) wake(ring, peer);
}

void ring_acknowledge(struct ring *ring, const struct ring_end *end) {
    eventfd_t count;
    eventfd_read(ring->fds[end->slot + 1], &count);
}

/* ---- Joining and leaving ---- */

/* An end holds a record lock on one byte of the memfd. The kernel drops it when the process ends,
 * reaped or not, and a forked child does not inherit it. */
static struct flock life_lock(uint32_t slot) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
}

int ring_claim(struct ring *ring, struct ring_end *end) {
    if (!ring) return RING_CLOSED;
    struct slot *slot = slot_at(ring, end->slot);
    struct flock lock = life_lock(end->slot);
    uint32_t vacant = VACANT;
    if (atomic_load(&slot->state) != VACANT) return RING_TAKEN;
    if (fcntl(ring->fds[0], F_SETLK, &lock)) return errno == EAGAIN ? RING_TAKEN : RING_ERRNO;
    atomic_store(&slot->pid, getpid());
    end->cursor = end->limit = atomic_load(&slot->cursor);
    return atomic_compare_exchange_strong(&slot->state, &vacant, ATTACHED) ? RING_OK : RING_TAKEN;
}

static void retire(struct ring *ring, uint32_t slot, enum state state) {
    uint32_t attached = ATTACHED;
    atomic_compare_exchange_strong(&slot_at(ring, slot)->state, &attached, state);
    wake(ring, slot);
    wake_peers(ring, slot);
}

bool ring_watch(struct ring *ring, const struct ring_end *end) {
    for (uint32_t peer = first_peer(end->slot); peer <= last_peer(ring, end->slot); peer++) {
        struct slot *slot = slot_at(ring, peer);
        struct flock lock = life_lock(peer);
        /* F_GETLK does not report the caller's own locks. */
        if (atomic_load(&slot->state) == ATTACHED && atomic_load(&slot->pid) != getpid() &&
            !fcntl(ring->fds[0], F_GETLK, &lock) && lock.l_type == F_UNLCK)
            retire(ring, peer, DEAD);
    }
    return atomic_load(&slot_at(ring, end->slot)->bell) == AWAKE;
}

void ring_evict(struct ring *ring, uint32_t slot) {
    if (!ring) return;
    atomic_store(&slot_at(ring, slot)->state, EVICTED);
    wake(ring, slot);
    wake(ring, RING_WRITER);
}

void ring_readmit(struct ring *ring, const struct ring_end *writer, uint32_t slot) {
    if (!ring) return;
    atomic_store(&slot_at(ring, slot)->cursor, writer->cursor);
    atomic_store(&slot_at(ring, slot)->state, VACANT);
}

void ring_close_end(struct ring *ring, const struct ring_end *end) {
    if (ring) retire(ring, end->slot, CLOSED);
}

void ring_free_end(struct ring_end *end) {
    free(end->buffer);
    end->buffer = NULL;
    end->allocated = 0;
}

/* ---- Waiting ---- */

/* Moves end->limit to what the peers allow. RING_AGAIN: still fewer than `need` bytes. */
static int look(struct ring *ring, struct ring_end *end, uint32_t need) {
    if (!is_attached(ring, end)) return RING_CLOSED;
    /* A reader may catch up with the writer, and the writer may lead a reader by one lap. */
    uint64_t lead = end->slot == RING_WRITER ? ring->capacity : 0, least = ring->capacity;
    for (uint32_t peer = first_peer(end->slot); peer <= last_peer(ring, end->slot); peer++) {
        struct slot *slot = slot_at(ring, peer);
        /* State before cursor, so that all that a peer did before it left is seen. */
        uint32_t state = atomic_load(&slot->state);
        uint64_t room = atomic_load(&slot->cursor) + lead - end->cursor;
        if (state == EVICTED) continue;
        if (room > ring->capacity) return RING_CORRUPT;
        if (room < need && (state == CLOSED || state == DEAD)) {
            end->peer = peer;
            end->peer_pid = atomic_load(&slot->pid);
            return state == CLOSED ? RING_PEER_CLOSED : RING_PEER_DIED;
        }
        if (room < least) least = room;
    }
    end->limit = end->cursor + least;
    return least < need ? RING_AGAIN : RING_OK;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double earlier(double a, double b) { return a < b ? a : b; }

/* Soon it offers the core to other threads, which may be the very ones that it waits for. */
static int spin(struct ring *ring, struct ring_end *end, uint32_t need, double started) {
    double until = earlier(started + (end->idle ? 0 : end->spin), end->deadline), time;
    int status;
    while ((status = look(ring, end, need)) == RING_AGAIN && (time = now()) < until) {
        if (time > started + YIELD_AFTER) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    return status;
}

/* Sleeps for one watch period at most, and less if a signal arrives. */
static int doze(struct ring *ring, struct ring_end *end, uint32_t need) {
    _Atomic uint32_t *bell = &slot_at(ring, end->slot)->bell;
    double until = earlier(now() + RING_WATCH_MS * 1e-3, end->deadline);
    int status = RING_AGAIN;
    for (double left; status == RING_AGAIN && (left = until - now()) > 0;) {
        /* Announce, then look: either this end sees the peer's move, or the peer sees the bell. */
        atomic_store(bell, end->blocking ? ON_FUTEX : ON_EVENTFD);
        if ((status = look(ring, end, need)) != RING_AGAIN) break;
        if (!end->blocking) return RING_ARMED;
        struct timespec span = {.tv_nsec = left * 1e9};
        if (syscall(SYS_futex, bell, FUTEX_WAIT, ON_FUTEX, &span, NULL, 0) && errno == EINTR) break;
        status = look(ring, end, need);
    }
    if (atomic_load(bell) != AWAKE) atomic_store(bell, AWAKE);
    return status;
}

/* Waits until the cursor can advance by `need` bytes. */
static int wait_for(struct ring *ring, struct ring_end *end, uint32_t need) {
    if (end->limit - end->cursor >= need) return RING_OK;
    double started = now();
    int status = spin(ring, end, need, started);
    if (status != RING_AGAIN) return status;
    status = doze(ring, end, need);
    if (status == RING_AGAIN) {
        ring_watch(ring, end);
        status = look(ring, end, need);
    }
    end->idle = now() - started > end->spin;
    return status == RING_AGAIN && now() >= end->deadline ? RING_TIMEOUT : status;
}

/* ---- Messages ---- */

/* Short, so that both sides copy a long message at the same time. */
static uint32_t payload_size(const struct ring *ring, struct fragment fragment) {
    uint32_t record = ring->capacity / 4 < MAX_RECORD ? ring->capacity / 4 : MAX_RECORD;
    uint32_t rest = fragment.total - fragment.offset, most = record - sizeof fragment;
    return rest < most ? rest : most;
}

/* Padded to 8 bytes, so that a fragment's prefix never wraps. */
static uint32_t record_size(uint32_t payload) {
    return sizeof(struct fragment) + ((payload + 7) & ~7u);
}

static void copy_in(struct ring *ring, uint64_t position, const void *from, uint32_t size) {
    uint32_t at = position & (ring->capacity - 1), straight = ring->capacity - at;
    memcpy(ring->data + at, from, size < straight ? size : straight);
    if (size > straight) memcpy(ring->data, (const char *)from + straight, size - straight);
}

static void copy_out(const struct ring *ring, uint64_t position, void *to, uint32_t size) {
    uint32_t at = position & (ring->capacity - 1), straight = ring->capacity - at;
    memcpy(to, ring->data + at, size < straight ? size : straight);
    if (size > straight) memcpy((char *)to + straight, ring->data, size - straight);
}

static void advance(struct ring *ring, struct ring_end *end, uint32_t payload) {
    end->done += payload;
    end->cursor += record_size(payload);
    atomic_store(&slot_at(ring, end->slot)->cursor, end->cursor);
    wake_peers(ring, end->slot);
}

/* A call ends after one lap, so that a long message holds up no signal handler or event loop. */
static int end_of_lap(const struct ring_end *end) {
    return now() >= end->deadline ? RING_TIMEOUT : RING_AGAIN;
}

static double deadline_after(double timeout) { return now() + (timeout > 0 ? timeout : 0); }

int ring_send(struct ring *ring, struct ring_end *end, const char *message, uint64_t size,
              double timeout, bool resume) {
    if (!is_attached(ring, end)) return RING_CLOSED;
    if (size > RING_MAX_MESSAGE) return RING_TOO_LARGE;
    if (!resume) {
        end->deadline = deadline_after(timeout);
        end->done = 0;
    }
    if (end->done > size) return RING_CORRUPT; /* resumed with another message */
    for (uint64_t start = end->cursor; end->cursor - start < ring->capacity;) {
        struct fragment fragment = {.total = size, .offset = end->done};
        uint32_t payload = payload_size(ring, fragment);
        int status = wait_for(ring, end, record_size(payload));
        if (status != RING_OK) return status;
        copy_in(ring, end->cursor, &fragment, sizeof fragment);
        copy_in(ring, end->cursor + sizeof fragment, message + fragment.offset, payload);
        advance(ring, end, payload);
        if (end->done == size) return RING_OK;
    }
    return end_of_lap(end);
}

static char *own_buffer(struct ring_end *end, uint32_t size) {
    if (size >= end->allocated) {
        ring_free_end(end);
        end->buffer = malloc(size + 1); /* never malloc(0), which may give null */
        if (end->buffer) end->allocated = size + 1;
    }
    return end->buffer;
}

static bool start_message(struct ring_end *end, uint32_t total) {
    bool borrows = end->lend && total > MAX_RECORD;
    end->message = borrows ? end->lend(end->lender, total) : own_buffer(end, total);
    end->total = end->message ? total : 0;
    end->done = 0;
    return end->message;
}

int ring_recv(struct ring *ring, struct ring_end *end, double timeout, bool resume) {
    if (!is_attached(ring, end)) return RING_CLOSED;
    if (!resume) end->deadline = deadline_after(timeout);
    if (end->done == end->total && end->allocated > KEPT_BUFFER) ring_free_end(end);
    for (uint64_t start = end->cursor; end->cursor - start < ring->capacity;) {
        struct fragment fragment;
        int status = wait_for(ring, end, sizeof fragment);
        if (status != RING_OK) return status;
        copy_out(ring, end->cursor, &fragment, sizeof fragment);
        uint32_t payload = payload_size(ring, fragment);
        bool continues =
            fragment.total == end->total && fragment.offset == end->done && end->done < end->total;
        if (fragment.total > RING_MAX_MESSAGE || (fragment.offset && !continues) ||
            record_size(payload) > end->limit - end->cursor)
            return is_attached(ring, end) ? RING_CORRUPT : RING_CLOSED;
        if (!fragment.offset && !start_message(end, fragment.total)) return RING_ERRNO;
        copy_out(ring, end->cursor + sizeof fragment, end->message + fragment.offset, payload);
        advance(ring, end, payload);
        /* If this reader was evicted meanwhile, the writer may have overwritten what it copied. */
        if (!is_attached(ring, end)) return RING_CLOSED;
        if (end->done == end->total) return end->total;
    }
    return end_of_lap(end);
}
