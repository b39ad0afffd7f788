// Takes all that a policy allows, and prints how much that was.
// flags: -libverbs
#include <signal.h>

#include "verbs.h"

#define MOST 64

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_ah_attr route = {.is_global = 1, .port_num = PORT, .grh.sgid_index = GID_INDEX};

static void *make_pd(void) { return ibv_alloc_pd(context); }
static void *make_cq(void) { return ibv_create_cq(context, 4, NULL, NULL, 0); }
static void *make_mr(void) { return register_memory(pd, map_memory(4 * KIB, 0), 4 * KIB); }
static void *make_mib(void) { return register_memory(pd, map_memory(MIB, 0), MIB); }
static void *make_ah(void) { return ibv_create_ah(pd, &route); }
static void *make_mw(void) { return ibv_alloc_mw(pd, IBV_MW_TYPE_1); }
static void *make_file(void) { return ibv_open_device(context->device); }

static void *make_qp(void)
{
    return ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC});
}

static void *make_srq(void)
{
    return ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1, .max_sge = 1}});
}

// Makes objects until that fails. Returns their number, and leaves errno set.
static int fill(void *(*make)(void), void **made)
{
    int count = 0;
    while (count < MOST && (made[count] = make()))
        count++;
    return count;
}

// Twice, to show that destroying them gave all back. `held` of the kind exist already.
#define MEASURE(name, make, destroy, held)                                           \
    for (int pass = 0; pass < 2; pass++) {                                           \
        void *made[MOST];                                                            \
        int count = fill(make, made);                                                \
        printf("%s: %d, then %s\n", name, held + count, strerrorname_np(errno));     \
        while (count--)                                                              \
            CHECK(destroy(made[count]) == 0);                                        \
    }

static void begin(void)
{
    context = open_device();
    CHECK(pd = make_pd());
    CHECK(cq = make_cq());
    CHECK(ibv_query_gid(context, PORT, GID_INDEX, &route.grh.dgid) == 0);
}

static void counts(void)
{
    begin();
    MEASURE("pds", make_pd, ibv_dealloc_pd, 1)
    MEASURE("cqs", make_cq, ibv_destroy_cq, 1)
    MEASURE("qps", make_qp, ibv_destroy_qp, 0)
    MEASURE("mrs", make_mr, ibv_dereg_mr, 0)
    MEASURE("srqs", make_srq, ibv_destroy_srq, 0)
    MEASURE("ahs", make_ah, ibv_destroy_ah, 0)
    MEASURE("other_objects", make_mw, ibv_dealloc_mw, 0)
    void *files[MOST];
    printf("open_files: %d\n", 1 + fill(make_file, files));
}

static void maxima(void)
{
    struct ibv_device_attr plain;
    struct ibv_device_attr_ex extended;
    context = open_device();
    CHECK(ibv_query_device(context, &plain) == 0 && ibv_query_device_ex(context, NULL, &extended) == 0);
    for (struct ibv_device_attr *it = &plain; it; it = it == &plain ? &extended.orig_attr : NULL)
        printf("pds=%d cqs=%d qps=%d mrs=%d srqs=%d ahs=%d max_mr_size=%llu\n", it->max_pd, it->max_cq, it->max_qp,
               it->max_mr, it->max_srq, it->max_ah, (unsigned long long)it->max_mr_size);
}

static void mebibytes(void)
{
    begin();
    MEASURE("MiB", make_mib, ibv_dereg_mr, 0)
}

// A child holds 3 MiB in a context of its own, and is then killed.
static void shared(void)
{
    pid_t child = fork();
    begin();
    if (child == 0) {
        CHECK(make_mib() && make_mib() && make_mib());
        raise(SIGSTOP);
    }
    CHECK(waitpid(child, NULL, WUNTRACED) == child);
    MEASURE("beside the child", make_mib, ibv_dereg_mr, 0)
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
    wait_for_test();
    MEASURE("after its death", make_mib, ibv_dereg_mr, 0)
}

// The only delegate goes from the parent to the child, and back.
static void delegates(void)
{
    begin();
    pid_t child = fork();
    if (child == 0) {
        report("a second process", make_pd() != NULL);
        _exit(0);
    }
    expect_success_of(child);
    check_traffic(context);
}

// Holds a little of everything, has been refused once, and waits.
static void hold(void)
{
    begin();
    CHECK(make_qp() && make_mib() && !make_qp());
    wait_for_test();
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"counts", counts}, {"maxima", maxima}, {"mebibytes", mebibytes}, {"shared", shared}, {"delegates", delegates},
        {"hold", hold},     {0},
    };
    return run_scenario(argc, argv, scenarios);
}
