//! Keeps a loop from repeating itself in the log.

#[derive(Default)]
pub struct Notices(Vec<String>);

impl Notices {
    /// Logs those of the lines that did not hold the last time.
    pub fn update(&mut self, lines: impl IntoIterator<Item = String>) {
        let lines: Vec<_> = lines.into_iter().collect();
        for line in lines.iter().filter(|line| !self.0.contains(line)) {
            tracing::warn!("{line}");
        }
        self.0 = lines;
    }
}
