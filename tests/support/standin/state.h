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

#ifndef UUID_PREFIX
#define UUID_PREFIX "GPU-57a2d100-"
#endif
#define UUID_FORMAT UUID_PREFIX "0000-0000-0000-%012d"

/* Every number of a GPU, with its value on an H100. profiles.py has other cards. */
#define FIELDS(X)                                                                                   \
    /* The card. */                                                                                 \
    X(architecture, 9) X(driver, 580) X(persistence, 1) X(mig, 0) X(lost, 0) X(compute_mode, 0)     \
    X(lowest_mhz, 345) X(top_mhz, 1980) X(clock_steps, 109) X(idle_mhz, 345)                        \
    X(top_memory_mhz, 2619) X(low_memory_mhz, 1593) /* 0: it has one memory clock */                \
    X(min_limit_mw, 200000) X(max_limit_mw, 700000)                                                 \
    /* Its settings. 0 is no lock, and no other limiter. */                                         \
    X(limit_mw, 700000) X(enforced_mw, 0) X(lock_mhz, 0) X(memory_lock_mhz, 0)                      \
    X(lock_floor_mhz, 0) /* 0: the lock is fixed */                                                 \
    X(app_memory_mhz, 2619) X(app_graphics_mhz, 1980)                                               \
    /* Its habits. */                                                                               \
    X(ceiling_mhz, 0)          /* the clock never passes this, and no event bit says so */          \
    X(shortfall_mhz, 0)        /* it runs this far under a lock */                                  \
    X(memory_shortfall_mhz, 0) /* under load, memory runs this far under its top clock */           \
    X(ignores_limit, 0)        /* the limit reads back, and is never enforced */                    \
    X(module_mw, 0)            /* the energy counter also covers this much of a CPU */              \
    X(minor, -1)               /* the number of its device file, where that is not its index */     \
    X(absent, 0)               /* no driver is loaded yet; read from GPU 0 */                       \
    X(used_mb, 0)              /* memory that some context has taken */                             \
    X(power_profile, -1)                                                                            \
    X(garbled_name, 0) X(start_ms, 0) /* how long nvmlInit takes; read from GPU 0 */                \
    X(stray_mw, 0) X(stray_every, 7)  /* every so many power samples read this */                   \
    /* Its load and sensors. */                                                                     \
    X(busy, 1) X(idle_mw, 100000) X(demand_mw, 500000) X(temperature_c, 50) X(reasons, 0)           \
    X(loaded_mw, 0)     /* a context keeps an idle card at its top clock, which draws this much more */ \
    X(voltage_pct, 0)   /* above the knee, voltage rises by this for a rise of the whole top clock */ \
    X(knee_pct, 70)     /* of the top clock */                                                      \
    X(compute_pct, 100) /* the share of a job's time at the top clock that follows the clock */     \
    X(ridge_pct, 50)    /* below this share of the top clock, the rest follows it too */            \
    X(dram_pct, 50) X(sm_pct, 92) X(tensor_pct, 13) /* what the counters show at the top clock */   \
    X(memory_util_pct, 0) /* under load, memory utilisation reads this, whatever the pace */        \
    X(dead_counters, 0) /* the counters read zero */                                                \
    X(gpm, 1)           /* whether a Hopper or newer claims to have those counters */               \
    X(dcgm, 0)          /* whether a DCGM host engine runs; read from GPU 0 */                      \
    X(foreign_pid, 0) /* listed whether or not it exists */                                         \
    X(counter_pct, 100) X(counter_uj, 1000000000) X(shown_uj, 1000000000) X(shown_mw, 100000)

enum { MOST_GPUS = 8, BUFFER = 120, TICK_US = 20000, TICKS_PER_REFRESH = 5, MOST_FAULTS = 128, MOST_CLIENTS = 16 };
enum { HANG = -1, CRASH = -2, IGNORE = -3, STALL = -4 };
enum { COMPUTE, GRAPHICS, MPS, WORKING /* a compute client that keeps the GPU busy */ };

typedef struct {
    int pid, kind;
    double owed_us; /* work that it has launched and the GPU has yet to do, as time at the top clock */
} Client;

