//! `rdmaproxy admission-webhook`: the command line of the Kubernetes admission webhook, which is in the `kubernetes`
//! crate.

use std::net::IpAddr;
use std::path::PathBuf;

use kubernetes::webhook::{self, WebhookOptions};
use kubernetes::{Credentials, SERVICE_ACCOUNT_DIRECTORY};

/// Give rdmaproxy's seccomp profile to Kubernetes containers that ask for RDMA devices and name none
///
/// This is a mutating admission webhook, which the Helm chart runs. It needs no privilege.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  rdmaproxy admission-webhook --tls-dir ./tls --config config.json"
)]
#[command(group = clap::ArgGroup::new("drivers").required(true).multiple(true))]
pub struct Args {
    /// The directory with the server's tls.crt and tls.key
    #[arg(long, value_name = "DIR")]
    tls_dir: PathBuf,
    /// The IP address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
    /// The port to listen on
    #[arg(long, default_value = "8443")]
    port: u16,
    /// Change the containers that ask for a resource of the device plugin, which has this configuration
    #[arg(long, value_name = "FILE", group = "drivers")]
    config: Option<PathBuf>,
    /// Change the containers that use a claim on the DRA driver
    #[arg(long, group = "drivers")]
    dra: bool,
    /// With --dra, how to reach the API server [default: the pod's service account, or as kubectl does]
    #[arg(long, value_name = "FILE", requires = "dra")]
    kubeconfig: Option<PathBuf>,
}

/// Runs the webhook until it is told to stop.
pub fn run(args: Args) -> anyhow::Result<()> {
    webhook::serve(WebhookOptions {
        address: (args.address, args.port).into(),
        tls_directory: args.tls_dir,
        plugin_config: args.config,
        credentials: args.dra.then(|| Credentials {
            kubeconfig: args.kubeconfig,
            service_account_directory: SERVICE_ACCOUNT_DIRECTORY.into(),
        }),
    })
}
