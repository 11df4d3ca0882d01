//! Parses image names by the rules that Docker and other container runtimes share.

const DOCKER_HUB: &str = "docker.io";

/// An image's name without its tag or digest, in canonical form. It may also be a prefix of such
/// names.
#[derive(Clone, Debug, PartialEq)]
pub struct Repository {
    pub registry: String,
    /// Without the `library/` of Docker's official images.
    path: String,
}

impl Repository {
    pub fn of(image: &str) -> Self {
        let name = image.split('@').next().unwrap_or(image);
        let (registry, rest) = match name.split_once('/') {
            Some(("index.docker.io" | "registry-1.docker.io", rest)) => (DOCKER_HUB, rest),
            Some((host, rest)) if is_host(host) => (host, rest),
            _ => (DOCKER_HUB, name),
        };
        let mut path = rest.split(':').next().unwrap_or(rest);
        if registry == DOCKER_HUB {
            path = path.strip_prefix("library/").filter(|name| !name.contains('/')).unwrap_or(path);
        }
        Self { registry: registry.into(), path: path.trim_end_matches('/').into() }
    }

    /// Parses a prefix of image names. A bare host stands for its whole registry.
    pub fn of_prefix(prefix: &str) -> Self {
        if !prefix.contains('/') && is_host(prefix) {
            return Self::of(&format!("{prefix}/"));
        }
        Self::of(prefix)
    }

    /// Whether `other` is under this prefix. Whole path segments are compared, so `acme` does not
    /// cover `acme-labs`.
    pub fn covers(&self, other: &Self) -> bool {
        let rest = other.path.strip_prefix(&self.path);
        self.registry.eq_ignore_ascii_case(&other.registry)
            && rest.is_some_and(|rest| {
                self.path.is_empty() || rest.is_empty() || rest.starts_with('/')
            })
    }

    /// Also true of a local build whose name has no registry.
    pub fn is_on_docker_hub(&self) -> bool {
        self.registry == DOCKER_HUB
    }

    /// Whether this is one of Docker's official images, which are all public, or a local image with
    /// a plain name.
    pub fn is_official(&self) -> bool {
        self.is_on_docker_hub() && !self.path.contains('/')
    }
}

fn is_host(part: &str) -> bool {
    part.contains(['.', ':']) || part == "localhost" || part.contains(char::is_uppercase)
}

/// Adds `:latest` to a name that has neither a tag nor a digest.
pub fn with_tag(image: &str) -> String {
    let last = image.rsplit('/').next().unwrap_or(image);
    if last.contains([':', '@']) { image.into() } else { format!("{image}:latest") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_not_a_tag() {
        assert_eq!(with_tag("registry.test:5000/tool"), "registry.test:5000/tool:latest");
        assert_eq!(with_tag("tool:1"), "tool:1");
        assert_eq!(with_tag("tool@sha256:00"), "tool@sha256:00");
    }

    #[test]
    fn a_prefix_covers_every_spelling_of_what_is_below_it_and_nothing_else() {
        let covers = |prefix, image| Repository::of_prefix(prefix).covers(&Repository::of(image));
        for (prefix, image) in [
            ("registry.test:5000", "registry.test:5000/a/b:1"),
            ("registry.test/acme/", "registry.test/acme/tool:1@sha256:00"),
            ("acme", "index.docker.io/acme/tool"),
            ("tool", "docker.io/library/tool:1"),
        ] {
            assert!(covers(prefix, image), "{prefix} {image}");
        }
        for (prefix, image) in [
            ("registry.test/acme", "registry.test/acme-labs/tool"),
            ("registry.test", "registry.test.example/tool"),
            ("registry.test", "registry.test:5000/tool"),
            ("acme", "registry.test/acme/tool"),
        ] {
            assert!(!covers(prefix, image), "{prefix} {image}");
        }
    }
}
