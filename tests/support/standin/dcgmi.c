/* DCGM's `discovery -l` and `dmon -i GPU -e FIELDS -d MILLISECONDS`, over the stand-in's GPUs.
 * It comes first on the PATH, so that no test reaches a real host engine. Its own runs only if GPU 0 has `dcgm` set.
 * It numbers the cards backwards, since DCGM's numbers need not be NVML's. */
#include "state.h"

static void list_gpus(void) {
    const char *rule = "+--------+------------------------------+";
    printf("%d GPUs found.\n%s\n| GPU ID | Device Information |\n%s\n", state->count, rule, rule);
    for (int id = 0; id < state->count; id++) {
        printf("| %d      | Name: NVIDIA Stand-in |\n|        | PCI Bus ID: 00000000:07:00.0 |\n", id);
        printf("|        | Device UUID: " UUID_FORMAT "  |\n%s\n", state->count - 1 - id, rule);
    }
}

static Counters counters_now(int id) {
    enter();
    const Counters counters = state->gpus[state->count - 1 - id].counters;
    leave();
    return counters;
}

static void monitor(int id, int delay_ms) {
    printf("#Entity   GRACT   SMACT   TENSO   DRAMA\nID\nGPU %d     N/A     N/A     N/A     N/A\n", id);
    for (Counters a = counters_now(id), b; state->gpus[0].dcgm && !fflush(stdout); a = b) {
        usleep(1000 * delay_ms);
        b = counters_now(id);
        const double whole = 100 * (b.time_us - a.time_us);
        printf("GPU %d     %.3f   %.3f   %.3f   %.3f\n", id, (b.graphics - a.graphics) / whole, (b.sm - a.sm) / whole,
               (b.tensor - a.tensor) / whole, (b.dram - a.dram) / whole);
    }
}

int main(int argc, char **argv) {
    if (open_state() && state->gpus[0].dcgm) {
        if (argc == 3 && !strcmp(argv[1], "discovery")) return list_gpus(), 223; /* as the real one can, after a whole table */
        if (argc != 8 || strcmp(argv[1], "dmon") || strcmp(argv[5], "1001,1002,1004,1005")) return 2;
        monitor(atoi(argv[3]), atoi(argv[7]));
    }
    puts("Error: unable to establish a connection to the specified host: localhost");
    return 1;
}
