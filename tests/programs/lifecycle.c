// Processes that exec, fork, exit and take signals while they hold a device.
// flags: -libverbs -pthread
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>

#include "verbs.h"

static struct ibv_context *context;

static void traffic(void)
{
    CHECK(ibv_close_device(open_and_use()) == 0);
}

static void exit_without_closing(void)
{
    create_endpoint(open_and_use(), NULL);
}

static void expect_no_child(void)
{
    CHECK(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
}

static void exec(void)
{
    exit_without_closing();
    CHECK(execl("/proc/self/exe", "lifecycle", "after-exec", NULL) == 0);
}

// Nothing is mapped, so the first program's delegate outlives it for a moment. It must not serve the second.
static void exec_at_once(void)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    CHECK(pd && can_register(pd, KIB));
    CHECK(execl("/proc/self/exe", "lifecycle", "traffic", NULL) == 0);
}

static void after_exec(void)
{
    wait_for_test();
    traffic();
    expect_no_child();
}

static void *outlive_main_thread(void *main_thread)
{
    CHECK(pthread_join((pthread_t)main_thread, NULL) == 0);
    check_traffic(context);
    traffic();
    finish();
    return NULL;
}

static void main_thread_ends(void)
{
    pthread_t thread;
    context = open_and_use();
    CHECK(pthread_create(&thread, NULL, outlive_main_thread, (void *)pthread_self()) == 0);
    pthread_exit(NULL);
}

static void *open_in_thread(void *unused)
{
    context = open_and_use();
    return unused;
}

static void opening_thread_ends(void)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, open_in_thread, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    check_traffic(context);
}

// As PID 1, this inherits whatever the child leaves, and reaps none of it.
static void child_exits_without_closing(void)
{
    pid_t child = fork();
    if (child == 0) {
        exit_without_closing();
        _exit(0);
    }
    expect_success_of(child);
}

static void fork_and_share(void)
{
    context = open_and_use();
    pid_t child = fork();
    if (child == 0) {
        check_receives(context);
        _exit(0);
    }
    check_traffic(context);
    expect_success_of(child);
    check_traffic(context);
}

static void fork_with_registered_memory(void)
{
    context = open_device();
    struct endpoint from = create_endpoint(context, NULL), to = create_endpoint(context, NULL);
    connect_endpoints(from, to);
    CHECK(from.mr = register_memory(from.pd, calloc(1, MESSAGE_SIZE), MESSAGE_SIZE));

    int written[2], sent[2];
    char byte = 0;
    CHECK(pipe(written) == 0 && pipe(sent) == 0);
    pid_t child = fork();
    if (child == 0) {
        memset(message_of(from), 0xcc, MESSAGE_SIZE);
        CHECK(write(written[1], &byte, 1) == 1 && read(sent[0], &byte, 1) == 1);
        CHECK(message_of(from)[0] == 0xcc);
        _exit(0);
    }
    CHECK(read(written[0], &byte, 1) == 1);
    transfer(from, to);
    CHECK(write(sent[1], &byte, 1) == 1);
    expect_success_of(child);
    transfer(from, to);
}

static void daemonize(void)
{
    int parent_alive[2];
    char byte;
    context = open_and_use();
    CHECK(pipe(parent_alive) == 0);
    if (fork() != 0)
        _exit(0);
    close(parent_alive[1]);
    CHECK(daemon(1, 1) == 0);
    CHECK(read(parent_alive[0], &byte, 1) == 0);
    check_receives(context);
}

static void kill_every_child(void)
{
    DIR *tasks = opendir("/proc/self/task");
    CHECK(tasks);
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300];
        snprintf(path, sizeof path, "/proc/self/task/%s/children", task->d_name);
        FILE *children = task->d_name[0] == '.' ? NULL : fopen(path, "r");
        if (!children)
            continue;
        for (pid_t child; fscanf(children, "%d", &child) == 1;)
            if (kill(child, SIGKILL) == 0)
                fprintf(stderr, "killed %d\n", child);
        fclose(children);
    }
    closedir(tasks);
}

static void kill_children(void)
{
    context = open_device();
    struct endpoint from = create_endpoint(context, NULL), to = create_endpoint(context, NULL);
    connect_endpoints(from, to);
    for (int round = 0; round < 3; round++) {
        kill_every_child();
        transfer(from, to);
        check_traffic(context);
    }
}

static volatile sig_atomic_t signals_seen;

static void count_signal(int number)
{
    (void)number;
    signals_seen++;
}

// Without SA_RESTART, so that an interrupted call shows.
static void count_signals(int number)
{
    CHECK(sigaction(number, &(struct sigaction){.sa_handler = count_signal}, NULL) == 0);
}

static void system_and_wait(void)
{
    count_signals(SIGCHLD);
    context = open_and_use();
    expect_no_child();
    CHECK(system("exit 7") == 7 << 8);
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    CHECK(TEMP_FAILURE_RETRY(wait(NULL)) == child);
    CHECK(wait(NULL) == -1 && errno == ECHILD);
    check_traffic(context);
    CHECK(ibv_close_device(context) == 0);
    printf("SIGCHLD came %d times\n", signals_seen);
}

static void work_until_interrupted(int progress)
{
    CHECK(setpgid(0, 0) == 0);
    count_signals(SIGINT);
    context = open_and_use();
    while (!signals_seen) {
        CHECK(write(progress, "", 1) == 1);
        check_traffic(context);
    }
    check_traffic(context);
    printf("SIGINT came %d times\n", signals_seen);
}

// Does to a busy job what a shell does on ^Z, fg and ^C.
static void job_control(void)
{
    int progress[2], status;
    char bytes[4096];
    CHECK(pipe(progress) == 0);
    pid_t job = fork();
    if (job == 0) {
        work_until_interrupted(progress[1]);
        _exit(0);
    }
    close(progress[1]);
    for (int round = 0; round < 6; round++) {
        CHECK(read(progress[0], bytes, sizeof bytes) > 0);
        CHECK(killpg(job, round % 2 ? SIGSTOP : SIGTSTP) == 0);
        CHECK(waitpid(job, &status, WUNTRACED) == job && WIFSTOPPED(status));
        CHECK(killpg(job, SIGCONT) == 0);
    }
    CHECK(killpg(job, SIGINT) == 0);
    expect_success_of(job);
}

// A profiler's timer. The driver's calls never fail with EINTR.
static void timer_signals(void)
{
    context = open_device();
    count_signals(SIGALRM);
    struct timeval period = {.tv_usec = 4000};
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL) == 0);
    while (signals_seen < 100) {
        struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
        CHECK(channel && ibv_destroy_comp_channel(channel) == 0);
        check_traffic(context);
    }
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"traffic", traffic},
        {"exit-without-closing", exit_without_closing},
        {"child-exits-without-closing", child_exits_without_closing},
        {"exec", exec},
        {"exec-at-once", exec_at_once},
        {"after-exec", after_exec},
        {"main-thread-ends", main_thread_ends},
        {"opening-thread-ends", opening_thread_ends},
        {"fork", fork_and_share},
        {"fork-with-registered-memory", fork_with_registered_memory},
        {"daemonize", daemonize},
        {"kill-children", kill_children},
        {"system-and-wait", system_and_wait},
        {"job-control", job_control},
        {"timer-signals", timer_signals},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
