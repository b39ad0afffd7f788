//! Which devices are offered: those that the shared plugin would select, and as healthy only if a pod could use them.

use serde_json::{Value, json};

use crate::configuration::{check, config};
use crate::machine::Machine;
use crate::model::Cluster;
use crate::resources::shared;

/// `mlx5_0` and `mlx5_1`, on no NUMA node.
fn two_cards() -> Machine {
    let machine = Machine::new();
    (0..2).for_each(|number| machine.plug(number, -1));
    machine
}

/// The summary and the warnings for a resource of all cards.
fn offer(machine: &Machine, per_device: bool) -> (String, String) {
    let changes = json!({"perDevice": per_device, "selectors": {"vendors": ["15b3"]}});
    check(machine, config(changes)).unwrap()
}

fn selected(machine: &Machine, selectors: Value) -> String {
    let (offer, _) = check(machine, config(json!({"selectors": selectors}))).unwrap();
    let devices = offer.split_once("each all of ").unwrap_or_default().1;
    devices.trim_end().to_owned()
}

#[test]
fn a_driver_without_a_schema_is_unhealthy_and_left_out_of_shared_units() {
    let machine = two_cards();
    for driver in ["efa", "ice", "bnxt_en", "mlx5_core"] {
        machine.set_driver(1, driver);
        assert!(
            offer(&machine, true).0.contains("4 of 4 units healthy"),
            "{driver}"
        );
    }
    machine.set_driver(1, "ionic");
    let (summary, warnings) = offer(&machine, true);
    assert!(summary.contains("2 of 4 units healthy"), "{summary}");
    assert!(warnings.contains("mlx5_1 cannot be served: its driver, ionic, has no schema"));
    assert!(
        offer(&machine, false)
            .0
            .ends_with("2 of 2 units healthy, each all of mlx5_0\n")
    );
    machine.set_driver(0, "mlx4_core");
    assert!(offer(&machine, false).0.contains("0 of 2 units healthy"));
}

#[test]
fn a_management_only_device_is_no_unit() {
    let machine = two_cards();
    machine.add_management_device(0);
    let summary = "rdma/hca: 4 of 4 units healthy, each one of mlx5_0, mlx5_1\n";
    assert_eq!(offer(&machine, true), (summary.to_owned(), String::new()));

    // Nor is it part of a grant of all devices.
    let sysfs = sysfsfs::Sysfs::at(machine.root()).unwrap();
    assert_eq!(sysfs.select(&[]).unwrap().len(), 2);
    let error = sysfs.select(&["smi0".to_owned()]).unwrap_err();
    assert!(error.to_string().contains("only fabric management"));
}

#[test]
fn a_subfunction_is_selected_only_by_name() {
    let machine = two_cards();
    machine.add_subfunction(0);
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
        assert_eq!(selected(&machine, selectors), expected);
    }
}

#[test]
fn a_soft_device_does_not_come_along_with_a_card() {
    let machine = two_cards();
    machine.write_port(0, "link_layer", "Ethernet");
    machine.add_soft_device("rxe0", "ib0");
    for (selectors, expected) in [
        (json!({"linkTypes": ["ether"]}), "mlx5_0"),
        (json!({"ifNames": ["ib0"]}), "mlx5_0"),
        (json!({"rdmaDevices": ["mlx5_0", "rxe0"]}), "mlx5_0, rxe0"),
    ] {
        assert_eq!(selected(&machine, selectors), expected);
    }
}

#[test]
fn a_function_whose_netdev_is_in_a_pod_has_no_link_type_and_no_netdev() {
    let machine = two_cards();
    let [infiniband, ether] = ["infiniband", "ether"].map(|kind| json!({"linkTypes": [kind]}));
    machine.move_netdev(1);
    assert_eq!(selected(&machine, infiniband.clone()), "mlx5_0");
    assert_eq!(selected(&machine, json!({"ifNames": ["net1"]})), "");
    // A node without IPoIB looks like this.
    machine.move_netdev(0);
    assert_eq!(selected(&machine, infiniband), "mlx5_0, mlx5_1");
    machine.write_port(0, "link_layer", "Ethernet");
    assert_eq!(selected(&machine, ether), "");
}

#[tokio::test]
async fn a_pod_keeps_a_device_whose_netdev_moves_into_it_before_it_starts() {
    let cluster = Cluster::start(two_cards(), json!([shared("hca", &["ib0", "ib1"])])).await;
    let link = cluster.allocate("rdma/hca", &["0"]).await.unwrap();
    cluster.machine.move_netdev(1);
    cluster.add_pod("job", &[("rdma/hca", "0")]);
    cluster.pre_start("rdma/hca", &["0"]).await.unwrap();
    assert_eq!(
        cluster.grant_behind(&link).unwrap().devices,
        "mlx5_0,mlx5_1"
    );

    let link = cluster.allocate("rdma/hca", &["0"]).await.unwrap();
    assert_eq!(cluster.grant_behind(&link).unwrap().devices, "mlx5_0");
}

#[test]
fn a_small_gid_table_is_a_warning_and_a_full_one_is_unhealthy() {
    let machine = two_cards();
    machine.write_port(1, "link_layer", "Ethernet");
    let fill = |filled| {
        for index in 0..7 {
            let gid = if index < filled { "fe80::1" } else { "::" };
            machine.write_port(1, &format!("gids/{index}"), gid);
        }
        offer(&machine, true)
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
