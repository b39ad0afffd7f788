// One of two ranks, which sum a vector over rxe0 and check every element. Takes its rank and a directory.
// flags: -lgloo -libverbs -pthread
#include <gloo/allreduce_ring.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

#include "scenario.h"

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    const int rank = atoi(argv[1]), count = 65536;
    auto device = gloo::transport::ibverbs::CreateDevice({"rxe0", 1, 1});
    auto context = std::make_shared<gloo::rendezvous::Context>(rank, 2);
    gloo::rendezvous::FileStore store(argv[2]);
    context->setTimeout(std::chrono::seconds(120));
    context->connectFullMesh(store, device);

    std::vector<int> values(count);
    for (int i = 0; i < count; i++)
        values[i] = i * (rank + 1);
    gloo::AllreduceRing<int> allreduce(context, {values.data()}, count);
    allreduce.run();
    for (int i = 0; i < count; i++)
        CHECK(values[i] == 3 * i);
    printf("rank %d of 2 has the sums\n", rank);
    // The other rank may still need this one's queues.
    fflush(stdout);
    getchar();
    _exit(0);
}
