//! Answers one AdmissionReview, in which the API server asks what to change in a new pod, or in a new debug container.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, anyhow};
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::candidates::{self, Candidate, MAX_DEBUGGERS, text};
use super::users::RdmaUsers;

/// How long all of a pod's claims may take to look up. The API server waits 10 s for a webhook by default.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(8);

/// Why a privileged debug container is refused. Runtimes apply no profile to one.
const PRIVILEGED_DEBUGGER: &str = "a privileged container could take the host's RDMA device from its target; \
    leave out --target, or use --profile=general";

/// The part of a review that matters here.
pub struct Review {
    /// The id that the response must repeat.
    uid: String,
    namespace: String,
    /// Whether the request adds debug containers to a pod, and does not create one.
    is_debug: bool,
    containers: Vec<Candidate>,
}

impl Review {
    /// Parses the body of a request. The API server has not validated the pod yet, so whatever is malformed in it is
    /// passed over.
    pub fn parse(body: &[u8]) -> anyhow::Result<Review> {
        let review: Value = serde_json::from_slice(body).context("the body is not JSON")?;
        let request = &review["request"];
        let is_debug = request["subResource"] == "ephemeralcontainers";
        Ok(Review {
            uid: text(&request["uid"]).context("the body is no AdmissionReview")?,
            namespace: text(&request["namespace"]).unwrap_or_default(),
            is_debug,
            containers: match is_debug {
                true => {
                    candidates::debuggers(&request["object"]["spec"], &request["oldObject"]["spec"])
                }
                false => candidates::unconfined(&request["object"]["spec"]),
            },
        })
    }

    /// Returns the AdmissionReview with the response.
    pub async fn answer(self, users: &RdmaUsers) -> Value {
        let resources = users.resources();
        let deadline = Instant::now() + LOOKUP_TIMEOUT;
        let (mut patch, mut warning, mut known) = (Vec::new(), None, BTreeMap::new());
        let is_too_many = self.is_debug && self.containers.len() > MAX_DEBUGGERS;
        let mut refusal = is_too_many
            .then_some("too many debug containers are added at once; add them one by one");
        for container in &self.containers {
            let mut uses_rdma = container.resources.iter().any(|it| resources.contains(it));
            for claim @ (source, only) in &container.claims {
                if !known.contains_key(claim) {
                    let lookup = users.is_rdma_claim(&self.namespace, source, only.as_deref());
                    let found = match Instant::now() < deadline {
                        true => timeout_at(deadline, lookup).await.ok(),
                        false => None,
                    };
                    let found = found.unwrap_or_else(|| Err(anyhow!("the look-up took too long")));
                    // A pod is often created just before its claim, and cannot be given a profile later.
                    let is_rdma = found.unwrap_or_else(|error| {
                        warning = Some(format!("rdmaproxy added its seccomp profile in case a claim is for RDMA: {error:#}"));
                        true
                    });
                    known.insert(claim, is_rdma);
                }
                uses_rdma |= known[claim];
            }
            if uses_rdma && container.is_privileged {
                refusal = Some(PRIVILEGED_DEBUGGER);
            }
            patch.extend(uses_rdma.then(|| container.add_profile()));
        }
        let mut response = json!({"uid": self.uid, "allowed": refusal.is_none()});
        if let Some(message) = refusal {
            response["status"] = json!({"code": 403, "message": message});
        } else if !patch.is_empty() {
            response["patchType"] = json!("JSONPatch");
            response["patch"] = json!(ByteString(json!(patch).to_string().into_bytes()));
            response["warnings"] = json!(Vec::from_iter(warning));
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}
