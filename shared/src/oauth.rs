//! The rules for OAuth URLs that the command-line client and the orchestrator both apply.

use url::{Host, Url};

/// Whether codes and tokens may be sent to `url`: they must not cross a network unencrypted.
pub fn is_secure(url: &Url) -> bool {
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url))
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// The form of an MCP server's URL that a grant is stored under. Two URLs have the same form only
/// if they give the same request.
pub fn server_url(text: &str) -> Result<Url, url::ParseError> {
    let mut url = Url::parse(text)?;
    url.set_fragment(None);
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_https_and_loopback_are_secure() {
        let secure = |text: &str| is_secure(&text.parse().unwrap());
        for url in ["https://a.test/", "http://localhost:1/", "http://127.1/", "http://[::1]/"] {
            assert!(secure(url), "{url}");
        }
        for url in [
            "http://a.test/",
            "http://localhost.a.test/",
            "http://localhost@a.test/",
            "http://10.0.0.1/",
            "ftp://localhost/",
            "file:///etc/passwd",
            "javascript:alert(1)",
        ] {
            assert!(!secure(url), "{url}");
        }
    }

    #[test]
    fn a_servers_url_is_matched_in_any_spelling_and_no_other_url_is() {
        let granted = server_url("https://a.test/mcp").unwrap();
        for same in ["HTTPS://A.test:443/mcp", " https://a.test/x/../mcp#top"] {
            assert_eq!(server_url(same).unwrap(), granted);
        }
        for other in [
            "http://a.test/mcp",
            "https://a.test:444/mcp",
            "https://b.a.test/mcp",
            "https://a.test/",
            "https://a.test/MCP",
            "https://a.test/mcp/more",
            "https://a.test/mcp?tenant=2",
        ] {
            assert_ne!(server_url(other).unwrap(), granted);
        }
    }
}
