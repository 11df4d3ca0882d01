//! Checks the git repositories that a new session's workspace is cloned from, and gives each its
//! folder.

use std::path::Path;

use berth_api::sandbox::v1::PushPermission;
use berth_api::v1::Repository;

use crate::secrets::Secrets;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;

const MAX_REPOSITORIES: usize = 16;
const MAX_URL_BYTES: usize = 2_048;
const MAX_LINE_BYTES: usize = 256;

/// A request's repositories, whichever of its two fields has them.
pub struct Repositories {
    list: Vec<Repository>,
    is_list: bool,
}

impl Repositories {
    pub fn new(one: Option<Repository>, several: Vec<Repository>) -> Checked<Self> {
        if one.is_some() && !several.is_empty() {
            return Err(invalid("repositories", "cannot be set together with repository"));
        }
        checks::count("repositories", several.len(), MAX_REPOSITORIES)?;
        let is_list = one.is_none();
        let mut list = Vec::from_iter(one.into_iter().chain(several));
        let is_one_of_several = list.len() > 1;
        for Repository { url, path, .. } in &mut list {
            if path.is_empty() && is_one_of_several {
                let name = url.trim_end_matches('/').trim_end_matches(".git").trim_end_matches('/');
                *path = name.rsplit('/').next().unwrap_or_default().into();
            }
            let parts = path.split('/').enumerate();
            let parts = parts.filter(|&(at, part)| part != "." && (at == 0 || !part.is_empty()));
            *path = Vec::from_iter(parts.map(|(_, part)| part)).join("/");
        }
        Ok(Self { list, is_list })
    }

    pub fn list(&self) -> &[Repository] {
        &self.list
    }

    pub fn field(&self) -> &'static str {
        if self.is_list { "repositories" } else { "repository" }
    }

    pub fn check(&self, secrets: &Secrets) -> Checked {
        for (index, repository) in self.list.iter().enumerate() {
            let field =
                if self.is_list { format!("repositories[{index}]") } else { "repository".into() };
            check(&field, repository, secrets)?;
            let path = Path::new(&repository.path);
            let overlaps = |it: &&Repository| {
                path.starts_with(&it.path) || Path::new(&it.path).starts_with(path)
            };
            if let Some(other) = self.list[..index].iter().find(overlaps) {
                let problem =
                    format!("overlaps the folder of {}; give each its own path", other.url);
                return Err(invalid(format!("{field}.path"), problem));
            }
        }
        Ok(())
    }
}

fn check(field: &str, repository: &Repository, secrets: &Secrets) -> Checked {
    let Repository { url, r#ref: git_ref, token_secret, path, author, .. } = repository;
    let field = |name: &str| format!("{field}.{name}");
    // This comes first, because later errors quote the URL.
    for (name, text) in [("url", url), ("token_secret", token_secret)] {
        let mut masked = text.clone();
        secrets.mask.text(&mut masked);
        if masked != *text {
            let problem =
                "has a secret in it; keep that in a vault, and put its name in token_secret";
            return Err(invalid(field(name), problem));
        }
    }
    checks::line(&field("url"), url, MAX_URL_BYTES)?;
    if url.starts_with("git@") || url.starts_with("ssh://") {
        return Err(invalid(
            field("url"),
            "is for SSH, which is not supported; use its https address",
        ));
    }
    checks::http_url(&field("url"), url)?;
    for (name, text) in [("ref", git_ref), ("path", path), ("author", author)] {
        checks::line(&field(name), text, MAX_LINE_BYTES)?;
    }
    if git_ref.starts_with(['-', '+']) || git_ref.contains([':', ' ', '*']) {
        return Err(invalid(field("ref"), format!("{git_ref:?} is not a branch, tag or commit")));
    }
    if path.starts_with('/') || path.split('/').any(|part| part == ".." || part == ".git") {
        return Err(invalid(field("path"), format!("{path:?} is not a folder in the work folder")));
    }
    if !author.is_empty() && berth_shared::repository::author(author).is_none() {
        return Err(invalid(field("author"), format!("is {author:?}; write Name <address>")));
    }
    checks::not_negative(&field("depth"), repository.depth)?;
    let permissions = &repository.push_permissions;
    checks::each(&field("push_permissions"), permissions, 16, |field, permission| {
        match checks::known(field, *permission)? {
            PushPermission::Unspecified => Err(invalid(field, "is not set")),
            _ => Ok(()),
        }
    })?;
    if !permissions.is_empty() && (repository.read_only || token_secret.is_empty()) {
        let problem = "needs a token_secret, and a repository that is not read_only";
        return Err(invalid(field("push_permissions"), problem));
    }
    let token = secrets.check_repository_token(url, token_secret);
    token.map_err(|problem| invalid(field("token_secret"), problem))
}
