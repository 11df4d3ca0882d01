//! The Managed Agents API, driven by the official SDK with strict response validation. Each test
//! starts the services and runs one scenario: a function in a Python file of this folder.

mod definitions;
mod deployments;
mod events;
mod every_route;
mod files;
mod memory_stores;
mod resources;
mod retries;
mod sessions;
mod vaults;

use std::process::Stdio;

use berth_tests::{Service, isolated, repository, tool};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

/// Runs `scenario`, written `MODULE.FUNCTION`, which gets a client and these arguments.
pub async fn run_sdk(berth: &mut Service, scenario: &str, arguments: &[&str]) {
    let mut command = tokio::process::Command::from(isolated(tool("python")));
    command.arg("-B").arg(repository().join("tests/blackbox/managed/driver.py"));
    command.args([&berth.url(), scenario]).args(arguments);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    let mut replies = child.stdin.take().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let serve = async {
        while let Some(line) = lines.next_line().await.unwrap() {
            if line == "restart" {
                berth.restart().await;
                replies.write_all(b"done\n").await.unwrap();
            } else {
                println!("{line}");
            }
        }
    };
    let (output, ()) = tokio::join!(child.wait_with_output(), serve);
    let output = output.unwrap();
    assert!(output.status.success(), "{scenario}: {}", String::from_utf8_lossy(&output.stderr));
}
