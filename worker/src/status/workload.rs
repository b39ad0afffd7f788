//! The names by which Kubernetes knows the user of a grant (some RDMA devices and a policy).

use serde::{Deserialize, Serialize};

/// The most characters of a name that are kept. No name in Kubernetes is longer.
const MAX_NAME_LEN: usize = 253;
/// The most names that one field keeps.
const MAX_NAMES: usize = 8;

/// Who uses a grant. A field is `None` if it is not known, as outside Kubernetes. If several pods or containers have
/// been given the grant, a field has the latest few names, separated by commas.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    /// The namespace of the pod and of the claim.
    pub namespace: Option<String>,
    /// The pod's name.
    pub pod: Option<String>,
    /// The container's name in its pod.
    pub container: Option<String>,
    /// The name of the ResourceClaim, under Dynamic Resource Allocation.
    pub claim: Option<String>,
}

impl Workload {
    /// Each field's name, with its value if it has one.
    pub fn fields(&self) -> [(&'static str, Option<&str>); 4] {
        [
            ("namespace", self.namespace.as_deref()),
            ("pod", self.pod.as_deref()),
            ("container", self.container.as_deref()),
            ("claim", self.claim.as_deref()),
        ]
    }

    /// Adds the names of one more user, which may be any text.
    pub(super) fn add(&mut self, user: &Workload) {
        add_name(&mut self.namespace, user.namespace.as_deref());
        add_name(&mut self.pod, user.pod.as_deref());
        add_name(&mut self.container, user.container.as_deref());
        add_name(&mut self.claim, user.claim.as_deref());
    }
}

/// Appends `name` to `list`, unless it is there. It is cut to length, and each character that Kubernetes would not
/// accept in any name is replaced, so that it can neither pass for two names nor control a terminal.
fn add_name(list: &mut Option<String>, name: Option<&str>) {
    let plain = |c: char| match c.is_ascii_alphanumeric() || "-_.".contains(c) {
        true => c,
        false => '?',
    };
    let name = name.unwrap_or_default().chars().take(MAX_NAME_LEN);
    let name: String = name.map(plain).collect();
    let mut names: Vec<&str> = list.iter().flat_map(|list| list.split(',')).collect();
    if !name.is_empty() && !names.contains(&name.as_str()) {
        names.push(&name);
        *list = Some(names[names.len().saturating_sub(MAX_NAMES)..].join(","));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pods(names: impl IntoIterator<Item = impl AsRef<str>>) -> Option<String> {
        let mut all = Workload::default();
        for name in names {
            all.add(&Workload {
                pod: Some(name.as_ref().to_owned()),
                ..Workload::default()
            });
        }
        all.pod
    }

    #[test]
    fn each_name_is_listed_once() {
        assert_eq!(pods(["a", "b", "a", ""]).unwrap(), "a,b");
        assert_eq!(pods([""]), None);
    }

    #[test]
    fn names_are_plain_and_bounded() {
        assert_eq!(pods(["a,b\"\n\x1b[\u{202e}"]).unwrap(), "a?b?????");
        assert_eq!(pods(["é".repeat(1 << 20)]).unwrap().len(), MAX_NAME_LEN);
        let many = (0..100).map(|number| number.to_string());
        assert_eq!(pods(many).unwrap(), "92,93,94,95,96,97,98,99");
    }
}
