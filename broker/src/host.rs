//! Opens for the parser what only a privileged thread in a given network namespace can, and identifies a task's files.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use common::namespace::in_network;
use rustix::fs::{AtFlags, FileType, StatxFlags, makedev, statx};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};
use zerocopy::IntoBytes;

use crate::HostNode;
use crate::message::Reply;
use crate::node::with_private_mount;
use crate::sys::calls::write_create_id;

/// Opens a uverbs node once or twice. In RDMA's exclusive namespace mode, the kernel asks whether the opener's network
/// namespace has the device.
pub fn open_device(network: impl AsFd, node: &HostNode, twice: bool) -> io::Result<Reply> {
    in_network(network, || {
        with_private_mount(node, |open| {
            let reply = Reply::default().with(open()?);
            Ok(if twice { reply.with(open()?) } else { reply })
        })
    })
}

/// Opens a netlink socket. The kernel checks the sender of each message too, so the parser can only query with it.
pub fn open_netlink(network: impl AsFd, is_rdma: bool) -> io::Result<OwnedFd> {
    let protocol = is_rdma.then_some(netlink::RDMA);
    in_network(network, || {
        Ok(socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            protocol,
        )?)
    })
}

/// Creates rdma_cm ids, which belong for good to their creator's network namespace. The kernel takes commands for a
/// file only from its opener, so the parser must migrate them from the new file to one of its own.
pub fn create_cm_ids(
    network: impl AsFd,
    node: &HostNode,
    uids: impl Iterator<Item = u64>,
    port_space: u16,
    qp_type: u8,
) -> io::Result<Reply> {
    let file = File::options().read(true).write(true).open(&node.path)?;
    node.check(&file)?;
    let create = |uid| write_create_id(file.as_fd(), uid, port_space, qp_type);
    let ids: Vec<u32> = in_network(network, || uids.map(create).collect())?;
    Ok(Reply::of_bytes(ids.as_bytes().to_vec()).with(file))
}

/// What identifies an open or a mapped file.
pub struct FileStatus {
    /// The number of the character device that it is, or 0 for another kind of file.
    pub device: u64,
    /// The number of its file system, its inode number, and the id of its mount.
    pub identity: [u64; 3],
}

/// Describes the file behind a link in a task's directory, such as `fd/3`, or `directory` itself if `link` is empty.
/// That file may be on a file system that the sandbox serves, so only cached attributes are read.
pub fn stat_behind(directory: impl AsFd, link: &str) -> io::Result<FileStatus> {
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    let status = statx(
        directory,
        link,
        AtFlags::STATX_DONT_SYNC | AtFlags::EMPTY_PATH,
        wanted,
    )?;
    let is_device = FileType::from_raw_mode(status.stx_mode.into()) == FileType::CharacterDevice;
    Ok(FileStatus {
        device: if is_device {
            makedev(status.stx_rdev_major, status.stx_rdev_minor)
        } else {
            0
        },
        identity: [
            makedev(status.stx_dev_major, status.stx_dev_minor),
            status.stx_ino,
            status.stx_mnt_id,
        ],
    })
}
