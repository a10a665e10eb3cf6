/* A stand-in libnvidia-ml.so.1 for the GPUs of state.h. Every setter call is appended to $STANDIN_STATE.calls. */
#include "state.h"

#include <math.h>
#include <signal.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, LOST = 15 };
typedef unsigned U;
typedef unsigned long long ULL;

static int index_of(const Gpu *g) { return g - state->gpus; }

/* Like a call into the kernel, it is not cut short by a signal. */
static void wait_ms(long long milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000};
    while (milliseconds && nanosleep(&left, &left)) continue;
}

static int fault(const char *call, Gpu *g) {
    int action = g->lost ? LOST : OK, stall_ms = 0;
    for (Fault *f = state->faults; f < state->faults + MOST_FAULTS && !action; f++)
        if (f->left && f->gpu == index_of(g) && (f->call[0] == '*' || !strcmp(f->call, call + strlen("nvmlDevice")))) {
            f->left -= f->left > 0;
            action = f->action;
            stall_ms = f->stall_ms;
        }
    if (action == HANG || action == CRASH || action == STALL) leave();
    if (action == CRASH) raise(SIGSEGV);
    while (action == HANG) sleep(1000);
    if (action != STALL) return action;
    wait_ms(stall_ms);
    enter();
    return OK;
}

#define CALL(body) CALL_AS(__func__, body)
#define CALL_AS(name, body)                  \
    {                                        \
        enter();                             \
        int status = fault(name, g);         \
        if (!status) { body; }               \
        leave();                             \
        return status == IGNORE ? OK : status; \
    }
#define GETTER(name, type, value) int nvmlDevice##name(Gpu *g, type *out) CALL(*out = (value))
#define NEEDS(condition, code) if (!(condition)) status = code; else
#define SETTER(a, b, body) { record(__func__, g, a, b); CALL(body) }

static void record(const char *call, Gpu *g, U a, U b) {
    char path[4096];
    snprintf(path, sizeof path, "%s.calls", getenv("STANDIN_STATE"));
    FILE *file = fopen(path, "ae");
    if (file) fprintf(file, "%d %s %u %u\n", index_of(g), call + strlen("nvmlDevice"), a, b), fclose(file);
}

static int is_clock(const Gpu *g, U mhz) { return listed_at_most_mhz(g, mhz) == mhz; }
static int is_memory_clock(const Gpu *g, U mhz) { return mhz && (mhz == g->top_memory_mhz || mhz == g->low_memory_mhz); }
static int has_lock(const Gpu *g) { return g->architecture >= 5; }
static int has_memory_lock(const Gpu *g) { return g->architecture >= 7 && g->architecture != 9; }

int nvmlInitWithFlags(U flags) {
    static int started;
    if (!open_state() || !state->count || state->gpus[0].absent) return NO_DRIVER;
    if (!started) wait_ms(state->gpus[0].start_ms);
    started = 1;
    return OK;
}

int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, U size) { return snprintf(out, size, "%lld.0", state->gpus[0].driver), OK; }
int nvmlDeviceGetCount_v2(U *out) { return *out = state->count, OK; }

int nvmlDeviceGetHandleByIndex_v2(U index, Gpu **out) {
    return index >= (U)state->count ? INVALID : (*out = &state->gpus[index])->lost ? LOST : OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **out) {
    int index;
    if (sscanf(uuid, UUID_FORMAT, &index) != 1 || index >= state->count) return NOT_FOUND;
    for (int other = 0; other < state->count; other++)
        if (state->gpus[other].lost) return LOST; /* whichever card was asked for */
    return nvmlDeviceGetHandleByIndex_v2(index, out);
}

int nvmlDeviceGetUUID(Gpu *g, char *out, U size) {
    if (((char *)g - (char *)state->gpus) % sizeof *g)
        return snprintf(out, size, "MIG-57a2d100-0000-0000-0000-%012d", (int)(((char *)g - (char *)state->gpus) / sizeof *g)), OK;
    CALL(snprintf(out, size, UUID_FORMAT, index_of(g)))
}

