use super::Topology;
use super::outline::{Branch, Part};

const HEADER: &str = r##"graph topology {
  graph [rankdir=LR, nodesep=0.12, ranksep=0.45, pad=0.2];
  node [shape=box, style="filled,rounded", color="#666666", fontname="Helvetica", fontsize=11];
  edge [color="#666666", tailport=e, headport=w];
"##;

impl Topology {
    /// The tree in Graphviz's language, for `dot`.
    pub fn to_graphviz(&self) -> String {
        let mut statements = Vec::new();
        for root in self.outline() {
            add_branch(&mut statements, &root);
        }
        format!("{HEADER}{}}}\n", statements.concat())
    }
}

/// Returns the number that names the branch's node.
fn add_branch(statements: &mut Vec<String>, branch: &Branch) -> usize {
    let id = statements.len();
    let fill = match branch.part {
        Part::NumaNode => "#fde9b8",
        Part::HostBridge => "#ffffff",
        Part::Switch => "#e8e8e8",
        Part::Nic => "#c9e0f7",
        Part::Gpu => "#cdebc5",
    };
    let mut label = format!("<b>{}</b>", escape(&branch.title));
    // Two details to a line keep a machine with 32 NICs on one page.
    for line in branch.details.chunks(2) {
        label += &format!(
            r#"<br/><font point-size="9">{}</font>"#,
            escape(&line.join(", "))
        );
    }
    statements.push(format!(
        "  n{id} [label=<{label}>, fillcolor=\"{fill}\"];\n"
    ));
    for child in &branch.children {
        let child = add_branch(statements, child);
        statements.push(format!("  n{id} -- n{child};\n"));
    }
    id
}

fn escape(text: &str) -> String {
    // Even in these labels, a backslash starts one of Graphviz's own escapes.
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('\\', "\\\\")
}
