//! The CUSE protocol and the nodes of /dev/infiniband.
