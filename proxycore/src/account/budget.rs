//! A grant's use of each limited resource, across all its processes and devices.
//!
//! A grant is the devices and the policy that one sandbox was given. To charge a resource is to
//! count some of it as in use, which fails past the policy's limit.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::Tally;
use crate::policy::{Limits, Resource};
use crate::{Errno, Failure};

/// The limits of a grant, and how much of each is in use.
pub struct Budget {
    totals: Arc<Totals>,
    /// Where the charges that are made through this value are counted a second time.
    tally: Option<Arc<dyn Tally>>,
}

/// What a budget shares with its [tallied](Budget::tallied) copies.
struct Totals {
    limits: Limits,
    /// The amount in use, indexed by [`Resource`].
    used: [AtomicU64; Resource::ALL.len()],
    /// The function that [`Budget::reclaim_with`] set.
    reclaim: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Budget {
    /// Makes a budget with nothing in use.
    pub fn new(limits: Limits) -> Arc<Budget> {
        let totals = Arc::new(Totals {
            limits,
            used: Default::default(),
            reclaim: OnceLock::new(),
        });
        Arc::new(Budget {
            totals,
            tally: None,
        })
    }

    /// Returns the same budget, in a form whose charges are also counted in `tally`.
    pub fn tallied(&self, tally: Arc<dyn Tally>) -> Arc<Budget> {
        Arc::new(Budget {
            totals: Arc::clone(&self.totals),
            tally: Some(tally),
        })
    }

    /// The counter of a resource in the tally, if there is one.
    fn tallied_amount(&self, resource: Resource) -> Option<&AtomicU64> {
        Some(self.tally.as_ref()?.counter(resource))
    }

    /// Sets a function to call before a charge is refused. It should drop the charges for what the
    /// kernel has freed without telling us. Only the first function set is kept.
    pub fn reclaim_with(&self, reclaim: impl Fn() + Send + Sync + 'static) {
        let _ = self.totals.reclaim.set(Box::new(reclaim));
    }

    /// The limits that the policy sets.
    pub fn limits(&self) -> &Limits {
        &self.totals.limits
    }

    /// How much of a resource is charged now.
    pub fn used(&self, resource: Resource) -> u64 {
        self.totals.used[resource as usize].load(Ordering::Relaxed)
    }

    /// Charges the amount `asked` of a resource. Past the limit it fails with ENOMEM, or with
    /// EMFILE for open files.
    pub fn charge(self: &Arc<Budget>, resource: Resource, asked: u64) -> Result<Charge, Failure> {
        let limit = self.totals.limits.in_force(resource).unwrap_or(u64::MAX);
        let within = |used: u64| used.checked_add(asked).filter(|total| *total <= limit);
        let take = || {
            self.totals.used[resource as usize].fetch_update(
                Ordering::Relaxed,
                Ordering::Relaxed,
                within,
            )
        };
        let after_reclaiming = |_| {
            self.totals.reclaim.get().inspect(|reclaim| reclaim());
            take()
        };
        match take().or_else(after_reclaiming) {
            Ok(_) => {
                self.tallied_amount(resource)
                    .map(|amount| amount.fetch_add(asked, Ordering::SeqCst));
                Ok(Charge {
                    budget: Arc::clone(self),
                    resource,
                    amount: asked,
                })
            }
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

    /// Makes a charge of zero, for others to be merged into.
    pub(crate) fn empty_charge(self: &Arc<Budget>, resource: Resource) -> Charge {
        Charge {
            budget: Arc::clone(self),
            resource,
            amount: 0,
        }
    }
}

/// An amount of one resource that is in use. Dropping it returns the amount to the budget.
#[must_use]
pub struct Charge {
    budget: Arc<Budget>,
    resource: Resource,
    amount: u64,
}

impl Charge {
    pub(crate) fn amount(&self) -> u64 {
        self.amount
    }

    /// Adds another charge for the same resource to this one.
    pub(crate) fn merge(&mut self, mut other: Charge) {
        debug_assert_eq!(self.resource, other.resource);
        self.amount += std::mem::take(&mut other.amount);
    }

    /// Moves up to `amount` into a charge of its own.
    pub(crate) fn split(&mut self, amount: u64) -> Charge {
        let mut part = self.budget.empty_charge(self.resource);
        part.amount = amount.min(self.amount);
        self.amount -= part.amount;
        part
    }

    /// Returns up to `amount` to the budget.
    pub(crate) fn release(&mut self, amount: u64) {
        let amount = amount.min(self.amount);
        self.amount -= amount;
        self.budget.totals.used[self.resource as usize].fetch_sub(amount, Ordering::Relaxed);
        self.budget
            .tallied_amount(self.resource)
            .map(|tallied| tallied.fetch_sub(amount, Ordering::SeqCst));
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.release(self.amount);
    }
}
