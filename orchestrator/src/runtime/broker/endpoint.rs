//! Recognises the requests that git and Git LFS make. A repository's token goes with no other.

use std::sync::LazyLock;

use berth_api::sandbox::v1::ProxiedRequest;
use regex::Regex;

use crate::secrets::Origin;

/// Whether a request changes its repository.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Read,
    /// The proxy checks these against the rules.
    Push,
    Upload,
}

#[derive(Debug, PartialEq)]
pub struct Endpoint {
    /// See [`repository_id`].
    pub repository: String,
    pub owner: String,
    pub access: Access,
}

/// Each pattern matches a method and a path, and captures the repository's part of that.
static PATTERNS: LazyLock<[(Regex, Access); 5]> = LazyLock::new(|| {
    const LFS: &str = "(?:info/lfs|gitlab-lfs)";
    const FILES: &str = r"info/refs|HEAD|objects/(?:info/[a-z-]+|[0-9a-f]{2}/[0-9a-f]+|pack/pack-[0-9a-f]+\.[a-z]+)";
    [
        ("(?:GET|HEAD)", format!("{FILES}|{LFS}/[A-Za-z0-9/_=-]+"), Access::Read),
        ("POST", format!("git-upload-pack|{LFS}/(?:objects/batch|locks/verify)"), Access::Read),
        ("POST", "git-receive-pack".into(), Access::Push),
        ("POST", format!("{LFS}/(?:[a-z0-9/]+/)?verify"), Access::Upload),
        ("PUT", format!("{LFS}/objects/[A-Za-z0-9/_=-]+"), Access::Upload),
    ]
    .map(|(method, rest, access)| {
        let pattern = format!("^{method} ((?:/[^/]+)*?)/(?:{rest})$");
        (Regex::new(&pattern).expect("the pattern is valid"), access)
    })
});

pub fn origin(request: &ProxiedRequest) -> Origin {
    let port = request.port.try_into().unwrap_or_default();
    Origin { tls: request.tls, host: request.host.clone(), port }
}

pub fn parse(request: &ProxiedRequest) -> Option<Endpoint> {
    let line = format!("{} {}", request.method, request.path);
    // These could lead out of the owner's folder.
    if ["/..", "%2e", "%2E"].iter().any(|part| request.path.contains(part)) {
        return None;
    }
    PATTERNS.iter().find_map(|(pattern, access)| {
        let path = pattern.captures(&line)?.get(1)?.as_str();
        Some(Endpoint {
            repository: repository_id(&origin(request), path),
            owner: owner(path).into(),
            access: *access,
        })
    })
}

/// The user or organisation in a repository's path. Empty if the path has only a name.
pub fn owner(path: &str) -> &str {
    path.trim_matches('/').split_once('/').map_or("", |(owner, _)| owner)
}

/// The same with and without `.git`, as servers take it.
pub fn repository_id(origin: &Origin, path: &str) -> String {
    let path = path.trim_end_matches('/');
    let path = path.strip_suffix(".git").unwrap_or(path).trim_end_matches('/');
    blake3::hash(format!("{}{path}", origin.text()).as_bytes()).to_hex()[..32].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the request may do to `https://git.test/acme/shop.git`.
    fn access(line: &str) -> Option<Access> {
        let (method, path) = line.split_once(' ').unwrap();
        let (method, path, host) = (method.into(), path.into(), "git.test".into());
        let request =
            ProxiedRequest { tls: true, host, port: 443, method, path, ..Default::default() };
        let shop = repository_id(&origin(&request), "/acme/shop.git/");
        parse(&request).filter(|it| it.repository == shop).map(|it| it.access)
    }

    #[test]
    fn the_requests_of_git_and_lfs_are_recognised() {
        for (line, expected) in [
            ("GET /acme/shop/info/refs", Access::Read),
            ("POST /acme/shop.git/git-upload-pack", Access::Read),
            ("GET /acme/shop.git/objects/pack/pack-0a.idx", Access::Read),
            ("POST /acme/shop.git/info/lfs/objects/batch", Access::Read),
            ("GET /acme/shop.git/gitlab-lfs/objects/0a", Access::Read),
            ("POST /acme/shop.git/git-receive-pack", Access::Push),
            ("PUT /acme/shop.git/info/lfs/objects/0a/12", Access::Upload),
            ("POST /acme/shop.git/info/lfs/verify", Access::Upload),
        ] {
            assert_eq!(access(line), Some(expected), "{line}");
        }
    }

    #[test]
    fn no_other_request_counts_as_one_to_the_repository() {
        for line in [
            "GET /acme/shop/settings",
            "GET /acme/shop-two/info/refs",
            "GET /acme/shop/../other/info/refs",
            "GET /acme/shop/info/lfs/../../../../api/user",
            "GET /acme/shop/info/lfs/%2e%2e/x",
            "PUT /acme/shop.git/refs/heads/main",
            "PUT /acme/shop.git/info/refs",
            "POST /acme/shop.git/info/lfs/locks/1/unlock",
            "DELETE /acme/shop.git/info/lfs/objects/0a",
        ] {
            assert_eq!(access(line), None, "{line}");
        }
    }
}
