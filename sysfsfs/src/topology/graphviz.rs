//! Draws the topology as a Graphviz graph, for `rdmaproxy topology --dot`.

use super::Topology;
use super::outline::{Branch, BranchKind};

/// The graph's opening and style, and an invisible node `top` above all the roots.
const HEADER: &str = r##"graph topology {
  graph [rankdir=LR, nodesep=0.12, ranksep=0.45, pad=0.2, splines=line, ordering=out];
  node [shape=box, style="filled,rounded", color="#666666", fontname="Helvetica", fontsize=11, margin="0.08,0.04"];
  edge [color="#666666", tailport=e, headport=w];
  top [shape=point, style=invis];
"##;

impl Topology {
    /// Returns the tree of NUMA nodes, switches and devices in Graphviz's `dot` language.
    pub fn to_graphviz(&self) -> String {
        let mut statements = Vec::new();
        for root in self.outline() {
            // Without a common root, dot stacks the trees in reverse.
            let root = add_branch(&mut statements, &root);
            statements.push(format!("  top -- n{root} [style=invis];\n"));
        }
        format!("{HEADER}{}}}\n", statements.concat())
    }
}

/// Appends the nodes and edges of `branch` and its descendants. Returns the number in its node's name.
fn add_branch(statements: &mut Vec<String>, branch: &Branch) -> usize {
    let id = statements.len();
    let fill = match branch.kind {
        BranchKind::NumaNode => "#fde9b8",
        BranchKind::HostBridge => "#ffffff",
        BranchKind::Switch => "#e8e8e8",
        BranchKind::Nic => "#c9e0f7",
        BranchKind::Gpu => "#cdebc5",
    };
    let mut rows = format!("<tr><td><b>{}</b></td></tr>", escape(&branch.title));
    // Two details to a line keep a machine with 32 NICs on one page.
    for line in branch.details.chunks(2) {
        let text = escape(&line.join(", "));
        rows += &format!(r#"<tr><td><font point-size="9">{text}</font></td></tr>"#);
    }
    let label = format!(r#"<table border="0" cellspacing="0" cellpadding="1">{rows}</table>"#);
    statements.push(format!(
        "  n{id} [label=<{label}>, fillcolor=\"{fill}\"];\n"
    ));
    for child in &branch.children {
        let child = add_branch(statements, child);
        statements.push(format!("  n{id} -- n{child};\n"));
    }
    id
}

/// Escapes text for an HTML-like label.
fn escape(text: &str) -> String {
    // Even in these labels, a backslash starts one of Graphviz's own escapes.
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('\\', "\\\\")
}
