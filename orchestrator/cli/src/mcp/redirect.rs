//! Receives the authorization server's answer, which is in the address that it sends the browser
//! to. Either the browser reaches this machine's loopback port, or the user pastes that address.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use axum::http::{StatusCode, Uri};
use berth_shared::oauth;
use tokio::{net::TcpListener, sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;
use url::{Host, Url};

use crate::{typed_input::TypedInput, view};

const TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// The time allowed for the browser to get its page before the program goes on.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Redirect {
    listener: TcpListener,
    url: Url,
}

impl Redirect {
    pub async fn listen(mut url: Url) -> Result<Self> {
        ensure!(
            url.scheme() == "http" && oauth::is_loopback(&url),
            "--redirect-url must be on this machine, such as http://127.0.0.1:8765/callback"
        );
        let address: IpAddr = match url.host() {
            Some(Host::Ipv4(address)) => address.into(),
            Some(Host::Ipv6(address)) => address.into(),
            Some(Host::Domain(_)) | None => Ipv4Addr::LOCALHOST.into(),
        };
        let listener = TcpListener::bind((address, url.port().unwrap_or(80))).await;
        let listener =
            listener.with_context(|| format!("cannot listen at --redirect-url {url}"))?;
        let port = listener.local_addr()?.port();
        url.set_port(Some(port)).map_err(|()| anyhow!("--redirect-url cannot have a port"))?;
        Ok(Self { listener, url })
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Returns the first address that carries `state`. Others are ignored, so that a stray request
    /// or an old tab cannot end the login.
    pub async fn wait(self, state: &str) -> Result<Url> {
        let (sender, mut visits) = mpsc::channel(1);
        let (own_url, own_state) = (self.url, state.to_owned());
        let page = move |uri: Uri| {
            let mut url = own_url.clone();
            url.set_query(uri.query());
            std::future::ready(if has_state(&url, &own_state) {
                // If the channel is full, the answer has already come.
                drop(sender.try_send(url));
                (
                    StatusCode::OK,
                    "Berth has the answer. Close this page and return to the terminal.",
                )
            } else {
                (StatusCode::BAD_REQUEST, "This is not the answer to the login in progress.")
            })
        };
        let stop = CancellationToken::new();
        let server = axum::serve(self.listener, axum::Router::new().fallback(page));
        let server = tokio::spawn(
            server.with_graceful_shutdown(stop.clone().cancelled_owned()).into_future(),
        );
        let answer = tokio::select! {
            Some(url) = visits.recv() => Ok(url),
            Some(url) = pasted(state) => Ok(url),
            () = tokio::time::sleep(TIMEOUT) => {
                Err(anyhow!("nobody signed in within {}", humantime::format_duration(TIMEOUT)))
            }
        };
        stop.cancel();
        drop(timeout(CLOSE_TIMEOUT, server).await);
        answer
    }
}

/// `None` at the end of the input.
async fn pasted(state: &str) -> Option<Url> {
    let mut input = TypedInput::default();
    loop {
        let line = input.next().await.ok()??;
        match Url::parse(line.trim()) {
            Ok(url) if has_state(&url, state) => return Some(url),
            _ if line.trim().is_empty() => {}
            _ => view::note("That is not the answer to this login. Paste the whole address."),
        }
    }
}

fn has_state(url: &Url, state: &str) -> bool {
    parameter(url, "state").is_some_and(|found| found == state)
}

pub fn parameter(url: &Url, name: &str) -> Option<String> {
    url.query_pairs().filter(|(key, _)| key == name).last().map(|(_, value)| value.into())
}
