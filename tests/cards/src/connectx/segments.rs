//! The data segments of a WQE, which name its local memory.

use super::caps::LOG_MAX_MESSAGE;
use super::card::Card;
use super::errors::{Syndrome, require};
use super::formats::{SEGMENT, data};
use super::key::{Access, Key, Keyed, resolve};
use super::qp::Receive;
use super::table::Table;
use crate::memory::{GuestMemory, Span};

/// The key that ends a receive WQE's list early: `MLX5_TERMINATE_SCATTER_LIST_LKEY`.
const END_OF_LIST: u64 = 0x100;

fn keyed(segment: &[u8]) -> Keyed {
    Keyed {
        key: data::KEY.get(segment),
        address: data::ADDRESS.get(segment),
        length: data::LENGTH.get(segment),
    }
}

fn scatter_list(segments: &[u8]) -> impl Iterator<Item = Keyed> {
    segments
        .chunks_exact(SEGMENT)
        .map(keyed)
        .take_while(|keyed| keyed.key != END_OF_LIST)
}

/// The bytes that the segments hold or name.
pub fn gather(
    card: &Card,
    memory: &GuestMemory,
    pd: u64,
    mut segments: &[u8],
) -> Result<Vec<u8>, Syndrome> {
    let mut payload = Vec::new();
    while !segments.is_empty() {
        let next = keyed(segments);
        require(
            payload.len() as u64 + next.length <= 1 << LOG_MAX_MESSAGE,
            Syndrome::LocalLength,
        )?;
        let size = if data::IS_INLINE.is_set(segments) {
            let length = usize::try_from(next.length).map_err(|_| Syndrome::LocalLength)?;
            payload.extend(
                data::INLINE
                    .bytes(segments)
                    .get(..length)
                    .ok_or(Syndrome::LocalOperation)?,
            );
            (4 + length).next_multiple_of(SEGMENT)
        } else {
            let spans = resolve(&card.keys, pd, next, Access::LocalRead)?;
            payload.extend(card.memory.gather(memory, &spans)?);
            SEGMENT
        };
        segments = segments.get(size..).unwrap_or_default();
    }
    Ok(payload)
}

/// Puts `data` into the memory of a receive WQE.
pub fn scatter(
    card: &mut Card,
    memory: &GuestMemory,
    receive: &Receive,
    data: &[u8],
) -> Result<(), Syndrome> {
    let spans = targets(&card.keys, receive.pd, &receive.segments, data.len() as u64)?;
    Ok(card.memory.scatter(memory, &spans, data)?)
}

/// The number of bytes that the segments can take.
pub fn capacity(segments: &[u8]) -> u64 {
    scatter_list(segments).map(|keyed| keyed.length).sum()
}

/// The memory for the first `length` bytes that the segments take. The keys of the rest are not looked at.
pub fn targets(
    keys: &Table<Key>,
    pd: u64,
    segments: &[u8],
    mut length: u64,
) -> Result<Vec<Span>, Syndrome> {
    require(
        length <= capacity(segments).min(1 << LOG_MAX_MESSAGE),
        Syndrome::LocalLength,
    )?;
    let mut spans = Vec::new();
    for mut keyed in scatter_list(segments) {
        keyed.length = keyed.length.min(length);
        length -= keyed.length;
        spans.extend(resolve(keys, pd, keyed, Access::LocalWrite)?);
    }
    Ok(spans)
}
