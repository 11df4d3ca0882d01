//! The servers' flags, and the check that keeps an unauthenticated server on
//! loopback.

use std::{
    net::SocketAddr,
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, bail};

use super::BrowserArgs;
use crate::pem;

const MAX_CLIENT_TIMEOUT: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ServerArgs<const DEFAULT_PORT: u16> {
    /// Where to serve the API; port 0 picks a free one
    #[arg(long, value_name = "IP:PORT", default_value = format!("127.0.0.1:{DEFAULT_PORT}"))]
    pub listen: SocketAddr,

    /// Serve an address other than loopback with no authentication
    #[arg(long)]
    pub insecure: bool,

    /// Serve TLS with this certificate chain (PEM)
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// The private key of --tls-cert (PEM)
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,

    /// Mutual TLS: admit only clients whose certificate this authority signed (PEM)
    #[arg(long, value_name = "FILE")]
    pub tls_client_ca: Option<PathBuf>,

    /// Where to serve Prometheus metrics (/metrics) and gRPC health, without TLS or authentication
    #[arg(long, value_name = "IP:PORT")]
    pub monitor_listen: Option<SocketAddr>,

    /// The most calls in flight at once, streams included; more are refused
    #[arg(long, value_name = "COUNT", default_value = "10000")]
    pub max_calls: NonZeroU32,

    /// How long work in flight gets after SIGTERM or SIGINT
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    pub shutdown_timeout: Duration,

    /// For `berth up`: print the URL once listening, and stop when standard input closes
    #[arg(long, hide = true)]
    pub supervised: bool,
}

impl<const DEFAULT_PORT: u16> ServerArgs<DEFAULT_PORT> {
    /// Whether only this machine can reach the server.
    pub fn is_loopback(&self) -> bool {
        self.listen.ip().to_canonical().is_loopback()
    }

    /// Refuses to serve the network without authentication, unless `--insecure` is set.
    pub(super) fn check_exposure(&self, requires_credentials: bool) -> Result<()> {
        let authenticated = requires_credentials || self.tls_client_ca.is_some();
        if !(self.is_loopback() || authenticated || self.insecure) {
            bail!(
                "refusing to listen on {} with no authentication: whoever reaches it could run code. \
                 Require keys or a token (see --help), listen on 127.0.0.1, or pass --insecure",
                self.listen
            );
        }
        Ok(())
    }

    pub(super) fn tls(&self) -> Result<Option<rustls::ServerConfig>> {
        let client_ca = self.tls_client_ca.as_deref();
        let tls = pem::server_config(self.tls_cert.as_deref(), self.tls_key.as_deref(), client_ca)?;
        if tls.is_none() && client_ca.is_some() {
            bail!("--tls-client-ca needs --tls-cert and --tls-key too");
        }
        Ok(tls)
    }
}

/// The flags of a server that has HTTP routes too.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct HttpArgs {
    #[command(flatten)]
    pub browsers: BrowserArgs,

    /// The most open connections; more are closed
    #[arg(long, value_name = "COUNT", default_value = "20000")]
    pub max_connections: NonZeroUsize,

    /// How long a connection may be idle, and an HTTP client may stall while it sends or reads
    #[arg(long, value_name = "TIME", default_value = "75s", value_parser = client_timeout)]
    pub client_timeout: Duration,
}

fn client_timeout(text: &str) -> Result<Duration> {
    let timeout = humantime::parse_duration(text)?;
    if timeout.is_zero() || timeout > MAX_CLIENT_TIMEOUT {
        bail!("it must be above zero, and at most a day");
    }
    Ok(timeout)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        server: ServerArgs<7420>,
    }

    fn args(flags: &str) -> ServerArgs<7420> {
        Cli::parse_from(format!("berth {flags}").split_whitespace()).server
    }

    #[test]
    fn loopback_needs_no_authentication() {
        for address in ["127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
            args(&format!("--listen {address}")).check_exposure(false).unwrap();
        }
        args("").check_exposure(false).unwrap();
    }

    #[test]
    fn any_other_address_needs_credentials_mutual_tls_or_insecure() {
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "[::ffff:192.0.2.1]:1"] {
            let with = |flags: &str| args(&format!("--listen {address} {flags}"));
            assert!(with("").check_exposure(false).is_err(), "{address}");
            assert!(with("--tls-cert c --tls-key k").check_exposure(false).is_err(), "{address}");
            with("").check_exposure(true).unwrap();
            with("--insecure").check_exposure(false).unwrap();
            with("--tls-client-ca ca").check_exposure(false).unwrap();
        }
    }

    #[test]
    fn mutual_tls_without_a_certificate_is_not_served_in_plain_text() {
        assert!(args("--tls-client-ca ca").tls().is_err());
    }
}
