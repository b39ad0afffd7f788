// Sums a vector over all ranks, and checks every element.
// compiler: mpicc
#include <mpi.h>

#include "scenario.h"

#define COUNT 65536

int main(int argc, char **argv)
{
    static int values[COUNT];
    int rank, size;
    CHECK(MPI_Init(&argc, &argv) == MPI_SUCCESS);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int i = 0; i < COUNT; i++)
        values[i] = i * (rank + 1);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD) == MPI_SUCCESS);
    for (int i = 0; i < COUNT; i++)
        CHECK(values[i] == i * size * (size + 1) / 2);
    printf("rank %d of %d has the sums\n", rank, size);
    return MPI_Finalize();
}
