//! Makes programs trust the proxy's certificate authority, besides the roots that they had.
//!
//! Each variable names a bundle in memory, so no file of the image changes and none is saved.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use berth_wire::message::Interception;
use sha2::{Digest, Sha256};

use super::Variables;
use crate::{files, scratch};

/// Each of these replaces a program's roots.
const REPLACING: [&str; 7] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
/// This adds to Node's own.
const ADDING: &str = "NODE_EXTRA_CA_CERTS";
/// Where Debian, Red Hat, SUSE and Alpine keep their roots.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const MAX_BUNDLE_BYTES: u64 = 4 << 20;
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// The variables to set. `chosen` are those that the service has asked for.
pub fn install(interception: &Interception, chosen: &Variables) -> io::Result<Variables> {
    let own_roots = |name: &str| {
        let path = chosen.get(OsStr::new(name)).cloned();
        certificates(path.or_else(|| std::env::var_os(name))?.as_ref())
    };
    let system = SYSTEM_BUNDLES.iter().find_map(|path| certificates(path.as_ref()));
    let system = system.as_deref().unwrap_or(&interception.roots);
    let mut written = BTreeMap::new();
    let mut variables = Variables::new();
    for name in REPLACING.into_iter().chain([ADDING]) {
        let default = if name == ADDING { "" } else { system };
        let roots = own_roots(name).unwrap_or_else(|| default.into());
        let path = match written.get(&roots) {
            Some(path) => path,
            None => {
                // The name stays the same when the service restarts, so running shells stay valid.
                let file = format!("roots-{}.pem", hex::encode(&Sha256::digest(&roots)[..4]));
                let path = scratch::publish(&file, &format!("{}{roots}", interception.authority))?;
                &*written.entry(roots).or_insert(path)
            }
        };
        variables.insert(name.into(), path.into());
    }
    Ok(variables)
}

/// Only the certificates are taken, since the guest can read files that the user cannot.
fn certificates(path: &Path) -> Option<String> {
    let file = files::open(path, File::options().read(true)).ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_BUNDLE_BYTES).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let bodies = text.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    let found: String = bodies.map(|body| format!("{BEGIN}{body}{END}\n")).collect();
    (!found.is_empty()).then_some(found)
}
