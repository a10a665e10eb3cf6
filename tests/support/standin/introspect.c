/* A job that writes down all that it can learn of its surroundings: introspect FOLDER BYTES END
 * It prints BYTES to each stream, copies a line from its input, and notes every signal until FOLDER/go exists.
 * Then it exits with status END, or if that is negative dies of that signal. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

extern char **environ;
static FILE *report;

static void describe_descriptors(const int *is_open) {
    for (int fd = 0; fd < 256; fd++) {
        struct termios modes;
        struct winsize size;
        if (!is_open[fd]) continue;
        fprintf(report, "fd %d, terminal %d\n", fd, isatty(fd));
        if (tcgetattr(fd, &modes) || ioctl(fd, TIOCGWINSZ, &size)) continue;
        fprintf(report, "modes %x %x %x, %d x %d\n", modes.c_iflag, modes.c_oflag, modes.c_lflag, size.ws_row, size.ws_col);
    }
}

static void describe_process(void) {
    char folder[4096];
    sigset_t blocked;
    struct sigaction action;
    struct rlimit limit;
    for (char **entry = environ; *entry; entry++) fprintf(report, "env %s\n", *entry);
    for (int kind = 0; kind < RLIMIT_NLIMITS; kind++)
        if (!getrlimit(kind, &limit)) fprintf(report, "limit %d %lu %lu\n", kind, limit.rlim_cur, limit.rlim_max);
    sigprocmask(SIG_BLOCK, 0, &blocked);
    for (int number = 1; number < NSIG; number++) {
        if (sigismember(&blocked, number) > 0) fprintf(report, "blocked %d\n", number);
        if (!sigaction(number, 0, &action) && action.sa_handler == SIG_IGN) fprintf(report, "ignored %d\n", number);
    }
    const char *cwd = getcwd(folder, sizeof folder);
    fprintf(report, "umask %o, nice %d, user %d, in %s\n", umask(0), nice(0), getuid(), cwd ? cwd : "no folder");
}

int main(int argc, char **argv) {
    char path[4096], letter;
    int is_open[256];
    for (int fd = 0; fd < 256; fd++) is_open[fd] = fcntl(fd, F_GETFD) >= 0;
    snprintf(path, sizeof path, "%s/report", argv[1]);
    const int first_fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0666);
    report = fdopen(fcntl(first_fd, F_DUPFD, 20), "w");
    close(first_fd);
    setvbuf(report, 0, _IOLBF, 0);
    describe_descriptors(is_open);
    describe_process();

    sigset_t every;
    sigfillset(&every);
    sigprocmask(SIG_BLOCK, &every, 0);
    for (int line = 0; line < atoi(argv[2]) / 10; line++)
        for (int fd = 1; fd <= 2; fd++) dprintf(fd, "%d %7d\n", fd, line);
    fprintf(report, "ready\n");
    while (read(0, &letter, 1) == 1 && letter != '\n') fprintf(report, "read %c\n", letter);

    snprintf(path, sizeof path, "%s/go", argv[1]);
    for (siginfo_t info; access(path, F_OK);)
        if (sigtimedwait(&every, &info, &(struct timespec){0, 10000000}) > 0)
            fprintf(report, "signal %d, value %d\n", info.si_signo, info.si_code == SI_QUEUE ? info.si_int : 0);
    const int end = atoi(argv[3]);
    if (end >= 0) return end;
    signal(-end, SIG_DFL);
    raise(-end);
    sigemptyset(&every);
    sigaddset(&every, -end);
    return sigprocmask(SIG_UNBLOCK, &every, 0);
}
