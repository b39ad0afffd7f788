//! Reads a container's namespace, pod and name from the annotations that a Kubernetes runtime puts in its OCI spec.

use ocispec::config::Config;

use crate::status::{Workload, origin};

impl Workload {
    /// Returns the names that containerd or CRI-O gave the container. Outside Kubernetes there are none.
    pub fn of(config: &Config) -> Workload {
        let read = |of_containerd, of_crio| {
            let name = config.annotation(of_containerd);
            name.or(config.annotation(of_crio)).map(str::to_owned)
        };
        let container = read(
            "io.kubernetes.cri.container-name",
            "io.kubernetes.container.name",
        );
        Workload {
            namespace: read(
                "io.kubernetes.cri.sandbox-namespace",
                "io.kubernetes.pod.namespace",
            ),
            pod: read("io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"),
            // CRI-O calls a pod's pause container that.
            container: container.filter(|name| name != "POD"),
            claim: None,
        }
    }

    /// Adds these names to the users of the worker `instance`. A failure is only logged, since the container does not
    /// depend on what `status` calls it.
    pub fn record(&self, instance: &str) {
        if *self != Workload::default()
            && let Err(error) = origin::add_workload(instance, self)
        {
            tracing::warn!("{error:#}");
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_names_of_both_runtimes_are_read() {
        let names = |annotations| {
            let it = Workload::of(&Config(json!({"annotations": annotations})));
            json!([it.namespace, it.pod, it.container])
        };
        let of_containerd = json!({
            "io.kubernetes.cri.sandbox-namespace": "team",
            "io.kubernetes.cri.sandbox-name": "job-0",
            "io.kubernetes.cri.container-name": "main",
        });
        assert_eq!(names(of_containerd), json!(["team", "job-0", "main"]));
        let of_crio = json!({
            "io.kubernetes.pod.namespace": "team",
            "io.kubernetes.pod.name": "job-0",
            "io.kubernetes.container.name": "POD",
        });
        assert_eq!(names(of_crio), json!(["team", "job-0", null]));
    }
}
