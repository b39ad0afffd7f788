//! Tests of GOT patching, on objects that the tests lay out in memory.

use linux_raw_sys::elf::R_RELATIVE;

use super::Importer::{Netlink, RdmaCore, Ucs, Uct, Verbs};
use super::*;
use crate::elf::fake::{FakeObject, FakeSlot, GLOB_DAT, ORIGINAL, import};

const LIBIBVERBS: &str = "libibverbs.so.1";

/// Returns a made-up address that shows which kind of importer an object was taken for.
fn hook(importer: Importer) -> usize {
    0x5555_0000_0000 + importer as usize
}

fn replace_ioctl(importer: Importer, symbol: &[u8]) -> Option<usize> {
    (symbol == b"ioctl").then(|| hook(importer))
}

/// Stands in for the loader's list of objects.
fn list(objects: &[FakeObject]) -> impl Fn(Visitor<'_>) {
    move |visit| _ = objects.iter().all(|fake| visit(&fake.object))
}

fn patch_once(objects: &[FakeObject], replacement: Replacement) {
    patch_among(list(objects), &Lock::new(Patches::NONE), replacement);
}

fn first_targets(objects: &[FakeObject]) -> Vec<usize> {
    objects.iter().map(|fake| fake.targets()[0]).collect()
}

#[test]
fn only_got_slots_of_the_imported_symbol_are_patched_under_glibc_and_musl() {
    let ioctl = import("ioctl");
    let slots = [
        ioctl,
        FakeSlot {
            relocation: GLOB_DAT,
            ..ioctl
        },
        FakeSlot {
            relocation: R_RELATIVE,
            ..ioctl
        },
        FakeSlot {
            is_defined: true,
            ..ioctl
        },
        import("ioctl2"),
    ];
    for is_absolute in [true, false] {
        let objects = [FakeObject::lay_out(LIBIBVERBS, &[], &slots, is_absolute)];
        patch_once(&objects, replace_ioctl);
        assert_eq!(
            objects[0].targets(),
            [hook(RdmaCore), hook(RdmaCore), ORIGINAL, ORIGINAL, ORIGINAL]
        );
    }
}

#[test]
fn each_page_keeps_its_protection_through_two_patches() {
    let slots = [
        FakeSlot {
            is_relro: true,
            ..import("ioctl")
        },
        import("ioctl"),
    ];
    let objects = [FakeObject::new(LIBIBVERBS, &[], &slots)];
    for _ in 0..2 {
        patch_once(&objects, replace_ioctl);
        assert_eq!(objects[0].targets(), [hook(RdmaCore); 2]);
        assert_eq!(
            [0, 1].map(|slot| objects[0].permissions(slot)),
            ["r--p", "rw-p"]
        );
    }
}

#[test]
fn a_second_patch_keeps_the_hooks_of_the_first() {
    let objects = [FakeObject::new(
        LIBIBVERBS,
        &[],
        &[import("ioctl"), import("open")],
    )];
    patch_once(&objects, |_, symbol| {
        (symbol == b"open").then_some(usize::MAX)
    });
    patch_once(&objects, replace_ioctl);
    assert_eq!(objects[0].targets(), [hook(RdmaCore), usize::MAX]);
}

#[test]
fn importers_are_known_by_their_names_and_by_what_they_link() {
    let cases = [
        (LIBIBVERBS, "libnl-3.so.200", hook(RdmaCore)),
        ("librdmacm.so.1", LIBIBVERBS, hook(RdmaCore)),
        ("libmlx5.so.1", LIBIBVERBS, hook(Verbs)),
        ("", LIBIBVERBS, hook(Verbs)),
        ("libucs.so.0", "libm.so.6", hook(Ucs)),
        ("libucs-14c218c5.so.0.0.0", "libm.so.6", hook(Ucs)),
        ("libuct_ib.so.0", LIBIBVERBS, hook(Uct)),
        ("libuct_ib-0badcafe.so.0", LIBIBVERBS, hook(Uct)),
        ("libuct_ib_mlx5.so.0", LIBIBVERBS, hook(Verbs)),
        ("libnl-3.so.200", "libm.so.6", hook(Netlink)),
        ("libmnl.so.0", "libm.so.6", hook(Netlink)),
        ("libucs_signal.so.0", "libucs.so.0", ORIGINAL),
        ("libcuda.so.1", "libm.so.6", ORIGINAL),
        ("", "librdmacm.so.1", ORIGINAL),
    ];
    let slots = [import("ioctl"), import("fstat")];
    let objects =
        cases.map(|(soname, needed, _)| FakeObject::new(soname, &["libc.so.6", needed], &slots));
    patch_once(&objects, replace_ioctl);
    assert_eq!(first_targets(&objects), cases.map(|(.., target)| target));
}

