//! Standing grants.
