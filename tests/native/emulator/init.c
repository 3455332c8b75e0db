// The emulated machine's only process besides the tests. It runs each line of /commands until one
// fails, reports the last status on the serial console, and resets the machine, which ends Bochs.
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

static int run(char *line) {
    enum { MOST_WORDS = 63 };
    char *words[MOST_WORDS + 1] = {strtok(line, " \n")};
    for (int i = 1; i < MOST_WORDS && words[i - 1]; i++) words[i] = strtok(NULL, " \n");
    pid_t child = fork();
    if (child == 0) {
        execv(words[0], words);
        perror(words[0]);
        _exit(127);
    }
    int status = -1;
    waitpid(child, &status, 0);
    return status;
}

int main(void) {
    mkdir("/proc", 0555);
    mount("proc", "/proc", "proc", 0, NULL);
    FILE *commands = fopen("/commands", "r");
    int status = commands ? 0 : -1;
    char line[1024];
    while (status == 0 && fgets(line, sizeof line, commands)) status = run(line);
    printf("wait status %d\n", status);
    fflush(stdout);
    tcdrain(STDOUT_FILENO);
    return reboot(RB_AUTOBOOT);
}
