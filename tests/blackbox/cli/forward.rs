//! Tests `berth forward` and `berth ports`, with a sandbox that has no network.

use std::io::ErrorKind;
use std::time::Duration;

use berth_tests::model::Model;
use berth_tests::{WAIT_TIMEOUT, eventually, isolated, run, tool};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Running, User, obedient};

const ECHO: u16 = 7001;
const REPEAT: u16 = 7002;
const LISTEN_AFTER_CLOSING: u16 = 7003;
const RESET: u16 = 7004;
const WEB: u16 = 7005;
const ECHO_ON_IPV6: u16 = 7006;
const CLOSED: u16 = 7007;

const BROWSER: &str = r##"
import sys
from playwright.sync_api import sync_playwright
with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=sys.argv[1]).new_page()
    page.goto(sys.argv[2])
    print(page.wait_for_selector("#reply:not(:empty)").text_content())
"##;

/// Starts the servers of `forward_server.py`, and forwards a free port to each.
async fn forwarding(user: &User) -> Running {
    user.write("server.py", include_str!("forward_server.py"));
    user.ok("run -s s --file server.py hello").await;
    user.ok("exec s 'setsid python3 server.py >/dev/null 2>&1 &'").await;
    let is_up = async || user.ok("ports s").await.contains("7006").then_some(());
    eventually("the servers to listen", is_up).await;
    let mappings = Vec::from_iter((ECHO..=CLOSED).map(|port| format!("0:{port}")));
    let forward = user.start(&format!("forward s {}", mappings.join(" ")));
    let is_up = async || forward.output("stdout").contains("port 7007\n").then_some(());
    eventually("berth to listen", is_up).await;
    forward
}

fn address(forward: &Running, port: u16) -> String {
    let printed = forward.output("stdout");
    let line = printed.lines().find(|line| line.ends_with(&port.to_string())).unwrap();
    line.split(' ').nth(1).unwrap().into()
}

async fn connect(forward: &Running, port: u16) -> TcpStream {
    TcpStream::connect(address(forward, port)).await.unwrap()
}

async fn rest(socket: &mut TcpStream) -> Result<String, ErrorKind> {
    let mut text = String::new();
    let read = timeout(WAIT_TIMEOUT, socket.read_to_string(&mut text)).await.unwrap();
    read.map(|_| text).map_err(|error| error.kind())
}

async fn exchange(mut socket: TcpStream, text: &str) -> Result<String, ErrorKind> {
    socket.write_all(text.as_bytes()).await.unwrap();
    socket.shutdown().await.unwrap();
    rest(&mut socket).await
}

#[tokio::test]
async fn connections_behave_as_tcp_does_and_the_listener_outlives_both_services() {
    let model = Model::start(obedient).await;
    let mut user = User::with_sandbox(&model).await;
    let mut forward = forwarding(&user).await;
    assert!(address(&forward, ECHO).starts_with("127.0.0.1:"));
    let ports = user.json("ports s --json").await;
    assert_eq!(ports[2], serde_json::json!({ "port": 7003, "address": "127.0.0.2" }));

    let sockets = join_all((0..100).map(|_| connect(&forward, ECHO))).await;
    let texts = Vec::from_iter((0..100).map(|number| number.to_string().repeat(999)));
    let echoes = join_all(sockets.into_iter().zip(&texts).map(|(it, text)| exchange(it, text)));
    assert!(echoes.await.into_iter().map(Result::unwrap).eq(texts));
    assert_eq!(exchange(connect(&forward, ECHO_ON_IPV6).await, "six").await.unwrap(), "six");

    let heard = async |user: &User, text: &str| {
        let read = async || (user.berth("exec s cat heard").await.stdout == text).then_some(());
        eventually("the server to hear it", read).await;
    };
    let mut socket = connect(&forward, LISTEN_AFTER_CLOSING).await;
    assert_eq!(rest(&mut socket).await.unwrap(), "");
    exchange(socket, "late").await.unwrap();
    heard(&user, "late\n").await;

    let mut socket = connect(&forward, RESET).await;
    socket.write_all(b"x").await.unwrap();
    assert_eq!(rest(&mut socket).await, Err(ErrorKind::ConnectionReset));
    assert_eq!(rest(&mut connect(&forward, CLOSED).await).await, Err(ErrorKind::ConnectionReset));
    forward.shows("nothing is listening on port 7007").await;

    // Neither end may take a broken connection for one that was closed.
    let mut broken = [connect(&forward, ECHO).await, connect(&forward, LISTEN_AFTER_CLOSING).await];
    broken[0].write_all(b"x").await.unwrap();
    broken[0].read_u8().await.unwrap();
    rest(&mut broken[1]).await.unwrap();
    user.server.kill();
    assert_eq!(rest(&mut broken[0]).await, Err(ErrorKind::ConnectionReset));
    let waiting = connect(&forward, ECHO).await;
    user.server.restart().await;
    assert_eq!(exchange(waiting, "back").await.unwrap(), "back");
    heard(&user, "late\na reset\n").await;
    user.sandbox().restart().await;
    assert_eq!(exchange(connect(&forward, ECHO).await, "again").await.unwrap(), "again");

    let taken = address(&forward, ECHO).replace("127.0.0.1:", "");
    user.berth(&format!("forward s {taken}")).await.exited(1).said("cannot listen on port");
    user.berth("forward nobody 0:80").await.exited(1).said("no session");
    forward.ctrl_c();
    forward.finish().await.exited(130);
}

