//! Tests how configuration files are read: what they offer, and which mistakes are errors or warnings.

use serde_json::json;

use crate::configs::{check, config, selected};
use crate::fake_sysfs::FakeSysfs;

#[test]
fn the_shared_plugins_file_is_read_in_any_encoding_and_letter_case() {
    let text = r#"{
        "periodicUpdateInterval": 0,
        "configList": [
            {"resourceName": "fabric_a", "rdmaHcaMax": 1000, "devices": ["ib0", "ib1"], "resourcePrefix": ""},
            {"resourceName": "fabric_b", "resourcePrefix": "example.com", "rdmaHcaMax": 63, "devices": null,
             "selectors": {"vendors": ["15b3"], "deviceIDs": [], "ifNames": ["ib4", "ib9"]}}
        ]
    }"#;
    let expected = "rdma/fabric_a: 1000 of 1000 units healthy, each all of mlx5_0 (NUMA node 0), mlx5_1 (NUMA node 0)\n\
        example.com/fabric_b: 63 of 63 units healthy, each all of mlx5_4 (NUMA node 1)\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let sysfs = FakeSysfs::with_eight_nics();
    for bytes in [
        text.into(),
        text.to_lowercase().into_bytes(),
        windows.into_bytes(),
        utf16,
    ] {
        assert_eq!(
            check(&sysfs, bytes),
            Ok((expected.to_owned(), String::new()))
        );
    }
}

#[test]
fn selectors_take_any_value_of_every_key() {
    let sysfs = FakeSysfs::new();
    sysfs.plug(0, -1);
    sysfs.plug(1, -1);
    sysfs.write(&format!("{}/device", FakeSysfs::function(1)), "0x1021");
    sysfs.add_soft_device("rxe0", "eth0");
    for (selectors, expected) in [
        (json!({"vendors": ["8086", "0x15B3"]}), "mlx5_0, mlx5_1"),
        (
            json!({"vendors": ["15b3"], "deviceIDs": ["1021"]}),
            "mlx5_1",
        ),
        (
            json!({"drivers": ["mlx5_core"], "ifNames": ["ib0", "eth0"]}),
            "mlx5_0",
        ),
        (json!({"ifNames": ["eth0"]}), "rxe0"),
        (json!({"linkTypes": ["ether"]}), "rxe0"),
        (json!({"linkTypes": ["InfiniBand"]}), "mlx5_0, mlx5_1"),
        (json!({"rdmaDevices": ["rxe0", "mlx5_1"]}), "mlx5_1, rxe0"),
        (json!({"vendors": ["15b3"], "linkTypes": ["ether"]}), ""),
        (json!({"vendors": ["Mellanox"]}), ""),
    ] {
        assert_eq!(selected(&sysfs, &selectors), expected, "{selectors}");
    }
}

