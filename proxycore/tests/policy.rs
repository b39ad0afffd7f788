//! Tests of the policy file: its keys, its values and its error messages.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proxycore::policy::{Condition, Feature, Isolation, Policy, Resource, UNLIMITED, show_size};

/// The limit that `pinned_bytes = value` sets, or `None` if the value is refused.
fn pinned(value: &str) -> Option<u64> {
    let policy = Policy::from_toml(&format!("limits.pinned_bytes = {value}"));
    policy.ok()?.limits.explicit(Resource::PinnedBytes)
}

#[test]
fn every_key_is_read() {
    assert_eq!(Policy::from_toml(""), Ok(Policy::default()));
    let policy = Policy::from_toml("version = 1\nisolation = 'Best_Effort'").unwrap();
    assert_eq!(policy.isolation, Isolation::BestEffort);
    for resource in Resource::ALL {
        let policy = Policy::from_toml(&format!("[limits]\n{} = 5", resource.key())).unwrap();
        assert_eq!(Vec::from_iter(policy.limits.0), [(*resource, 5)]);
    }
    for feature in Feature::ALL {
        for on in [true, false] {
            let policy = Policy::from_toml(&format!("features.{} = {on}", feature.key())).unwrap();
            let expected = Policy::default().features.switched(*feature, on);
            assert_eq!(policy.features, expected);
        }
    }
}

#[test]
fn stable_names_are_off_unless_switched_on() {
    assert!(!Policy::default().stable_names);
    assert!(
        Policy::from_toml("stable_names = true")
            .unwrap()
            .stable_names
    );
    for (text, fix) in [
        ("stable_names = 'yes'", "must be true or false"),
        ("stableNames = true", "did you mean stable_names?"),
        ("[features]\nstable_names = true", "above the first [table]"),
    ] {
        let error = Policy::from_toml(text).unwrap_err().to_string();
        assert!(error.contains(fix), "{error}");
    }
}

#[test]
fn policies_differ_by_meaning() {
    let differences = |a, b| {
        Policy::from_toml(a)
            .unwrap()
            .differences(&Policy::from_toml(b).unwrap())
    };
    for (a, b) in [
        (
            "",
            "version = 1\nlimits.qps = 1048576\nfeatures.devx = false",
        ),
        ("limits.pinned_bytes = '1KiB'", "limits.pinned_bytes = 1024"),
        (
            "isolation = 'best-effort'",
            "isolation = 'best-effort'\nwaive = 'udmabuf'",
        ),
    ] {
        assert_eq!(differences(a, b), [""; 0], "{b}");
    }
    for (text, key) in [
        ("isolation = 'best-effort'", "isolation"),
        ("waive = 'udmabuf'", "waive"),
        ("stable_names = true", "stable_names"),
        ("limits.pinned_bytes = 'unlimited'", "pinned_bytes"),
        ("features.counters = false", "counters"),
    ] {
        assert_eq!(differences("", text), [key]);
    }
}

#[test]
fn conditions_are_waived_by_name_in_any_letter_case() {
    let waived = |text: &str| Vec::from_iter(Policy::from_toml(text).unwrap().waived());
    assert_eq!(waived("waive = []"), []);
    assert_eq!(waived("isolation = 'best-effort'"), Condition::ALL);
    for condition in Condition::ALL {
        let name = condition.key().to_uppercase();
        assert_eq!(waived(&format!("waive = '{name}'")), [*condition]);
    }
    assert_eq!(
        waived("waive = ['Pid-Namespace', 'udmabuf', 'pid_namespace']"),
        [Condition::Udmabuf, Condition::PidNamespace]
    );
}

