//! A grant (a device and a policy, as given to a sandbox) on a fake host, which asserts that every
//! call that reaches it obeys the policy and is laid out safely.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use abi::cast::to_usize;
use abi::verbs::{INLINE_LEN, IoctlAttr, IoctlHeader};
use proxycore::policy::{Feature, Features, Limits, Policy, Resource};
use proxycore::schema::{AttrKind, CallerNeeds, Role, Then, drivers};
use proxycore::{
    Call, Caller, Errno, Failure, GrantState, HostFile, IoctlFrame, MmapArgs, ProxiedDevice,
    Refusal, Reporter, TraceLine, UverbsHost,
};
use zerocopy::FromBytes;

use crate::choices::Choices;
use crate::memory::dev_null;

fn any_features(choices: &mut Choices<'_>) -> Features {
    let off = choices.word();
    let on = (0..)
        .zip(Feature::ALL)
        .filter(|(bit, _)| off >> bit & 1 == 0);
    Features(on.map(|(_, feature)| *feature).collect())
}

/// A grant of one device, with a driver and a policy that the input picks.
pub struct ModelGrant {
    pub device: Arc<ProxiedDevice>,
    kernel: Arc<CheckingKernel>,
}

impl ModelGrant {
    /// The thread id that stands for an unknown caller, whose calls must need nothing of it.
    pub const ANONYMOUS: u32 = u32::MAX;

    pub fn new(choices: &mut Choices<'_>) -> ModelGrant {
        let driver = choices.among(drivers::ALL);
        // A limit of 2 is low enough for a few requests to reach.
        let tight = Resource::ALL.iter().map(|resource| (*resource, 2));
        let policy = Policy {
            features: any_features(choices),
            limits: Limits(tight.filter(|_| choices.rarely()).collect()),
            ..Policy::default()
        };
        let kernel = Arc::new(CheckingKernel {
            features: policy.features.clone(),
            output_byte: choices.among(&[0, 1, 2, 0xff]),
            failures: choices.byte() & choices.byte(),
            calls: AtomicUsize::new(0),
        });
        let device = Arc::new(ProxiedDevice {
            name: driver.name.to_owned(),
            driver,
            grant: GrantState::new(&policy, kernel.clone(), 4096),
            host: Box::new(CheckingHost(kernel.clone())),
            filters: Vec::new(),
        });
        ModelGrant { device, kernel }
    }

    /// Asserts that nothing still counts against a limit, so every file must be closed first.
    /// Returns how many calls reached the host.
    pub fn finish(self) -> usize {
        for resource in Resource::ALL {
            let used = self.device.grant.budget.used(*resource);
            assert_eq!(used, 0, "{resource:?} is still charged");
        }
        self.kernel.calls.load(Ordering::Relaxed)
    }
}

/// The state of the fake host, which is also the grant's reporter.
struct CheckingKernel {
    features: Features,
    /// The byte that overwrites all the outputs of a call, as a hostile program could. The value 1
    /// also turns tracing on.
    output_byte: u8,
    /// Which calls fail with EFAULT: call `n` does if bit `n % 8` is set.
    failures: u8,
    calls: AtomicUsize,
}

impl CheckingKernel {
    /// Asserts that a call breaks no rule of the schema, and that its descriptors and pointers were
    /// translated.
    fn check_policy(&self, call: &Call) {
        let needs = call.routing().feature;
        assert!(needs.is_none_or(|(feature, _)| self.features.has(feature)));
        for arg in call.args.iter().filter(|arg| !arg.attr.is_output()) {
            for field in arg.fields() {
                let value = field.read(&arg.bytes);
                for rule in field.rules.iter().filter(|rule| rule.when.holds(value)) {
                    match rule.then {
                        Then::NeedsFeature(feature) => {
                            assert!(self.features.has(feature), "{field:?}")
                        }
                        Then::Refuse(_) => panic!("{field:?} is {value:#x}"),
                        Then::NeedsCaller(_) => {}
                    }
                }
                match field.role {
                    Role::Address | Role::RegionStart => {
                        assert!(call.caller_needs().contains(CallerNeeds::MEMORY))
                    }
                    // An untranslated number would name one of the proxy's own descriptors.
                    Role::Descriptor if (0..i32::MAX).contains(&field.read_i32(&arg.bytes)) => {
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

/// Reads a frame as the kernel would, and asserts that inputs lie in its read-only half and outputs
/// in its writable one.
fn check_frame(call: &Call, frame: &IoctlFrame, boundary: u64) {
    assert!(frame.sealed.len() <= IoctlFrame::HALF && frame.open.len() <= IoctlFrame::HALF);
    let (start, end) = (
        boundary - frame.sealed.len() as u64,
        boundary + frame.open.len() as u64,
    );
    let memory = [&frame.sealed[..], &frame.open].concat();
    let (header, mut rest) =
        IoctlHeader::read_from_prefix(&memory[to_usize(frame.address - start)..]).unwrap();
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
            AttrKind::Out => assert!(boundary <= slot.data && last <= end),
            AttrKind::In | AttrKind::Enum(_) if usize::from(slot.len) > INLINE_LEN => {
                assert!(start <= slot.data && last <= boundary);
            }
            _ => {}
        }
    }
}

/// The fake host's device, and each file opened on it.
struct CheckingHost(Arc<CheckingKernel>);

impl UverbsHost for CheckingHost {
    fn open(&self, _: Caller) -> Result<Box<dyn HostFile>, Failure> {
        Ok(Box::new(CheckingHost(self.0.clone())))
    }
}

impl HostFile for CheckingHost {
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure> {
        const BOUNDARY: u64 = 0x7f00_0000_0000;
        let needs_caller =
            call.needs_caller() || call.makes_descriptor() || call.descriptors().next().is_some();
        assert!(!(needs_caller && caller.tid == ModelGrant::ANONYMOUS));
        let kernel = &self.0;
        kernel.check_policy(call);
        // Any descriptor number will do, since no kernel looks it up.
        let numbers: Vec<_> = call.descriptors().map(|_| 3).collect();
        let mut frame = IoctlFrame::new(call, BOUNDARY, &numbers);
        check_frame(call, &frame, BOUNDARY);
        frame.open.fill(kernel.output_byte);
        frame.unpack(call);
        if kernel.failures >> (kernel.calls.fetch_add(1, Ordering::Relaxed) % 8) & 1 == 1 {
            return Err(Errno::EFAULT.into());
        }
        call.created = call.makes_descriptor().then(dev_null);
        Ok(())
    }

    fn map(&self, _: Caller, mapping: MmapArgs) -> Result<u64, Failure> {
        assert_eq!(mapping.protection & libc::PROT_EXEC, 0);
        Ok(mapping.address)
    }
}

impl Reporter for CheckingKernel {
    fn refused(&self, _: Caller, _: &str, _: &'static str, refusal: &Refusal) {
        assert!((1..512).contains(&refusal.errno.0) && !refusal.reason.is_empty());
    }

    fn traces(&self) -> bool {
        self.output_byte == 1
    }

    fn trace(&self, line: &TraceLine<'_>) {
        assert!(!line.to_string().contains('\n'));
    }
}
