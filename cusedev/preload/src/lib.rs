//! The library that lets unmodified verbs programs use a proxied node.
