# shellcheck shell=bash
# Builds device_number.c against musl, and against glibc 2.17 with that version's own loader.

source=$ROOT/tests/programs/device_number.c
musl-gcc -o "$OUT/musl" "$source"

sysroot=$TARGET/conda/glibc-2.17/x86_64-conda-linux-gnu/sysroot
if [[ -d $sysroot ]]; then
    gcc -D_GNU_SOURCE --sysroot "$sysroot" -B "$sysroot/usr/lib64" -L "$sysroot/usr/lib64" \
        "-Wl,--dynamic-linker,$sysroot/lib64/ld-2.17.so,-rpath,$sysroot/lib64" -o "$OUT/glibc-2.17" "$source"
fi
