//! A fake of the kernel behind one uverbs file.
//!
//! A tenant can overwrite or unmap the outputs of a call that runs in its address space. An
//! [`Injection`] simulates that.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use abi::cast::{low_u16, low_u32};
use parking_lot::Mutex;
use proxycore::schema::{Effect, Role, methods, probes};
use proxycore::{Call, Caller, Errno, Failure, HostFile, MmapArgs, Refusal, UverbsHost};

pub const PAGE: u64 = 4096;
pub const ON_DEMAND: u64 = 1 << 6;
pub const CHANGES_TRANSLATION: u64 = 1;
pub const CHANGES_ACCESS: u64 = 1 << 2;

/// How the next call that makes or changes an object ends.
#[derive(Clone, Copy, Debug)]
pub enum Injection {
    Succeeds,
    /// The call fails with EINVAL, and has no effect.
    Fails,
    /// The call succeeds, but its output holds this forged handle.
    ReportsHandle(u32),
    /// The call fails with EFAULT, and has no effect.
    FaultsBeforeCommit,
    /// The call takes effect, and then fails with EFAULT.
    FaultsAfterCommit,
    /// The call takes effect, and its result never comes.
    LostAfterCommit,
}

#[derive(Clone, Copy)]
struct KernelObject {
    kind: u16,
    length: u64,
    iova: u64,
    pinned: u64,
}

#[derive(Default)]
struct KernelState {
    objects: BTreeMap<u32, KernelObject>,
    injections: VecDeque<Injection>,
    listings: usize,
}

/// The kernel's side of one file. Clones share its state.
#[derive(Clone, Default)]
pub struct FakeKernel {
    state: Arc<Mutex<KernelState>>,
    /// A lock that a test holds to keep a call that has made an object from returning.
    pub return_gate: Arc<Mutex<()>>,
}

impl FakeKernel {
    pub fn inject(&self, inject: Injection) {
        self.state.lock().injections.push_back(inject);
    }

    pub fn clear_injections(&self) {
        self.state.lock().injections.clear();
    }

    pub fn handles(&self, kind: u16) -> Vec<u32> {
        let state = self.state.lock();
        let of_kind = state.objects.iter().filter(|(_, it)| it.kind == kind);
        of_kind.map(|(handle, _)| *handle).collect()
    }

    /// How often the handles of a type have been listed.
    pub fn listings(&self) -> usize {
        self.state.lock().listings
    }

    pub fn pinned(&self) -> u64 {
        self.state.lock().objects.values().map(|it| it.pinned).sum()
    }

    fn run(&self, call: &mut Call) -> Result<(), Failure> {
        let subject = low_u32(call.value(Role::Subject).unwrap_or(0));
        if call.method.is(&methods::INFO_HANDLES) {
            self.state.lock().listings += 1;
            let handles = self.handles(low_u16(call.args[0].value()));
            let listed = call.args[2].bytes.chunks_exact_mut(4).zip(handles);
            let count = listed
                .map(|(place, it)| place.copy_from_slice(&it.to_le_bytes()))
                .count();
            call.args[1].bytes = u32::try_from(count).unwrap().to_le_bytes().to_vec();
            return Ok(());
        }
        let mut state = self.state.lock();
        if call.name() == probes::NAME {
            let object = state.objects.get(&subject).ok_or(Errno::ENOENT)?;
            return Err(match object.kind == call.method.object.id {
                true => Errno::EPROTONOSUPPORT.into(),
                false => Errno::EINVAL.into(),
            });
        }
        if call.method.is(&methods::QUERY_MR) {
            let region = state.objects.get(&low_u32(call.args[0].value()));
            let region = region
                .filter(|it| it.kind == call.method.object.id)
                .ok_or(Errno::ENOENT)?;
            set_output(call, Role::RegionLength, region.length);
            set_output(call, Role::RegionIova, region.iova);
            return Ok(());
        }
        match call.routing().effect {
            Effect::Creates(object) => {
                // If the handles have no gap, the search can start after them.
                let count = u32::try_from(state.objects.len()).unwrap();
                let has_gap = state.objects.range(count..).next().is_some();
                let mut candidates = if has_gap { 0.. } else { count.. };
                let lowest_free = candidates
                    .find(|it| !state.objects.contains_key(it))
                    .unwrap();
                state.commit(call, lowest_free, object_of(call, object.id))
            }
            Effect::Reregisters => {
                let old = *state.objects.get(&subject).ok_or(Errno::ENOENT)?;
                let moves = call.value(Role::RegionChanges).unwrap() & CHANGES_TRANSLATION != 0;
                state.commit(
                    call,
                    subject,
                    if moves {
                        object_of(call, old.kind)
                    } else {
                        old
                    },
                )
            }
            Effect::Destroys(object) => {
                let found = state
                    .objects
                    .get(&subject)
                    .filter(|it| it.kind == object.id);
                found.ok_or(Errno::ENOENT)?;
                state.objects.remove(&subject);
                Ok(())
            }
            // Answer as a device query does, with every maximum very large.
            Effect::None | Effect::Resizes(_) => {
                for output in call.args.iter_mut().filter(|arg| arg.attr.is_output()) {
                    output.bytes.fill(0x7f);
                    output.changed = true;
                }
                Ok(())
            }
        }
    }
}

