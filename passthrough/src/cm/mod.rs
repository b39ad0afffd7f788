//! The host side of rdma_cm.
