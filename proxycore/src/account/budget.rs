//! A grant's use of each resource, across all its processes and devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::policy::{Limits, Resource};
use crate::{Errno, Failure};

#[derive(Debug)]
pub struct Budget {
    limits: Limits,
    used: [AtomicU64; Resource::ALL.len()],
}

impl Budget {
    pub fn new(limits: Limits) -> Arc<Budget> {
        Arc::new(Budget {
            limits,
            used: Default::default(),
        })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn used(&self, resource: Resource) -> u64 {
        self.used[resource as usize].load(Ordering::Relaxed)
    }

    pub fn charge(self: &Arc<Budget>, resource: Resource, asked: u64) -> Result<Charge, Failure> {
        let limit = self.limits.in_force(resource).unwrap_or(u64::MAX);
        let within = |used: u64| used.checked_add(asked).filter(|total| *total <= limit);
        match self.used[resource as usize].fetch_update(
            Ordering::Relaxed,
            Ordering::Relaxed,
            within,
        ) {
            Ok(_) => Ok(Charge {
                budget: Arc::clone(self),
                resource,
                amount: asked,
            }),
            Err(used) => Err(Failure::refused(
                if resource == Resource::OpenFiles {
                    Errno::EMFILE
                } else {
                    Errno::ENOMEM
                },
                format!(
                    "{}: asked {asked}, used {used}, limit {limit}; raise it under [limits] in the policy",
                    resource.key()
                ),
            )),
        }
    }

    /// A charge of zero, to add others to.
    pub fn nothing(self: &Arc<Budget>, resource: Resource) -> Charge {
        Charge {
            budget: Arc::clone(self),
            resource,
            amount: 0,
        }
    }
}

/// Some of a resource. Dropping it gives it back.
#[derive(Debug)]
#[must_use]
pub struct Charge {
    budget: Arc<Budget>,
    resource: Resource,
    amount: u64,
}

impl Charge {
    pub fn amount(&self) -> u64 {
        self.amount
    }

    pub fn absorb(&mut self, mut other: Charge) {
        debug_assert_eq!(self.resource, other.resource);
        self.amount += std::mem::take(&mut other.amount);
    }

    /// Moves up to `amount` into a charge of its own.
    pub fn split(&mut self, amount: u64) -> Charge {
        let mut part = self.budget.nothing(self.resource);
        part.amount = amount.min(self.amount);
        self.amount -= part.amount;
        part
    }

    /// Gives back up to `amount`.
    pub fn release(&mut self, amount: u64) {
        let amount = amount.min(self.amount);
        self.amount -= amount;
        self.budget.used[self.resource as usize].fetch_sub(amount, Ordering::Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.release(self.amount);
    }
}
