//! Tests that the broker refuses what a parser that was taken over could ask.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use broker::Error;
use broker::message::{MAX_PAYLOAD, ReplyWords, Request, RequestWords};
use common::packet;
use proxycore::{Failure, Need};
use rustix::fs::{Mode, OFlags};
use rustix::net::{RecvFlags, SendFlags};
use test_support::{NODE, TestProcess};
use zerocopy::IntoBytes;

use super::{start_broker, start_delegate};
use crate::channel::{Broker, Channel};

/// Every request that names a task and needs no delegate.
fn requests_about(task: u32) -> [Request; 15] {
    [
        Request::OpenDevice {
            task,
            device: 0,
            twice: false,
        },
        Request::OpenNetwork { task },
        Request::CreateCmIds {
            task,
            count: 1,
            uid: 0,
            port_space: 0,
            qp_type: 0,
        },
        Request::CheckContainer { task },
        Request::TellNoPreload { task },
        Request::ReadMemory {
            task,
            address: 0,
            len: 8,
        },
        Request::WriteMemory { task, address: 0 },
        Request::ReadAuxv { task },
        Request::CopyDescriptor { task, number: 0 },
        Request::DeviceOfDescriptor { task, number: 0 },
        Request::OpenMaps { task },
        Request::FileOfMapping {
            task,
            start: 0,
            end: 0,
        },
        Request::AttachStub {
            task,
            code: 0,
            sentry: task,
        },
        Request::Start { task, seed: task },
        Request::StartInStub { task },
    ]
}

fn ask_anew(broker: &Broker, request: Request) -> Option<Error> {
    broker
        .connect()
        .unwrap()
        .ask(request, &[], None, || true)
        .err()
}

