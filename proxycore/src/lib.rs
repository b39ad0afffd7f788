//! The verbs ABI, its allow-list, and the routing of checked calls to a host.
