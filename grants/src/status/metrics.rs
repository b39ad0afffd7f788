//! Formats a status report as metrics, in Prometheus's text format. Most are per grant: a set of RDMA devices that one
//! worker process serves to a sandbox.
//!
//! The samples go straight to the `prometheus` crate's encoder. Its registry is of no use here, since each report
//! is a fresh snapshot, and it would reorder the labels.

use abi::cast::low_u32;
use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use worker::status::{GrantStatus, PolicyState, StatusReport};

/// One sample: its labels, as names and values, and its value.
type Sample = (Vec<(&'static str, String)>, u64);

/// A metric that has samples for each grant.
struct GrantFamily {
    /// The metric's name, without the prefix `rdmaproxy_`.
    name: &'static str,
    help: &'static str,
    /// Returns one grant's samples, without the labels that identify the grant.
    samples: fn(&GrantStatus) -> Vec<Sample>,
}

const GRANT_FAMILIES: [GrantFamily; 16] = [
    GrantFamily {
        name: "grant_info",
        help: "A grant that is being served, and its isolation level.",
        samples: |grant| vec![(vec![("isolation", grant.isolation.key().to_owned())], 1)],
    },
    GrantFamily {
        name: "workload_info",
        help: "The Kubernetes namespace, pod, container and claim that use a grant.",
        samples: workload,
    },
    GrantFamily {
        name: "worker_version_info",
        help: "The version of the rdmaproxy that serves a grant.",
        samples: |grant| {
            let version = grant.worker_version.as_deref().unwrap_or("unknown");
            vec![(vec![("version", version.to_owned())], 1)]
        },
    },
    GrantFamily {
        name: "policy_info",
        help: "The source of a grant's policy, and what has become of it.",
        samples: |grant| {
            let source = ("source", grant.policy.source.clone().unwrap_or_default());
            vec![(
                vec![source, ("state", grant.policy.state.key().to_owned())],
                1,
            )]
        },
    },
    GrantFamily {
        name: "policy_changed",
        help: "Whether the source of a grant's policy no longer gives the policy that is in force.",
        samples: |grant| match grant.policy.state {
            PolicyState::Unknown => Vec::new(),
            state => vec![(vec![], (state != PolicyState::Unchanged).into())],
        },
    },
    GrantFamily {
        name: "stable_name_info",
        help: "The name under which the sandbox sees a granted device.",
        samples: stable_names,
    },
    GrantFamily {
        name: "unmet_conditions",
        help: "Conditions of isolation that are unmet or unverified.",
        samples: |grant| vec![(vec![], grant.not_guaranteed.len() as u64)],
    },
    GrantFamily {
        name: "waived_condition_info",
        help: "A condition of isolation that the policy waives, and that is unmet.",
        samples: |grant| {
            (grant.waived.iter())
                .map(|name| (vec![("condition", name.clone())], 1))
                .collect()
        },
    },
    GrantFamily {
        name: "device_present",
        help: "Whether the host still has a granted device.",
        samples: |grant| {
            (grant.devices.iter())
                .map(|device| (vec![("device", device.name.clone())], device.present.into()))
                .collect()
        },
    },
    GrantFamily {
        name: "usable_gid_info",
        help: "A GID index that the sandbox can use as a source.",
        samples: usable_gids,
    },
    GrantFamily {
        name: "resource_used",
        help: "Use of a resource, by its key in the policy.",
        samples: |grant| {
            (grant.resources.iter())
                .map(|(key, usage)| (vec![("resource", key.clone())], usage.used))
                .collect()
        },
    },
    GrantFamily {
        name: "resource_limit",
        help: "The limit of a resource, where it has one.",
        samples: |grant| {
            (grant.resources.iter())
                .filter_map(|(key, usage)| Some((vec![("resource", key.clone())], usage.limit?)))
                .collect()
        },
    },
    GrantFamily {
        name: "refusals_total",
        help: "Calls that the proxy refused.",
        samples: |grant| vec![(vec![], grant.refusals.total)],
    },
    GrantFamily {
        name: "method_refusals_total",
        help: "Calls that the proxy refused, by device, method and error.",
        samples: refusals,
    },
    GrantFamily {
        name: "crashes_total",
        help: "Crashes after which the worker replaced its parser and its broker.",
        samples: |grant| vec![(vec![], grant.crashes.count)],
    },
    GrantFamily {
        name: "lost_log_lines_total",
        help: "Lines given up because the log was not being read.",
        samples: |grant| vec![(vec![], grant.lost_log_lines)],
    },
];

/// Returns a sample with the names of the grant's user, unless none is known. To Prometheus, an empty label is no label.
fn workload(grant: &GrantStatus) -> Vec<Sample> {
    let fields = grant.workload.fields();
    let labels = fields.map(|(label, name)| (label, name.unwrap_or_default().to_owned()));
    let is_known = fields.iter().any(|(_, name)| name.is_some());
    Vec::from_iter(is_known.then(|| (labels.to_vec(), 1)))
}

/// Returns a sample for each device that has a stable name.
fn stable_names(grant: &GrantStatus) -> Vec<Sample> {
    let samples = grant.devices.iter().filter_map(|device| {
        let stable = ("stable_name", device.stable_name.clone()?);
        Some((vec![("device", device.name.clone()), stable], 1))
    });
    samples.collect()
}

/// Returns a sample for each GID (a port's address) that the sandbox can send from. As in any `_info` metric, the
/// labels carry the facts and the value is 1.
fn usable_gids(grant: &GrantStatus) -> Vec<Sample> {
    let mut samples = Vec::new();
    for device in &grant.devices {
        for port in &device.ports {
            samples.extend(port.gid_indexes.iter().map(|index| {
                let labels = vec![
                    ("device", device.name.clone()),
                    ("port", port.port.to_string()),
                    ("index", index.to_string()),
                ];
                (labels, 1)
            }));
        }
    }
    samples
}

/// Returns the count of refused calls for each device, method and error.
fn refusals(grant: &GrantStatus) -> Vec<Sample> {
    let samples = grant.refusals.kinds.iter().map(|kind| {
        let labels = vec![
            ("device", kind.device.clone()),
            ("method", kind.method.clone()),
            ("errno", kind.errno.clone()),
        ];
        (labels, kind.count)
    });
    samples.collect()
}

/// Returns the metrics of a report. A metric that has no samples is left out.
pub fn to_metrics(report: &StatusReport) -> anyhow::Result<String> {
    let unresponsive = (vec![], report.unresponsive.len() as u64);
    let failures = report.ended.iter().filter_map(|ended| {
        let sample = (vec![("failure", ended.failure.clone()?)], 1);
        Some(with_grant_labels(&ended.name, ended.worker_pid, sample))
    });
    let mut families = vec![
        family(
            "unresponsive_workers",
            "Workers that did not answer.",
            [unresponsive],
        ),
        family(
            "worker_failure_info",
            "A worker that has died lately, and how.",
            failures,
        ),
    ];
    // Workers that have ended still count in the metrics of refusals, crashes and workloads, and in no others.
    let ended = report.ended.iter().map(|ended| GrantStatus {
        name: ended.name.clone(),
        worker_pid: ended.worker_pid,
        workload: ended.workload.clone(),
        refusals: ended.refusals.clone(),
        crashes: ended.crashes.clone(),
        ..GrantStatus::default()
    });
    let ended: Vec<_> = ended.collect();
    for each in GRANT_FAMILIES {
        let has_ended = each.name.ends_with("refusals_total")
            || ["crashes_total", "workload_info"].contains(&each.name);
        let ended = ended.iter().filter(|_| has_ended);
        let samples = report.grants.iter().chain(ended).flat_map(|grant| {
            let labelled = |sample| with_grant_labels(&grant.name, grant.worker_pid, sample);
            (each.samples)(grant).into_iter().map(labelled)
        });
        families.push(family(each.name, each.help, samples));
    }
    families.retain(|family| !family.get_metric().is_empty());
    Ok(TextEncoder::new().encode_to_string(&families)?)
}

/// Puts the labels that identify a grant before a sample's own. Two grants can share a name, so the worker's pid
/// is added. It is called `worker` because Prometheus sets `instance` itself.
fn with_grant_labels(name: &str, worker_pid: u32, (labels, value): Sample) -> Sample {
    let grant = vec![
        ("grant", name.to_owned()),
        ("worker", worker_pid.to_string()),
    ];
    ([grant, labels].concat(), value)
}

/// Builds the metric `rdmaproxy_NAME`. It is a counter if its name ends in `_total`, and otherwise a gauge.
fn family(name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) -> MetricFamily {
    let kind = if name.ends_with("_total") {
        MetricType::COUNTER
    } else {
        MetricType::GAUGE
    };
    let mut family = MetricFamily::default();
    family.set_name(format!("rdmaproxy_{name}"));
    family.set_help(help.to_owned());
    family.set_field_type(kind);
    family.set_metric(samples.into_iter().map(metric).collect());
    family
}

/// Converts a sample for the encoder, which reads it as a counter or as a gauge according to its family.
fn metric((labels, value): Sample) -> Metric {
    let label = |(name, value): (&str, String)| {
        let mut label = LabelPair::default();
        label.set_name(name.to_owned());
        label.set_value(value);
        label
    };
    // Prometheus's values are doubles, so one above 2^53 is rounded. The value is converted in 32-bit halves, to avoid
    // a lossy cast; the factor is 2^32.
    let value = f64::from(low_u32(value >> 32)) * 4_294_967_296.0 + f64::from(low_u32(value));
    let (mut counter, mut gauge) = (Counter::default(), Gauge::default());
    counter.set_value(value);
    gauge.set_value(value);
    let mut metric = Metric::from_label(labels.into_iter().map(label).collect());
    metric.set_counter(counter);
    metric.set_gauge(gauge);
    metric
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_labels_and_types_are_stable() {
        let refusals = serde_json::json!({"total": 3, "kinds": [
            {"device": "rxe0", "method": "QP_CREATE", "errno": "ENOMEM", "count": 3, "last_reason": "qps"},
        ]});
        let report = serde_json::json!({
            "version": 1,
            "unresponsive": [],
            "grants": [{
                "name": "a", "worker_pid": 7, "isolation": "strict",
                "namespace": "ml", "pod": "job-0", "container": "train", "worker_version": "1.2.3",
                "policy": {"source": "/p.toml", "state": "changed"},
                "devices": [{"name": "rxe0", "stable_name": "rxe1", "present": true, "ports": [{"port": 1, "gid_indexes": [2]}]}],
                "resources": {"pinned_bytes": {"used": 1 << 20, "limit": (1u64 << 50) + 1}},
            }],
            "ended": [{
                "name": "b", "instance": "i", "worker_pid": 8, "time": "", "failure": "killed", "refusals": refusals,
                "namespace": "ml", "claim": "nic",
            }],
        });
        let text = to_metrics(&serde_json::from_value(report).unwrap()).unwrap();
        let lines: Vec<_> = text
            .lines()
            .filter(|line| !line.starts_with("# HELP rdmaproxy_"))
            .collect();
        let expected = r#"# TYPE rdmaproxy_unresponsive_workers gauge
rdmaproxy_unresponsive_workers 0
# TYPE rdmaproxy_worker_failure_info gauge
rdmaproxy_worker_failure_info{grant="b",worker="8",failure="killed"} 1
# TYPE rdmaproxy_grant_info gauge
rdmaproxy_grant_info{grant="a",worker="7",isolation="strict"} 1
# TYPE rdmaproxy_workload_info gauge
rdmaproxy_workload_info{grant="a",worker="7",namespace="ml",pod="job-0",container="train",claim=""} 1
rdmaproxy_workload_info{grant="b",worker="8",namespace="ml",pod="",container="",claim="nic"} 1
# TYPE rdmaproxy_worker_version_info gauge
rdmaproxy_worker_version_info{grant="a",worker="7",version="1.2.3"} 1
# TYPE rdmaproxy_policy_info gauge
rdmaproxy_policy_info{grant="a",worker="7",source="/p.toml",state="changed"} 1
# TYPE rdmaproxy_policy_changed gauge
rdmaproxy_policy_changed{grant="a",worker="7"} 1
# TYPE rdmaproxy_stable_name_info gauge
rdmaproxy_stable_name_info{grant="a",worker="7",device="rxe0",stable_name="rxe1"} 1
# TYPE rdmaproxy_unmet_conditions gauge
rdmaproxy_unmet_conditions{grant="a",worker="7"} 0
# TYPE rdmaproxy_device_present gauge
rdmaproxy_device_present{grant="a",worker="7",device="rxe0"} 1
# TYPE rdmaproxy_usable_gid_info gauge
rdmaproxy_usable_gid_info{grant="a",worker="7",device="rxe0",port="1",index="2"} 1
# TYPE rdmaproxy_resource_used gauge
rdmaproxy_resource_used{grant="a",worker="7",resource="pinned_bytes"} 1048576
# TYPE rdmaproxy_resource_limit gauge
rdmaproxy_resource_limit{grant="a",worker="7",resource="pinned_bytes"} 1125899906842625
# TYPE rdmaproxy_refusals_total counter
rdmaproxy_refusals_total{grant="a",worker="7"} 0
rdmaproxy_refusals_total{grant="b",worker="8"} 3
# TYPE rdmaproxy_method_refusals_total counter
rdmaproxy_method_refusals_total{grant="b",worker="8",device="rxe0",method="QP_CREATE",errno="ENOMEM"} 3
# TYPE rdmaproxy_crashes_total counter
rdmaproxy_crashes_total{grant="a",worker="7"} 0
rdmaproxy_crashes_total{grant="b",worker="8"} 0
# TYPE rdmaproxy_lost_log_lines_total counter
rdmaproxy_lost_log_lines_total{grant="a",worker="7"} 0"#;
        assert_eq!(lines.join("\n"), expected);
    }

    #[test]
    fn a_grants_name_is_escaped() {
        let grant = GrantStatus {
            name: "a\"} 1\n\\\x1b[2J".to_owned(),
            ..GrantStatus::default()
        };
        let report = StatusReport {
            version: StatusReport::VERSION,
            grants: vec![grant],
            unresponsive: Vec::new(),
            ended: Vec::new(),
        };
        let sample = "rdmaproxy_refusals_total{grant=\"a\\\"} 1\\n\\\\\x1b[2J\",worker=\"0\"} 0";
        assert!(
            to_metrics(&report)
                .unwrap()
                .lines()
                .any(|line| line == sample)
        );
        assert!(
            crate::status::text::Text(&report)
                .to_string()
                .starts_with("a\"} 1\u{fffd}\\\u{fffd}[2J (worker 0)\n")
        );
    }
}
