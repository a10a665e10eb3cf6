/* Looks at and disturbs the stand-in's GPUs, from a test or from inside a workload.
 *   create COUNT | show GPU | set GPU FIELD VALUE [FIELD VALUE…] | mend
 *   burn GPU SECONDS          busy for a while, and idle afterwards
 *   work GPU SECONDS          busy and listed as a compute client, for as long as this process lives
 *   job GPU STEPS MS [loud]   a fixed amount of work, whose steps take MS at the top clock. Loud, it prints each
 *   client GPU PID [KIND]     lists a process until it ends. KIND is compute, graphics, mps or working
 *   leave GPU PID             takes it off the list
 *   fault GPU CALL ACTION TIMES [MILLISECONDS]
 * CALL lacks its "nvmlDevice", and * is every call. ACTION is an NVML code, or -1 to hang, -2 to crash, -3 to succeed
 * without effect, -4 to stall for MILLISECONDS and then answer. TIMES -1 is for ever. */
#include "state.h"

static int set_field(Gpu *g, const char *field, long long number) {
#define SET(name, value) if (!strcmp(field, #name)) return g->name = number, 1;
    FIELDS(SET)
    return 0;
}

static int kind_named(const char *name) {
    if (!strcmp(name, "graphics")) return GRAPHICS;
    if (!strcmp(name, "mps")) return MPS;
    return strcmp(name, "working") ? COMPUTE : WORKING;
}

static void wait_outside(const char *seconds) {
    leave();
    usleep(atof(seconds) * 1e6);
    enter();
}

/* All of it is launched at once, so that a busy host does not slow the GPU. */
static void run_job(Gpu *g, int steps, double step_us, int loud) {
    this_client(g)->owed_us = steps * step_us;
    for (int done = loud ? 1 : steps; done <= steps; done++) {
        wait_for_work(g, (steps - done) * step_us);
        leave();
        if (loud) printf("step %d\n", done), fflush(stdout);
        enter();
    }
}

int main(int argc, char **argv) {
    if (argc < 2 || !open_state()) return 2;
    const char *command = argv[1];
    const int number = argc > 2 ? atoi(argv[2]) : 0;
    Gpu *g = &state->gpus[number % MOST_GPUS];
    enter();
    if (!strcmp(command, "create")) {
        for (g = state->gpus; g < state->gpus + number; g++) {
#define RESET(name, value) g->name = value;
            FIELDS(RESET)
            g->now_us = (clock_us(CLOCK_MONOTONIC) / TICK_US - BUFFER) * TICK_US;
        }
        state->count = number;
    } else if (!strcmp(command, "show")) {
#define SHOW(name, value) printf("\"" #name "\": %lld, ", g->name);
        printf("{");
        FIELDS(SHOW)
        printf("\"clock_mhz\": %lld, \"pace\": %f, \"power_mw\": %lld}\n", clock_mhz(g), pace(g), power_mw(g));
    } else if (!strcmp(command, "set")) {
        for (int i = 3; i + 1 < argc; i += 2)
            if (!set_field(g, argv[i], atoll(argv[i + 1]))) return 2;
    } else if (!strcmp(command, "burn")) {
        g->busy = 1;
        wait_outside(argv[3]);
        g->busy = 0;
    } else if (!strcmp(command, "work")) {
        add_client(g, getpid(), WORKING);
        wait_outside(argv[3]);
        remove_client(g, getpid());
    } else if (!strcmp(command, "job")) {
        run_job(g, atoi(argv[3]), 1000 * atof(argv[4]), argc > 5);
    } else if (!strcmp(command, "client")) {
        add_client(g, atoi(argv[3]), kind_named(argc > 4 ? argv[4] : "compute"));
    } else if (!strcmp(command, "leave")) {
        remove_client(g, atoi(argv[3]));
    } else if (!strcmp(command, "fault")) {
        Fault *f = state->faults;
        while (f->left && f < state->faults + MOST_FAULTS - 1) f++;
        *f = (Fault){.gpu = number, .action = atoi(argv[4]), .left = atoi(argv[5])};
        f->stall_ms = argc > 6 ? atoi(argv[6]) : 0;
        snprintf(f->call, sizeof f->call, "%s", argv[3]);
    } else if (!strcmp(command, "mend")) {
        memset(state->faults, 0, sizeof state->faults);
    } else {
        return 2;
    }
    return 0;
}
