//! The life of a container's grant.

use std::fs;
use std::io::Write;
use std::time::Duration;

use proxycore::policy::Resource;
use serde_json::json;

use crate::machine::Machine;
use crate::model::{Cluster, until};
use crate::resources::{per_device, shared};

const HCA: &str = "rdma/hca";

async fn cluster() -> Cluster {
    let mut limited = shared("limited", &["ib7"]);
    limited["policy"] = json!({"limits": {"pinned_bytes": "2 GiB"}});
    Cluster::start(
        Machine::with_eight_nics(),
        json!([shared("hca", &["ib0", "ib1"]), per_device(1), limited]),
    )
    .await
}

#[tokio::test]
async fn a_grant_has_the_units_devices_and_the_resources_policy() {
    let cluster = cluster().await;
    let grant = async |resource, ids| {
        cluster
            .grant_behind(&cluster.allocate(resource, ids).await.unwrap())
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
            .set(Resource::PinnedBytes),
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
        let error = cluster
            .allocate(resource, ids)
            .await
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(cluster.state.lock().grants.is_empty());
}

#[tokio::test]
async fn stored_answers_stay_valid_across_releases() {
    let cluster = cluster().await;
    let link = cluster.allocate(HCA, &["1", "0"]).await.unwrap();
    assert_eq!(link, cluster.path("links/units-36a15c819059775d"));
}

#[tokio::test]
async fn a_later_pod_with_the_same_units_gets_a_new_grant() {
    let cluster = cluster().await;
    let mut earlier = Vec::new();
    for _ in 0..2 {
        // Even its name is the same, as in a StatefulSet.
        cluster.state.lock().pods.clear();
        let link = cluster.allocate(HCA, &["0"]).await.unwrap();
        assert_eq!(cluster.grant_behind(&link).unwrap().container, None);
        cluster.add_pod("job-0", &[(HCA, "0")]);
        cluster.pre_start(HCA, &["0"]).await.unwrap();
        let grant = cluster.grant_behind(&link).unwrap();
        assert_eq!(
            grant.container.as_ref().unwrap().to_string(),
            "team/job-0/main"
        );
        assert!(!earlier.contains(&grant));
        earlier = cluster.state.lock().grants.clone();
        assert_eq!(earlier, [grant]);
    }
}

#[tokio::test]
async fn a_grant_ends_with_its_pod_and_not_with_the_plugin() {
    let mut cluster = cluster().await;
    let link = cluster.allocate(HCA, &["0"]).await.unwrap();
    cluster.add_pod("job", &[(HCA, "0")]);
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
    cluster.state.lock().pods.clear();
    until(|| cluster.state.lock().grants.is_empty()).await;
    assert!(!link.is_symlink());
}

#[tokio::test]
async fn a_grant_that_was_never_listed_stays_for_the_grace_period() {
    let mut cluster = cluster().await;
    let link = cluster.allocate(HCA, &["0"]).await.unwrap();
    cluster.settle().await;
    assert!(cluster.grant_behind(&link).is_some());
    cluster.grace = Duration::ZERO;
    cluster.restart_plugin().await;
    until(|| cluster.state.lock().grants.is_empty()).await;
}

#[tokio::test]
async fn after_a_reboot_the_old_answer_leads_to_a_new_grant() {
    let mut cluster = cluster().await;
    let link = cluster.allocate(HCA, &["0"]).await.unwrap();
    cluster.add_pod("job", &[(HCA, "0")]);
    cluster.state.lock().grants.clear();
    fs::remove_file(&link).unwrap();
    // What a runtime leaves that was given the answer too early.
    fs::create_dir_all(link.join("sys/class")).unwrap();
    cluster.restart_plugin().await;
    until(|| !cluster.units(HCA).is_empty()).await;
    cluster.pre_start(HCA, &["0"]).await.unwrap();
    assert_eq!(
        cluster.grant_behind(&link).unwrap().devices,
        "mlx5_0,mlx5_1"
    );
}

#[tokio::test]
async fn the_resources_of_one_container_share_a_grant() {
    let cluster = cluster().await;
    let first = cluster.allocate(HCA, &["0"]).await.unwrap();
    let second = cluster
        .allocate("rdma/nic", &["mlx5_4/0", "mlx5_5/0"])
        .await
        .unwrap();
    let units = [
        (HCA, "0"),
        ("rdma/nic", "mlx5_5/0"),
        ("example.com/gpu", "3"),
        ("rdma/nic", "mlx5_4/0"),
    ];
    cluster.add_pod("job", &units);
    cluster.pre_start(HCA, &["0"]).await.unwrap();
    assert_eq!(
        cluster.grant_behind(&first).unwrap().devices,
        "mlx5_0,mlx5_1,mlx5_4,mlx5_5"
    );
    assert_eq!(cluster.grant_behind(&first), cluster.grant_behind(&second));
    assert_eq!(cluster.state.lock().grants.len(), 1);

    cluster.add_pod("mixed", &[(HCA, "1"), ("rdma/limited", "0")]);
    let error = cluster
        .pre_start(HCA, &["1"])
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("rdma/hca and rdma/limited have different policies"),
        "{error}"
    );
}

#[tokio::test]
async fn refusals_reach_the_containers_log_once_and_within_bounds() {
    let cluster = cluster().await;
    let logs = [
        "team_job_1234/main/9.log",
        "team_job_1234/main/10.log",
        "team_job-2_5678/main/11.log",
    ];
    let logs = logs.map(|name| cluster.path("pods").join(name));
    for log in &logs {
        fs::create_dir_all(log.parent().unwrap()).unwrap();
        fs::write(log, "").unwrap();
    }
    let link = cluster.allocate(HCA, &["0"]).await.unwrap();
    cluster.add_pod("job", &[(HCA, "0")]);
    cluster.pre_start(HCA, &["0"]).await.unwrap();
    let source = cluster.path(&format!(
        "{}.log",
        cluster.grant_behind(&link).unwrap().name
    ));
    let mut worker = fs::File::create(&source).unwrap();
    for piece in ["2026-01-01T00:00:00Z rdmaproxy: refused o", "pen\n"] {
        worker.write_all(piece.as_bytes()).unwrap();
        cluster.settle().await;
    }
    let [older, current, foreign] = logs.each_ref().map(|log| fs::read_to_string(log).unwrap());
    assert_eq!(
        current.split_once("Z ").unwrap().1,
        "stderr F rdmaproxy: refused open\n"
    );
    assert_eq!([older, foreign], ["", ""]);

    fs::write(
        cluster.path("rotated"),
        "2026-01-01T00:00:00Z rdmaproxy: refused again\n".repeat(10_000),
    )
    .unwrap();
    fs::rename(cluster.path("rotated"), &source).unwrap();
    cluster.settle().await;
    let current = fs::read_to_string(&logs[1]).unwrap();
    assert!(current.len() < 20_000 && current.ends_with("further messages were left out\n"));
}

#[tokio::test]
async fn a_new_kubelet_that_knows_no_pod_yet_ends_no_grant() {
    let mut cluster = cluster().await;
    let link = cluster.allocate(HCA, &["0"]).await.unwrap();
    cluster.add_pod("job", &[(HCA, "0")]);
    cluster.settle().await;
    cluster.restart_kubelet();
    cluster.state.lock().pods.clear();
    cluster.settle().await;
    assert!(cluster.grant_behind(&link).is_some());
}
