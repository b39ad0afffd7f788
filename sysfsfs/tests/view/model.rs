//! A property test of the view (the filtered sysfs). Through random hot-plug and renames, the view of a host
//! must equal a model: a second machine that only ever had the granted devices.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rustix::io::Errno;
use sysfsfs::{FileKind, Reader, View, ViewOptions};

use crate::machine::{Machine, NIC};
use crate::{names, view, walk};

/// The device names. There are few, so that they are often reused, and some are also directories of sysfs.
const NAMES: [&str; 5] = ["mlx5_0", "mlx5_1", "net", "infiniband", "hw_counters"];
/// How many uverbs numbers there are.
const NUMBERS: u32 = 5;
/// Where a device can be: on no bus, on one of two functions, or on a subfunction.
const PARENTS: [&str; 4] = [
    "devices/virtual",
    "devices/pci0000:00/0000:00:01.0",
    "devices/pci0000:00/0000:00:01.1",
    "devices/pci0000:00/0000:00:01.0/mlx5_core.sf.1",
];

#[derive(Clone, Copy, Debug)]
struct TestDevice {
    parent: &'static str,
    name: &'static str,
    number: u32,
    is_granted: bool,
}

/// A change to the host. Each `usize` is an index into [`Scenario::plugged`].
#[derive(Clone, Debug)]
enum Operation {
    Plug(TestDevice),
    Unplug(usize),
    Rename(usize, &'static str),
    SetCounter(usize, u32),
}

fn device() -> impl Strategy<Value = TestDevice> {
    (
        prop::sample::select(&PARENTS[..]),
        prop::sample::select(&NAMES[..]),
        0..NUMBERS,
        any::<bool>(),
    )
        .prop_map(|(parent, name, number, is_granted)| TestDevice {
            parent,
            name,
            number,
            is_granted,
        })
}

fn operation() -> impl Strategy<Value = Operation> {
    prop_oneof![
        device().prop_map(|device| Operation::Plug(TestDevice {
            is_granted: false,
            ..device
        })),
        (0..3_usize).prop_map(Operation::Unplug),
        (0..3_usize, prop::sample::select(&NAMES[..]))
            .prop_map(|(index, name)| Operation::Rename(index, name)),
        (0..3_usize, any::<u32>()).prop_map(|(index, count)| Operation::SetCounter(index, count)),
    ]
}

/// The host, the model, and the devices that the host has now.
struct Scenario {
    host: Machine,
    model: Machine,
    plugged: Vec<TestDevice>,
}

impl Scenario {
    fn new() -> Self {
        let [host, model] = [(); 2].map(|()| {
            let machine = Machine::new();
            machine.function("devices/pci0000:00", "0000:00:01.0", NIC, 0);
            machine.function("devices/pci0000:00", "0000:00:01.1", NIC, 0);
            machine.file(&format!("{}/sfnum", PARENTS[3]), 1);
            machine
        });
        Self {
            host,
            model,
            plugged: Vec::new(),
        }
    }

    /// Applies a change to the host, and also to the model if `device` is granted.
    fn change(&self, device: TestDevice, change: impl Fn(&Machine)) {
        change(&self.host);
        if device.is_granted {
            change(&self.model);
        }
    }

    /// Performs `operation`, unless its name or number is taken or its device does not exist.
    fn apply(&mut self, operation: Operation) {
        let is_free = |name| self.plugged.iter().all(|other| other.name != name);
        match operation {
            Operation::Plug(new)
                if is_free(new.name) && self.plugged.iter().all(|old| old.number != new.number) =>
            {
                self.change(new, |machine| {
                    drop(machine.device(new.parent, new.name, new.number))
                });
                self.plugged.push(new);
            }
            Operation::Unplug(index) if index < self.plugged.len() => {
                let old = self.plugged.remove(index);
                self.change(old, |machine| {
                    machine.remove_device(old.parent, old.name, old.number)
                });
            }
            Operation::Rename(index, name) if index < self.plugged.len() && is_free(name) => {
                let old = self.plugged[index];
                self.change(old, |machine| {
                    machine.rename_device(old.parent, old.name, name, old.number)
                });
                self.plugged[index].name = name;
            }
            Operation::SetCounter(index, count) if index < self.plugged.len() => {
                let counter = format!(
                    "class/infiniband/{}/ports/1/counters/port_xmit_data",
                    self.plugged[index].name
                );
                self.change(self.plugged[index], |machine| machine.file(&counter, count));
            }
            _ => {}
        }
    }

    /// Asserts that each of the host's paths is the same in `view` as in the model, or absent from both.
    fn assert_agrees(&self, view: &View) {
        let reader = Reader::new(0);
        let expected = walk(&self.model.path(""));
        for path in walk(&self.host.path("")).into_keys() {
            let Some(kind) = expected.get(&path) else {
                assert_eq!(view.lookup(&reader, &path), Err(Errno::NOENT), "{path:?}");
                assert!(view.list(&reader, &path).is_err(), "{path:?}");
                continue;
            };
            let (stat, model) = (view.lookup(&reader, &path).unwrap(), self.model.path(&path));
            assert_eq!(
                (stat.kind == FileKind::Directory, stat.link_text),
                (kind.is_dir(), model.read_link().ok())
            );
            if kind.is_dir() {
                let listed = view.list(&reader, &path).unwrap().into_iter();
                let mut listed: Vec<_> = listed
                    .map(|(name, ..)| name.into_string().unwrap())
                    .collect();
                listed.sort();
                assert_eq!(listed, names(&model), "{path:?}");
            } else if kind.is_file() {
                assert_eq!(
                    view.read(&reader, &path, stat.inode, 0, 4096),
                    expected_value(&model),
                    "{path:?}"
                );
            }
        }
    }
}

/// Returns what reading a model's file through the view gives. Its only empty files are the attributes of
/// empty GID slots.
fn expected_value(file: &Path) -> Result<Vec<u8>, Errno> {
    let mut value = fs::read(file).unwrap();
    if file.ends_with("config") {
        value.truncate(64);
    }
    if value.is_empty() {
        Err(Errno::INVAL)
    } else {
        Ok(value)
    }
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

    #[test]
    fn random_operations_agree_with_the_model(
        devices in prop::collection::vec(device(), 1..7),
        operations in prop::collection::vec(operation(), 1..14),
    ) {
        let mut world = Scenario::new();
        devices.into_iter().for_each(|device| world.apply(Operation::Plug(device)));
        let granted: Vec<_> = world.plugged.iter().filter(|device| device.is_granted).map(|device| device.name).collect();
        let view = view(world.host.sysfs(), &granted, ViewOptions::default());
        world.assert_agrees(&view);
        for operation in operations {
            world.apply(operation);
            world.assert_agrees(&view);
        }
    }
}
