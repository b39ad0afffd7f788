//! The settings of a broker for tests.

/// Expands to the `Config` of a grant whose one node is [`NODE`](crate::NODE). `/dev/null` stands in for the host's
/// nodes. It is a macro so that the broker's own tests can use it, for which that crate is built a second time.
#[macro_export]
macro_rules! broker_config {
    ($broker:ident) => {{
        let null = $broker::HostNode {
            path: "/dev/null".into(),
            number: libc::makedev(1, 3),
        };
        $broker::Config {
            proc: $crate::procfs(),
            mount_source: "no-mount-has-this-source".to_owned(),
            served_nodes: vec![rustix::fs::stat($crate::NODE).unwrap().st_rdev],
            nodes_directory: $crate::procfs(),
            devices: vec![null.clone()],
            rdma_cm: Some(null),
            network: std::fs::File::open("/proc/self/ns/net").unwrap(),
            is_gvisor: false,
            memlock: None,
            max_channels: 32,
            no_preload: "",
            check_container: Box::new(|_| Vec::new()),
        }
    }};
}
