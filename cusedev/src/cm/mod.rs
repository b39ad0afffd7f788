//! The rdma_cm node.
