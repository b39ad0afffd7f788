//! Chooses the port and the GID (one of the port's addresses) on which the self-test sends traffic to itself.

use std::net::Ipv6Addr;

use anyhow::{Context, Result, ensure};

use super::verbs::{DeviceContext, ffi};

/// The path from a port to itself.
pub struct Route {
    /// The port's own address, as a destination.
    pub address: ffi::AddressAttr,
    /// The port's active MTU, as an `enum ibv_mtu`.
    pub mtu: u32,
}

/// Returns the route, and a description for the report. `ports` is the device's number of ports. By default the
/// port is the first active one, and the GID is that of [`default_roce_gid`] on Ethernet and the one at index 0
/// elsewhere.
pub fn find_route(
    context: &DeviceContext<'_>,
    ports: u8,
    port: Option<u8>,
    gid_index: Option<u8>,
) -> Result<(Route, String)> {
    let is_active = |port: &u8| {
        context
            .port(*port)
            .is_ok_and(|attr| attr.state == ffi::PORT_ACTIVE)
    };
    let port_num = port
        .or_else(|| (1..=ports).find(is_active))
        .context("no port is active")?;
    let attr = context.port(port_num)?;
    ensure!(
        attr.state == ffi::PORT_ACTIVE,
        "port {port_num} is not active"
    );
    let is_roce = attr.link_layer == ffi::LINK_LAYER_ETHERNET;
    let gid = |index| context.gid(port_num, index);
    let sgid_index = match gid_index {
        Some(index) => index,
        None if is_roce => default_roce_gid(attr.gid_tbl_len, |index| gid(index).ok()),
        None => 0,
    };
    let own = gid(sgid_index).with_context(|| format!("GID {sgid_index}"))?;
    let address = ffi::AddressAttr {
        dgid: own.octets(),
        sgid_index,
        hop_limit: 64,
        dlid: attr.lid,
        is_global: 1,
        port_num,
        ..Default::default()
    };
    let link = if is_roce { "Ethernet" } else { "not Ethernet" };
    let detail = format!(
        "port {port_num}, {link}, MTU {}, GID index {sgid_index}",
        128 << attr.active_mtu.min(8)
    );
    let mtu = attr.active_mtu;
    Ok((Route { address, mtu }, detail))
}

/// Returns the index of the first IPv4 GID, or else of the first GID that is not empty, in its RoCE v2 form. `gid`
/// reads a slot of the port's table.
fn default_roce_gid(table_len: u32, gid: impl Fn(u8) -> Option<Ipv6Addr>) -> u8 {
    let first = |is_wanted: fn(Ipv6Addr) -> bool| {
        (0..=u8::MAX)
            .take(table_len as usize)
            .find(|index| gid(*index).is_some_and(is_wanted))
    };
    let index = first(|gid| gid.to_ipv4_mapped().is_some())
        .or_else(|| first(|gid| !gid.is_unspecified()))
        .unwrap_or(0);
    // If the next slot has the same address, this slot is its RoCE v1 form and the next is v2.
    let next = index.saturating_add(1);
    if gid(next) == gid(index) { next } else { index }
}

#[cfg(test)]
mod tests {
    use super::default_roce_gid;

    #[test]
    fn the_default_gid_prefers_ipv4_and_roce_v2() {
        let choose = |table: &[&str]| {
            default_roce_gid(4, |index| table.get(usize::from(index))?.parse().ok())
        };
        let (link_local, ipv4) = ("fe80::1", "::ffff:192.0.2.1");
        assert_eq!(choose(&[link_local]), 0);
        assert_eq!(choose(&[link_local, link_local]), 1);
        assert_eq!(choose(&[link_local, ipv4]), 1);
        assert_eq!(choose(&[link_local, link_local, ipv4, ipv4]), 3);
        // In a pod, the host's slots come first and read as empty.
        assert_eq!(choose(&["::", "::", link_local, link_local]), 3);
    }
}
