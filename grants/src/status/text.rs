//! Formats a status report as the text that `rdmaproxy status` prints: a block of labelled rows for each grant (a set
//! of RDMA devices that one worker process serves to a sandbox).

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use proxycore::policy::{Resource, show_size};
use worker::status::{
    Crashes, DeviceStatus, EndedWorker, GrantStatus, PolicyState, PolicyStatus, Refusals,
    StatusReport, Usage, Workload,
};

/// The resources that are shown even when they are unused and at their default limit.
const ALWAYS_SHOWN: [Resource; 5] = [
    Resource::PinnedBytes,
    Resource::Qps,
    Resource::Cqs,
    Resource::Mrs,
    Resource::Pds,
];

/// Displays a report, or a part of one, as text for people.
pub struct Text<'a, T>(pub &'a T);

impl Display for Text<'_, StatusReport> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let is_idle = self.0.grants.is_empty() && self.0.unresponsive.is_empty();
        let idle = is_idle.then(|| "No grant is being served.\n".to_owned());
        let grants = self.0.grants.iter().map(|grant| Text(grant).to_string());
        let unresponsive = self.0.unresponsive.iter().map(|worker| {
            let (instance, error) = (printable(&worker.instance), printable(&worker.error));
            let (pid, workload) = (worker.worker_pid, Text(&worker.workload));
            format!("{instance} (worker {pid}): {error}\n{workload}")
        });
        let ended = self.0.ended.iter().map(|ended| Text(ended).to_string());
        let mut blocks = grants.chain(unresponsive).chain(idle).chain(ended);
        f.write_str(&blocks.join("\n"))
    }
}

impl Display for Text<'_, EndedWorker> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (name, time) = (printable(&self.0.name), printable(&self.0.time));
        writeln!(f, "{name} (worker {}, ended {time})", self.0.worker_pid)?;
        Text(&self.0.workload).fmt(f)?;
        if let Some(failure) = &self.0.failure {
            row(f, "failure", failure)?;
        }
        Text(&self.0.crashes).fmt(f)?;
        Text(&self.0.refusals).fmt(f)
    }
}

impl Display for Text<'_, Workload> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut fields = self.0.fields().into_iter();
        fields.try_for_each(|(label, name)| name.map_or(Ok(()), |name| row(f, label, name)))
    }
}

impl Display for Text<'_, Crashes> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let describe = |cause| format!("{}; the last time, {cause}", self.0.count);
        (self.0.last_cause.iter()).try_for_each(|cause| row(f, "crashes", &describe(cause)))
    }
}

impl Display for Text<'_, Refusals> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        row(f, "refusals", &self.0.total.to_string())?;
        self.0.kinds.iter().try_for_each(|kind| {
            let (count, method, device) = (kind.count, &kind.method, &kind.device);
            let (errno, reason) = (&kind.errno, &kind.last_reason);
            let text = format!("{count} x {method} on {device}, {errno}: {reason}");
            row(f, "", &text)
        })
    }
}

/// Writes one indented row, with its label in a column of fixed width.
fn row(f: &mut Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    writeln!(f, "  {label:<15} {}", printable(text))
}

impl Display for Text<'_, GrantStatus> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = printable(&self.0.name);
        writeln!(f, "{name} (worker {})", self.0.worker_pid)?;
        Text(&self.0.workload).fmt(f)?;
        let version = self.0.worker_version.as_deref();
        row(
            f,
            "version",
            version.unwrap_or("unknown; this worker did not record it"),
        )?;
        row(f, "policy", &describe_policy(&self.0.policy))?;
        row(f, "isolation", self.0.isolation.key())?;
        for condition in &self.0.not_guaranteed {
            row(f, "not guaranteed", condition)?;
        }
        for note in &self.0.notes {
            row(f, "note", note)?;
        }
        for device in &self.0.devices {
            row(f, "device", &describe_device(device))?;
        }
        row(f, "features", &self.0.features.join(", "))?;
        for resource in Resource::ALL {
            let is_notable = |usage: &&Usage| {
                ALWAYS_SHOWN.contains(resource)
                    || usage.used > 0
                    || usage.limit != resource.default_limit()
            };
            if let Some(usage) = self.0.resources.get(resource.key()).filter(is_notable) {
                row(f, resource.key(), &describe_usage(*resource, usage))?;
            }
        }
        Text(&self.0.crashes).fmt(f)?;
        Text(&self.0.refusals).fmt(f)?;
        if self.0.lost_log_lines > 0 {
            row(f, "lost log lines", &self.0.lost_log_lines.to_string())?;
        }
        Ok(())
    }
}

/// Returns the source of a grant's policy, and what has become of it.
fn describe_policy(policy: &PolicyStatus) -> String {
    let source = policy.source.as_deref().unwrap_or_default();
    let error = policy.error.as_deref().unwrap_or_default();
    let state = match policy.state {
        PolicyState::Unknown if source.is_empty() => return "source unknown".to_owned(),
        PolicyState::Unknown => return format!("{source}, not compared: {error}"),
        PolicyState::Unchanged => return format!("{source}, unchanged"),
        PolicyState::Changed => format!("changed ({})", policy.changed_keys.join(", ")),
        PolicyState::Gone => "gone".to_owned(),
        PolicyState::Broken => format!("broken ({error})"),
    };
    format!("{source}, {state}; the grant keeps the policy that it started with")
}

/// Returns a device's names, with the indexes of the GIDs (addresses) that the sandbox can use on each port.
fn describe_device(device: &DeviceStatus) -> String {
    let name = match &device.stable_name {
        Some(stable) => format!("{} ({stable} in the sandbox)", device.name),
        None => device.name.clone(),
    };
    if !device.present {
        return format!("{name}, removed from the host");
    }
    let ports = device
        .ports
        .iter()
        .map(|port| match port.gid_indexes.iter().join(" ").as_str() {
            "" => format!(", port {} with no usable GID", port.port),
            indexes => format!(", port {} with GID indexes {indexes}", port.port),
        });
    name + &ports.collect::<String>()
}

/// Returns `USED of LIMIT`, or only the use of a resource that has no limit.
fn describe_usage(resource: Resource, usage: &Usage) -> String {
    let show = |amount: u64| match resource {
        Resource::PinnedBytes => show_size(amount),
        _ => amount.to_string(),
    };
    match usage.limit {
        Some(limit) => format!("{} of {}", show(usage.used), show(limit)),
        None => show(usage.used),
    }
}

/// Replaces control characters, so that a name cannot send escape sequences to the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
