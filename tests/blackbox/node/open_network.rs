//! Tests the `open` network mode and setups, against servers that the tests start on loopback
//! addresses.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::sandbox::v1::{self as pb, NetworkMode};
use berth_tests::{Launch, Port, Process, docker, run};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::MAKE_WHEEL;
use super::network::with_network;

// Programs in a sandbox treat 127.0.0.1 as local, and these addresses as another machine.
const ALLOWED: &str = "127.0.0.2";
const OTHER: &str = "127.0.0.3";

const MAKE_PACKAGES: &str = r#"
for name in one two three; do
    mkdir -p $name/DEBIAN $name/usr/share; echo $name > $name/usr/share/$name
    printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: test\n' $name |
        tee -a Packages > $name/DEBIAN/control
    chmod -R u=rwX,go=rX $name; dpkg-deb --build $name $name.deb
    printf 'Filename: ./%s.deb\nSize: %s\nSHA256: %s\n\n' $name $(stat -c %s $name.deb) $(sha256sum < $name.deb | cut -c-64) >> Packages
done
"#;

struct Site {
    url: String,
    server: Process,
    _port: Port,
}

async fn serve(folder: &Path, host: &str) -> Site {
    let port = Port::reserve();
    let address = format!("{host}:{}", port.number());
    let mut command = Command::new("python3");
    command.args(["-m", "http.server", "--bind", host, &port.number().to_string()]);
    let mut server = Process::spawn(command.current_dir(folder));
    server.wait_until(async || std::net::TcpStream::connect(&address).is_ok()).await;
    Site { url: format!("http://{address}"), server, _port: port }
}

fn allowing() -> Launch {
    Launch::sandbox().flag("allow-private-range", format!("{ALLOWED}/32"))
}

fn set_up(script: String) -> pb::CreateSandboxRequest {
    let setup = Some(pb::Setup { script, ..Default::default() });
    pb::CreateSandboxRequest { setup, ..Default::default() }
}

#[tokio::test]
async fn an_open_sandbox_and_a_setup_reach_a_private_address_only_if_it_is_allowed() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("page"), "reached\n").unwrap();
    let (allowed, other) = (serve(folder.path(), ALLOWED).await, serve(folder.path(), OTHER).await);
    // With no interface but loopback, a program that ignores the proxy cannot reach anything
    // outside.
    let attempts = |url: &str| {
        format!(
            "ls /sys/class/net; for how in '' --proxytunnel --noproxy\\ {ALLOWED},{OTHER}; do \
             curl -sf $how {url}/page || echo no; done"
        )
    };
    let (refused, reached) = ("lo\nno\nno\nno", "lo\nreached\nreached\nno");
    let both = format!("{}; {}", attempts(&allowed.url), attempts(&other.url));

    for (launch, expected) in [(Launch::sandbox(), refused), (allowing(), reached)] {
        let service = launch.start().await;
        let network = with_network(NetworkMode::Open, &[]).network;
        let request = pb::CreateSandboxRequest { network, ..set_up(format!("({both}) > /seen")) };
        let sandbox = service.sandbox("a").create_with(request).await;
        assert_eq!(sandbox.sh("cat /seen").await, format!("{expected}\n{refused}"));
        assert_eq!(sandbox.sh(&both).await, format!("{expected}\n{refused}"));
        let refusal = sandbox.sh(&format!("curl -s {}/page", other.url)).await;
        assert!(refusal.contains("the operator has not allowed"), "{refusal}");
    }
    assert!(!other.server.logs().contains("page"), "{}", other.server.logs());
}

#[tokio::test]
async fn a_setup_installs_from_an_allowed_mirror_and_leaves_nothing_of_the_proxy_in_its_image() {
    let folder = tempfile::tempdir().unwrap();
    run(Command::new("sh")
        .args(["-ec", &format!("{MAKE_WHEEL}{MAKE_PACKAGES}")])
        .current_dir(&folder));
    let Site { url, server: _server, _port } = serve(folder.path(), ALLOWED).await;
    let service = allowing().start().await;
    let sources = format!(
        "rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] {url} ./' > /etc/apt/sources.list
         printf '[global]\\nno-index = true\\nfind-links = {url}\\n' > /etc/pip.conf"
    );
    let (_, _, base) = super::images::prepare(&service, "", set_up(sources).setup).await;
    let apt = ["one", "two", "three"].map(String::from).into();
    let setup = Some(pb::Setup {
        apt,
        pip: vec!["greeting".into()],
        script: String::new(),
        ..Default::default()
    });
    let request = pb::CreateSandboxRequest { image: base.clone(), setup, ..Default::default() };
    let sandbox = service.sandbox("a").create_with(request).await;
    let check =
        "cat /usr/share/{one,two,three}; python3 -c 'import greeting; print(greeting.WORD)'";
    assert_eq!(sandbox.sh(check).await, "one\ntwo\nthree\nhello");

    let owner = format!("--label=berth.instance={}", service.instance());
    let look = "ls -A / | grep berth; env | grep -i proxy; echo clean";
    let limits = ["--memory=64m", "--pids-limit=16", "--network=none"];
    assert_eq!(
        docker(&[&["run", "--rm", &owner], &limits[..], &[&base, "-c", look]].concat()),
        "clean"
    );
}

