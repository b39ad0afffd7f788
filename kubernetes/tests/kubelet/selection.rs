//! Tests which devices are offered: those that k8s-rdma-shared-dev-plugin would select, and as healthy only those that
//! a pod could use.

use serde_json::json;

use crate::cluster::Cluster;
use crate::configs::{check, config, selected, shared};
use crate::fake_sysfs::FakeSysfs;

/// Makes a sysfs with `mlx5_0` and `mlx5_1`, on no NUMA node.
fn two_cards() -> FakeSysfs {
    let sysfs = FakeSysfs::new();
    (0..2).for_each(|number| sysfs.plug(number, -1));
    sysfs
}

/// Returns the summary and the warnings for a resource of all cards.
fn offer(sysfs: &FakeSysfs, per_device: bool) -> (String, String) {
    let changes = json!({"perDevice": per_device, "selectors": {"vendors": ["15b3"]}});
    check(sysfs, config(changes)).unwrap()
}

#[test]
fn a_driver_without_a_schema_is_unhealthy_and_left_out_of_shared_units() {
    let sysfs = two_cards();
    for driver in ["efa", "ice", "bnxt_en", "mlx5_core"] {
        sysfs.set_driver(1, driver);
        assert!(
            offer(&sysfs, true).0.contains("4 of 4 units healthy"),
            "{driver}"
        );
    }
    sysfs.set_driver(1, "ionic");
    let (summary, warnings) = offer(&sysfs, true);
    assert!(summary.contains("2 of 4 units healthy"), "{summary}");
    assert!(warnings.contains("mlx5_1 cannot be served: its driver, ionic, has no schema"));
    assert!(
        offer(&sysfs, false)
            .0
            .ends_with("2 of 2 units healthy, each all of mlx5_0\n")
    );
    sysfs.set_driver(0, "mlx4_core");
    assert!(offer(&sysfs, false).0.contains("0 of 2 units healthy"));
}

#[test]
fn a_management_only_device_is_no_unit() {
    let sysfs = two_cards();
    sysfs.add_management_device(0);
    let summary = "rdma/hca: 4 of 4 units healthy, each one of mlx5_0, mlx5_1\n";
    assert_eq!(offer(&sysfs, true), (summary.to_owned(), String::new()));

    // The device is also left out of a grant of all devices.
    let host = sysfsfs::Sysfs::at(sysfs.root()).unwrap();
    assert_eq!(host.select(&[]).unwrap().len(), 2);
    let error = host.select(&["smi0".to_owned()]).unwrap_err();
    assert!(error.to_string().contains("only fabric management"));
}

#[test]
fn a_subfunction_is_selected_only_by_name() {
    let sysfs = two_cards();
    sysfs.add_subfunction(0);
    for (selectors, expected) in [
        (json!({"deviceIDs": ["101b"]}), "mlx5_0, mlx5_1"),
        (json!({"drivers": ["mlx5_core"]}), "mlx5_0, mlx5_1"),
        (json!({"linkTypes": ["infiniband"]}), "mlx5_0, mlx5_1"),
        (json!({"ifNames": ["sf0"]}), "mlx5_50"),
        (
            json!({"rdmaDevices": ["mlx5_0", "mlx5_50"]}),
            "mlx5_0, mlx5_50",
        ),
    ] {
        assert_eq!(selected(&sysfs, &selectors), expected);
    }
}

#[test]
fn a_soft_device_does_not_come_along_with_a_card() {
    let sysfs = two_cards();
    sysfs.write_port(0, "link_layer", "Ethernet");
    sysfs.add_soft_device("rxe0", "ib0");
    for (selectors, expected) in [
        (json!({"linkTypes": ["ether"]}), "mlx5_0"),
        (json!({"ifNames": ["ib0"]}), "mlx5_0"),
        (json!({"rdmaDevices": ["mlx5_0", "rxe0"]}), "mlx5_0, rxe0"),
    ] {
        assert_eq!(selected(&sysfs, &selectors), expected);
    }
}

#[test]
fn a_function_whose_netdev_is_in_a_pod_has_no_link_type_and_no_netdev() {
    let sysfs = two_cards();
    let [infiniband, ether] = ["infiniband", "ether"].map(|kind| json!({"linkTypes": [kind]}));
    sysfs.move_netdev(1);
    assert_eq!(selected(&sysfs, &infiniband), "mlx5_0");
    assert_eq!(selected(&sysfs, &json!({"ifNames": ["net1"]})), "");
    // With no netdev left, the node looks like one without IPoIB, where InfiniBand ports are selected after all.
    sysfs.move_netdev(0);
    assert_eq!(selected(&sysfs, &infiniband), "mlx5_0, mlx5_1");
    sysfs.write_port(0, "link_layer", "Ethernet");
    assert_eq!(selected(&sysfs, &ether), "");
}

#[tokio::test]
async fn a_pod_keeps_a_device_whose_netdev_moves_into_it_before_it_starts() {
    let cluster = Cluster::start(two_cards(), json!([shared("hca", &["ib0", "ib1"])])).await;
    let link = cluster.kubelet.allocate("rdma/hca", &["0"]).await.unwrap();
    cluster.sysfs.move_netdev(1);
    cluster.kubelet.add_pod("job", &[("rdma/hca", "0")]);
    cluster.kubelet.pre_start("rdma/hca", &["0"]).await.unwrap();
    assert_eq!(
        cluster.grant_behind(&link).unwrap().devices,
        "mlx5_0,mlx5_1"
    );

    // The next pod to get the unit does not get the device whose netdev has moved.
    let link = cluster.kubelet.allocate("rdma/hca", &["0"]).await.unwrap();
    assert_eq!(cluster.grant_behind(&link).unwrap().devices, "mlx5_0");
}

#[test]
fn a_small_gid_table_is_a_warning_and_a_full_one_is_unhealthy() {
    let sysfs = two_cards();
    sysfs.write_port(1, "link_layer", "Ethernet");
    let fill = |filled| {
        for index in 0..7 {
            let gid = if index < filled { "fe80::1" } else { "::" };
            sysfs.write_port(1, &format!("gids/{index}"), gid);
        }
        offer(&sysfs, true)
    };
    let (summary, warnings) = fill(4);
    assert!(summary.contains("4 of 4 units healthy"));
    assert!(
        warnings.contains("GID table of mlx5_1 may hold") && warnings.contains("lower rdmaHcaMax")
    );
    let (summary, warnings) = fill(6);
    assert!(summary.contains("2 of 4 units healthy"));
    assert!(warnings.contains("mlx5_1 has no room in its GID table"));
}