static const char *name_of(const Gpu *g) {
    if (g->garbled_name) return "\xf8\x95\xa0\x81\x8e\xf8\x91\x80\x81\x89";
    return g->architecture == 9 ? "Stand-in GPU" : "Older stand-in GPU";
}

static ULL event_bits(const Gpu *g) {
    const int held = g->lock_mhz || (is_busy(g) && g->app_graphics_mhz != g->top_mhz);
    return g->reasons | (held && g->driver < 580 ? 2 : 0) | (clock_mhz(g) < aimed_mhz(g) ? 4 : 0);
}

/* On an H100 it reads about 1.3 times the share of the bandwidth that is in use. */
static U memory_utilization_pct(const Gpu *g) {
    const double pct = g->memory_util_pct && is_busy(g) ? g->memory_util_pct : 1.3 * g->dram_pct * pace(g);
    return pct < 100 ? pct + 0.5 : 100;
}

int nvmlDeviceGetName(Gpu *g, char *out, U size) CALL(snprintf(out, size, "%s", name_of(g)))
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *g, U index, void **out) CALL(NEEDS(g->mig && !index, NOT_FOUND) *out = &g->mig_instance)
int nvmlDeviceGetMaxClockInfo(Gpu *g, U kind, U *out) CALL(*out = kind == 2 ? g->top_memory_mhz : g->top_mhz)
GETTER(GetMaxMigDeviceCount, U, 7)
GETTER(GetMinorNumber, U, g->minor < 0 ? index_of(g) : g->minor)
GETTER(GetIndex, U, index_of(g))
GETTER(GetArchitecture, U, g->architecture)
GETTER(GetPowerManagementLimit, U, g->limit_mw)
GETTER(GetPowerManagementDefaultLimit, U, g->max_limit_mw)
GETTER(GetEnforcedPowerLimit, U, enforced_mw(g))
GETTER(GetPowerUsage, U, g->shown_mw)
GETTER(GetPersistenceMode, U, g->persistence)
GETTER(GetComputeMode, U, g->compute_mode)
GETTER(GetTotalEnergyConsumption, ULL, g->shown_uj / 1000)
GETTER(GetCurrentClocksEventReasons, ULL, event_bits(g))
int nvmlDeviceGetMemoryInfo(Gpu *g, ULL *out) CALL(out[0] = 80ULL << 30; out[2] = g->used_mb << 20)
int nvmlDeviceWorkloadPowerProfileGetCurrentProfiles(Gpu *g, U *out)
    CALL(NEEDS(g->power_profile >= 0, NOT_SUPPORTED) out[1 + 2 * 8] = 1 << g->power_profile)
int nvmlDeviceGetMigMode(Gpu *g, U *now, U *next) CALL(*now = *next = g->mig)
int nvmlDeviceGetUtilizationRates(Gpu *g, U *out) CALL(out[0] = 100 * is_busy(g); out[1] = memory_utilization_pct(g))
int nvmlDeviceGetTemperature(Gpu *g, U sensor, U *out) CALL(*out = g->temperature_c)
int nvmlDeviceGetPowerManagementLimitConstraints(Gpu *g, U *low, U *high) CALL(*low = g->min_limit_mw; *high = g->max_limit_mw)
int nvmlDeviceGetApplicationsClock(Gpu *g, U kind, U *out) CALL(*out = kind == 2 ? g->app_memory_mhz : g->app_graphics_mhz)
int nvmlDeviceGetDefaultApplicationsClock(Gpu *g, U kind, U *out) CALL(*out = kind == 2 ? g->top_memory_mhz : g->top_mhz)

int nvmlDeviceGetClockInfo(Gpu *g, U kind, U *out) CALL(*out = kind == 2 ? memory_mhz(g) : clock_mhz(g))

int nvmlDeviceGetSupportedMemoryClocks(Gpu *g, U *count, U *out)
    CALL(NEEDS(out, TOO_SMALL) { out[0] = g->top_memory_mhz; if (g->low_memory_mhz) out[1] = g->low_memory_mhz; }
         *count = g->low_memory_mhz ? 2 : 1)

