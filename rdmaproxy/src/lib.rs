//! Gives a sandbox the RDMA devices it was granted, without the host's driver.
