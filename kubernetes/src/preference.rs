//! Answers `GetPreferredAllocation`: chooses the units (the items that the kubelet hands out) that keep a container's
//! devices under one PCIe switch, or else on one NUMA node.
//!
//! Only a `perDevice` resource has a choice to make. Each of its units stands for one device, and several units may
//! share a device.

use std::cmp::Reverse;

use itertools::Itertools;
use sysfsfs::topology::Distance;

use crate::api::ContainerPreferredAllocationRequest;
use crate::inventory::Nic;
use crate::offer::{Offer, device_of_unit};

/// A device that has units among those that the kubelet lets us choose from.
struct Candidate<'a> {
    nic: &'a Nic,
    /// The ids of its units that may be chosen, sorted.
    free: Vec<&'a String>,
    /// How many of its units the choice must include anyway.
    required: usize,
}

impl<'a> Candidate<'a> {
    fn new(nic: &'a Nic, request: &'a ContainerPreferredAllocationRequest) -> Self {
        let is_on_nic = |id: &&String| device_of_unit(id) == Some(&nic.name);
        let required = &request.must_include_device_ids;
        let available = request.available_device_ids.iter().filter(is_on_nic);
        let free = available.filter(|id| !required.contains(id));
        Candidate {
            nic,
            free: free.sorted().collect(),
            required: required.iter().filter(is_on_nic).count(),
        }
    }
}

/// Returns the ids of the best units for one container. The list is empty for a shared resource, whose units are all
/// alike.
pub fn choose(offer: &Offer<'_>, request: &ContainerPreferredAllocationRequest) -> Vec<String> {
    if !offer.resource.per_device {
        return Vec::new();
    }
    let candidates: Vec<_> = (offer.nics.iter())
        .map(|nic| Candidate::new(nic, request))
        .filter(|candidate| candidate.required + candidate.free.len() > 0)
        .collect();
    let required = &request.must_include_device_ids;
    let wanted = usize::try_from(request.allocation_size)
        .unwrap_or(0)
        .saturating_sub(required.len());

    // PCI distances are those of a tree, so the best set is made of the devices nearest to one of its members. Try
    // each required device as that centre, or every device if none is required.
    let has_required = candidates.iter().any(|candidate| candidate.required > 0);
    let centres = candidates
        .iter()
        .filter(|candidate| !has_required || candidate.required > 0);
    let choices = centres.map(|centre| nearest_units(centre.nic, &candidates, wanted));
    let best = choices
        .min_by_key(|taken| cost(&candidates, taken))
        .unwrap_or_default();
    let chosen = candidates
        .iter()
        .zip(best)
        .flat_map(|(candidate, taken)| &candidate.free[..taken]);
    required.iter().chain(chosen.copied()).cloned().collect()
}

/// Picks the `wanted` free units nearest to `centre`, and returns how many it took of each candidate. A device gives a
/// second unit only when every other device has given one.
fn nearest_units(centre: &Nic, candidates: &[Candidate<'_>], wanted: usize) -> Vec<usize> {
    let mut units = Vec::new();
    for (index, candidate) in candidates.iter().enumerate() {
        // Prefer the nearest device, then the one with most free units, then the centre itself.
        let rank = (
            distance(centre, candidate.nic),
            Reverse(candidate.free.len()),
            candidate.nic.name != centre.name,
        );
        let rounds = 0..candidate.free.len().min(wanted);
        units.extend(rounds.map(|round| (candidate.required + round, rank, index)));
    }
    units.sort_unstable();
    let mut taken = vec![0; candidates.len()];
    for (_, _, index) in units.into_iter().take(wanted) {
        taken[index] += 1;
    }
    taken
}

/// Returns the sort key of a choice that takes `taken[i]` units of `candidates[i]`. The lowest is best.
///
/// In order of weight, a good choice has the smallest greatest distance between its devices, the smallest sum of those
/// distances, and the least used devices. Last, it is far from the devices that it leaves, which keeps whole switches
/// free for later pods.
fn cost(candidates: &[Candidate<'_>], taken: &[usize]) -> impl Ord + use<> {
    let (chosen, left): (Vec<_>, Vec<_>) = candidates
        .iter()
        .zip(taken)
        .partition(|(candidate, taken)| candidate.required + **taken > 0);
    let distances_to = |others: &[(&Candidate<'_>, &usize)]| -> Vec<u32> {
        let pairs = chosen.iter().cartesian_product(others);
        pairs
            .map(|((one, _), (other, _))| distance(one.nic, other.nic) as u32)
            .collect()
    };
    let inside = distances_to(&chosen);
    let free_units: usize = chosen.iter().map(|(each, _)| each.free.len()).sum();
    (
        inside.iter().copied().max(),
        inside.iter().sum::<u32>(),
        Reverse(free_units),
        Reverse(distances_to(&left).iter().sum::<u32>()),
    )
}

/// Returns the PCI distance between two devices. A device that has no PCI function is as far as can be from all others.
fn distance(one: &Nic, other: &Nic) -> Distance {
    match (&one.placement, &other.placement) {
        // The names are those of `nvidia-smi topo`: `Pix` is the nearest, and `Sys` the farthest.
        _ if one.name == other.name => Distance::Pix,
        (Some(one), Some(other)) => one.distance_to(other),
        _ => Distance::Sys,
    }
}