int nvmlDeviceGetSupportedGraphicsClocks(Gpu *g, U memory_mhz, U *count, U *out)
    CALL(NEEDS(out, TOO_SMALL) for (int i = 0; i <= g->clock_steps; i++) out[i] = listed_mhz(g, g->clock_steps - i);
         *count = g->clock_steps + 1)

typedef struct { U id, scope; long long stamp_us, latency_us; U type, status; ULL value; } Field;

int nvmlDeviceGetFieldValues(Gpu *g, int count, Field *out)
    CALL(for (Field *f = out; f < out + count; f++) { f->status = f->id == 186 ? OK : NOT_SUPPORTED; f->type = 1; f->value = g->shown_mw; })

typedef struct { ULL stamp_us, value; } Sample;

static int samples(Gpu *g, ULL after_us, U *count, Sample *out) {
    const long long last = g->now_us / TICK_US, epoch_us = clock_us(CLOCK_REALTIME) - clock_us(CLOCK_MONOTONIC);
    U found = 0;
    for (long long tick = last - BUFFER + 1; out && tick <= last && found < *count; tick++)
        if ((ULL)(tick * TICK_US + epoch_us) > after_us + TICK_US / 2)
            out[found++] = (Sample){tick * TICK_US + epoch_us, g->samples_mw[tick % BUFFER]};
    *count = out ? found : BUFFER;
    return *count ? OK : NOT_FOUND;
}

int nvmlDeviceGetSamples(Gpu *g, U kind, ULL after_us, U *type, U *count, Sample *out)
    CALL(*type = 1; status = samples(g, after_us, count, out))

typedef struct { U pid; ULL memory; U instance, compute_instance; } Process;

static int processes(const Gpu *g, int kind, U *count, Process *out) {
    U pids[MOST_CLIENTS + 1], found = 0;
    if (kind == COMPUTE && g->foreign_pid) pids[found++] = g->foreign_pid;
    for (const Client *c = g->clients; c < g->clients + MOST_CLIENTS; c++)
        if (c->pid && (c->kind == WORKING ? COMPUTE : c->kind) == kind) pids[found++] = c->pid;
    const int fits = found <= (out ? *count : 0);
    for (U i = 0; fits && i < found; i++) out[i] = (Process){.pid = pids[i]};
    *count = found;
    return fits ? OK : TOO_SMALL;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *g, U *count, Process *out) CALL(status = processes(g, COMPUTE, count, out))
int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu *g, U *count, Process *out) CALL(status = processes(g, GRAPHICS, count, out))
int nvmlDeviceGetMPSComputeRunningProcesses_v3(Gpu *g, U *count, Process *out) CALL(status = processes(g, MPS, count, out))

typedef struct { U pid; ULL stamp_us; U sm, memory, encoder, decoder; } ProcessSample;

static int process_samples(const Gpu *g, U *count, ProcessSample *out) {
    U found = 0;
    for (const Client *c = g->clients; c < g->clients + MOST_CLIENTS; c++) {
        if (!c->pid || (c->kind != WORKING && c->owed_us <= 0)) continue;
        if (out && found < *count) out[found] = (ProcessSample){c->pid, clock_us(CLOCK_REALTIME), 50};
        found++;
        if (c->kind != WORKING) break; /* the others' launched work waits */
    }
    const int fits = out && found <= *count;
    *count = found;
    return !found ? NOT_FOUND : fits ? OK : TOO_SMALL;
}

int nvmlDeviceGetProcessUtilization(Gpu *g, ProcessSample *out, U *count, ULL after_us) CALL(status = process_samples(g, count, out))

int nvmlDeviceSetPowerManagementLimit(Gpu *g, U mw)
    SETTER(mw, 0, NEEDS(mw >= g->min_limit_mw && mw <= g->max_limit_mw, INVALID) g->limit_mw = mw)

int nvmlDeviceResetApplicationsClocks(Gpu *g) SETTER(0, 0, g->app_memory_mhz = g->top_memory_mhz; g->app_graphics_mhz = g->top_mhz)
int nvmlDeviceResetGpuLockedClocks(Gpu *g) SETTER(0, 0, NEEDS(has_lock(g), NOT_SUPPORTED) g->lock_mhz = g->lock_floor_mhz = 0)
int nvmlDeviceResetMemoryLockedClocks(Gpu *g) SETTER(0, 0, NEEDS(has_memory_lock(g), NOT_SUPPORTED) g->memory_lock_mhz = 0)

