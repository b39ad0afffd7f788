//! A report for people.

use std::fmt::{self, Display, Formatter};

use proxycore::policy::{Resource, show_size};

use super::{DeviceStatus, Ended, GrantStatus, Refusals, Report, Usage};

/// These are shown even when unused and at their default limit.
const MAIN: [Resource; 5] = [
    Resource::PinnedBytes,
    Resource::Qps,
    Resource::Cqs,
    Resource::Mrs,
    Resource::Pds,
];

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let is_idle = self.grants.is_empty() && self.unresponsive.is_empty();
        let idle = is_idle.then(|| "No grant is being served.\n".to_owned());
        let grants = self.grants.iter().map(GrantStatus::to_string);
        let silent = self.unresponsive.iter().map(|worker| {
            let (instance, error) = (plain(&worker.instance), plain(&worker.error));
            format!("{instance} (worker {}): {error}\n", worker.worker_pid)
        });
        let ended = self.ended.iter().map(Ended::to_string);
        f.write_str(
            &grants
                .chain(silent)
                .chain(idle)
                .chain(ended)
                .collect::<Vec<_>>()
                .join("\n"),
        )
    }
}

impl Display for Ended {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} (worker {}, ended {})",
            plain(&self.name),
            self.worker_pid,
            plain(&self.time)
        )?;
        self.failure
            .iter()
            .try_for_each(|failure| row(f, "failure", failure))?;
        self.refusals.fmt(f)
    }
}

impl Display for Refusals {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        row(f, "refusals", &self.total.to_string())?;
        self.kinds.iter().try_for_each(|kind| {
            let (count, method, device) = (kind.count, &kind.method, &kind.device);
            let (errno, reason) = (&kind.errno, &kind.last_reason);
            row(
                f,
                "",
                &format!("{count} x {method} on {device}, {errno}: {reason}"),
            )
        })
    }
}

fn row(f: &mut Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    writeln!(f, "  {label:<15} {}", plain(text))
}

impl Display for GrantStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} (worker {})", plain(&self.name), self.worker_pid)?;
        row(f, "isolation", self.isolation.key())?;
        for lack in &self.not_guaranteed {
            row(f, "not guaranteed", lack)?;
        }
        for note in &self.notes {
            row(f, "note", note)?;
        }
        for device in &self.devices {
            row(f, "device", &describe(device))?;
        }
        row(f, "features", &self.features.join(", "))?;
        for resource in Resource::ALL {
            let is_notable = |usage: &&Usage| {
                MAIN.contains(resource) || usage.used > 0 || usage.limit != resource.default_limit()
            };
            if let Some(usage) = self.resources.get(resource.key()).filter(is_notable) {
                row(f, resource.key(), &amounts(*resource, usage))?;
            }
        }
        self.refusals.fmt(f)?;
        if self.lost_log_lines > 0 {
            row(f, "lost log lines", &self.lost_log_lines.to_string())?;
        }
        Ok(())
    }
}

fn describe(device: &DeviceStatus) -> String {
    if !device.present {
        return format!("{}, removed from the host", device.name);
    }
    let ports = device.ports.iter().map(|port| {
        let indexes: Vec<_> = port.gid_indexes.iter().map(u32::to_string).collect();
        match &indexes[..] {
            [] => format!(", port {} with no usable GID", port.port),
            _ => format!(
                ", port {} with GID indexes {}",
                port.port,
                indexes.join(" ")
            ),
        }
    });
    device.name.clone() + &ports.collect::<String>()
}

fn amounts(resource: Resource, usage: &Usage) -> String {
    let show = |amount: u64| match resource {
        Resource::PinnedBytes => show_size(amount),
        _ => amount.to_string(),
    };
    match usage.limit {
        Some(limit) => format!("{} of {}", show(usage.used), show(limit)),
        None => show(usage.used),
    }
}

/// Keeps a name from steering the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
