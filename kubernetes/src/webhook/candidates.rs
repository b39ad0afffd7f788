//! Finds the containers of a pod that would need our seccomp profile, if the devices that they reach are ours.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::users::ClaimSource;
use crate::seccomp_profile;

/// The most debug containers that one request may add. Each repeats its target's resources, so they must be bounded.
pub const MAX_DEBUGGERS: usize = 8;

/// A container that needs the profile if one of its resources or claims is ours.
pub struct Candidate {
    /// The container's place in the pod, as a JSON pointer.
    pointer: String,
    has_security_context: bool,
    /// Whether the container is privileged, so that no profile would be applied to it.
    pub is_privileged: bool,
    /// The names of the resources that it reaches.
    pub resources: Vec<String>,
    /// The claims that it reaches, each with the one request that is taken from it, if not all are.
    pub claims: Vec<(ClaimSource, Option<String>)>,
}

/// Where each of a pod's claims is described, by its name in the pod.
type Sources<'a> = BTreeMap<&'a str, ClaimSource>;

impl Candidate {
    /// Describes `container`, which reaches the devices that the member `resources` of a container asks for.
    fn new(pointer: String, container: &Value, resources: &Value, sources: &Sources<'_>) -> Self {
        let limits = resources["limits"].as_object().into_iter().flatten();
        // Templates write `rdma/hca: 0` to ask for none.
        let limits = limits.filter(|(_, count)| *count != "0");
        let claims = items(&resources["claims"]).filter_map(|claim| {
            let source = sources.get(claim["name"].as_str()?)?;
            Some((source.clone(), text(&claim["request"])))
        });
        Candidate {
            pointer,
            has_security_context: container["securityContext"].is_object(),
            is_privileged: container["securityContext"]["privileged"] == true,
            resources: limits.map(|(name, _)| name.clone()).collect(),
            claims: claims.collect(),
        }
    }

    /// Returns the operation of a JSON patch that gives the container our profile.
    pub fn add_profile(&self) -> Value {
        let profile = json!({"type": "Localhost", "localhostProfile": seccomp_profile::NAME});
        let (member, value) = match self.has_security_context {
            true => ("securityContext/seccompProfile", profile),
            false => ("securityContext", json!({"seccompProfile": profile})),
        };
        json!({"op": "add", "path": format!("{}/{member}", self.pointer), "value": value})
    }
}

/// Returns the containers of the pod `spec` for which neither they nor the pod name a profile. Privileged ones are
/// left to the node's policy.
pub fn unconfined(spec: &Value) -> Vec<Candidate> {
    let has_profile = |owner: &Value| !owner["securityContext"]["seccompProfile"].is_null();
    let (sources, mut found) = (sources(spec), Vec::new());
    for list in ["initContainers", "containers"] {
        for (index, container) in items(&spec[list]).enumerate() {
            let resources = &container["resources"];
            if resources.is_object() && !has_profile(container) && !has_profile(spec) {
                let pointer = format!("/spec/{list}/{index}");
                found.push(Candidate::new(pointer, container, resources, &sources));
            }
        }
    }
    found.retain(|candidate| !candidate.is_privileged);
    found
}

/// Returns the debug containers that the pod `spec` has gained since `old_spec`, and that join another container's pid
/// namespace. They get no device, so the node does not check them, and yet could take their target's.
///
/// It stops after one more than [`MAX_DEBUGGERS`].
pub fn debuggers(spec: &Value, old_spec: &Value) -> Vec<Candidate> {
    let old = by_name(items(&old_spec["ephemeralContainers"]));
    let targets = by_name(items(&spec["initContainers"]).chain(items(&spec["containers"])));
    let sources = sources(spec);
    let all = items(&spec["ephemeralContainers"]).enumerate();
    let new = all.filter(|(_, it)| {
        it["name"]
            .as_str()
            .is_some_and(|name| !old.contains_key(name))
    });
    let joining = new.filter_map(|(index, container)| {
        let target = targets.get(container["targetContainerName"].as_str()?)?;
        let pointer = format!("/spec/ephemeralContainers/{index}");
        Some(Candidate::new(
            pointer,
            container,
            &target["resources"],
            &sources,
        ))
    });
    joining.take(MAX_DEBUGGERS + 1).collect()
}

fn sources(spec: &Value) -> Sources<'_> {
    let source = |claim: &Value| {
        let own = text(&claim["resourceClaimName"]).map(ClaimSource::Claim);
        own.or_else(|| text(&claim["resourceClaimTemplateName"]).map(ClaimSource::Template))
    };
    let claims = by_name(items(&spec["resourceClaims"])).into_iter();
    claims
        .filter_map(|(name, claim)| Some((name, source(claim)?)))
        .collect()
}

fn by_name<'a>(objects: impl Iterator<Item = &'a Value>) -> BTreeMap<&'a str, &'a Value> {
    objects
        .filter_map(|object| Some((object["name"].as_str()?, object)))
        .collect()
}

/// Returns the items of a list, and none for any other value.
fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns a string, unless it is empty or longer than any name in Kubernetes.
pub fn text(value: &Value) -> Option<String> {
    let text = value.as_str().filter(|it| (1..=253).contains(&it.len()));
    text.map(str::to_owned)
}
