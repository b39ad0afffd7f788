//! Tests what the kubelet is offered: the units of each resource, their health, and the preferred ones.

use serde_json::json;

use crate::cluster::{Cluster, wait_until};
use crate::configs::{per_device, shared};
use crate::fake_sysfs::FakeSysfs;

#[tokio::test]
async fn every_new_kubelet_and_every_new_stream_gets_the_full_list() {
    let cluster = Cluster::start(
        FakeSysfs::with_eight_nics(),
        json!([shared("hca", &["ib0"])]),
    )
    .await;
    let full = ["0 Healthy [0]", "1 Healthy [0]"];
    assert_eq!(cluster.kubelet.units("rdma/hca"), full);
    for round in 0..6 {
        if round % 2 == 0 {
            cluster.kubelet.restart();
        } else {
            cluster.kubelet.close_streams().await;
        }
        wait_until(|| !cluster.kubelet.state().units.is_empty()).await;
        assert_eq!(cluster.kubelet.units("rdma/hca"), full);
    }
}

#[tokio::test]
async fn numa_nodes_are_0_1_and_none() {
    let sysfs = FakeSysfs::new();
    [(0, 0), (2, 1), (4, -1)]
        .into_iter()
        .for_each(|(number, node)| sysfs.plug(number, node));
    let mut hidden = shared("hidden", &["ib0"]);
    hidden["excludeTopology"] = true.into();
    let cluster = Cluster::start(
        sysfs,
        json!([per_device(1), shared("all", &["ib0", "ib2", "ib4"]), hidden]),
    )
    .await;
    assert_eq!(
        cluster.kubelet.units("rdma/nic"),
        [
            "mlx5_0/0 Healthy [0]",
            "mlx5_2/0 Healthy [1]",
            "mlx5_4/0 Healthy"
        ]
    );
    assert_eq!(cluster.kubelet.units("rdma/all")[0], "0 Healthy [0, 1]");
    assert_eq!(cluster.kubelet.units("rdma/hidden")[0], "0 Healthy");
}

#[tokio::test]
async fn health_follows_hot_plug_and_ports() {
    let cluster = Cluster::start(
        FakeSysfs::new(),
        json!([per_device(1), shared("hca", &["ib0", "ib1"])]),
    )
    .await;
    let wait_for_health = async |nics: [&str; 2], shared: &str| {
        let nics = [0, 1].map(|number| format!("mlx5_{number}/0 {}", nics[number]));
        let shared = [0, 1].map(|number| format!("{number} {shared}"));
        let sorted = |resource| {
            Vec::from_iter(std::collections::BTreeSet::from_iter(
                cluster.kubelet.units(resource),
            ))
        };
        wait_until(|| sorted("rdma/nic") == nics && sorted("rdma/hca") == shared).await;
    };
    assert!(
        cluster.kubelet.units("rdma/nic").is_empty()
            && cluster.kubelet.units("rdma/hca").is_empty()
    );
    cluster.sysfs.plug(0, -1);
    cluster.sysfs.plug(1, -1);
    wait_for_health(["Healthy", "Healthy"], "Healthy").await;
    cluster.sysfs.set_port(1, "1: DOWN");
    wait_for_health(["Healthy", "Unhealthy"], "Healthy").await;
    cluster.sysfs.unplug(0);
    wait_for_health(["Unhealthy", "Unhealthy"], "Unhealthy").await;
    let error = cluster
        .kubelet
        .allocate("rdma/nic", &["mlx5_0/0"])
        .await
        .unwrap_err();
    assert_eq!(error, "rdmaproxy: rdma/nic: mlx5_0 has left the host");
    cluster.sysfs.plug(0, -1);
    wait_for_health(["Healthy", "Unhealthy"], "Healthy").await;
}

#[tokio::test]
async fn a_bad_reload_changes_nothing_and_a_good_one_adds_and_removes() {
    let cluster = Cluster::start(
        FakeSysfs::with_eight_nics(),
        json!([shared("old", &["ib0"])]),
    )
    .await;
    cluster.configure(&json!([{"resourceName": "old", "rdmaHcaMax": "many", "devices": ["ib1"]}]));
    // The plugin reads the file before the devices, so once it reports the port it has seen the bad file.
    cluster.sysfs.set_port(0, "1: DOWN");
    wait_until(|| cluster.kubelet.units("rdma/old") == ["0 Unhealthy [0]", "1 Unhealthy [0]"])
        .await;
    cluster.configure(&json!([shared("new", &["ib4"])]));
    wait_until(|| cluster.kubelet.state().units.keys().eq(["rdma/new"])).await;
    assert_eq!(
        cluster.kubelet.units("rdma/new"),
        ["0 Healthy [1]", "1 Healthy [1]"]
    );
    assert_eq!(
        std::fs::read_dir(cluster.path("device-plugins"))
            .unwrap()
            .count(),
        2
    );
}

#[tokio::test]
async fn preferred_devices_are_near_each_other() {
    let cluster = Cluster::start(FakeSysfs::with_eight_nics(), json!([per_device(1)])).await;
    // Each digit stands for the one unit of that card. Spaces mean nothing.
    for (available, must_include, size, expected) in [
        ("01234567", "", 2, "01"),
        ("1246 7", "", 2, "67"),
        ("0 4 6", "", 2, "46"),
        ("01 457", "", 3, "457"),
        ("123 4567", "", 4, "4567"),
        ("01234567", "5", 2, "45"),
        ("01234567", "5", 4, "4567"),
        ("01234567", "05", 2, "05"),
        // A switch that is partly taken is used up first.
        ("01 3 4567", "", 1, "3"),
        ("0123 45", "", 2, "45"),
        ("01", "", 3, "01"),
        ("01", "", -1, ""),
    ] {
        let ids = |digits: &str| {
            Vec::from_iter(
                digits
                    .matches(char::is_numeric)
                    .map(|digit| format!("mlx5_{digit}/0")),
            )
        };
        let [free, required] = [ids(available), ids(must_include)];
        let [free, required] =
            [&free, &required].map(|ids| Vec::from_iter(ids.iter().map(String::as_str)));
        let mut chosen = cluster
            .kubelet
            .prefer("rdma/nic", &free, &required, size)
            .await;
        chosen.sort();
        assert_eq!(
            chosen,
            ids(expected),
            "{size} of {available} with {must_include:?}"
        );
    }
}

#[tokio::test]
async fn of_shared_devices_different_and_less_used_ones_are_preferred() {
    let cluster = Cluster::start(FakeSysfs::with_eight_nics(), json!([per_device(2)])).await;
    let free = ["mlx5_0/1", "mlx5_4/0", "mlx5_4/1", "unknown"];
    assert_eq!(
        cluster.kubelet.prefer("rdma/nic", &free, &[], 1).await,
        ["mlx5_4/0"]
    );
    assert_eq!(
        cluster.kubelet.prefer("rdma/nic", &free, &[], 2).await,
        ["mlx5_0/1", "mlx5_4/0"]
    );
}

#[tokio::test]
async fn a_resource_that_the_node_cannot_serve_is_unhealthy() {
    let mut lenient = shared("lenient", &["ib0"]);
    lenient["policy"] = json!({"isolation": "best-effort"});
    let cluster = Cluster::start(
        FakeSysfs::with_eight_nics(),
        json!([lenient, shared("strict", &["ib0"])]),
    )
    .await;
    cluster.host.lock().cannot_isolate = true;
    wait_until(|| cluster.kubelet.units("rdma/strict")[0] == "0 Unhealthy [0]").await;
    assert_eq!(cluster.kubelet.units("rdma/lenient")[0], "0 Healthy [0]");
}
