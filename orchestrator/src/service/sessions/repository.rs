//! Checks the git repository that a new session's workspace is cloned from.

use berth_api::v1::Repository;

use crate::secrets::Secrets;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;

const MAX_URL_BYTES: usize = 2_048;
const MAX_REF_BYTES: usize = 256;

pub fn check(repository: &Repository, secrets: &Secrets) -> Checked {
    let Repository { url, r#ref: git_ref, token_secret } = repository;
    // This comes first, because later errors quote the URL.
    for (field, text) in [("repository.url", url), ("repository.token_secret", token_secret)] {
        let mut masked = text.clone();
        secrets.mask.text(&mut masked);
        if masked != *text {
            return Err(invalid(
                field,
                "has a secret in it; keep that in a vault, and put its name in token_secret",
            ));
        }
    }
    checks::line("repository.url", url, MAX_URL_BYTES)?;
    checks::http_url("repository.url", url)?;
    checks::line("repository.ref", git_ref, MAX_REF_BYTES)?;
    if git_ref.starts_with(['-', '+']) || git_ref.contains([':', ' ', '*']) {
        return Err(invalid(
            "repository.ref",
            format!("{git_ref:?} is not a branch, tag or commit"),
        ));
    }
    let token = secrets.repository_token(url, token_secret);
    token.map(drop).map_err(|problem| invalid("repository.token_secret", problem))
}
