//! A report for people.

use std::fmt::{self, Display, Formatter};

use proxycore::policy::{Resource, show_size};
use worker::status::{DeviceStatus, Ended, GrantStatus, Refusals, Report, Usage};

/// These are shown even when unused and at their default limit.
const MAIN: [Resource; 5] = [
    Resource::PinnedBytes,
    Resource::Qps,
    Resource::Cqs,
    Resource::Mrs,
    Resource::Pds,
];

/// Displays a report, or a part of one, as text for people.
pub struct Text<'a, T>(pub &'a T);

impl Display for Text<'_, Report> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let is_idle = self.0.grants.is_empty() && self.0.unresponsive.is_empty();
        let idle = is_idle.then(|| "No grant is being served.\n".to_owned());
        let grants = self.0.grants.iter().map(|grant| Text(grant).to_string());
        let silent = self.0.unresponsive.iter().map(|worker| {
            let (instance, error) = (plain(&worker.instance), plain(&worker.error));
            format!("{instance} (worker {}): {error}\n", worker.worker_pid)
        });
        let ended = self.0.ended.iter().map(|ended| Text(ended).to_string());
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

impl Display for Text<'_, Ended> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} (worker {}, ended {})",
            plain(&self.0.name),
            self.0.worker_pid,
            plain(&self.0.time)
        )?;
        self.0
            .failure
            .iter()
            .try_for_each(|failure| row(f, "failure", failure))?;
        Text(&self.0.refusals).fmt(f)
    }
}

impl Display for Text<'_, Refusals> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        row(f, "refusals", &self.0.total.to_string())?;
        self.0.kinds.iter().try_for_each(|kind| {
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

impl Display for Text<'_, GrantStatus> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} (worker {})", plain(&self.0.name), self.0.worker_pid)?;
        row(f, "isolation", self.0.isolation.key())?;
        for lack in &self.0.not_guaranteed {
            row(f, "not guaranteed", lack)?;
        }
        for note in &self.0.notes {
            row(f, "note", note)?;
        }
        for device in &self.0.devices {
            row(f, "device", &describe(device))?;
        }
        row(f, "features", &self.0.features.join(", "))?;
        for resource in Resource::ALL {
            let is_notable = |usage: &&Usage| {
                MAIN.contains(resource) || usage.used > 0 || usage.limit != resource.default_limit()
            };
            if let Some(usage) = self.0.resources.get(resource.key()).filter(is_notable) {
                row(f, resource.key(), &amounts(*resource, usage))?;
            }
        }
        Text(&self.0.refusals).fmt(f)?;
        if self.0.lost_log_lines > 0 {
            row(f, "lost log lines", &self.0.lost_log_lines.to_string())?;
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
