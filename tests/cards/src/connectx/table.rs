//! The card's objects of one kind, by number.

use super::errors::Status;
use crate::table::TableError;

/// A table that fails with a command's status.
pub type Table<T> = crate::table::Table<T, Status>;

impl TableError for Status {
    const FULL: Self = Self::Limit;
    const MISSING: Self = Self::NoSuchObject;
}