#[test]
fn sizes_are_read_as_people_write_them() {
    for spelling in [
        "'2GiB'",
        "'2 GiB'",
        "' 2gib '",
        "'2Gi'",
        "'2048MiB'",
        "'2\u{a0}GiB'",
    ] {
        assert_eq!(pinned(spelling), Some(2 << 30), "{spelling}");
    }
    for spelling in [
        "2_147_483_648",
        "0x80000000",
        "2.147483648e9",
        "'2147483648'",
    ] {
        assert_eq!(pinned(spelling), Some(2 << 30), "{spelling}");
    }
    assert_eq!(pinned("'1.5 GB'"), Some(1_500_000_000));
    assert_eq!(pinned("'.5KiB'"), Some(512));
    assert_eq!(pinned("'Unlimited'"), Some(UNLIMITED));
    for bad in [
        "-1",
        "1.5",
        "'1.5'",
        "'1,5GiB'",
        "'1.2.3GiB'",
        "''",
        "'GiB'",
        "'-2GiB'",
        "nan",
    ] {
        assert_eq!(pinned(bad), None, "{bad}");
    }
    let shown = [0, 1023, 1536, 2 << 30, UNLIMITED].map(show_size);
    assert_eq!(
        [1280, 1281, 1792, (1 << 20) - 1].map(show_size),
        ["1.2 KiB", "1.3 KiB", "1.8 KiB", "1024 KiB"]
    );
    assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "2 GiB", "unlimited"]);
}

#[test]
fn a_mistake_gets_its_line_and_a_fix() {
    for (text, line, fix) in [
        (
            "\n[limits]\npined_bytes = 1",
            3,
            "did you mean pinned_bytes?",
        ),
        ("[limits]\nmax_qp = 1", 2, "did you mean qps?"),
        ("[limits]\nQPs = 1", 2, "did you mean qps?"),
        ("\n[limit]\nqps = 1", 2, "did you mean limits?"),
        ("qps = 1", 1, "qps, under [limits]?"),
        ("[limits]\ndevx = true", 2, "devx, under [features]?"),
        (
            "[limits]\nisolation = 'strict'",
            2,
            "above the first [table]",
        ),
        ("[features]\nzzz = true", 2, "the keys are devx, raw_packet"),
        ("isolation = 'loose'", 1, "\"strict\" or \"best-effort\""),
        ("\nwaive = ['mseal']", 2, "of these: window_guard, udmabuf"),
        ("waive = true", 1, "write a list"),
        ("waive = 'udmabuf, host_nodes'", 1, "write a list"),
        ("[limits]\nwaive = []", 2, "waive, above the first [table]"),
        ("isolation = strict", 1, "go in quotes"),
        ("isolation = “strict”", 1, "straight quotes"),
        ("isolation: strict", 1, "key = value"),
        ("limits = 3", 1, "must be a table"),
        ("[limits]\npinned_bytes = 2GiB", 2, "go in quotes"),
        ("[limits]\npinned_bytes = '2G'", 2, "GiB for powers of 1024"),
        ("[limits]\npinned_bytes = '99999PiB'", 2, "too large"),
        ("[limits]\n\nqps = -1", 3, "a whole number from 0"),
        ("[limits]\ndelegates = 1000000", 2, "from 0 to"),
        ("[limits]\nqps = 1\nqps = 2", 3, "duplicate"),
        ("[features]\ndevx = True", 2, "in lower case"),
        ("[features]\ndevx = 'yes'", 2, "true or false"),
        ("future = 1\nversion = 2", 2, "reads version 1"),
    ] {
        let error = Policy::from_toml(text).unwrap_err();
        assert_eq!(error.line, Some(line), "{text}: {error}");
        assert!(error.message.contains(fix), "{text}: {error}");
    }
}

#[test]
fn deep_nesting_is_refused() {
    assert!(Policy::from_toml(&format!("limits = {}", "[".repeat(100_000))).is_err());
    assert!(Policy::from_toml(&format!("{}a = 1", "a.".repeat(100_000))).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn any_mistake_gives_one_short_line(
        start in "(|limits\\.|features\\.|limits\\.pinned_bytes = |isolation = |waive = )",
        rest in "(?s)\"?.{0,300}\"?( = 1)?",
    ) {
        if let Err(error) = Policy::from_toml(&format!("{start}{rest}")) {
            prop_assert!(error.message.len() < 1000 && !error.message.contains(char::is_control));
        }
    }
}