/// A proxy that answers every request itself. Returns its address and the request heads that it
/// received.
async fn start_upstream() -> (String, Arc<Mutex<String>>) {
    async fn head(stream: &mut BufReader<TcpStream>) -> String {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
        head
    }
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, seen) = (listener.local_addr().unwrap(), Arc::new(Mutex::new(String::new())));
    let heads = seen.clone();
    tokio::spawn(async move {
        loop {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let first = head(&mut stream).await;
            heads.lock().push_str(&first);
            if first.starts_with("CONNECT") {
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                head(&mut stream).await;
            }
            let page = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nupstream\n";
            stream.write_all(page).await.unwrap();
        }
    });
    (address.to_string(), seen)
}

#[tokio::test]
async fn the_operators_proxy_carries_what_is_allowed_and_its_password_stays_with_the_service() {
    let folder = tempfile::tempdir().unwrap();
    let (allowed, other) = (serve(folder.path(), ALLOWED).await, serve(folder.path(), OTHER).await);
    let ((general, general_saw), (own, own_saw)) = (start_upstream().await, start_upstream().await);
    let service = allowing()
        .flag("upstream-proxy", format!("http://me:hidden@{general}"))
        .flag("build-env", format!("ALL_PROXY=http://builder:hidden@{own}"))
        .start()
        .await;
    let attempts = format!(
        "for url in {} {}; do for how in '' --proxytunnel; do curl -sf $how $url/a?b || echo no; done; done; \
         env | grep hidden || true",
        allowed.url, other.url
    );
    let network = with_network(NetworkMode::Open, &[]).network;
    let request = pb::CreateSandboxRequest { network, ..set_up(format!("({attempts}) > /seen")) };
    let sandbox = service.sandbox("a").create_with(request).await;
    assert_eq!(sandbox.sh("cat /seen").await, "upstream\nupstream\nno\nno");
    assert_eq!(sandbox.sh(&attempts).await, "upstream\nupstream\nno\nno");

    for (saw, login) in [(general_saw, "me:hidden"), (own_saw, "builder:hidden")] {
        let saw = saw.lock().clone();
        assert!(saw.starts_with(&format!("GET {}/a?b ", allowed.url)), "{saw}");
        assert!(saw.contains(&format!("CONNECT {ALLOWED}:")) && !saw.contains(OTHER), "{saw}");
        assert_eq!(saw.matches(&BASE64_STANDARD.encode(login)).count(), 2, "{saw}");
    }
    assert!(!service.logs().contains("hidden"));
}

#[tokio::test]
async fn a_connection_over_the_limit_is_refused_at_once_and_closing_one_frees_a_slot() {
    let listener = TcpListener::bind((ALLOWED, 0)).await.unwrap();
    let address = listener.local_addr().unwrap();
    // A tunnel stays open for as long as its client does.
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let service = allowing().start().await;
    let sandbox = service.sandbox("a").create_with(with_network(NetworkMode::Open, &[])).await;
    let script = format!(
        r#"python3 - <<'END'
import socket
held = []
def connect():
    held.append(socket.create_connection(("127.0.0.1", 3128)))
    held[-1].sendall(b"CONNECT {address} HTTP/1.1\r\n\r\n")
    return held[-1].recv(4096).decode()
statuses = [connect().split()[1] for _ in range(432)]
print(statuses == ["200"] * 256 + ["503"] * 176, "256 connections" in connect())
held[0].close()
while " 200 " not in connect():
    held.pop().close()
END"#
    );
    assert_eq!(sandbox.sh(&script).await, "True True");
}