int nvmlDeviceSetApplicationsClocks(Gpu *g, U memory, U graphics)
    SETTER(memory, graphics, NEEDS(is_memory_clock(g, memory) && is_clock(g, graphics), INVALID) { g->app_memory_mhz = memory; g->app_graphics_mhz = graphics; })

int nvmlDeviceSetGpuLockedClocks(Gpu *g, U low, U high)
    SETTER(low, high, NEEDS(has_lock(g), NOT_SUPPORTED) NEEDS(is_clock(g, high), INVALID) { g->lock_mhz = high; g->lock_floor_mhz = low < high ? low : 0; })

int nvmlDeviceSetMemoryLockedClocks(Gpu *g, U low, U high)
    SETTER(low, high, NEEDS(has_memory_lock(g), NOT_SUPPORTED) NEEDS(is_memory_clock(g, high), INVALID) g->memory_lock_mhz = high)

/* GPM. Faults name these calls GpmQueryDeviceSupport, GpmSampleGet and GpmMetricsGet. */
typedef struct { Gpu *gpu; Counters counters; } GpmSample;
typedef struct { U id, status; double value; char *names[3]; } GpmMetric;
typedef struct { U version, count; GpmSample *first, *second; GpmMetric metrics[]; } GpmQuery;
enum { GPM_REFRESH_US = 100000, WRONG_VERSION = 25 };

static int has_gpm(const Gpu *g) { return g->architecture >= 9 && g->gpm; }

static void gpm_metric(const Counters *from, const Counters *to, GpmMetric *metric) {
    const double time_us = to->time_us - from->time_us;
    double sum = 0;
    metric->status = metric->id <= 13 ? OK : NOT_SUPPORTED;
    if (metric->id == 1) sum = to->graphics - from->graphics;
    if (metric->id == 2) sum = to->sm - from->sm;
    if (metric->id == 3) sum = (to->sm - from->sm) / 2;
    if (metric->id == 4) metric->status = NOT_SUPPORTED; /* one metric can fail while the call succeeds */
    if (metric->id == 5) sum = to->tensor - from->tensor;
    if (metric->id == 10) sum = to->dram - from->dram;
    metric->value = time_us < GPM_REFRESH_US ? NAN : sum / time_us;
}

int nvmlGpmSampleAlloc(GpmSample **out) { return *out = calloc(1, sizeof **out), OK; }
int nvmlGpmSampleFree(GpmSample *sample) { return free(sample), OK; }
int nvmlGpmSetStreamingEnabled(Gpu *g, U on) { return record("nvmlDeviceGpmSetStreamingEnabled", g, on, 0), OK; }

int nvmlGpmQueryDeviceSupport(Gpu *g, U *out)
    CALL_AS("nvmlDeviceGpmQueryDeviceSupport", NEEDS(out[0] == 1, WRONG_VERSION) out[1] = has_gpm(g))

int nvmlGpmSampleGet(Gpu *g, GpmSample *out)
    CALL_AS("nvmlDeviceGpmSampleGet", NEEDS(has_gpm(g), NOT_SUPPORTED) { out->gpu = g; out->counters = g->counters; })

int nvmlGpmMetricsGet(GpmQuery *query) {
    if (query->version != 1) return WRONG_VERSION;
    Gpu *g = query->first->gpu;
    if (!g || g != query->second->gpu) return INVALID;
    CALL_AS("nvmlDeviceGpmMetricsGet",
            for (U i = 0; i < query->count; i++) gpm_metric(&query->first->counters, &query->second->counters, &query->metrics[i]))
}

/* Not NVML's: for a job written in Python. It launches work, as time at the top clock, and waits for it. */
void standin_work(int gpu, int microseconds) {
    open_state();
    enter();
    this_client(&state->gpus[gpu])->owed_us = microseconds;
    wait_for_work(&state->gpus[gpu], 0);
    leave();
}
