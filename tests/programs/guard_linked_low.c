// A program whose code and heap lie below 2 MiB, where a kernel without mseal has the windows.
// flags: -libverbs -no-pie -Wl,-Ttext-segment=0x10000
#include "verbs.h"

int main(void)
{
    CHECK((uintptr_t)main < 2 * MIB);
    for (int round = 0; round < 100; round++) {
        char *volatile memory = malloc(64 * KIB);
        CHECK(memory);
        memset(memory, 1, 64 * KIB);
    }
    open_and_use();
    finish();
}
