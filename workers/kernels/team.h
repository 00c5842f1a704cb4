/* How threads share the ops of a call. Between ops they wait for the work to be done, not for each
 * other: a barrier would stop them all whenever the daemon or a scheduler has the core of one. */
#include <immintrin.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { SPINS_PER_YIELD = 256 };

/* Tasks are numbered through all the ops of a call. */
struct team {
    _Alignas(64) _Atomic int64_t claimed;
    _Alignas(64) _Atomic int64_t done;
};

struct member {
    struct team *team;
    int threads;
    int64_t earlier;     /* tasks, in the ops before this one */
    int64_t first, last; /* its claim among this op's tasks, from `first` to before `last` */
};

/* Reports the last claim as done and makes the next. False once all `tasks` are done, by whoever.
 * Claims start long, for the prefetcher, and end short, so that the threads finish together. */
static inline bool claim(struct member *self, int64_t tasks) {
    struct team *team = self->team;
    int64_t end = self->earlier + tasks;
    if (self->last > self->first)
        atomic_fetch_add_explicit(&team->done, self->last - self->first, memory_order_release);

    int64_t next = atomic_load_explicit(&team->claimed, memory_order_relaxed);
    while (next < end) {
        int64_t count = (end - next - 1) / (2 * self->threads) + 1;
        if (atomic_compare_exchange_weak(&team->claimed, &next, next + count)) {
            self->first = next - self->earlier, self->last = self->first + count;
            return true;
        }
    }
    /* This ends when the other threads' claims do, and those wait for nothing. */
    for (unsigned spins = 1; atomic_load_explicit(&team->done, memory_order_acquire) < end; spins++)
        spins % SPINS_PER_YIELD ? _mm_pause() : (void)sched_yield();
    self->earlier = end, self->first = self->last = 0;
    return false;
}

#define FOR_OWN(task, self, tasks)                                                                 \
    while (claim(self, tasks))                                                                     \
        for (int64_t task = self->first; task < self->last; task++)
