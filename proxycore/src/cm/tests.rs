//! Tests of the rdma_cm decoder and of the confinement of ids, against a fake kernel.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::policy::{Limits, Policy, Resource};
use crate::schema::Field;
use crate::{
    Caller, CallerAccess, Errno, Failure, GrantState, OnReady, Refusal, Reporter, TraceLine,
};

/// The index of the only device in the grant.
const GRANTED: u32 = 0;
const FOREIGN: u32 = 1;

/// A caller whose memory reads as one InfiniBand path wherever it is read. It keeps the last write.
#[derive(Default)]
struct PathMemory {
    /// The first byte of the path's source GID.
    source: u8,
    written: RefCell<Vec<u8>>,
}

impl CallerAccess for PathMemory {
    fn caller(&self) -> Caller {
        Caller::default()
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        parts[0].1.fill(0);
        parts[0].1[0] = 0x2b;
        Field::new("sgid", 32, 1).write(parts[0].1, self.source.into());
        Ok(())
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        *self.written.borrow_mut() = parts[0].1.to_vec();
        Ok(())
    }

    fn descriptor(&self, _: i32) -> Result<Option<OwnedFd>, Failure> {
        Ok(None)
    }

    fn has_fd_socket(&self) -> bool {
        false
    }
}

/// The state of a fake kernel, in which the test decides which device each id is on.
#[derive(Default)]
struct KernelState {
    /// The device of each id, by the kernel's number.
    devices: BTreeMap<u32, Option<u32>>,
    /// The start of each queued event: the two halves of the uid, the id, and the type.
    events: VecDeque<[u32; 4]>,
    /// The name of every command that has reached the kernel.
    commands: Vec<&'static str>,
}

#[derive(Clone, Default)]
struct FakeKernel(Arc<Mutex<KernelState>>);

impl CmHost for FakeKernel {
    fn open(&self) -> Result<Arc<dyn CmHostFile>, Failure> {
        Ok(Arc::new(self.clone()))
    }
}

impl CmHostFile for FakeKernel {
    fn call(&self, _: Caller, command: &mut CmCommand) -> Result<(), Failure> {
        let model = &mut *self.0.lock();
        model.commands.push(command.name());
        match command.kind() {
            CmKind::Create => {
                let number = (100..).find(|n| !model.devices.contains_key(n)).unwrap();
                model.devices.insert(number, None);
                command.set_response_u32(number);
            }
            CmKind::Destroy => drop(model.devices.remove(&command.id())),
            CmKind::Query => {
                if let Some(device) = model.devices[&command.id()] {
                    command.response_mut()[196] = 1;
                    command.response_mut()[200] = device.try_into().unwrap();
                }
            }
            CmKind::GetEvent => {
                let event = model.events.pop_front().ok_or(Errno::EAGAIN)?;
                command.response_mut()[..16]
                    .copy_from_slice(event.map(u32::to_le_bytes).as_flattened());
            }
            _ => {}
        }
        Ok(())
    }

    fn descriptor(&self) -> i32 {
        0
    }

    fn watch(&self, _: OnReady) -> Result<(), Failure> {
        Ok(())
    }
}

impl DeviceScope for FakeKernel {
    fn has_device(&self, index: u32) -> bool {
        index == GRANTED
    }

    fn explain_missing_address(&self, _: Caller) -> Option<String> {
        None
    }
}