impl KernelState {
    /// Stores the object under `handle`, and ends the call as the next injection says.
    fn commit(
        &mut self,
        call: &mut Call,
        handle: u32,
        object: KernelObject,
    ) -> Result<(), Failure> {
        let (reported, result) = match self.injections.pop_front().unwrap_or(Injection::Succeeds) {
            Injection::Fails => return Err(Errno::EINVAL.into()),
            Injection::FaultsBeforeCommit => return Err(Errno::EFAULT.into()),
            Injection::Succeeds => (handle, Ok(())),
            Injection::ReportsHandle(other) => (other, Ok(())),
            Injection::FaultsAfterCommit => (0, Err(Errno::EFAULT.into())),
            Injection::LostAfterCommit => {
                let (errno, reason) = (Errno::EIO, "the delegate was killed".to_owned());
                (0, Err(Failure::Lost(Refusal { errno, reason })))
            }
        };
        self.objects.insert(handle, object);
        set_output(call, Role::NewHandle, reported.into());
        result
    }
}

/// The object that a call describes.
fn object_of(call: &Call, kind: u16) -> KernelObject {
    let value = |role| call.value(role).unwrap_or(0);
    if call.find(Role::Descriptor).is_some() {
        // Act as a driver that does not report a dma-buf's true length.
        return KernelObject {
            kind,
            length: PAGE,
            iova: 0,
            pinned: 0,
        };
    }
    let (start, length) = (value(Role::RegionStart), value(Role::RegionLength));
    let pages = (start + length).div_ceil(PAGE) - start / PAGE;
    let pins = value(Role::RegionAccess) & ON_DEMAND == 0;
    KernelObject {
        kind,
        length,
        iova: value(Role::RegionIova),
        pinned: if pins { pages * PAGE } else { 0 },
    }
}

fn set_output(call: &mut Call, role: Role, value: u64) {
    for arg in &mut call.args {
        let field = arg.fields().find(|field| field.role == role);
        if let Some(field) = field {
            field.write(&mut arg.bytes, value);
            arg.changed = true;
        }
    }
}

impl UverbsHost for FakeKernel {
    fn open(&self, _: Caller) -> Result<Box<dyn HostFile>, Failure> {
        Ok(Box::new(self.clone()))
    }
}

impl HostFile for FakeKernel {
    fn call(&self, _: Caller, call: &mut Call) -> Result<(), Failure> {
        // Yield on both sides of the call, to provoke races.
        std::thread::yield_now();
        let result = self.run(call);
        std::thread::yield_now();
        if matches!(call.routing().effect, Effect::Creates(_)) {
            drop(self.return_gate.lock());
        }
        result
    }

    fn map(&self, _: Caller, _: MmapArgs) -> Result<u64, Failure> {
        Err(Errno::ENODEV.into())
    }
}
