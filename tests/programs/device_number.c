// Prints a node's number as each fstat of the C library reports it. It is built against several of them.

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

int main(int argc, char **argv)
{
    struct stat status;
    if (argc != 2 || fstat(-1, &status) != -1 || errno != EBADF)
        return 1;
    int node = open(argv[1], O_RDWR);
    if (fstat(node, &status) != 0)
        return 2;
    printf("%u:%u\n", major(status.st_rdev), minor(status.st_rdev));
#ifdef __GLIBC__
    struct stat64 large;
    if (fstat64(node, &large) != 0 || large.st_rdev != status.st_rdev)
        return 3;
#endif
    return 0;
}