#[test]
fn without_libibverbs_an_object_that_could_have_it_built_in_is_patched() {
    let objects = ["fstat", "__fxstat64", "stat"]
        .map(|other| FakeObject::new("", &[], &[import("ioctl"), import(other)]));
    patch_once(&objects, replace_ioctl);
    assert_eq!(
        first_targets(&objects),
        [hook(Verbs), hook(Verbs), ORIGINAL]
    );
}

#[test]
fn an_object_is_left_alone_until_the_loader_has_relocated_it() {
    let objects = [FakeObject::new(
        LIBIBVERBS,
        &[],
        &[import("ioctl"), import("read")],
    )];
    let last = Lock::new(Patches::NONE);
    for (last_slot, expected) in [(0x40, ORIGINAL), (ORIGINAL, hook(RdmaCore))] {
        objects[0].set_target(1, last_slot);
        patch_among(list(&objects), &last, replace_ioctl);
        assert_eq!(first_targets(&objects), [expected]);
    }
}

#[test]
fn a_load_patches_only_the_new_objects_unless_one_was_unloaded() {
    let mut objects =
        [LIBIBVERBS, "libmnl.so.0"].map(|soname| FakeObject::new(soname, &[], &[import("ioctl")]));
    let seen = LoadCounts::default();
    // Undoes all patches, and then walks the first `len` objects.
    let mut walk = |len: usize, loads, unloads| {
        for fake in &mut objects {
            fake.set_target(0, ORIGINAL);
            (fake.object.loads, fake.object.unloads) = (loads, unloads);
        }
        let has_rdma_core = patch_new_among(list(&objects[..len]), &seen, replace_ioctl);
        (has_rdma_core, first_targets(&objects))
    };
    assert_eq!(walk(1, 1, 0), (true, vec![hook(RdmaCore), ORIGINAL]));
    assert_eq!(walk(1, 1, 0), (false, vec![ORIGINAL, ORIGINAL]));
    assert_eq!(walk(2, 2, 0), (false, vec![ORIGINAL, hook(Netlink)]));
    assert_eq!(walk(2, 3, 1), (true, vec![hook(RdmaCore), hook(Netlink)]));
}

#[test]
fn a_patch_is_repeated_only_after_a_load_an_unload_or_the_loss_of_a_slot() {
    let mut objects = [FakeObject::new(LIBIBVERBS, &[], &[import("ioctl")])];
    let last = Lock::new(Patches::NONE);
    // Patches with a new hook, which therefore shows whether there was a walk.
    let walks = |objects: &[FakeObject]| {
        static HOOK: AtomicUsize = AtomicUsize::new(0x5555_0000_0000);
        let new = HOOK.fetch_add(1, Ordering::Relaxed) + 1;
        patch_among(list(objects), &last, |_, _| {
            Some(HOOK.load(Ordering::Relaxed))
        });
        first_targets(objects) == [new]
    };
    assert!(walks(&objects) && !walks(&objects));
    objects[0].object.loads += 1;
    assert!(walks(&objects) && !walks(&objects));
    objects[0].object.unloads += 1;
    assert!(walks(&objects) && !walks(&objects));
    objects[0].set_target(0, ORIGINAL);
    assert!(walks(&objects) && !walks(&objects));
}

#[test]
fn a_lost_slot_is_patched_again_however_many_there_are() {
    let objects: Vec<_> = (0..200)
        .map(|_| FakeObject::new(LIBIBVERBS, &[], &[import("ioctl")]))
        .collect();
    let last = Lock::new(Patches::NONE);
    patch_among(list(&objects), &last, replace_ioctl);
    objects[199].set_target(0, ORIGINAL);
    patch_among(list(&objects), &last, replace_ioctl);
    assert_eq!(objects[199].targets(), [hook(RdmaCore)]);
}
