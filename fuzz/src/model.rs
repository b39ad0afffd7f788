//! What stands around the decoders: a tenant's memory, and a host that examines whatever reaches it.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use abi::verbs::{INLINE_LEN, IoctlAttr, IoctlHeader};
use parking_lot::Mutex;
use proxycore::policy::{Feature, Features, Limits, Policy, Resource};
use proxycore::schema::{Kind, Place, Role, Then, drivers};
use proxycore::{
    Call, Caller, CallerAccess, Device, Errno, Failure, Frame, Grant, Host, HostFile, Image,
    Mapping, ProcessAccess, Refusal, Reporter, Traced,
};
use zerocopy::FromBytes;

use super::choices::Choices;

/// Above every descriptor that the tenant has.
const OPEN_DESCRIPTORS: i32 = 8;

pub fn any_features(choices: &mut Choices<'_>) -> Features {
    let off = choices.word();
    let on = (0..)
        .zip(Feature::ALL)
        .filter(|(bit, _)| off >> bit & 1 == 0);
    Features(on.map(|(_, feature)| *feature).collect())
}

/// A grant of one device, with a driver and a policy from the input.
pub struct Model {
    pub device: Arc<Device>,
    kernel: Arc<Kernel>,
}

impl Model {
    pub fn new(choices: &mut Choices<'_>) -> Model {
        let driver = choices.among(drivers::ALL);
        let tight = Resource::ALL.iter().map(|resource| (*resource, 2));
        let policy = Policy {
            features: any_features(choices),
            limits: Limits(tight.filter(|_| choices.rarely()).collect()),
            ..Policy::default()
        };
        let kernel = Arc::new(Kernel {
            features: policy.features.clone(),
            scribble: choices.among(&[0, 1, 2, 0xff]),
            failures: choices.byte() & choices.byte(),
            calls: AtomicUsize::new(0),
        });
        let device = Arc::new(Device {
            name: driver.name.to_owned(),
            driver,
            grant: Grant::new(&policy, kernel.clone(), 4096),
            host: Box::new(Opened(kernel.clone())),
            filters: Vec::new(),
        });
        Model { device, kernel }
    }

    /// Once every file is closed. Returns how many calls reached the host.
    pub fn finish(self) -> usize {
        for resource in Resource::ALL {
            let used = self.device.grant.budget.used(*resource);
            assert_eq!(used, 0, "{resource:?} is still charged");
        }
        self.kernel.calls.load(Ordering::Relaxed)
    }
}

struct Kernel {
    features: Features,
    /// What fills the outputs, as a tenant could.
    scribble: u8,
    /// A bit for each of eight calls in turn.
    failures: u8,
    calls: AtomicUsize,
}

impl Kernel {
    fn examine_policy(&self, call: &Call) {
        let needs = call.routing().needs;
        assert!(needs.is_none_or(|(feature, _)| self.features.has(feature)));
        for arg in call.args.iter().filter(|arg| !arg.attr.is_output()) {
            for field in arg.fields() {
                let value = field.read(&arg.bytes);
                for rule in field.rules.iter().filter(|rule| rule.when.holds(value)) {
                    match rule.then {
                        Then::Needs(feature) => assert!(self.features.has(feature), "{field:?}"),
                        Then::Refuse(_) => panic!("{field:?} is {value:#x}"),
                        Then::Delegate => {}
                    }
                }
                match field.role {
                    Role::Address | Role::RegionStart => assert_eq!(call.place, Place::Delegate),
                    // Otherwise it would name one of the worker's own.
                    Role::Descriptor if (0..i32::MAX).contains(&(value as i32)) => {
                        assert!(arg.descriptors.iter().any(|(it, _)| it.name == field.name));
                    }
                    Role::OutPointer(_) if value != 0 => {
                        assert!(arg.nested.iter().any(|(it, _)| it.name == field.name));
                    }
                    _ => {}
                }
            }
        }
    }
}