impl Reporter for FakeKernel {
    fn refused(&self, _: Caller, _: &str, _: &'static str, _: &Refusal) {}

    fn traces(&self) -> bool {
        false
    }

    fn trace(&self, _: &TraceLine<'_>) {}
}

/// An open session on the fake kernel.
struct Fixture {
    kernel: FakeKernel,
    session: CmSession,
    memory: PathMemory,
}

impl Fixture {
    /// Opens a session with a limit of two ids, and makes one. Its number is 1 for the tenant, and
    /// 100 for the kernel.
    fn new() -> Fixture {
        let kernel = FakeKernel::default();
        let policy = Policy {
            limits: Limits([(Resource::CmIds, 2)].into()),
            ..Policy::default()
        };
        let grant = GrantState::new(&policy, Arc::new(kernel.clone()), 4096);
        let manager =
            ConnectionManager::new(&grant, Box::new(kernel.clone()), Box::new(kernel.clone()));
        let fixture = Fixture {
            kernel,
            session: CmSession::open(&manager, Caller::default()).unwrap(),
            memory: PathMemory::default(),
        };
        assert_eq!(fixture.run("CREATE_ID", 0), Ok(1));
        fixture
    }

    /// Runs the named command on an id, and returns the first 32 bits of the response. `SET_OPTION`
    /// sets a path.
    fn run(&self, name: &str, id: u32) -> Result<u32, Errno> {
        let operation = OPERATIONS.iter().find(|known| known.name == name).unwrap();
        let mut command = CmCommand::blank(operation).with_id(id).with_uid(7);
        if operation.kind == CmKind::SetOption {
            command = command
                .with(operations::OPTION_LEVEL, 1)
                .with(operations::OPTION_NAME, 1)
                .with(operations::OPTION_LEN, 72);
        }
        let mut command = decode(&self.memory, &command.request()).unwrap();
        match self.session.perform(&self.memory, &mut command) {
            Ok(()) => Ok(command.response_u32()),
            Err(
                Failure::Kernel(errno)
                | Failure::Explained(Refusal { errno, .. })
                | Failure::Refused(Refusal { errno, .. }),
            ) => Err(errno),
            Err(other) => panic!("{other}"),
        }
    }

    fn bind_to(&self, number: u32, device: u32) {
        self.kernel.0.lock().devices.insert(number, Some(device));
    }

    /// Queues a connection request to id 1, which arrives as kernel id `number` on `device`.
    fn request(&self, number: u32, device: u32) {
        self.bind_to(number, device);
        self.kernel.0.lock().events.push_back([1, 0, number, 4]);
    }

    fn kernel_ids(&self) -> Vec<u32> {
        self.kernel.0.lock().devices.keys().copied().collect()
    }
}

#[test]
fn nothing_acts_on_an_id_that_is_on_a_foreign_device() {
    let harmless = [
        CmKind::Create,
        CmKind::Destroy,
        CmKind::Migrate,
        CmKind::Leave,
        CmKind::GetEvent,
    ];
    for operation in OPERATIONS
        .iter()
        .filter(|known| !harmless.contains(&known.kind))
    {
        let fixture = Fixture::new();
        fixture.bind_to(100, FOREIGN);
        fixture.memory.written.take();
        assert_eq!(
            fixture.run(operation.name, 1),
            Err(Errno::ENODEV),
            "{}",
            operation.name
        );
        assert!(fixture.memory.written.borrow().is_empty());
        let reached = fixture.kernel.0.lock().commands.contains(&operation.name);
        assert_eq!(
            reached,
            operation.kind == CmKind::Query,
            "{}",
            operation.name
        );
    }
}

#[test]
fn a_path_must_start_at_the_ids_own_gid() {
    let mut fixture = Fixture::new();
    fixture.bind_to(100, GRANTED);
    assert_eq!(fixture.run("SET_OPTION", 1), Ok(0));
    fixture.memory.source = 9;
    assert_eq!(fixture.run("SET_OPTION", 1), Err(Errno::EINVAL));
}

#[test]
fn requests_that_are_foreign_or_past_the_limit_are_rejected_unseen() {
    let fixture = Fixture::new();
    fixture.request(200, FOREIGN);
    assert!(!fixture.session.has_event());
    fixture.request(201, GRANTED);
    fixture.request(202, GRANTED);
    assert_eq!(fixture.run("ACCEPT", 201), Err(Errno::ENOENT));
    assert_eq!(fixture.run("GET_EVENT", 0), Ok(7), "the listener's uid");
    assert_eq!(fixture.run("GET_EVENT", 0), Err(Errno::EAGAIN));
    assert_eq!(fixture.kernel_ids(), [100, 201]);
    assert_eq!(fixture.run("DESTROY_ID", 1), Ok(1), "the count of events");
}

#[test]
fn a_listener_takes_its_unread_request_with_it() {
    let fixture = Fixture::new();
    fixture.request(200, GRANTED);
    assert!(fixture.session.has_event());
    assert_eq!(fixture.run("DESTROY_ID", 1), Ok(0));
    assert!(!fixture.session.has_event());
    assert_eq!(fixture.kernel_ids(), []);
}

proptest! {
    #![proptest_config(Config {
        cases: 4096,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_decoded_command_is_whole_and_has_no_pointer_of_the_tenants(
        number in 0u32..25,
        claimed in prop_oneof![0u16..300, any::<u16>()],
        room in prop_oneof![0u16..400, any::<u16>()],
        len in 0usize..400,
        pointers in any::<[bool; 2]>(),
        noise in prop::collection::vec((0usize..400, prop_oneof![0u8..5, any::<u8>()]), 0..40),
    ) {
        const POINTER: [u8; 8] = [0xa5; 8];
        let mut body = vec![0; 400];
        noise.into_iter().for_each(|(at, byte)| body[at] = byte);
        for (word, _) in body.chunks_mut(8).zip(pointers).filter(|(_, is)| *is) {
            word.copy_from_slice(&POINTER);
        }
        let bytes = [&number.to_le_bytes()[..], &claimed.to_le_bytes(), &room.to_le_bytes(), &body].concat();
        if let Ok(mut command) = decode(&PathMemory::default(), &bytes[..len]) {
            let request = command.request();
            prop_assert!(request.len() <= len && command.response.len() <= usize::from(room).max(4));
            // Where the kernel's header has a pointer that it follows.
            let pointer = match number {
                0 => Some(16),
                1 | 5 | 11 | 12 | 14 | 16..=19 | 22 => Some(8),
                _ => None,
            };
            prop_assert!(pointer.is_none_or(|at| request[at..at + 8] != bytes[at..at + 8]));
            let again = decode(&PathMemory::default(), &request).map(|again| again.to_string());
            prop_assert_eq!(again.ok(), Some(command.to_string()));
        }
    }
}
