//! What the cards' checks share.

/// Fails with `error` unless `condition` holds.
pub fn require<E>(condition: bool, error: E) -> Result<(), E> {
    if condition { Ok(()) } else { Err(error) }
}
