//! What the preload and the worker say to each other.
