// Runs checked traffic on one connection, makes new objects and reads /sys, until it is killed.
// It prints a line for each round, and exits at the first failure.
// flags: -libverbs
#include "verbs.h"

static void check_sysfs(void)
{
    char state[32] = "";
    FILE *file = fopen("/sys/class/infiniband/rxe0/ports/1/state", "r");
    CHECK(file && fgets(state, sizeof state, file) && strstr(state, "ACTIVE"));
    fclose(file);
}

int main(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct ibv_context *context = open_device();
    struct endpoint one = create_endpoint(context, NULL), other = create_endpoint(context, NULL);
    connect_endpoints(one, other);
    for (unsigned round = 1;; round++) {
        transfer(one, other);
        CHECK(can_register(one.pd, MESSAGE_SIZE));
        check_sysfs();
        printf("round %u\n", round);
        usleep(500 * 1000);
    }
}
