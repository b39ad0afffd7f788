//! A CUSE device node that exists but is not served yet.
//!
//! Creating a node takes rights that the worker (this process) gives up, and a thread that serves the sandbox must
//! start after that, to inherit the worker's seccomp filter. So creating and serving are separate steps.

use std::io;
use std::sync::Arc;

use cusedev::{CuseChannel, CuseNode};

use crate::manifest::NodeNumber;

/// A node that has its device number, and no thread yet.
pub struct PendingNode {
    /// The node's name in `/dev/infiniband`, and the number of its CUSE device.
    pub number: NodeNumber,
    start: Box<dyn FnOnce() -> io::Result<()>>,
}

impl PendingNode {
    /// Pairs the CUSE device `channel` with the `handler` that will answer its requests.
    pub fn new(name: &str, channel: Arc<CuseChannel>, handler: impl CuseNode) -> PendingNode {
        PendingNode {
            number: NodeNumber {
                name: name.to_owned(),
                major: abi::NODE_MAJOR,
                minor: channel.minor(),
            },
            start: Box::new(move || cusedev::serve(channel, handler)),
        }
    }

    /// Starts to serve the node in the background. Call this only after [`crate::harden::confine`].
    pub fn start(self) -> io::Result<()> {
        (self.start)()
    }
}
