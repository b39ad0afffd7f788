// Traffic in a program that has libibverbs built in, and links libc as usual.
// flags: -DRDMA_STATIC_PROVIDERS=rxe -Wl,-Bstatic -libverbs -lrxe-rdmav34 -libverbs -Wl,-Bdynamic -lnl-route-3 -lnl-3
#include "verbs.h"

int main(void)
{
    CHECK(ibv_close_device(open_and_use()) == 0);
    finish();
}