#[test]
fn an_error_names_the_field() {
    let sysfs = FakeSysfs::new();
    let entries = [
        (
            json!({"rdmaHcaMax": -1}),
            ".rdmaHcaMax must be a whole number from 0 to 65536, without quotes, not -1",
        ),
        (
            json!({"rdmaHcaMax": "2"}),
            ".rdmaHcaMax must be a whole number",
        ),
        (
            json!({"rdmaHcaMax": 1u64 << 40}),
            ".rdmaHcaMax must be a whole number",
        ),
        (json!({"resourceName": null}), ".resourceName is missing"),
        (json!({"resourceName": "rdma/hca"}), ".resourceName must be"),
        (json!({"resourceName": "hca_"}), ".resourceName must be"),
        (
            json!({"resourcePrefix": "Example.com"}),
            ".resourcePrefix must be a DNS name",
        ),
        (
            json!({"resourcePrefix": "rdma.kubernetes.io"}),
            ".resourcePrefix must be a DNS name",
        ),
        (
            json!({"devices": ["ib0"]}),
            " has both devices and selectors",
        ),
        (
            json!({"selectors": {"vendors": []}}),
            ".selectors is missing or empty",
        ),
        (
            json!({"selectors": {"ifNames": "ib0"}}),
            ".selectors.ifNames must be a list",
        ),
        (
            json!({"selectors": {"deviceIDs": [1017]}}),
            ".selectors.deviceIDs[0] must be a string",
        ),
        (
            json!({"perDevice": "yes"}),
            ".perDevice must be true or false",
        ),
        (
            json!({"per_device": true}),
            ".per_device is not a known key; did you mean perDevice?",
        ),
        (
            json!({"polcy": {}}),
            ".polcy is not a known key; did you mean policy?",
        ),
        (json!({"policy": {"limits": {"qps": "many"}}}), ".policy: "),
    ];
    let twice =
        config(json!({})).replace("[{", r#"[{"resourceName": "hca", "devices": ["ib1"]}, {"#);
    let files = [
        (
            twice,
            "configList[1].resourceName: configList[0] is already rdma/hca",
        ),
        (
            r#"{"configList": []}"#.to_owned(),
            "configList must have 1 to",
        ),
        (
            r#"{"periodicUpdateInterval": -1}"#.to_owned(),
            "periodicUpdateInterval must be",
        ),
        (
            r#"{"policy": {}}"#.to_owned(),
            "directly in an entry of configList",
        ),
        ("{}".to_owned(), "configList is missing"),
        ("[]".to_owned(), "the file must be an object"),
        (
            "{\n\"configList\": [{},]}".to_owned(),
            "trailing comma at line 2",
        ),
        (
            "apiVersion: v1\nkind: ConfigMap\n".to_owned(),
            "this is a whole ConfigMap",
        ),
        ("[".repeat(100_000), "recursion limit"),
    ];
    let entries =
        entries.map(|(changes, message)| (config(changes), format!("configList[0]{message}")));
    let file_name = format!("{}: ", sysfs.root().join("config.json").display());
    for (text, message) in entries
        .into_iter()
        .chain(files.map(|(text, message)| (text, message.to_owned())))
    {
        let error = check(&sysfs, text).unwrap_err();
        assert!(
            error.starts_with(&file_name) && error.contains(&message),
            "{error}"
        );
    }
}

#[test]
fn a_mistake_that_the_shared_plugin_tolerates_is_only_a_warning() {
    let sysfs = FakeSysfs::with_eight_nics();
    for (changes, warning) in [
        (
            json!({"comment": "x"}),
            "configList[0].comment is not a known key, and is ignored",
        ),
        (
            json!({"selectors": {"vendor": [], "ifNames": ["ib0"]}}),
            "did you mean vendors?",
        ),
        (json!({"rdmaHcaMax": null}), "rdmaHcaMax is 0 or missing"),
        (
            json!({"selectors": {"linkTypes": ["roce"]}}),
            "linkTypes[0] must be ether or infiniband",
        ),
        (
            json!({"selectors": {"ifNames": ["ib9"]}}),
            "no device of this node matches",
        ),
    ] {
        let (_, warnings) = check(&sysfs, config(changes)).unwrap();
        assert!(warnings.contains(warning), "{warnings}");
    }
}

#[test]
fn only_uverbs_is_needed_and_a_missing_module_is_named() {
    let sysfs = FakeSysfs::with_eight_nics();
    sysfs.remove("class/misc/rdma_cm");
    let (summary, warnings) = check(&sysfs, config(json!({}))).unwrap();
    assert!(summary.contains("2 of 2 units healthy") && warnings.contains("modprobe rdma_ucm"));
    sysfs.remove(&format!("{}/infiniband_verbs", FakeSysfs::function(0)));
    let (summary, warnings) = check(&sysfs, config(json!({}))).unwrap();
    assert!(summary.contains("0 of 2 units healthy") && warnings.contains("modprobe ib_uverbs"));
}
