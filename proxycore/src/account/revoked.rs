//! The handles of memory regions that the proxy has deregistered without the program's knowledge.
//!
//! Under gVisor the proxy revokes, or deregisters, a region when its memory is unmapped, since
//! those pages may go to another process. A library that caches registrations unmaps first and
//! deregisters later, so that late call must still succeed. Meanwhile the kernel may give the same
//! handle to a new region, and the program is then given an alias for the new one. In this file, a
//! `name` is the program's number for a region and a `handle` is the kernel's.

use std::collections::HashMap;

use super::Charge;

/// The lowest alias. The kernel gives out the lowest free handle, and no file has this many
/// objects.
const FIRST_ALIAS: u32 = 1 << 31;

/// The revoked regions and the aliases of one open file.
#[derive(Default)]
pub(super) struct RevokedHandles {
    /// The revoked regions, by name. Each still counts against the policy's limit on `mrs`, which
    /// bounds this table.
    revoked: HashMap<u32, Charge>,
    handle_of_alias: HashMap<u32, u32>,
    alias_of_handle: HashMap<u32, u32>,
    aliases_made: u32,
}

impl RevokedHandles {
    /// Returns the kernel's handle for a region, or `None` if the region has been revoked.
    pub fn look_up(&self, name: u32) -> Option<u32> {
        let handle = self.handle_of_alias.get(&name).copied().unwrap_or(name);
        (!self.revoked.contains_key(&name)).then_some(handle)
    }

    /// Returns the name to give the program for a new region: its handle, or an alias if that
    /// number is still in use as a name.
    pub fn assign_name(&mut self, handle: u32) -> u32 {
        let mut name = handle;
        while self.revoked.contains_key(&name) || self.handle_of_alias.contains_key(&name) {
            self.aliases_made = self.aliases_made.wrapping_add(1);
            name = FIRST_ALIAS | self.aliases_made;
        }
        if name != handle {
            self.handle_of_alias.insert(name, handle);
            self.alias_of_handle.insert(handle, name);
        }
        name
    }

    /// Drops the alias, if any, of a region that the kernel no longer has. Returns the region's
    /// name.
    pub fn forget(&mut self, handle: u32) -> u32 {
        let alias = self.alias_of_handle.remove(&handle);
        alias.inspect(|alias| _ = self.handle_of_alias.remove(alias));
        alias.unwrap_or(handle)
    }

    /// Marks a region as revoked, and keeps its charge.
    pub fn revoke(&mut self, handle: u32, charge: Charge) {
        let name = self.forget(handle);
        self.revoked.insert(name, charge);
    }

    /// Frees the name and the charge of a revoked region, which the program has now deregistered.
    pub fn release(&mut self, name: u32) {
        self.revoked.remove(&name);
    }
}
