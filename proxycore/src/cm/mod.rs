//! The rdma_cm ABI and its checks.
