//! A certificate authority for one test, with a server certificate and a client certificate signed
//! by it.

use std::{path::PathBuf, process::Command};

use berth_shared::client::Credentials;
use tempfile::TempDir;

use super::{Launch, run, tool};

pub struct Certificates {
    pub ca: PathBuf,
    /// Valid for `localhost`, `api.test` and `127.0.0.1`.
    pub server_cert: PathBuf,
    pub server_key: PathBuf,
    pub client_cert: PathBuf,
    pub client_key: PathBuf,
    _directory: TempDir,
}

impl Certificates {
    #[expect(clippy::new_without_default, reason = "each one is different")]
    pub fn new() -> Self {
        let directory = TempDir::new().expect("a temporary directory");
        let issue = |name: &str, options: &str| {
            let request = format!(
                "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                 -days 2 -subj /CN={name} -out {name}.crt -keyout {name}.key {options}"
            );
            let mut openssl = Command::new(tool("openssl"));
            run(openssl.args(request.split_whitespace()).current_dir(&directory));
            ["crt", "key"].map(|kind| directory.path().join(name).with_extension(kind))
        };
        let [ca, _] = issue("ca", "-addext basicConstraints=critical,CA:TRUE");
        let signed = "-CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:localhost,DNS:api.test,IP:127.0.0.1";
        let [server_cert, server_key] = issue("server", signed);
        let [client_cert, client_key] = issue("client", signed);
        Self { ca, server_cert, server_key, client_cert, client_key, _directory: directory }
    }

    /// Credentials for a client that trusts this authority.
    pub fn trust(&self) -> Credentials {
        Credentials { ca: Some(self.ca.clone()), ..Credentials::default() }
    }

    /// Credentials for a client that also presents its own certificate.
    pub fn mutual(&self) -> Credentials {
        let (cert, key) = (Some(self.client_cert.clone()), Some(self.client_key.clone()));
        Credentials { cert, key, ..self.trust() }
    }
}

impl Launch {
    /// Serves TLS, and makes the test's clients trust it.
    pub fn tls(self, certificates: &Certificates) -> Self {
        self.flag("tls-cert", certificates.server_cert.display())
            .flag("tls-key", certificates.server_key.display())
            .credentials(certificates.trust())
    }
}