/* What the performance counters have added up: each is a share in percent, times microseconds. */
typedef struct {
    double time_us, graphics, sm, tensor, dram;
} Counters;

typedef struct {
#define DECLARE(name, value) long long name;
    FIELDS(DECLARE)
    long long now_us, tick_uj, samples_mw[BUFFER];
    Client clients[MOST_CLIENTS];
    Counters counters;
    char mig_instance; /* its address is the handle of the card's one MIG instance */
} Gpu;

typedef struct {
    char call[64];
    int gpu, action, left, stall_ms;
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

static int is_busy(const Gpu *g) {
    for (const Client *c = g->clients; c < g->clients + MOST_CLIENTS; c++)
        if (c->pid && (c->kind == WORKING || c->owed_us > 0)) return 1;
    return g->busy != 0;
}

static int is_loaded(const Gpu *g) {
    for (const Client *c = g->clients; c < g->clients + MOST_CLIENTS; c++)
        if (c->pid && g->loaded_mw) return 1;
    return 0;
}

static long long listed_mhz(const Gpu *g, int step) {
    return g->lowest_mhz + (g->top_mhz - g->lowest_mhz) * step / g->clock_steps;
}

static long long listed_at_most_mhz(const Gpu *g, long long mhz) {
    int step = g->clock_steps;
    while (step > 0 && listed_mhz(g, step) > mhz) step--;
    return listed_mhz(g, step);
}

static long long enforced_mw(const Gpu *g) { return g->enforced_mw ? g->enforced_mw : g->limit_mw; }

/* The clock that the card aims for. A lock holds its floor at idle too, and application clocks do not. */
static long long aimed_mhz(const Gpu *g) {
    const int awake = is_busy(g) || is_loaded(g);
    long long mhz = awake ? g->app_graphics_mhz : g->idle_mhz;
    if (g->lock_mhz) mhz = (g->lock_floor_mhz && !awake ? g->lock_floor_mhz : g->lock_mhz - g->shortfall_mhz);
    return g->ceiling_mhz && mhz > g->ceiling_mhz ? g->ceiling_mhz : mhz;
}

static double voltage(const Gpu *g, long long mhz) {
    const double above_knee = (double)mhz / g->top_mhz - g->knee_pct / 100.0;
    return 1 + (above_knee > 0 ? above_knee * g->voltage_pct / 100 : 0);
}

/* Power above idle follows the clock and the square of the voltage. */
static long long drawn_mw(const Gpu *g, long long top_mw, long long mhz) {
    const double share = voltage(g, mhz) / voltage(g, g->top_mhz);
    return g->idle_mw + top_mw * mhz / g->top_mhz * share * share;
}

static long long busy_mw(const Gpu *g, long long mhz) { return drawn_mw(g, g->demand_mw, mhz); }

/* The cap lowers the clock until power fits. */
static long long clock_mhz(const Gpu *g) {
    long long mhz = aimed_mhz(g);
    if (!is_busy(g) || g->ignores_limit) return mhz;
    for (int step = g->clock_steps; step >= 0 && busy_mw(g, mhz) > enforced_mw(g); step--)
        if (listed_mhz(g, step) < mhz) mhz = listed_mhz(g, step);
    return mhz;
}

/* Work per time, as a share of that at the top clock. */
static double pace(const Gpu *g) {
    const double stretch = (double)g->top_mhz / clock_mhz(g), compute = g->compute_pct / 100.0;
    const double starved = stretch * g->ridge_pct / 100;
    return is_busy(g) ? 1 / (compute * stretch + (1 - compute) * (starved > 1 ? starved : 1)) : 0;
}

static long long memory_mhz(const Gpu *g) {
    const long long mhz = g->memory_lock_mhz ? g->memory_lock_mhz : g->app_memory_mhz;
    return is_busy(g) && mhz == g->top_memory_mhz ? mhz - g->memory_shortfall_mhz : mhz;
}

static long long power_mw(const Gpu *g) {
    return drawn_mw(g, is_busy(g) ? g->demand_mw : is_loaded(g) ? g->loaded_mw : 0, clock_mhz(g));
}

/* Memory traffic follows the work. Multiprocessors count as active while they wait for memory. */
static void count(Gpu *g, double time_us) {
    Counters *c = &g->counters;
    c->time_us += time_us;
    if (!is_busy(g) || g->dead_counters) return;
    c->graphics += 100 * time_us;
    c->sm += g->sm_pct * time_us;
    c->tensor += g->tensor_pct * pace(g) * g->top_mhz / clock_mhz(g) * time_us;
    c->dram += g->dram_pct * pace(g) * time_us;
}

/* Time passes with nothing changing but the sensors. */
static void hold_steady(Gpu *g, long long until_us) {
    const long long draw_mw = power_mw(g);
    if (until_us > g->now_us) count(g, until_us - g->now_us);
    while (g->now_us < until_us) {
        const long long tick = g->now_us / TICK_US + 1, end_us = tick * TICK_US < until_us ? tick * TICK_US : until_us;
        g->tick_uj += draw_mw * (end_us - g->now_us) / 1000;
        g->now_us = end_us;
        if (end_us % TICK_US) break;
        const int stray = g->stray_mw && tick % g->stray_every == 0;
        g->samples_mw[tick % BUFFER] = stray ? g->stray_mw : g->tick_uj * 1000 / TICK_US;
        g->counter_uj += g->tick_uj * g->counter_pct / 100 + g->module_mw * TICK_US / 1000;
        g->tick_uj = 0;
        if (tick % TICKS_PER_REFRESH == 0) g->shown_uj = g->counter_uj, g->shown_mw = g->samples_mw[tick % BUFFER];
    }
}

/* Launched work is done one client at a time. */
static void advance(Gpu *g, long long until_us) {
    for (Client *c = g->clients; c < g->clients + MOST_CLIENTS; c++) {
        if (!c->pid || c->owed_us <= 0) continue;
        const long long from_us = g->now_us, done_us = from_us + c->owed_us / pace(g) + 1;
        hold_steady(g, done_us < until_us ? done_us : until_us);
        c->owed_us -= (g->now_us - from_us) * pace(g);
    }
    hold_steady(g, until_us);
}

/* A zombie has closed its files, and so has left the GPU. */
static int is_running(int pid) {
    char path[64], line[512] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    const int length = read(fd, line, sizeof line - 1);
    close(fd);
    const char *name_end = length > 0 ? strrchr(line, ')') : 0;
    return name_end && name_end[2] != 'Z' && name_end[2] != 'X';
}

static inline void add_client(Gpu *g, int pid, int kind) {
    Client *c = g->clients;
    while (c->pid && c < g->clients + MOST_CLIENTS - 1) c++;
    *c = (Client){pid, kind, 0};
}

static inline void remove_client(Gpu *g, int pid) {
    for (Client *c = g->clients; c < g->clients + MOST_CLIENTS; c++)
        if (c->pid == pid) c->pid = 0;
}

/* flock, because the kernel releases it when its holder is killed. */
static void enter(void) {
    pthread_mutex_lock(&threads);
    flock(state_fd, LOCK_EX);
    for (Gpu *g = state->gpus; g < state->gpus + state->count; g++) {
        advance(g, clock_us(CLOCK_MONOTONIC));
        for (Client *c = g->clients; c < g->clients + MOST_CLIENTS; c++)
            if (c->pid && !is_running(c->pid)) c->pid = 0;
    }
}

static void leave(void) {
    flock(state_fd, LOCK_UN);
    pthread_mutex_unlock(&threads);
}

static inline Client *this_client(Gpu *g) {
    for (Client *c = g->clients; c < g->clients + MOST_CLIENTS; c++)
        if (c->pid == getpid()) return c;
    add_client(g, getpid(), COMPUTE);
    return this_client(g);
}

/* Called between enter() and leave(). Waits until no more than `left_us` of this process's work is still to do. */
static inline void wait_for_work(Gpu *g, double left_us) {
    enum { LONGEST_NAP_US = 50000 }; /* the clock may rise meanwhile */
    while (this_client(g)->owed_us > left_us) {
        const double due_us = (this_client(g)->owed_us - left_us) / pace(g) + 1;
        leave();
        usleep(due_us < LONGEST_NAP_US ? due_us : LONGEST_NAP_US);
        enter();
    }
}
