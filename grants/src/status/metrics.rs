//! A report in Prometheus's text format.

use worker::status::{GrantStatus, Report};

/// The labels of one sample, besides those of its grant, and its value.
type Sample = (Vec<(&'static str, String)>, u64);

struct Family {
    name: &'static str,
    help: &'static str,
    samples: fn(&GrantStatus) -> Vec<Sample>,
}

const FAMILIES: [Family; 9] = [
    Family {
        name: "grant_info",
        help: "A grant that is being served, and its isolation level.",
        samples: |grant| vec![(vec![("isolation", grant.isolation.key().to_owned())], 1)],
    },
    Family {
        name: "unmet_conditions",
        help: "Conditions of isolation that are unmet or unverified.",
        samples: |grant| vec![(vec![], grant.not_guaranteed.len() as u64)],
    },
    Family {
        name: "device_present",
        help: "Whether the host still has a granted device.",
        samples: |grant| {
            (grant.devices.iter())
                .map(|device| (vec![("device", device.name.clone())], device.present.into()))
                .collect()
        },
    },
    Family {
        name: "usable_gid_info",
        help: "A GID index that the sandbox can use as a source.",
        samples: usable_gids,
    },
    Family {
        name: "resource_used",
        help: "Use of a resource, by its key in the policy.",
        samples: |grant| {
            (grant.resources.iter())
                .map(|(key, usage)| (vec![("resource", key.clone())], usage.used))
                .collect()
        },
    },
    Family {
        name: "resource_limit",
        help: "The limit of a resource, where it has one.",
        samples: |grant| {
            (grant.resources.iter())
                .filter_map(|(key, usage)| Some((vec![("resource", key.clone())], usage.limit?)))
                .collect()
        },
    },
    Family {
        name: "refusals_total",
        help: "Calls that the proxy refused.",
        samples: |grant| vec![(vec![], grant.refusals.total)],
    },
    Family {
        name: "method_refusals_total",
        help: "Calls that the proxy refused, by device, method and error.",
        samples: refusals,
    },
    Family {
        name: "lost_log_lines_total",
        help: "Lines given up because the log was not being read.",
        samples: |grant| vec![(vec![], grant.lost_log_lines)],
    },
];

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

pub fn to_metrics(report: &Report) -> String {
    let mut text = heading("unresponsive_workers", "Workers that did not answer.");
    text += &format!(
        "rdmaproxy_unresponsive_workers {}\n",
        report.unresponsive.len()
    );
    text += &heading(
        "worker_failure_info",
        "A worker that has died lately, and how.",
    );
    for ended in &report.ended {
        if let Some(failure) = &ended.failure {
            let labels = [
                ("grant", ended.name.clone()),
                ("worker", ended.worker_pid.to_string()),
                ("failure", failure.clone()),
            ];
            text += &format!(
                "rdmaproxy_worker_failure_info{{{}}} 1\n",
                labels.each_ref().map(label).join(",")
            );
        }
    }
    let ended = report.ended.iter().map(|ended| GrantStatus {
        name: ended.name.clone(),
        worker_pid: ended.worker_pid,
        refusals: ended.refusals.clone(),
        ..GrantStatus::default()
    });
    let ended: Vec<_> = ended.collect();
    for family in FAMILIES {
        text += &heading(family.name, family.help);
        let outlives_workers = family.name.ends_with("refusals_total");
        for grant in report
            .grants
            .iter()
            .chain(ended.iter().filter(|_| outlives_workers))
        {
            // Two grants can share a name, and `instance` is Prometheus's own label.
            let own = [
                ("grant", grant.name.clone()),
                ("worker", grant.worker_pid.to_string()),
            ];
            for (labels, value) in (family.samples)(grant) {
                let labels: Vec<_> = own.iter().chain(&labels).map(label).collect();
                text += &format!(
                    "rdmaproxy_{}{{{}}} {value}\n",
                    family.name,
                    labels.join(",")
                );
            }
        }
    }
    text
}

fn heading(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    format!("# HELP rdmaproxy_{name} {help}\n# TYPE rdmaproxy_{name} {kind}\n")
}

fn label((name, value): &(&str, String)) -> String {
    let value = value
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grants_name_stays_text() {
        let grant = GrantStatus {
            name: "a\"} 1\n\\\x1b[2J".to_owned(),
            ..GrantStatus::default()
        };
        let report = Report {
            version: Report::VERSION,
            grants: vec![grant],
            unresponsive: Vec::new(),
            ended: Vec::new(),
        };
        let sample = "rdmaproxy_refusals_total{grant=\"a\\\"} 1\\n\\\\\x1b[2J\",worker=\"0\"} 0";
        assert!(to_metrics(&report).lines().any(|line| line == sample));
        assert!(
            crate::status::text::Text(&report)
                .to_string()
                .starts_with("a\"} 1\u{fffd}\\\u{fffd}[2J (worker 0)\n")
        );
    }
}
