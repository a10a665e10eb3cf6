/* Looks at and disturbs the stand-in's GPUs, from a test or from inside a workload.
 *   create COUNT | show GPU | set GPU FIELD VALUE | burn GPU SECONDS | fault GPU CALL ACTION TIMES | mend
 * ACTION is an NVML code, or -1 to hang, -2 to crash, -3 to succeed without effect. TIMES -1 is for ever. */
#include "state.h"

int main(int argc, char **argv) {
    if (argc < 2 || !open_state()) return 2;
    const int number = argc > 2 ? atoi(argv[2]) : 0;
    Gpu *g = &state->gpus[number % MOST_GPUS];
    enter();
    if (!strcmp(argv[1], "create")) {
        for (g = state->gpus; g < state->gpus + number; g++) {
#define RESET(name, value) g->name = value;
            FIELDS(RESET)
            g->now_us = (clock_us(CLOCK_MONOTONIC) / TICK_US - BUFFER) * TICK_US;
        }
        state->count = number;
    } else if (!strcmp(argv[1], "show")) {
#define SHOW(name, value) printf("\"" #name "\": %lld, ", g->name);
        printf("{");
        FIELDS(SHOW)
        printf("\"clock_mhz\": %lld}\n", clock_mhz(g));
    } else if (!strcmp(argv[1], "set")) {
#define SET(name, value) if (!strcmp(argv[3], #name)) return g->name = atoll(argv[4]), 0;
        FIELDS(SET)
        return 2;
    } else if (!strcmp(argv[1], "burn")) {
        g->busy = 1;
        leave();
        usleep(atof(argv[3]) * 1e6);
        enter();
        g->busy = 0;
    } else if (!strcmp(argv[1], "fault")) {
        Fault *f = state->faults;
        while (f->left && f < state->faults + MOST_FAULTS - 1) f++;
        *f = (Fault){.gpu = number, .action = atoi(argv[4]), .left = atoi(argv[5])};
        snprintf(f->call, sizeof f->call, "%s", argv[3]);
    } else {
        memset(state->faults, 0, sizeof state->faults);
    }
    return 0;
}
