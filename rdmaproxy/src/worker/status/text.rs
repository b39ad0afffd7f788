//! A report for people.

use std::fmt::{self, Display, Formatter};

use proxycore::policy::{Resource, show_size};

use super::{DeviceStatus, GrantStatus, Report, Usage};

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
        if self.grants.is_empty() && self.unresponsive.is_empty() {
            return writeln!(f, "No grant is being served.");
        }
        let grants = self.grants.iter().map(GrantStatus::to_string);
        let silent = self.unresponsive.iter().map(|worker| {
            let (instance, error) = (plain(&worker.instance), plain(&worker.error));
            format!("{instance} (worker {}): {error}\n", worker.worker_pid)
        });
        f.write_str(&grants.chain(silent).collect::<Vec<_>>().join("\n"))
    }
}

impl Display for GrantStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} (worker {})", plain(&self.name), self.worker_pid)?;
        let mut row = |label: &str, text: &str| writeln!(f, "  {label:<15} {}", plain(text));
        row("isolation", self.isolation.key())?;
        for lack in &self.not_guaranteed {
            row("not guaranteed", lack)?;
        }
        for device in &self.devices {
            row("device", &describe(device))?;
        }
        row("features", &self.features.join(", "))?;
        for resource in Resource::ALL {
            let is_notable = |usage: &&Usage| {
                MAIN.contains(resource) || usage.used > 0 || usage.limit != resource.default_limit()
            };
            if let Some(usage) = self.resources.get(resource.key()).filter(is_notable) {
                row(resource.key(), &amounts(*resource, usage))?;
            }
        }
        row("refusals", &self.refusals.total.to_string())?;
        for kind in &self.refusals.kinds {
            let (count, method, device) = (kind.count, &kind.method, &kind.device);
            let (errno, reason) = (&kind.errno, &kind.last_reason);
            row(
                "",
                &format!("{count} x {method} on {device}, {errno}: {reason}"),
            )?;
        }
        if self.lost_log_lines > 0 {
            row("lost log lines", &self.lost_log_lines.to_string())?;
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
