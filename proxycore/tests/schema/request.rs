//! Builds an ioctl request as a library would lay it out, and runs the decoder on it.

use std::fs::File;
use std::os::fd::OwnedFd;

use abi::cast::to_usize;
use abi::verbs::{ATTR_MANDATORY, INLINE_LEN, IoctlAttr, IoctlHeader};
use proxycore::decode::{self, Rejected};
use proxycore::policy::{Feature, Features};
use proxycore::schema::{AttrKind, Driver, Method, Payload, WriteCommand, drivers, methods};
use proxycore::{Call, Caller, CallerAccess, Errno, Failure};
use zerocopy::IntoBytes;

pub fn driver(name: &str) -> &'static Driver {
    drivers::ALL
        .iter()
        .find(|driver| driver.name == name)
        .expect(name)
}

/// The set in which just these features are on.
pub fn only(features: &[Feature]) -> Features {
    Features(features.iter().copied().collect())
}

pub fn all_but(feature: Feature) -> Features {
    only(Feature::ALL).switched(feature, false)
}

/// Returns `len` zero bytes, with a `u32` stored at each of the given offsets.
pub fn bytes(len: usize, numbers: &[(usize, u32)]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (offset, value) in numbers {
        bytes[*offset..][..4].copy_from_slice(&value.to_le_bytes());
    }
    bytes
}

/// A request under construction. It starts with the required attributes, each as short as it may be
/// and all zeros.
#[derive(Clone)]
pub struct RequestBuilder {
    driver: &'static Driver,
    method: &'static Method,
    attrs: Vec<(&'static str, Vec<u8>)>,
}

impl RequestBuilder {
    pub fn of(driver: &'static Driver, method: &'static Method) -> RequestBuilder {
        let required = driver.attrs(method).filter(|attr| attr.required);
        let attrs = required.map(|attr| match attr.kind {
            AttrKind::Enum(variants) => (attr.name, vec![0; variants[0].min]),
            _ => (attr.name, vec![0; attr.payload.min]),
        });
        let request = RequestBuilder {
            driver,
            method,
            attrs: attrs.collect(),
        };
        let data = driver.data_for(method.routing.verb);
        request
            .sized("UHW_IN", data.input)
            .sized("UHW_OUT", data.output)
    }

    pub fn of_command(driver: &'static Driver, command: &WriteCommand) -> RequestBuilder {
        let data = driver.data_for(command.routing.verb);
        RequestBuilder::of(driver, &methods::INVOKE_WRITE)
            .number("WRITE_CMD", command.number.into())
            .sized("CORE_IN", command.request)
            .sized("CORE_OUT", command.response)
            .sized("UHW_IN", data.input)
            .sized("UHW_OUT", data.output)
    }

    /// Starts a request for the first method, or else command, whose name has this ending.
    pub fn named(driver_name: &str, ending: &str) -> RequestBuilder {
        let driver = driver(driver_name);
        match driver
            .all_methods()
            .find(|method| method.name.ends_with(ending))
        {
            Some(method) => RequestBuilder::of(driver, method),
            None => {
                let command = driver
                    .all_commands()
                    .find(|command| command.name.ends_with(ending));
                RequestBuilder::of_command(driver, command.expect(ending))
            }
        }
    }

    /// Adds an attribute of the payload's minimum length, unless that is 0.
    fn sized(self, ending: &str, payload: Payload) -> RequestBuilder {
        match payload.min {
            0 => self,
            len => self.with(ending, vec![0; len]),
        }
    }

    /// Sets the attribute whose name has this ending.
    pub fn with(mut self, ending: &str, bytes: Vec<u8>) -> RequestBuilder {
        let mut attrs = self.driver.attrs(self.method);
        let name = attrs
            .find(|attr| attr.name.ends_with(ending))
            .expect(ending)
            .name;
        self.attrs.retain(|(other, _)| *other != name);
        self.attrs.push((name, bytes));
        self
    }

    pub fn number(self, ending: &str, value: u64) -> RequestBuilder {
        self.with(ending, value.to_le_bytes().to_vec())
    }

    /// The header, and the memory from address 0, which starts with it.
    pub fn lay_out(&self) -> (IoctlHeader, Vec<u8>) {
        let count = self.attrs.len();
        let header = IoctlHeader::new(self.driver.id, self.method.object.id, self.method.id, count);
        let mut table = header.as_bytes().to_vec();
        let mut buffers: Vec<u8> = Vec::new();
        for (name, bytes) in &self.attrs {
            let attr = self
                .driver
                .attrs(self.method)
                .find(|attr| attr.name == *name)
                .unwrap();
            let mut slot = IoctlAttr {
                attr_id: attr.id,
                flags: ATTR_MANDATORY,
                ..IoctlAttr::default()
            };
            if !matches!(attr.kind, AttrKind::Word | AttrKind::NewWord) {
                slot.len = bytes.len().try_into().unwrap();
            }
            if bytes.len() <= INLINE_LEN && !matches!(attr.kind, AttrKind::Out) {
                slot.data.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
            } else {
                slot.data = u64::from(header.length) + buffers.len() as u64;
                buffers.extend(bytes);
            }
            table.extend(slot.as_bytes());
        }
        (header, [table, buffers].concat())
    }

    pub fn decode(&self, features: &Features) -> Result<Call, Rejected> {
        let (header, memory) = self.lay_out();
        decode::ioctl(
            self.driver,
            features,
            &FlatMemory(memory),
            0,
            &header,
            false,
        )
    }

    /// The error and the reason with which the request is refused, or `None` if it passes.
    pub fn refusal(&self, features: &Features) -> Option<(Errno, String)> {
        self.decode(features)
            .err()
            .map(|rejected| match rejected.failure {
                Failure::Refused(refusal) => (refusal.errno, refusal.reason),
                other => panic!(
                    "{} was not refused, but failed with {other}",
                    rejected.operation
                ),
            })
    }

    pub fn errno(&self, features: &Features) -> Option<Errno> {
        self.refusal(features).map(|(errno, _)| errno)
    }

    /// Asserts that the request passes with every feature on, and that without this one it is
    /// refused with a message that names the key to set.
    #[track_caller]
    pub fn assert_needs(&self, feature: Feature) {
        assert_eq!(self.refusal(&only(Feature::ALL)), None);
        let (errno, reason) = self
            .refusal(&all_but(feature))
            .expect("it passed without the feature");
        assert_eq!(errno, Errno::EOPNOTSUPP);
        assert!(
            reason.contains(&format!("{} = true", feature.key())),
            "{reason}"
        );
    }
}

/// An address space that starts at zero, in which every descriptor is open.
pub struct FlatMemory(pub Vec<u8>);

impl CallerAccess for FlatMemory {
    fn caller(&self) -> Caller {
        Caller::default()
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        for (address, buffer) in parts {
            buffer.copy_from_slice(&self.0[to_usize(*address)..][..buffer.len()]);
        }
        Ok(())
    }

    fn write(&self, _: &[(u64, &[u8])]) -> Result<(), Failure> {
        unreachable!("decoding writes nothing")
    }

    fn descriptor(&self, _: i32) -> Result<Option<OwnedFd>, Failure> {
        Ok(Some(File::open("/dev/null").unwrap().into()))
    }

    fn has_fd_socket(&self) -> bool {
        true
    }
}
