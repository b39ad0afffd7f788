//! Chooses the loaded objects whose imports are redirected to this library's hooks, and patches their slots in the
//! global offset table (GOT), through which an object calls what it imports.
//!
//! Exporting `mmap` and the rest would not do: UCX overwrites the code of whatever exports `mmap`. Patching also leaves
//! the calls of every other library alone.

use core::sync::atomic::{AtomicUsize, Ordering};

use crate::elf::patches::{Patches, unless_intact};
use crate::elf::{self, LoadedObject, Symbols, Visitor};
use crate::lock::Lock;

#[cfg(test)]
mod tests;

/// The kinds of object that are patched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Importer {
    /// libibverbs or librdmacm.
    RdmaCore,
    /// An object that links libibverbs, such as a provider or a program, or that has it built in.
    Verbs,
    /// libuct_ib, UCX's transports over verbs.
    Uct,
    /// libucs, UCX's library of services.
    Ucs,
    /// libnl or libmnl.
    Netlink,
    /// libnccl, unless it links libibverbs, or an object that may have NCCL built in.
    Nccl,
}

/// Returns the address of the hook for a symbol that an object imports, or `None` to leave the import alone. A hook
/// must have the same signature as the function that it replaces.
type Replacement = fn(Importer, &[u8]) -> Option<usize>;

/// Patches every loaded [`Importer`], except one that another thread is still loading. If neither libibverbs nor
/// librdmacm is loaded, the program must have libibverbs built in, so every object that could hold it is patched too.
///
/// Every call must pass the same `replacement`.
pub fn patch(replacement: Replacement) {
    static LAST: Lock<Patches> = Lock::new(Patches::NONE);
    patch_among(elf::for_each_loaded, &LAST, replacement);
}

/// Patches the [`Importer`]s that were loaded since the last call. Returns whether libibverbs or librdmacm is one.
pub fn patch_new(replacement: Replacement) -> bool {
    static SEEN: LoadCounts = [const { AtomicUsize::new(0) }; 3];
    patch_new_among(elf::for_each_loaded, &SEEN, replacement)
}

/// Patches each object that may have NCCL built in, as an [`Importer::Nccl`]. NCCL finds libibverbs' functions by
/// `dlvsym`, which little else imports. Every call must pass the same `replacement`.
pub fn patch_built_in_nccl(replacement: Replacement) {
    static LAST: Lock<Patches> = Lock::new(Patches::NONE);
    unless_intact(elf::for_each_loaded, &LAST, |patches| {
        elf::for_each_loaded(&mut |object| {
            if let Some(symbols) = object.symbols()
                && symbols.imports().any(|(name, _)| name == b"dlvsym")
            {
                redirect_imports(object, &symbols, Importer::Nccl, replacement, Some(patches));
            }
            true
        });
    });
}

/// Whether a library is loaded whose name starts with one of `prefixes`.
pub fn is_loaded(prefixes: &[&[u8]]) -> bool {
    let is_named = |name: &[u8]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let mut found = false;
    elf::for_each_loaded(&mut |object| {
        found = object.symbols().is_some_and(|it| is_named(it.soname()));
        !found
    });
    found
}

/// Whether an object is an [`Importer::Uct`].
pub fn is_uct(symbols: &Symbols<'_>) -> bool {
    is_library(symbols.soname(), b"libuct_ib")
}

/// Whether `soname` is that of the library `name`. A Python wheel's copy has a hash in it, as in `libucs-14c218c5.so.0`.
fn is_library(soname: &[u8], name: &[u8]) -> bool {
    matches!(soname.strip_prefix(name), Some([b'.' | b'-', ..]))
}

/// The state of the loader's list of objects when [`patch_new`] last walked it: the counts of loads and of
/// unloads, and the length of the list.
type LoadCounts = [AtomicUsize; 3];

