//! The public package registries, which `Network.allow_package_managers` opens.
//!
//! Only hosts that serve packages are listed. Code hosts such as GitHub and general storage such as
//! S3 are not, although some packages download from them: anyone can put anything there.

const HOSTS: &[&str] = &[
    // Python
    "pypi.org",
    "pypi.python.org",
    "files.pythonhosted.org",
    // JavaScript
    "registry.npmjs.org",
    "registry.npmjs.com",
    "registry.yarnpkg.com",
    "repo.yarnpkg.com",
    "jsr.io",
    "npm.jsr.io",
    // Rust
    "crates.io",
    "index.crates.io",
    "static.crates.io",
    // Go
    "proxy.golang.org",
    "sum.golang.org",
    // Java
    "repo.maven.apache.org",
    "repo1.maven.org",
    "plugins.gradle.org",
    "plugins-artifacts.gradle.org",
    "repo.clojars.org",
    // Ruby
    "rubygems.org",
    "index.rubygems.org",
    // PHP
    "packagist.org",
    "repo.packagist.org",
    // .NET
    "api.nuget.org",
    "globalcdn.nuget.org",
    // Elixir, Dart, Haskell, R and Perl
    "repo.hex.pm",
    "builds.hex.pm",
    "pub.dev",
    "hackage.haskell.org",
    "cran.r-project.org",
    "cloud.r-project.org",
    "www.cpan.org",
    "cpan.metacpan.org",
    // conda
    "conda.anaconda.org",
    "repo.anaconda.com",
    // Linux distributions
    "deb.debian.org",
    "security.debian.org",
    "archive.ubuntu.com",
    "security.ubuntu.com",
    "ports.ubuntu.com",
    "dl-cdn.alpinelinux.org",
];

/// `host` must be [`canonical`](crate::spec::hosts::canonical).
pub fn is_registry(host: &str, port: u16) -> bool {
    matches!(port, 80 | 443) && HOSTS.contains(&host)
}
