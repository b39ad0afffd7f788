//! Keeps a polling loop from logging the same lines in every round.

/// Logs each line when it first appears, and again only after a round without it.
#[derive(Default)]
pub struct DedupLog {
    previous_round: Vec<String>,
}

impl DedupLog {
    /// Takes all the lines of one round, and logs as warnings those that the previous round did not have.
    pub fn update(&mut self, lines: impl IntoIterator<Item = String>) {
        let lines: Vec<_> = lines.into_iter().collect();
        for line in &lines {
            if !self.previous_round.contains(line) {
                tracing::warn!("{line}");
            }
        }
        self.previous_round = lines;
    }
}