#[test]
fn a_task_outside_the_grant_is_refused() {
    let Some(broker) = start_broker() else { return };
    let sleeper = |stdin: Stdio| {
        Command::new("sleep")
            .arg("600")
            .stdin(stdin)
            .spawn()
            .unwrap()
    };
    // A runtime that mounts a node holds it by `O_PATH`. This process stands for the broker, which passes files on.
    let by_path = rustix::fs::open(NODE, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();
    let (outsiders, _own) = (
        [sleeper(Stdio::piped()), sleeper(by_path.into())],
        rustix::fs::open(NODE, OFlags::CLOEXEC, Mode::empty()).unwrap(),
    );
    for task in outsiders
        .iter()
        .map(|child| child.id())
        .chain([std::process::id(), 1])
    {
        for request in requests_about(task) {
            let expected = match request {
                Request::StartInStub { .. } => Error::Kernel(libc::ESRCH),
                _ => Error::Refused(
                    libc::EPERM,
                    format!("task {task} is not one of this grant's"),
                ),
            };
            assert_eq!(ask_anew(&broker, request), Some(expected), "{request:?}");
        }
        assert!(ask_anew(&broker, Request::KillSentry { task }).is_some());
    }
    for mut child in outsiders {
        assert!(child.try_wait().unwrap().is_none());
        child.kill().and_then(|()| child.wait()).unwrap();
    }

    let member = TestProcess::start();
    let (task, address) = (member.task.tid, NODE.as_ptr() as u64);
    assert_eq!(
        broker
            .ask(Request::ReadMemory {
                task,
                address,
                len: 5
            })
            .unwrap()
            .bytes,
        b"/dev/"
    );
    // Read-only memory stays so, the requests for gVisor are not for this sandbox, and no node is copied.
    let written = broker.ask_with(Request::WriteMemory { task, address }, b"x", None);
    assert_eq!(written.err(), Some(Error::Kernel(libc::EFAULT)));
    assert!(matches!(
        ask_anew(&broker, Request::OpenMaps { task }),
        Some(Error::Refused(libc::EPERM, _))
    ));
    assert_eq!(
        ask_anew(&broker, Request::CopyDescriptor { task, number: 0 }),
        Some(Error::Kernel(libc::EBADF))
    );
}

#[test]
fn a_task_that_is_no_child_of_the_caller_is_not_traced() {
    let Some(broker) = start_broker() else { return };
    let (caller, other) = (TestProcess::start(), TestProcess::start());
    let refusal = ask_anew(
        &broker,
        Request::Start {
            task: caller.task.tid,
            seed: other.seed,
        },
    );
    assert!(
        matches!(refusal, Some(Error::Refused(libc::EPERM, _))),
        "{refusal:?}"
    );
    let seed = common::task::Task::open(test_support::procfs(), other.seed).unwrap();
    assert!(seed.status("TracerPid").unwrap() == "0" && !seed.is_dying());
}

#[test]
fn a_delegate_makes_no_call_for_another_process_and_maps_no_code() {
    let Some(started) = start_delegate() else {
        return;
    };
    let (task, other) = (started.task.remote(None), TestProcess::start());
    let verbs = |tid| {
        task.syscall(Request::Verbs {
            task: tid,
            number: 9,
            request: 0,
        })
    };
    assert_eq!(verbs(other.task.tid), Err(Failure::Needs(Need::Delegate)));
    assert_eq!(
        verbs(started.application.task.tid),
        Ok(Err(proxycore::Errno::EBADF))
    );
    let (protection, flags) = (
        libc::PROT_EXEC.cast_unsigned(),
        (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS).cast_unsigned(),
    );
    let code = Request::Map {
        task: 0,
        address: 0,
        len: 1,
        protection,
        flags,
        number: u32::MAX,
        offset: 0,
    };
    assert!(matches!(task.syscall(code), Err(Failure::Refused(_))));
}

/// Sends bytes as they are, with this many descriptors, and returns the error in the reply.
fn send_raw(channel: &Channel, bytes: &[u8], descriptors: usize) -> Option<Error> {
    let descriptors = vec![channel.as_fd(); descriptors];
    packet::send(
        channel,
        &[IoSlice::new(bytes)],
        &descriptors,
        SendFlags::empty(),
    )
    .unwrap();
    let (mut words, mut text) = (ReplyWords::default(), [0; 256]);
    let len = loop {
        let parts = &mut [
            IoSliceMut::new(words.as_mut_bytes()),
            IoSliceMut::new(&mut text),
        ];
        match packet::receive(channel, parts, RecvFlags::empty()) {
            Err(rustix::io::Errno::AGAIN) => {}
            received => break received.unwrap().0,
        }
    };
    words
        .decode(&text[..len - size_of_val(&words)], Vec::new())
        .err()
}

#[test]
fn every_malformed_message_is_refused_and_the_channel_goes_on() {
    let Some(broker) = start_broker() else { return };
    let channel = broker.connect().unwrap();
    let good = Request::OpenNetwork { task: 0 }.encode(0);
    let with_field = |words: RequestWords, index: usize, value| {
        let mut changed = words;
        changed.fields[index] = value;
        changed.as_bytes().to_vec()
    };
    let encoded = |request: Request| request.encode(0).as_bytes().to_vec();
    let write = encoded(Request::WriteMemory {
        task: 1,
        address: 0,
    });
    let cases = [
        ("too short", good.as_bytes()[..63].to_vec(), 0),
        ("bytes after it", [good.as_bytes(), b"x"].concat(), 0),
        (
            "too many bytes",
            [&write[..], &[0; MAX_PAYLOAD + 1]].concat(),
            0,
        ),
        (
            "too long a read",
            encoded(Request::ReadMemory {
                task: 1,
                address: 0,
                len: u16::MAX,
            }),
            0,
        ),
        (
            "an unknown kind",
            RequestWords { kind: 999, ..good }.as_bytes().to_vec(),
            0,
        ),
        ("a field out of range", with_field(good, 0, 1 << 32), 0),
        (
            "no boolean",
            with_field(Request::OpenNetlink { is_rdma: true }.encode(0), 0, 2),
            1,
        ),
        ("a spare word", with_field(good, 6, 1), 0),
        ("a descriptor too many", good.as_bytes().to_vec(), 1),
        ("four too many", good.as_bytes().to_vec(), 4),
        ("one too few", encoded(Request::MountSysfs {}), 0),
        (
            "a device that was not granted",
            encoded(Request::OpenDevice {
                task: 0,
                device: 1,
                twice: false,
            }),
            0,
        ),
        (
            "a delegate's request",
            encoded(Request::Close { number: 0 }),
            0,
        ),
        (
            "the first channel's request",
            encoded(Request::Connect {}),
            0,
        ),
    ];
    for (what, bytes, descriptors) in cases {
        let error = send_raw(&channel, &bytes, descriptors);
        assert!(
            matches!(error, Some(Error::Refused(libc::EINVAL, _))),
            "{what}: {error:?}"
        );
    }
    assert_eq!(send_raw(&channel, good.as_bytes(), 0), None);
}

#[test]
fn the_number_of_channels_is_bounded() {
    let Some(broker) = start_broker() else { return };
    let channels: Vec<_> = (0..1000).map_while(|_| broker.connect().ok()).collect();
    assert_eq!(
        channels.len(),
        test_support::broker_config!(broker).max_channels
    );
    drop(channels);
    test_support::wait_until("a channel can be made again", || broker.connect().is_ok());
}
