// Helper threads. A kernel lasts tens of microseconds, less than it takes to wake a thread, so
// helpers spin while kernels keep coming, and sleep after that. The caller takes over any share
// that no helper has begun, so a helper that has no core delays nothing.

#define _GNU_SOURCE
#include "threads.h"
#include "xla.h"
#include <immintrin.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

enum { MOST_THREADS = 32, LEAST_SHARE = 1000000, SPIN_NANOSECONDS = 300000 };
enum { IDLE, OFFERED, TAKEN };

typedef struct {
    _Alignas(128) atomic_int state;
    atomic_int sleeps;
    Work *work;
    void *context;
    int shares;
    // The caller's rounding mode, in which tiny numbers count as 0.
    unsigned mode;
    sem_t alarm;
} Helper;

// The first is never started: its share is the caller's.
static Helper helpers[MOST_THREADS];
static atomic_int threads = 1;
static atomic_flag in_use = ATOMIC_FLAG_INIT;

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int took_share(Helper *helper) {
    int offered = OFFERED;
    if (helper->state != OFFERED || !atomic_compare_exchange_strong(&helper->state, &offered, TAKEN))
        return 0;
    _mm_setcsr(helper->mode);
    helper->work(helper->context, helper - helpers, helper->shares);
    helper->state = IDLE;
    return 1;
}

static void *help(void *argument) {
    Helper *helper = argument;
    for (;;) {
        for (long last = nanoseconds(); nanoseconds() - last < SPIN_NANOSECONDS;)
            if (took_share(helper)) last = nanoseconds();
        helper->sleeps = 1;
        sem_wait(&helper->alarm);
    }
    return 0;
}

// Called from one thread of Python, at any time.
EXPORTED void set_threads(int wanted) {
    static int started = 1;
    sigset_t every, before;
    sigfillset(&every);
    pthread_sigmask(SIG_SETMASK, &every, &before);  // Signals are for Python's own threads.
    for (pthread_t thread; started < wanted && started < MOST_THREADS; started++) {
        sem_init(&helpers[started].alarm, 0, 0);
        if (pthread_create(&thread, 0, help, &helpers[started])) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, 0);
    threads = wanted < started ? wanted : started;
}

void in_parallel(Work *work, void *context, double multiplications) {
    int shares = threads;
    if (shares > multiplications / LEAST_SHARE) shares = multiplications / LEAST_SHARE;
    if (shares < 2 || atomic_flag_test_and_set(&in_use)) {
        work(context, 0, 1);
        return;
    }
    for (Helper *helper = helpers + 1; helper < helpers + shares; helper++) {
        helper->work = work;
        helper->context = context;
        helper->shares = shares;
        helper->mode = _mm_getcsr();
        helper->state = OFFERED;
        if (atomic_exchange(&helper->sleeps, 0)) sem_post(&helper->alarm);
    }
    work(context, 0, shares);
    for (Helper *helper = helpers + 1; helper < helpers + shares; helper++) took_share(helper);
    long began = nanoseconds();
    for (Helper *helper = helpers + 1; helper < helpers + shares; helper++)
        while (helper->state != IDLE)
            if (nanoseconds() - began > SPIN_NANOSECONDS) sched_yield();
    atomic_flag_clear(&in_use);
}
