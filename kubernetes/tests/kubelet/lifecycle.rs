//! Tests when a container's grant starts and ends, and what it contains.

use std::fs;
use std::time::Duration;

use proxycore::policy::Resource;
use serde_json::json;

use crate::cluster::{Cluster, wait_until};
use crate::configs::{per_device, shared};
use crate::fake_sysfs::FakeSysfs;

const HCA: &str = "rdma/hca";

/// Starts a cluster with the shared resource `rdma/hca`, the per-device resource `rdma/nic`, and `rdma/limited`, which
/// has a policy of its own.
async fn cluster() -> Cluster {
    let mut limited = shared("limited", &["ib7"]);
    limited["policy"] = json!({"limits": {"pinned_bytes": "2 GiB"}});
    Cluster::start(
        FakeSysfs::with_eight_nics(),
        json!([shared("hca", &["ib0", "ib1"]), per_device(1), limited]),
    )
    .await
}

#[tokio::test]
async fn a_grant_has_the_units_devices_and_the_resources_policy() {
    let cluster = cluster().await;
    let grant = async |resource, ids| {
        cluster
            .grant_behind(&cluster.kubelet.allocate(resource, ids).await.unwrap())
            .unwrap()
    };
    assert_eq!(grant(HCA, &["1"]).await.devices, "mlx5_0,mlx5_1");
    assert_eq!(
        grant("rdma/nic", &["mlx5_5/0", "mlx5_2/0"]).await.devices,
        "mlx5_2,mlx5_5"
    );
    assert_eq!(
        grant("rdma/limited", &["0"])
            .await
            .policy
            .limits
            .explicit(Resource::PinnedBytes),
        Some(2 << 30)
    );
}

#[tokio::test]
async fn units_that_are_not_ours_get_no_grant() {
    let cluster = cluster().await;
    for (resource, ids, cause) in [
        (HCA, &[][..], "no unit"),
        (HCA, &["mlx5_0/0"], "perDevice of rdma/hca has changed"),
        ("rdma/nic", &["mlx5_9/0"], "no longer has the device"),
        ("rdma/nic", &["../.."], "no longer has the device"),
    ] {
        let error = cluster.kubelet.allocate(resource, ids).await.unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    assert!(cluster.host.lock().grants.is_empty());
}

#[tokio::test]
async fn the_name_of_an_allocations_link_is_the_same_in_every_release() {
    let cluster = cluster().await;
    let link = cluster.kubelet.allocate(HCA, &["1", "0"]).await.unwrap();
    assert_eq!(link, cluster.path("links/units-36a15c819059775d"));
}

#[tokio::test]
async fn a_later_pod_with_the_same_units_gets_a_new_grant() {
    let cluster = cluster().await;
    let mut earlier = Vec::new();
    for _ in 0..2 {
        // The second pod even has the first one's name, as in a StatefulSet.
        cluster.kubelet.state().pods.clear();
        let link = cluster.kubelet.allocate(HCA, &["0"]).await.unwrap();
        assert_eq!(cluster.grant_behind(&link).unwrap().container, None);
        cluster.kubelet.add_pod("job-0", &[(HCA, "0")]);
        cluster.kubelet.pre_start(HCA, &["0"]).await.unwrap();
        let grant = cluster.grant_behind(&link).unwrap();
        assert_eq!(
            grant.container.as_ref().unwrap().to_string(),
            "team/job-0/main"
        );
        assert!(!earlier.contains(&grant));
        earlier = cluster.host.lock().grants.clone();
        assert_eq!(earlier, [grant]);
    }
}

#[tokio::test]
async fn a_grant_ends_with_its_pod_and_not_with_the_plugin() {
    let mut cluster = cluster().await;
    let link = cluster.kubelet.allocate(HCA, &["0"]).await.unwrap();
    cluster.kubelet.add_pod("job", &[(HCA, "0")]);
    let grant = cluster.grant_behind(&link);
    assert!(
        cluster
            .open_plugin()
            .err()
            .unwrap()
            .to_string()
            .contains("another rdmaproxy device plugin runs")
    );
    cluster.restart_plugin().await;
    cluster.settle().await;
    assert_eq!(cluster.grant_behind(&link), grant);
    cluster.kubelet.state().pods.clear();
    wait_until(|| cluster.host.lock().grants.is_empty()).await;
    assert!(!link.is_symlink());
}

#[tokio::test]
async fn a_grant_that_was_never_listed_stays_for_the_grace_period() {
    let mut cluster = cluster().await;
    let link = cluster.kubelet.allocate(HCA, &["0"]).await.unwrap();
    cluster.settle().await;
    assert!(cluster.grant_behind(&link).is_some());
    cluster.grace_period = Duration::ZERO;
    cluster.restart_plugin().await;
    wait_until(|| cluster.host.lock().grants.is_empty()).await;
}

#[tokio::test]
async fn after_a_reboot_the_stored_response_leads_to_a_new_grant() {
    let mut cluster = cluster().await;
    let link = cluster.kubelet.allocate(HCA, &["0"]).await.unwrap();
    cluster.kubelet.add_pod("job", &[(HCA, "0")]);
    cluster.host.lock().grants.clear();
    fs::remove_file(&link).unwrap();
    // A runtime that used the stored response before the link was back has created the sources of its mounts.
    fs::create_dir_all(link.join("sys/class")).unwrap();
    cluster.restart_plugin().await;
    wait_until(|| !cluster.kubelet.units(HCA).is_empty()).await;
    cluster.kubelet.pre_start(HCA, &["0"]).await.unwrap();
    assert_eq!(
        cluster.grant_behind(&link).unwrap().devices,
        "mlx5_0,mlx5_1"
    );
}

#[tokio::test]
async fn the_resources_of_one_container_share_a_grant() {
    let cluster = cluster().await;
    let first = cluster.kubelet.allocate(HCA, &["0"]).await.unwrap();
    let second = cluster
        .kubelet
        .allocate("rdma/nic", &["mlx5_4/0", "mlx5_5/0"])
        .await
        .unwrap();
    let units = [
        (HCA, "0"),
        ("rdma/nic", "mlx5_5/0"),
        ("example.com/gpu", "3"),
        ("rdma/nic", "mlx5_4/0"),
    ];
    cluster.kubelet.add_pod("job", &units);
    cluster.kubelet.pre_start(HCA, &["0"]).await.unwrap();
    assert_eq!(
        cluster.grant_behind(&first).unwrap().devices,
        "mlx5_0,mlx5_1,mlx5_4,mlx5_5"
    );
    assert_eq!(cluster.grant_behind(&first), cluster.grant_behind(&second));
    assert_eq!(cluster.host.lock().grants.len(), 1);

    cluster
        .kubelet
        .add_pod("mixed", &[(HCA, "1"), ("rdma/limited", "0")]);
    let error = cluster.kubelet.pre_start(HCA, &["1"]).await.unwrap_err();
    assert!(
        error.contains("rdma/hca and rdma/limited have different policies"),
        "{error}"
    );
}

#[tokio::test]
async fn a_new_kubelet_that_knows_no_pod_yet_ends_no_grant() {
    let cluster = cluster().await;
    let link = cluster.kubelet.allocate(HCA, &["0"]).await.unwrap();
    cluster.kubelet.add_pod("job", &[(HCA, "0")]);
    cluster.settle().await;
    cluster.kubelet.restart();
    cluster.kubelet.state().pods.clear();
    cluster.settle().await;
    assert!(cluster.grant_behind(&link).is_some());
}
