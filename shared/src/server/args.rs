//! The flags that both servers take, and the check that keeps an unauthenticated server on
//! loopback.

use std::{net::SocketAddr, num::NonZeroU32, path::PathBuf, time::Duration};

use anyhow::{Result, bail};
use tonic::transport::ServerTlsConfig;

use crate::pem;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ServerArgs<const DEFAULT_PORT: u16> {
    /// Where to serve gRPC; port 0 picks a free one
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

    pub(super) fn tls(&self) -> Result<Option<ServerTlsConfig>> {
        let Some(identity) = pem::identity(self.tls_cert.as_deref(), self.tls_key.as_deref())?
        else {
            if self.tls_client_ca.is_some() {
                bail!("--tls-client-ca needs --tls-cert and --tls-key too");
            }
            return Ok(None);
        };
        let tls = ServerTlsConfig::new().identity(identity).timeout(HANDSHAKE_TIMEOUT);
        Ok(Some(match &self.tls_client_ca {
            Some(ca) => tls.client_ca_root(pem::certificate(ca)?),
            None => tls,
        }))
    }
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
