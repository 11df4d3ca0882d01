//! The `--repo` flags of `berth run` and `berth chat`.

use anyhow::{Result, bail, ensure};
use berth_api::sandbox::v1::PushPermission;
use berth_api::v1::{CreateSessionRequest, Repository, SessionCreated};

#[derive(clap::Args)]
pub struct RepositoryFlags {
    /// A git repository for a new session's workspace to start from (may be repeated)
    #[arg(long, value_name = "URL")]
    repo: Vec<String>,
    /// Its branch, tag or commit (once, or once for each --repo)
    #[arg(long, value_name = "REF")]
    repo_ref: Vec<String>,
    /// The secret, in a --vault, with which the agent fetches and pushes (once, or once for each)
    #[arg(long, value_name = "NAME")]
    repo_token_secret: Vec<String>,
    /// Its folder (once for each --repo) [default: the work folder, or for several their names]
    #[arg(long, value_name = "PATH")]
    repo_path: Vec<String>,
    /// Clone only this many commits
    #[arg(long, value_name = "N", requires = "repo", value_parser = clap::value_parser!(i32).range(1..))]
    repo_depth: Option<i32>,
    /// The author of the agent's commits [default: Berth <berth@localhost>]
    #[arg(long, value_name = "NAME <ADDRESS>", requires = "repo")]
    repo_author: Option<String>,
    /// What the agent may push, besides new branches and more commits on those
    #[arg(long, value_name = "WHAT", value_delimiter = ',', requires = "repo")]
    repo_allow: Vec<Permission>,
    /// Let the agent fetch, but not push
    #[arg(long, requires = "repo", conflicts_with = "repo_allow")]
    repo_read_only: bool,
    /// Do not clone submodules
    #[arg(long, requires = "repo")]
    repo_no_submodules: bool,
    /// Leave Git LFS files as pointers
    #[arg(long, requires = "repo")]
    repo_no_lfs: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Permission {
    ExistingBranches,
    Force,
    Delete,
    Tags,
}

impl RepositoryFlags {
    pub fn parse(self) -> Result<Vec<Repository>> {
        let count = self.repo.len();
        let refs = for_each("--repo-ref", self.repo_ref, count)?;
        let tokens = for_each("--repo-token-secret", self.repo_token_secret, count)?;
        ensure!(
            self.repo_allow.is_empty() || tokens.iter().any(|token| !token.is_empty()),
            "--repo-allow needs --repo-token-secret, and is fixed when a session is created"
        );
        let paths = for_each("--repo-path", self.repo_path, count)?;
        let permissions = self.repo_allow.iter().map(|permission| match permission {
            Permission::ExistingBranches => PushPermission::ExistingBranches as i32,
            Permission::Force => PushPermission::Force as i32,
            Permission::Delete => PushPermission::Delete as i32,
            Permission::Tags => PushPermission::Tags as i32,
        });
        let repository = |(index, url): (usize, &String)| Repository {
            url: url.clone(),
            r#ref: refs[index].clone(),
            token_secret: tokens[index].clone(),
            path: paths[index].clone(),
            depth: self.repo_depth.unwrap_or_default(),
            author: self.repo_author.clone().unwrap_or_default(),
            push_permissions: match tokens[index].as_str() {
                "" => Vec::new(),
                _ => permissions.clone().collect(),
            },
            read_only: self.repo_read_only,
            skip_submodules: self.repo_no_submodules,
            skip_lfs: self.repo_no_lfs,
        };
        Ok(self.repo.iter().enumerate().map(repository).collect())
    }
}

/// A flag's value for each of `count` repositories.
fn for_each(flag: &str, values: Vec<String>, count: usize) -> Result<Vec<String>> {
    ensure!(count > 0 || values.is_empty(), "{flag} needs --repo URL");
    match &values[..] {
        [] => Ok(vec![String::new(); count]),
        [only] => Ok(vec![only.clone(); count]),
        all if all.len() == count => Ok(values),
        all => bail!(
            "{flag} is given {} times for {count} --repo; give it once, or once for each with '' for none",
            all.len()
        ),
    }
}

/// Fails if the flags ask for other repositories than an existing session has, or other rules.
pub fn check_matches(request: &CreateSessionRequest, session: &SessionCreated) -> Result<()> {
    let wanted = Vec::from_iter(request.repository.iter().chain(&request.repositories));
    let own = berth_shared::repository::cloned(session);
    let name = |it: &Repository| format!("{} {}", it.url, it.r#ref).trim().to_owned();
    let wanted_names = Vec::from_iter(wanted.iter().copied().map(name)).join(", ");
    let own_names = Vec::from_iter(own.iter().map(name)).join(", ");
    let has = if own.is_empty() { "(none)" } else { &own_names };
    let id = &request.session_id;
    ensure!(
        wanted.is_empty() || wanted_names == own_names,
        "session {id} has the repo {has}, not {wanted_names}; leave out --repo, or start a new session"
    );
    for (wanted, own) in wanted.into_iter().zip(own) {
        let mut permissions = wanted.push_permissions.iter();
        ensure!(
            permissions.all(|permission| own.push_permissions.contains(permission))
                && (own.read_only || !wanted.read_only)
                && (wanted.author.is_empty() || wanted.author == own.author),
            "session {id} keeps the --repo-allow, --repo-read-only and --repo-author that it was \
             created with; leave those out, or start a new session"
        );
    }
    Ok(())
}