#[tokio::test]
async fn a_browser_loads_a_page_with_a_websocket() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    let forward = forwarding(&user).await;
    let url = format!("http://{}/", address(&forward, WEB));
    let mut browser = isolated(tool("python"));
    browser.args(["-c", BROWSER]).arg(tool("chromium")).arg(url);
    assert_eq!(run(&mut browser), "hello from the sandbox");
}

fn peak_mib(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
}

#[tokio::test]
async fn a_gibibyte_passes_intact_in_bounded_memory_beside_a_stalled_connection() {
    let model = Model::start(obedient).await;
    let mut user = User::with_sandbox(&model).await;
    let forward = forwarding(&user).await;
    let pids = [forward.child.id(), user.server.pid(), user.sandbox().pid()];
    let before = pids.map(peak_mib);
    let mut random = fastrand::Rng::with_seed(1);
    // Its length is prime, so a chunk that is lost or repeated cannot go unnoticed.
    let block = Vec::from_iter((0..1_048_583).map(|_| random.u8(..)));

    // Nothing reads this echo, so both directions fill up and the writer has to wait.
    let mut stalled = connect(&forward, ECHO).await;
    let mut written = 0;
    while timeout(Duration::from_secs(1), stalled.write_all(&block)).await.is_ok() {
        written += 1;
        assert!(written < 200, "nothing holds the writer back");
    }

    let mut socket = connect(&forward, REPEAT).await;
    socket.write_all(&block).await.unwrap();
    socket.shutdown().await.unwrap();
    let receive = async {
        let mut received = vec![0; block.len()];
        for _ in 0..1024 {
            timeout(WAIT_TIMEOUT, socket.read_exact(&mut received)).await.unwrap().unwrap();
            assert!(received == block);
        }
        assert_eq!(rest(&mut socket).await.unwrap(), "");
    };
    let ((), answer) = tokio::join!(receive, user.ok("run -s s '$ echo meanwhile'"));
    assert!(answer.contains("meanwhile"), "{answer}");

    for (pid, before) in pids.into_iter().zip(before) {
        assert!(peak_mib(pid) < before + 64, "from {before} MiB to {}", peak_mib(pid));
    }
    let guest = user.ok("exec s \"awk '/VmHWM/ { print int(\\$2 / 1024) }' /proc/1/status\"").await;
    assert!(guest.trim().parse::<u64>().unwrap() < 32, "{guest} MiB");

    // A reset gets through, however much is waiting.
    stalled.set_zero_linger().unwrap();
    drop(stalled);
    let connections = "exec s 'grep -c \":1B59 .* 01 \" /proc/net/tcp'";
    let is_gone = async || (user.berth(connections).await.stdout == "0\n").then_some(());
    eventually("the stalled connection to end", is_gone).await;
}