/// Reads a frame as the kernel would: inputs must lie in its sealed half, and outputs in its open one.
fn examine_frame(call: &Call, frame: &Frame, boundary: u64) {
    assert!(frame.sealed.len() <= Frame::HALF && frame.open.len() <= Frame::HALF);
    let (start, end) = (
        boundary - frame.sealed.len() as u64,
        boundary + frame.open.len() as u64,
    );
    let memory = [&frame.sealed[..], &frame.open].concat();
    let (header, mut rest) =
        IoctlHeader::read_from_prefix(&memory[(frame.address - start) as usize..]).unwrap();
    assert!(frame.address + size_of_val(&header) as u64 <= boundary);
    for _ in 0..header.num_attrs {
        let slot;
        (slot, rest) = IoctlAttr::read_from_prefix(rest).unwrap();
        let mut attrs = call.driver.attrs(call.method);
        let attr = attrs.find(|attr| attr.id == slot.attr_id).unwrap();
        assert!(
            attr.is_output() || rest.len() >= frame.open.len(),
            "{attr:?} is open"
        );
        let last = slot.data.saturating_add(slot.len.into());
        match attr.kind {
            Kind::Out => assert!(boundary <= slot.data && last <= end),
            Kind::In | Kind::Enum(_) if usize::from(slot.len) > INLINE_LEN => {
                assert!(start <= slot.data && last <= boundary);
            }
            _ => {}
        }
    }
}

struct Opened(Arc<Kernel>);

impl Host for Opened {
    fn open(&self, _: Caller) -> Result<Box<dyn HostFile>, Failure> {
        Ok(Box::new(Opened(self.0.clone())))
    }
}

impl HostFile for Opened {
    fn call(&self, _: Caller, call: &mut Call) -> Result<(), Failure> {
        const BOUNDARY: u64 = 0x7f00_0000_0000;
        let kernel = &self.0;
        kernel.examine_policy(call);
        let numbers: Vec<_> = call.descriptors().map(|_| 3).collect();
        let mut frame = Frame::new(call, BOUNDARY, &numbers);
        examine_frame(call, &frame, BOUNDARY);
        frame.open.fill(kernel.scribble);
        frame.unpack(call);
        if kernel.failures >> (kernel.calls.fetch_add(1, Ordering::Relaxed) % 8) & 1 == 1 {
            return Err(Errno::EFAULT.into());
        }
        call.created = call.makes_descriptor().then(null);
        Ok(())
    }

    fn map(&self, _: Caller, mapping: Mapping) -> Result<u64, Failure> {
        const EXECUTABLE: i32 = 4;
        assert_eq!(mapping.protection & EXECUTABLE, 0);
        Ok(mapping.address)
    }
}

impl Reporter for Kernel {
    fn refused(&self, _: Caller, _: &str, _: &'static str, refusal: &Refusal) {
        assert!((1..512).contains(&refusal.errno.0) && !refusal.reason.is_empty());
    }

    fn traces(&self) -> bool {
        self.scribble == 1
    }

    fn trace(&self, line: &Traced<'_>) {
        assert!(!line.to_string().contains('\n'));
    }
}

fn null() -> OwnedFd {
    File::open("/dev/null").unwrap().into()
}

/// An address space that starts at 0.
#[derive(Default)]
pub struct Memory(pub Mutex<Vec<u8>>);

impl Memory {
    fn at<T>(
        &self,
        address: u64,
        len: usize,
        act: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T, Failure> {
        let mut bytes = self.0.lock();
        let part = bytes
            .get_mut(address as usize..)
            .and_then(|rest| rest.get_mut(..len));
        part.map(act).ok_or(Errno::EFAULT.into())
    }
}

impl CallerAccess for Memory {
    fn caller(&self) -> Caller {
        Caller::default()
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        parts.iter_mut().try_for_each(|(address, into)| {
            self.at(*address, into.len(), |part| into.copy_from_slice(part))
        })
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        parts.iter().try_for_each(|(address, from)| {
            self.at(*address, from.len(), |part| part.copy_from_slice(from))
        })
    }

    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure> {
        Ok((0..OPEN_DESCRIPTORS).contains(&number).then(null))
    }

    fn has_fd_socket(&self) -> bool {
        true
    }
}

impl ProcessAccess for Memory {
    fn read(&self, _: Caller, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        CallerAccess::read(self, parts)
    }

    fn write(&self, _: Caller, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        CallerAccess::write(self, parts)
    }

    fn descriptor(&self, _: Caller, number: i32) -> Result<Option<OwnedFd>, Failure> {
        CallerAccess::descriptor(self, number)
    }

    fn fd_socket(&self, _: Caller, number: i32) -> Result<OwnedFd, Failure> {
        CallerAccess::descriptor(self, number)?.ok_or(Errno::EBADF.into())
    }

    fn post(&self, _: BorrowedFd<'_>, _: BorrowedFd<'_>) -> Result<(), Failure> {
        Ok(())
    }

    fn image(&self, caller: Caller) -> Result<Image, Failure> {
        Ok(Image(caller.tid.to_le_bytes().to_vec()))
    }

    fn adopt(&self, _: Caller, pid: u64) -> Result<u64, Failure> {
        Ok(pid)
    }
}
