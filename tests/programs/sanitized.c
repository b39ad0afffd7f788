// Traffic in a program that is built with AddressSanitizer.
// flags: -fsanitize=address -libverbs
#include "verbs.h"

int main(void)
{
    CHECK(ibv_close_device(open_and_use()) == 0);
    finish();
}
