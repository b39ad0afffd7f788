"""What scripts/bench runs in the guest."""