/// Does the work of [`patch`] on the objects that `for_each` visits.
fn patch_among(for_each: impl Fn(Visitor<'_>), last: &Lock<Patches>, replacement: Replacement) {
    unless_intact(&for_each, last, |patches| {
        let mut has_rdma_core = false;
        for_each(&mut |object| {
            let importer = patch_object(object, replacement, false, Some(patches));
            has_rdma_core |= importer == Some(Importer::RdmaCore);
            true
        });
        if !has_rdma_core {
            for_each(&mut |object| {
                patch_object(object, replacement, true, Some(patches));
                true
            });
        }
    });
}

/// Does the work of [`patch_new`] on the objects that `for_each` visits. The loader's lock orders the calls.
fn patch_new_among(
    for_each: impl Fn(Visitor<'_>),
    seen: &LoadCounts,
    replacement: Replacement,
) -> bool {
    let [loads, unloads, objects] = seen.each_ref().map(|count| count.load(Ordering::Relaxed));
    let (mut position, mut has_rdma_core) = (0, false);
    for_each(&mut |object| {
        if object.loads == loads {
            return false;
        }
        position += 1;
        // New objects are at the end of the list, but after an unload there is no telling where they start.
        if position > objects || object.unloads != unloads {
            has_rdma_core |=
                patch_object(object, replacement, false, None) == Some(Importer::RdmaCore);
        }
        let now = [object.loads, object.unloads, position];
        for (count, now) in seen.iter().zip(now) {
            count.store(now, Ordering::Relaxed);
        }
        true
    });
    has_rdma_core
}

/// Patches an object if it is an [`Importer`] and the loader has relocated it. Returns which kind it is.
/// `may_be_built_in` is passed to [`classify`].
fn patch_object(
    object: &LoadedObject,
    replacement: Replacement,
    may_be_built_in: bool,
    patches: Option<&mut Patches>,
) -> Option<Importer> {
    let symbols = object.symbols()?;
    let importer = classify(&symbols, may_be_built_in)?;
    redirect_imports(object, &symbols, importer, replacement, patches);
    Some(importer)
}

/// Redirects the object's imports that have a replacement, if the loader has relocated it, and adds them to `patches`.
fn redirect_imports(
    object: &LoadedObject,
    symbols: &Symbols<'_>,
    importer: Importer,
    replacement: Replacement,
    mut patches: Option<&mut Patches>,
) {
    if object.is_relocated() {
        for (name, slot) in symbols.imports() {
            if let Some(hook) = replacement(importer, name) {
                object.redirect(slot, hook);
                if let Some(patches) = &mut patches {
                    patches.add(slot, hook);
                }
            }
        }
    } else if let Some(patches) = patches {
        patches.mark_incomplete();
    }
}

/// Returns the kind of an object. With `may_be_built_in`, one that imports both `ioctl` and `fstat` is taken to have
/// libibverbs built in.
fn classify(symbols: &Symbols<'_>, may_be_built_in: bool) -> Option<Importer> {
    let soname = symbols.soname();
    let is = |prefix: &[u8]| soname.starts_with(prefix);
    let imports_any = |names: &[&[u8]]| symbols.imports().any(|(name, _)| names.contains(&name));
    if is(b"libibverbs") || is(b"librdmacm") {
        Some(Importer::RdmaCore)
    } else if is_uct(symbols) {
        Some(Importer::Uct)
    } else if is_library(soname, b"libucs") {
        Some(Importer::Ucs)
    } else if is(b"libnl-3") || is(b"libmnl") {
        Some(Importer::Netlink)
    } else {
        let uses_verbs = symbols.needed().any(|name| name.starts_with(b"libibverbs"))
            || (may_be_built_in
                && imports_any(&[b"ioctl"])
                && imports_any(&[b"fstat", b"fstat64", b"__fxstat", b"__fxstat64"]));
        let nccl = is(b"libnccl.so").then_some(Importer::Nccl);
        uses_verbs.then_some(Importer::Verbs).or(nccl)
    }
}
