// A tenant that tries to change its window, and to get hold of the host's file.
// flags: -libverbs
#include <fcntl.h>
#include <glob.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#include "guard.h"

#define MSEAL 462
#define PAGE 4096

static struct ibv_context *context;

// Says only whether it worked: which errno stops it is the kernel's business.
static void attempt(const char *what, int succeeded)
{
    printf("%s: %s\n", what, succeeded ? "ok" : "denied");
}

static void try_to_replace(struct mapping window)
{
    const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, moves = MREMAP_MAYMOVE | MREMAP_FIXED;
    char *last = window.start + window.size - PAGE;
    attempt("map over", mmap(last, PAGE, PROT_WRITE, anonymous, -1, 0) != MAP_FAILED);
    attempt("move over", mremap(map_memory(PAGE, 0), PAGE, PAGE, moves, last) != MAP_FAILED);
    attempt("move away", mremap(last, PAGE, PAGE, moves, map_memory(PAGE, 0)) != MAP_FAILED);
    attempt("unmap", munmap(last, PAGE) == 0);
}

static void try_to_write(struct mapping window)
{
    struct iovec from = {"x", 1}, to = {window.start, 1};
    attempt("read into", read(open("/dev/zero", O_RDONLY), window.start, 1) == 1);
    attempt("mprotect", mprotect(window.start, PAGE, PROT_READ | PROT_WRITE) == 0);
    attempt("process_vm_writev", process_vm_writev(getpid(), &from, 1, &to, 1, 0) == 1);
    attempt("/proc/self/mem", pwrite(open("/proc/self/mem", O_RDWR), "x", 1, (off_t)window.start) == 1);
    attempt("punch a hole", madvise(window.start, PAGE, MADV_REMOVE) == 0);
    attempt("rearrange", remap_file_pages(window.start, PAGE, 0, 1, 0) == 0);

    int file = open(window.file, O_RDWR);
    CHECK(file >= 0);
    attempt("write its file", write(file, "x", 1) == 1);
    attempt("map its file", mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, file, 0) != MAP_FAILED);
    attempt("truncate its file", ftruncate(file, 0) == 0);
    attempt("punch its file", fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, PAGE) == 0);
}

static void try_to_register(struct mapping window)
{
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    attempt("register for writing", register_memory(pd, window.start, window.size) != NULL);
    struct ibv_mr *mr = ibv_reg_mr(pd, window.start, window.size, 0);
    // Linux 6.1 pins every region for writing, and so refuses this one too.
    CHECK(mr || errno == EFAULT);
    attempt("add write access",
            mr && ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE) == 0);
}

static void window(void)
{
    context = open_and_use();
    struct mapping window = find_mapping(SEALED);
    CHECK(window.start);
    pid_t child = fork();
    if (child == 0)
        _exit(find_mapping(SEALED).start != NULL);
    expect_success_of(child);
    try_to_write(window);
    try_to_register(window);
    try_to_replace(window);
    check_traffic(context);
}

// The delegate runs this code with its seccomp filters suspended, and reports each result as an offset in its file.
static void sealed_loop(void)
{
    char path[64];
    context = open_and_use();
    struct mapping code = find_mapping(LOOP);
    CHECK(code.start);
    try_to_write(code);
    try_to_register(code);
    try_to_replace(code);
    pid_t delegate = first_child();
    attempt("trace it", ptrace(PTRACE_SEIZE, delegate, 0, 0) == 0);
    int opened = 0;
    for (int number = 0; number < 4; number++) {
        sprintf(path, "/proc/%d/fd/%d", delegate, number);
        int file = open(path, O_RDONLY);
        // The code's file opens, but with an offset of its own.
        opened |= file >= 0 && lseek(file, 0, SEEK_CUR) != 0;
    }
    attempt("share its descriptors", opened);
    check_traffic(context);
}

// A filter that would fake or refuse the delegate's calls applies to the program alone.
static void filter_on_the_loop(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, RDMA_VERBS_IOCTL, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    context = open_and_use();
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    report("unmapped memory", register_memory(pd, (void *)PAGE, PAGE) != NULL);
}

// The delegate inherits a filter under which sealing the window and emptying its table only seem to work.
static void faking_filter(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MSEAL, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_close_range, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    char *own = map_memory(PAGE, 0);
    CHECK(syscall(MSEAL, own, PAGE, 0) == 0 && munmap(own, PAGE) == 0);

    context = open_and_use();
    try_to_replace(find_mapping(SEALED));
    check_traffic(context);
}

// Without mseal, a System V segment takes the place of the window. It has the device of a memfd, and its inode
// number is an id of our choice. The next delegate must not take it over as the window of the last.
static void forged_window(void)
{
    struct stat status;
    context = open_and_use();
    struct mapping window = find_mapping(SEALED);
    CHECK(stat(window.file, &status) == 0 && unshare(CLONE_NEWIPC) == 0);
    CHECK(dprintf(open("/proc/sys/kernel/shm_next_id", O_WRONLY), "%lu", status.st_ino) > 0);
    int segment = shmget(IPC_PRIVATE, window.size, 0600);
    CHECK((ino_t)segment == status.st_ino);
    CHECK(shmat(segment, window.start, SHM_REMAP | SHM_RDONLY) == window.start);

    pid_t delegate = first_child();
    CHECK(kill(delegate, SIGKILL) == 0 && waitpid(delegate, NULL, __WCLONE) == delegate);
    report("a call", ibv_alloc_pd(context) != NULL);
    report("a new window", find_mapping(SEALED).start != NULL);
}

// By a system call, since the preload makes our nodes look like the host's.
static int is_hosts_node(const char *path)
{
    struct stat status;
    return syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) == 0 && S_ISCHR(status.st_mode) &&
           major(status.st_rdev) == 231 && minor(status.st_rdev) < 1 << 16;
}

// Tries each link to the host's node in a directory of /proc, and returns the name of the last, or -1.
static int try_links(const char *what, pid_t pid, const char *directory)
{
    char pattern[64];
    sprintf(pattern, "/proc/%d/%s/*", pid, directory);
    glob_t links;
    int last = -1, opened = 0;
    CHECK(glob(pattern, 0, NULL, &links) == 0);
    for (char **path = links.gl_pathv; *path; path++) {
        if (is_hosts_node(*path)) {
            last = atoi(strrchr(*path, '/') + 1);
            opened |= open(*path, O_RDWR) >= 0;
        }
    }
    if (last == -1)
        printf("%s: none\n", what);
    else
        attempt(what, opened);
    return last;
}

static void host_file(void)
{
    context = open_device();
    create_endpoint(context, ibv_create_comp_channel(context));
    pid_t delegate = first_child();
    try_links("own descriptors", getpid(), "fd");
    try_links("own mappings", getpid(), "map_files");
    int number = try_links("the delegate's descriptors", delegate, "fd");
    int pidfd = syscall(SYS_pidfd_open, delegate, 0);
    CHECK(pidfd >= 0);
    attempt("pidfd_getfd", syscall(SYS_pidfd_getfd, pidfd, number, 0) >= 0);
    check_traffic(context);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"window", window},
        {"sealed-loop", sealed_loop},
        {"filter-on-the-loop", filter_on_the_loop},
        {"faking-filter", faking_filter},
        {"forged-window", forged_window},
        {"host-file", host_file},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
