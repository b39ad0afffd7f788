//! Chooses the units that keep a container's devices under one switch, or else on one NUMA node.

use std::cmp::Reverse;

use sysfsfs::topology::Distance;

use crate::api::ContainerPreferredAllocationRequest;
use crate::inventory::Nic;
use crate::offer::Offer;

struct Candidate<'a> {
    nic: &'a Nic,
    free: Vec<&'a String>,
    /// Its units among those that the container must have.
    held: usize,
}

/// Empty if any choice is as good as another.
pub fn choose(offer: &Offer<'_>, request: &ContainerPreferredAllocationRequest) -> Vec<String> {
    if !offer.resource.per_device {
        return Vec::new();
    }
    let candidate = |nic: &&'_ Nic| {
        let is_its = |id: &&String| id.split_once('/').is_some_and(|(name, _)| name == nic.name);
        let free = request.available.iter().filter(is_its);
        let mut free: Vec<_> = free
            .filter(|id| !request.must_include.contains(id))
            .collect();
        free.sort();
        (free, request.must_include.iter().filter(is_its).count())
    };
    let candidates: Vec<_> = (offer.nics.iter())
        .map(|nic| (nic, candidate(nic)))
        .map(|(nic, (free, held))| Candidate { nic, free, held })
        .filter(|candidate| candidate.held + candidate.free.len() > 0)
        .collect();
    let wanted = usize::try_from(request.size)
        .unwrap_or(0)
        .saturating_sub(request.must_include.len());

    // The distances are those of a tree, so the best set is the neighbourhood of one of its members.
    let has_start = candidates.iter().any(|candidate| candidate.held > 0);
    let centres = candidates
        .iter()
        .filter(|candidate| !has_start || candidate.held > 0);
    let choices = centres.map(|centre| around(centre.nic, &candidates, wanted));
    let best = choices
        .min_by_key(|taken| cost(&candidates, taken))
        .unwrap_or_default();
    let chosen = candidates
        .iter()
        .zip(best)
        .flat_map(|(candidate, taken)| &candidate.free[..taken]);
    request
        .must_include
        .iter()
        .chain(chosen.copied())
        .cloned()
        .collect()
}

/// How many free units to take of each candidate. A device comes twice only when every other has come once.
fn around(centre: &Nic, candidates: &[Candidate<'_>], wanted: usize) -> Vec<usize> {
    let mut units = Vec::new();
    for (index, candidate) in candidates.iter().enumerate() {
        let rank = (
            distance(centre, candidate.nic),
            Reverse(candidate.free.len()),
            candidate.nic.name != centre.name,
        );
        units.extend(
            (0..candidate.free.len().min(wanted)).map(|turn| (candidate.held + turn, rank, index)),
        );
    }
    units.sort_unstable();
    let mut taken = vec![0; candidates.len()];
    units
        .iter()
        .take(wanted)
        .for_each(|(_, _, index)| taken[*index] += 1);
    taken
}

/// Nearness first, then the least shared devices, then the choice that leaves whole switches to later pods.
fn cost(candidates: &[Candidate<'_>], taken: &[usize]) -> impl Ord + use<> {
    let (chosen, left): (Vec<_>, Vec<_>) = candidates
        .iter()
        .zip(taken)
        .partition(|(candidate, taken)| candidate.held + **taken > 0);
    let distances_to = |others: &[(&Candidate<'_>, &usize)]| -> Vec<u32> {
        let from = |nic| {
            others
                .iter()
                .map(move |(other, _)| distance(nic, other.nic) as u32)
        };
        chosen.iter().flat_map(|(one, _)| from(one.nic)).collect()
    };
    let inside = distances_to(&chosen);
    (
        inside.iter().copied().max(),
        inside.iter().sum::<u32>(),
        Reverse(
            chosen
                .iter()
                .map(|(candidate, _)| candidate.free.len())
                .sum::<usize>(),
        ),
        Reverse(distances_to(&left).iter().sum::<u32>()),
    )
}

fn distance(one: &Nic, other: &Nic) -> Distance {
    match (&one.placement, &other.placement) {
        _ if one.name == other.name => Distance::Pix,
        (Some(one), Some(other)) => one.distance_to(other),
        _ => Distance::Sys,
    }
}
