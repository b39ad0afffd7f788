//! The handles of memory regions that the proxy has deregistered behind the program's back.
//!
//! A registration cache frees memory first and deregisters it later, so that call must still succeed. The
//! kernel gives the handle to a new region meanwhile. The program then knows the new one by an alias.

use std::collections::HashMap;

use super::Charge;

/// Aliases start here. The kernel gives out the lowest free handle, and no file has this many objects.
const FIRST_ALIAS: u32 = 1 << 31;

/// What a handle in a request stands for.
pub(super) enum Resolved {
    /// The kernel's handle.
    Live(u32),
    Revoked,
}

#[derive(Default)]
pub(super) struct RevokedHandles {
    /// By the program's handle. Each still counts as a region, which bounds their number.
    revoked: HashMap<u32, Charge>,
    handle_of_alias: HashMap<u32, u32>,
    alias_of_handle: HashMap<u32, u32>,
    aliases_made: u32,
}

impl RevokedHandles {
    pub fn look_up(&self, name: u32) -> Resolved {
        if self.revoked.contains_key(&name) {
            return Resolved::Revoked;
        }
        Resolved::Live(self.handle_of_alias.get(&name).copied().unwrap_or(name))
    }

    /// The handle to give the program for a new region.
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

    /// Forgets a region that the kernel no longer has. Returns the program's handle for it.
    pub fn forget(&mut self, handle: u32) -> u32 {
        let alias = self.alias_of_handle.remove(&handle);
        alias.inspect(|alias| _ = self.handle_of_alias.remove(alias));
        alias.unwrap_or(handle)
    }

    pub fn revoke(&mut self, handle: u32, charge: Charge) {
        let name = self.forget(handle);
        self.revoked.insert(name, charge);
    }

    /// The program has deregistered a revoked region.
    pub fn release(&mut self, name: u32) {
        self.revoked.remove(&name);
    }
}
