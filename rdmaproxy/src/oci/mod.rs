//! OCI bundles and runtimes.
