//! Plain HTTP on the gRPC address: Connect, its description, files, and the checks on web pages.

mod browsers;
mod clients;
pub mod connect;
mod files;
mod protocol;

use berth_tests::{Service, isolated, tool};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::Value;

/// A request on a connection of its own.
pub fn request(berth: &Service, method: Method, path: &str) -> RequestBuilder {
    client().request(method, format!("{}{path}", berth.url()))
}

pub fn client() -> Client {
    berth_shared::install_crypto_provider();
    // No certificate is verified, and loading the system's takes long.
    Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

fn rpc(berth: &Service, name: &str) -> RequestBuilder {
    request(berth, Method::POST, &format!("/berth.v1.{name}"))
}

async fn answer(request: RequestBuilder) -> (u16, Value) {
    read(request.send().await.unwrap()).await
}

async fn read(response: Response) -> (u16, Value) {
    (response.status().as_u16(), response.json().await.unwrap())
}

/// Runs a shell script in which `$BERTH` is the server's URL, and returns its output.
async fn shell(berth: &Service, script: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = tokio::process::Command::from(isolated(tool("bash")));
    shell.args(["-euo", "pipefail", "-c", script]).env("BERTH", berth.url()).current_dir(&folder);
    let output = shell.output().await.unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    text
}
