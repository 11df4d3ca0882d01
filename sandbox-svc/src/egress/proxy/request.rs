//! Finds the destination of a request to the proxy, and rewrites the request for that server.

use berth_shared::spec::hosts::host_and_port;
use http::header::{CONNECTION, HOST, PROXY_AUTHORIZATION};
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderValue, Method, Request, Uri};

/// The host, in its canonical spelling, and the port.
pub fn destination<B>(request: &Request<B>) -> Option<(String, u16)> {
    let uri = request.uri();
    let (host, port) = host_and_port(server(uri)?)?;
    match *request.method() {
        Method::CONNECT => Some((host, port?)),
        _ if uri.scheme() == Some(&Scheme::HTTP) => Some((host, port.unwrap_or(80))),
        _ => None,
    }
}

/// Makes a request for an absolute URL into one for that URL's server.
pub fn rewrite<B>(request: &mut Request<B>) -> Option<()> {
    let uri = request.uri();
    // The URL is what was checked, so it overrides a Host header that names another site.
    let host = HeaderValue::from_str(server(uri)?).ok()?;
    // `path` gives `/` for a URL that has none, and `path_and_query` does not.
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let target = PathAndQuery::try_from(format!("{}{query}", uri.path())).ok()?;
    *request.uri_mut() = target.into();
    let headers = request.headers_mut();
    headers.insert(HOST, host);
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    headers.remove(PROXY_AUTHORIZATION);
    headers.remove("proxy-connection");
    Some(())
}

/// The authority without its user and password.
fn server(uri: &Uri) -> Option<&str> {
    uri.authority()?.as_str().rsplit('@').next()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(url: &str) -> Request<()> {
        Request::get(url).header(HOST, "other.test").body(()).unwrap()
    }

    #[test]
    fn the_destination_is_the_urls_host_and_port() {
        assert_eq!(destination(&get("http://a:b@A.test./")), Some(("a.test".into(), 80)));
        assert_eq!(destination(&get("http://[2001:db8::1]:81")), Some(("2001:db8::1".into(), 81)));
    }

    #[test]
    fn a_malformed_authority_has_no_destination() {
        for server in ["a.test:65536", "a.test:other.test", "[2001:db8::1]other.test:80"] {
            assert_eq!(destination(&get(&format!("http://{server}/"))), None, "{server}");
        }
    }

    #[test]
    fn a_rewritten_request_has_a_path_and_the_checked_host() {
        for (rest, target) in [("", "/"), ("#f", "/"), ("?q", "/?q"), ("//p?q#f", "//p?q")] {
            let mut request = get(&format!("http://user@a.test:81{rest}"));
            rewrite(&mut request).unwrap();
            assert_eq!(request.uri().to_string(), target);
            assert_eq!(request.headers()[HOST], "a.test:81");
        }
    }
}
