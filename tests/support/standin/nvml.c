/* A stand-in libnvidia-ml.so.1 with an H100's clocks. Every setter call is appended to $STANDIN_STATE.calls. */
#include "state.h"

#include <signal.h>

#ifndef UUID_PREFIX
#define UUID_PREFIX "GPU-57a2d100-"
#endif

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, LOST = 15 };
typedef unsigned U;
typedef unsigned long long ULL;

static int index_of(const Gpu *g) { return g - state->gpus; }

static int fault(const char *call, Gpu *g) {
    int action = g->lost ? LOST : OK;
    for (Fault *f = state->faults; f < state->faults + MOST_FAULTS && !action; f++)
        if (f->left && f->gpu == index_of(g) && !strcmp(f->call, call + strlen("nvmlDevice"))) {
            f->left -= f->left > 0;
            action = f->action;
        }
    if (action == HANG || action == CRASH) leave();
    if (action == CRASH) raise(SIGSEGV);
    while (action == HANG) sleep(1000);
    return action;
}

#define CALL(body)                           \
    {                                        \
        enter();                             \
        int status = fault(__func__, g);     \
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

static int is_clock(U mhz) { return mhz >= 345 && mhz <= 1980 && mhz % 15 == 0; }
static int is_memory_clock(U mhz) { return mhz == 2619 || mhz == 1593; }

int nvmlInitWithFlags(U flags) { return open_state() && state->count ? OK : NO_DRIVER; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, U size) { return snprintf(out, size, "%lld.0", state->gpus[0].driver), OK; }
int nvmlDeviceGetCount_v2(U *out) { return *out = state->count, OK; }

int nvmlDeviceGetHandleByIndex_v2(U index, Gpu **out) {
    return index >= (U)state->count ? INVALID : (*out = &state->gpus[index])->lost ? LOST : OK;
}

int nvmlDeviceGetUUID(Gpu *g, char *out, U size) CALL(snprintf(out, size, UUID_PREFIX "0000-0000-0000-%012d", index_of(g)))
int nvmlDeviceGetName(Gpu *g, char *out, U size) CALL(snprintf(out, size, g->architecture == 9 ? "Stand-in GPU" : "Older stand-in GPU"))
GETTER(GetArchitecture, U, g->architecture)
GETTER(GetPowerManagementLimit, U, g->limit_mw)
GETTER(GetPowerManagementDefaultLimit, U, 700000)
GETTER(GetEnforcedPowerLimit, U, enforced_mw(g))
GETTER(GetPowerUsage, U, g->shown_mw)
GETTER(GetPersistenceMode, U, g->persistence)
GETTER(GetTotalEnergyConsumption, ULL, g->shown_uj / 1000)
GETTER(GetCurrentClocksEventReasons, ULL, g->reasons | (clock_mhz(g) < asked_mhz(g) ? 4 : 0))
GETTER(GetMemoryInfo, ULL, 80ULL << 30)
int nvmlDeviceGetMigMode(Gpu *g, U *now, U *next) CALL(*now = *next = g->mig)
int nvmlDeviceGetUtilizationRates(Gpu *g, U *out) CALL(out[0] = out[1] = 100 * g->busy)
int nvmlDeviceGetTemperature(Gpu *g, U sensor, U *out) CALL(*out = g->temperature_c)
int nvmlDeviceGetPowerManagementLimitConstraints(Gpu *g, U *low, U *high) CALL(*low = 200000; *high = 700000)
int nvmlDeviceGetApplicationsClock(Gpu *g, U kind, U *out) CALL(*out = kind == 2 ? g->app_memory_mhz : g->app_graphics_mhz)
int nvmlDeviceGetDefaultApplicationsClock(Gpu *g, U kind, U *out) CALL(*out = kind == 2 ? 2619 : 1980)

int nvmlDeviceGetClockInfo(Gpu *g, U kind, U *out)
    CALL(*out = kind != 2 ? clock_mhz(g) : g->memory_lock_mhz ? g->memory_lock_mhz : g->app_memory_mhz)

int nvmlDeviceGetSupportedMemoryClocks(Gpu *g, U *count, U *out)
    CALL(NEEDS(out, TOO_SMALL) { out[0] = 2619; out[1] = 1593; } *count = 2)

int nvmlDeviceGetSupportedGraphicsClocks(Gpu *g, U memory_mhz, U *count, U *out)
    CALL(NEEDS(out, TOO_SMALL) for (int i = 0; i < 110; i++) out[i] = 1980 - 15 * i; *count = 110)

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

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *g, U *count, U *out)
    CALL(NEEDS(out || !g->foreign_pid, TOO_SMALL) if (out) out[0] = g->foreign_pid; *count = g->foreign_pid != 0)

int nvmlDeviceSetPowerManagementLimit(Gpu *g, U mw) SETTER(mw, 0, NEEDS(mw >= 200000 && mw <= 700000, INVALID) g->limit_mw = mw)
int nvmlDeviceResetApplicationsClocks(Gpu *g) SETTER(0, 0, g->app_memory_mhz = 2619; g->app_graphics_mhz = 1980)
int nvmlDeviceResetGpuLockedClocks(Gpu *g) SETTER(0, 0, NEEDS(g->architecture >= 5, NOT_SUPPORTED) g->lock_mhz = 0)
int nvmlDeviceResetMemoryLockedClocks(Gpu *g) SETTER(0, 0, NEEDS(g->architecture == 7, NOT_SUPPORTED) g->memory_lock_mhz = 0)

int nvmlDeviceSetApplicationsClocks(Gpu *g, U memory, U graphics)
    SETTER(memory, graphics, NEEDS(is_memory_clock(memory) && is_clock(graphics), INVALID) { g->app_memory_mhz = memory; g->app_graphics_mhz = graphics; })

int nvmlDeviceSetGpuLockedClocks(Gpu *g, U low, U high)
    SETTER(low, high, NEEDS(g->architecture >= 5, NOT_SUPPORTED) NEEDS(is_clock(high), INVALID) g->lock_mhz = high)

int nvmlDeviceSetMemoryLockedClocks(Gpu *g, U low, U high)
    SETTER(low, high, NEEDS(g->architecture == 7, NOT_SUPPORTED) NEEDS(is_memory_clock(high), INVALID) g->memory_lock_mhz = high)
