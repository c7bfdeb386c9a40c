// Each thread has a run of neighbouring tasks, takes them from the front, and then takes others' from the
// back. A job ends when its tasks are done, not when its threads meet, so a thread that has lost its
// processor to another program delays nobody unless it is inside a task.
#define _GNU_SOURCE
#include "team.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Long enough to bridge the gap between two operations, short enough to leave a wanted processor to others.
#define SPIN_NS 50000
#define OWN_LINE _Alignas(128)

// A number that only grows, and that threads can wait on.
struct counter {
    OWN_LINE atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
};

struct member {
    OWN_LINE _Atomic uint64_t unclaimed;  // The tasks [low half, high half).
    struct team *team;
    pthread_t thread;
};

struct team {
    int size;
    atomic_bool closing;
    task_function *function;  // These two are read only while holding a task, which keeps them fixed.
    const void *job;
    struct counter jobs_posted, tasks_done;
    struct member members[];
};

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void advance(struct counter *counter, unsigned amount) {
    counter->value += amount;
    if (counter->sleepers == 0) return;
    pthread_mutex_lock(&counter->lock);  // A sleeper has then either seen the new value, or begun to wait.
    pthread_mutex_unlock(&counter->lock);
    pthread_cond_broadcast(&counter->changed);
}

static unsigned await_change(struct counter *counter, unsigned seen) {
    for (int64_t deadline = now_ns() + SPIN_NS; now_ns() < deadline; relax())
        if (counter->value != seen) return counter->value;
    pthread_mutex_lock(&counter->lock);
    counter->sleepers++;
    while (counter->value == seen) pthread_cond_wait(&counter->changed, &counter->lock);
    counter->sleepers--;
    pthread_mutex_unlock(&counter->lock);
    return counter->value;
}

// Returns -1 if there is none left.
static int claim(struct member *owner, bool from_front) {
    uint64_t run = owner->unclaimed;
    while ((uint32_t)run < run >> 32)
        if (atomic_compare_exchange_weak(&owner->unclaimed, &run, from_front ? run + 1 : run - (1ULL << 32)))
            return from_front ? (uint32_t)run : (run >> 32) - 1;
    return -1;
}

static void work(struct team *team, int thread) {
    unsigned done = 0;
    for (int step = 0; step < team->size; step++) {
        struct member *owner = &team->members[(thread + step) % team->size];
        for (int task; (task = claim(owner, step == 0)) >= 0; done++) team->function(team->job, task, thread);
    }
    if (done) advance(&team->tasks_done, done);
}

static void *serve(void *argument) {
    struct member *self = argument;
    struct team *team = self->team;
    for (unsigned seen = 0;;) {
        seen = await_change(&team->jobs_posted, seen);
        if (team->closing) return NULL;
        work(team, self - team->members);
    }
}

void team_run(struct team *team, task_function *function, const void *job, int tasks) {
    if (tasks == 1 || team->size == 1) {
        for (int task = 0; task < tasks; task++) function(job, task, 0);
        return;
    }
    unsigned done = team->tasks_done.value, goal = done + tasks;
    team->function = function;
    team->job = job;
    for (uint64_t thread = 0, size = team->size; thread < size; thread++)
        team->members[thread].unclaimed = tasks * thread / size | (tasks * (thread + 1) / size) << 32;
    advance(&team->jobs_posted, 1);
    work(team, 0);
    while (done != goal) done = await_change(&team->tasks_done, done);
}

// The team is smaller than asked if the system refuses a thread, and null if it refuses the memory.
struct team *team_create(int threads) {
    size_t bytes = sizeof(struct team) + threads * sizeof(struct member);
    struct team *team = aligned_alloc(_Alignof(struct team), bytes);
    if (!team) return NULL;
    memset(team, 0, bytes);
    struct counter *counters[] = {&team->jobs_posted, &team->tasks_done};
    for (int i = 0; i < 2; i++) {
        pthread_mutex_init(&counters[i]->lock, NULL);
        pthread_cond_init(&counters[i]->changed, NULL);
    }
    sigset_t all, before;  // Threads inherit the mask, and signals are for Python's main thread.
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    for (team->size = 1; team->size < threads; team->size++) {
        struct member *member = &team->members[team->size];
        member->team = team;
        if (pthread_create(&member->thread, NULL, serve, member)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return team;
}

void team_destroy(struct team *team) {
    team->closing = true;
    advance(&team->jobs_posted, 1);
    for (int thread = 1; thread < team->size; thread++) pthread_join(team->members[thread].thread, NULL);
    free(team);
}

int team_size(const struct team *team) { return team->size; }
