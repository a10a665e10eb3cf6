/* The stand-in's GPUs, kept in the file named by STANDIN_STATE so that they outlive any process. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define FIELDS(X)                                                                                            \
    X(architecture, 9) X(limit_mw, 700000) X(enforced_mw, 0) X(lock_mhz, 0) X(memory_lock_mhz, 0)            \
    X(app_memory_mhz, 2619) X(app_graphics_mhz, 1980) X(busy, 1) X(idle_mw, 100000) X(demand_mw, 500000)     \
    X(temperature_c, 50) X(reasons, 0) X(foreign_pid, 0) X(persistence, 1) X(mig, 0) X(lost, 0)              \
    X(counter_pct, 100) X(counter_uj, 1000000000) X(shown_uj, 1000000000) X(shown_mw, 100000) X(driver, 580)

enum { MOST_GPUS = 8, BUFFER = 120, TICK_US = 20000, TICKS_PER_REFRESH = 5, MOST_FAULTS = 16 };
enum { HANG = -1, CRASH = -2, IGNORE = -3 };

typedef struct {
#define DECLARE(name, value) long long name;
    FIELDS(DECLARE)
    long long now_us, tick_uj, samples_mw[BUFFER];
} Gpu;

typedef struct {
    char call[64];
    int gpu, action, left;
} Fault;

typedef struct {
    int count;
    Gpu gpus[MOST_GPUS];
    Fault faults[MOST_FAULTS];
} State;

static State *state;
static int state_fd;
static pthread_mutex_t threads = PTHREAD_MUTEX_INITIALIZER;

static long long clock_us(clockid_t which) {
    struct timespec now;
    clock_gettime(which, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

static int open_state(void) {
    const char *path = getenv("STANDIN_STATE");
    if (state) return 1;
    if (!path || (state_fd = open(path, O_RDWR | O_CLOEXEC)) < 0 || ftruncate(state_fd, sizeof *state)) return 0;
    state = mmap(0, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, state_fd, 0);
    return 1;
}

static long long enforced_mw(const Gpu *g) { return g->enforced_mw ? g->enforced_mw : g->limit_mw; }
static long long asked_mhz(const Gpu *g) { return g->lock_mhz ? g->lock_mhz : g->app_graphics_mhz; }

/* Power above idle follows the clock, and the cap lowers the clock until power fits. */
static long long clock_mhz(const Gpu *g) {
    const long long fits = (enforced_mw(g) - g->idle_mw) * 1980 / g->demand_mw / 15 * 15;
    return g->busy && fits < asked_mhz(g) ? fits : asked_mhz(g);
}

static long long power_mw(const Gpu *g) { return g->idle_mw + (g->busy ? g->demand_mw * clock_mhz(g) / 1980 : 0); }

static void advance(Gpu *g, long long until_us) {
    while (g->now_us < until_us) {
        const long long tick = g->now_us / TICK_US + 1, end_us = tick * TICK_US < until_us ? tick * TICK_US : until_us;
        g->tick_uj += power_mw(g) * (end_us - g->now_us) / 1000;
        g->now_us = end_us;
        if (end_us % TICK_US) break;
        g->samples_mw[tick % BUFFER] = g->tick_uj * 1000 / TICK_US;
        g->counter_uj += g->tick_uj * g->counter_pct / 100;
        g->tick_uj = 0;
        if (tick % TICKS_PER_REFRESH == 0) g->shown_uj = g->counter_uj, g->shown_mw = g->samples_mw[tick % BUFFER];
    }
}

/* flock, because the kernel releases it when its holder is killed. */
static void enter(void) {
    pthread_mutex_lock(&threads);
    flock(state_fd, LOCK_EX);
    for (int i = 0; i < state->count; i++) advance(&state->gpus[i], clock_us(CLOCK_MONOTONIC));
}

static void leave(void) {
    flock(state_fd, LOCK_UN);
    pthread_mutex_unlock(&threads);
}
