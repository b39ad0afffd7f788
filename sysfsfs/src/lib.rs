//! A faithful, filtered view of /sys.
