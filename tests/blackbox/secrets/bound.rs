//! Tests secrets that the proxy adds to requests, against a host that the test starts.

use std::fs;

use berth_api::sandbox::v1::NetworkMode;
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::{DeleteSecretRequest, ListPortsRequest, SetSecretRequest};
use berth_shared::status::field;
use berth_tests::model::Model;
use berth_tests::{Certificates, Launch, Postgres, isolated, run, tool};

use super::VALUE;
use super::host::{Host, assert_never_held, bind, recorded, session};
use super::repositories::sh;
use crate::node::MAKE_WHEEL;
use crate::sessions::{Chat, GATE, Gate, Stack, obey};

const CURL: &str = r#"curl -sS -H "Authorization: Bearer $TOKEN""#;

/// Puts requests and httpx, with the packages that they need, in a zip file.
const PACK_CLIENTS: &str = "
import importlib.util, pathlib, sys, zipfile
with zipfile.ZipFile(sys.argv[1], 'w') as archive:
    for name in 'anyio certifi charset_normalizer h11 httpcore httpx idna requests urllib3'.split():
        folder = pathlib.Path(importlib.util.find_spec(name).origin).parent
        for path in [*folder.rglob('*.py'), *folder.rglob('*.pem')]:
            archive.write(path, path.relative_to(folder.parent))
";

/// Sends a message that takes several fragments, and prints the two that it gets.
const WEBSOCKET: &str = "
import os, socket, ssl, sys
host, port = sys.argv[1].split(':')
peer = ssl.create_default_context().wrap_socket(socket.create_connection((host, port)), server_hostname=host)
peer.sendall(f'''GET /socket HTTP/1.1\\r\nHost: {sys.argv[1]}\\r\nConnection: Upgrade\\r\nUpgrade: websocket\\r
Sec-WebSocket-Version: 13\\r\nSec-WebSocket-Key: {'A' * 22}==\\r\nSec-WebSocket-Extensions: permessage-deflate\\r
X-Api-Key: {os.environ['TOKEN']}\\r\n\\r\n'''.encode())
replies = peer.makefile('rb')
while replies.readline().strip(): pass
def message():
    first, length = replies.read(2)
    if length >= 126: length = int.from_bytes(replies.read(2 if length == 126 else 8))
    return replies.read(length) + (b'' if first & 128 else message())
print(message().decode() == 'hello ' + os.environ['TOKEN'])
sent = b'correct-horse' * 50_000
peer.sendall(b'\\x81\\xff' + len(sent).to_bytes(8) + bytes(4) + sent)
print(message() == sent)
";

async fn start() -> (Host, Stack, Chat) {
    let host = Host::start().await;
    let stack = host.stack(|launch| launch).await;
    let chat = session(&stack, "a", NetworkMode::Open, &[]).await;
    (host, stack, chat)
}

#[tokio::test]
async fn each_client_authenticates_with_no_set_up_and_the_value_is_nowhere() {
    let (host, stack, chat) = start().await;
    let name = host.name();
    sh(host.path(), &format!("{MAKE_WHEEL}\ngit init -q --bare git/empty.git"));
    let clients = host.path().join("clients.zip");
    run(isolated(tool("python3")).args(["-c", PACK_CLIENTS]).arg(&clients));
    chat.upload("/tmp/clients.zip", &fs::read(clients).unwrap()).await.unwrap();
    chat.ask("$ unzip -q /tmp/clients.zip -d /tmp/clients").await;

    let url = format!("'https://{name}/whoami'");
    let python = |client: &str| {
        let get = format!("{client}.get({url}, auth=('me', '$TOKEN')).text");
        format!("PYTHONPATH=/tmp/clients python3 -c \"import {client}; print({get})\"")
    };
    let headers = "{headers: {'x-api-key': process.env.TOKEN}}";
    let pip = format!("pip install -q --no-index -f https://me:$TOKEN@{name}/simple/ greeting");
    for command in [
        format!("{CURL} {url}"),
        format!("curl -sS --noproxy '*' -u me:$TOKEN {url}"),
        format!("git ls-remote https://me:$TOKEN@{name}/git/empty.git && echo welcome"),
        format!("{pip} && echo welcome"),
        python("requests"),
        python("httpx"),
        format!(
            "node --no-warnings -e \"fetch({url}, {headers}).then(r => r.text()).then(console.log)\""
        ),
        format!("node -e \"require('https').get({url}, {headers}, r => r.pipe(process.stdout))\""),
    ] {
        assert_eq!(chat.ask(&format!("$ {command}")).await, "welcome", "{command}");
    }
    recorded(&chat, r#"GET /whoami ["TOKEN"] 200"#).await;
    let told = stack.model.requests().last().unwrap().json.to_string();
    assert!(
        told.contains(&format!("TOKEN works only in the headers of requests to https://{name}"))
    );

    let echoed =
        chat.ask(&format!("$ {CURL} -i https://{name}/echo | tee seen | grep -c $TOKEN")).await;
    assert_eq!(echoed, "3");
    let basic = format!("curl -si -u me:$TOKEN https://{name}/echo | tee -a seen");
    assert_eq!(chat.ask(&format!("$ {basic} | grep -c $(printf me:$TOKEN | base64)")).await, "2");
    let stored = format!("curl -s https://{name}/public/stored?as");
    assert_eq!(chat.ask(&format!("$ test $({stored}=gzip) = $TOKEN; echo $?")).await, "0");
    assert!(chat.ask(&format!("$ {stored}=br")).await.contains("cannot be checked for secrets"));
    assert_never_held(&stack, &chat).await;
}

#[tokio::test]
async fn the_value_goes_to_no_other_host_port_or_protocol() {
    let (host, stack, chat) = start().await;
    let (name, plain) = (host.name(), host.plain_port.number());
    let local = format!("localhost:{}", host.tls_port.number());
    chat.upload("real.crt", &fs::read(&host.certificates.ca).unwrap()).await.unwrap();
    for command in [
        format!("--location-trusted https://{name}/redirect?to=http://other.test:{plain}/whoami"),
        format!("http://api.test:{plain}/whoami"),
        // Only the real certificate passes this, so the proxy has not ended TLS.
        format!("--noproxy '' --cacert real.crt https://{local}/whoami"),
    ] {
        assert_eq!(chat.ask(&format!("$ {CURL} {command}")).await, "denied", "{command}");
    }
    let misdirected =
        chat.ask(&format!("$ {CURL} -H 'Host: other.test' https://{name}/whoami")).await;
    assert!(misdirected.contains("names another host"), "{misdirected}");
    recorded(&chat, "GET /whoami [] 0 the request names another host").await;
    let logs = host.process.logs();
    let with_value = Vec::from_iter(logs.lines().filter(|line| line.contains(VALUE)));
    assert_eq!(with_value, [format!("GET {name}/redirect {VALUE}")]);

    // A binding opens no network, and a stand-in is no use to a session without the vault.
    let closed = session(&stack, "closed", NetworkMode::None, &[]).await;
    assert!(closed.ask(&format!("$ {CURL} https://{name}/whoami")).await.contains("403"));
    recorded(&closed, &format!("CONNECT  [] 0 {name} is not among")).await;
    let stand_in = chat.ask("$ echo $TOKEN").await;
    let open =
        berth_api::sandbox::v1::Network { mode: NetworkMode::Open.into(), ..Default::default() };
    let task = format!("$ curl -sk -u me:{stand_in} https://{name}/whoami");
    let request = berth_api::v1::RunTaskRequest { task, network: Some(open), ..Default::default() };
    assert_eq!(stack.chat("other").run_with(request).await.unwrap().output, "denied");
}

#[tokio::test]
async fn a_host_that_cannot_prove_its_name_gets_no_request() {
    let (host, other_authority) = (Host::start().await, Certificates::new());
    let sandbox = host.sandbox_service().env("SSL_CERT_FILE", other_authority.ca.display());
    let stack = Stack::of(Model::start(obey).await, sandbox, |launch| launch).await;
    bind(&stack.chat("a"), VALUE, &[host.name()]).await.unwrap();
    let chat = session(&stack, "a", NetworkMode::Open, &[]).await;
    let refused = chat.ask(&format!("$ {CURL} -k https://{}/whoami", host.name())).await;
    assert!(refused.contains("invalid peer certificate"), "{refused}");
    assert!(!host.process.logs().contains("whoami"));
}

#[tokio::test]
async fn plain_http_a_wildcard_and_the_loopback_can_be_bound() {
    let (host, _stack, chat) = start().await;
    let (plain, tls) = (host.plain_port.number(), host.tls_port.number());
    let hosts = [format!("http://*.wild.test:{plain}"), format!("https://localhost:{tls}/")];
    bind(&chat, VALUE, &hosts).await.unwrap();
    let url = format!("http://a.wild.test:{plain}/whoami");
    for target in [
        url.clone(),
        format!("--proxytunnel {url}"),
        format!("--noproxy '*' {url}"),
        format!("https://localhost:{tls}/whoami"),
    ] {
        assert_eq!(chat.ask(&format!("$ {CURL} {target}")).await, "welcome", "{target}");
    }
    let fetch = format!(
        "fetch('https://localhost:{tls}/whoami', {{headers: {{'x-api-key': process.env.TOKEN}}}})"
    );
    let node = format!("$ node --no-warnings -e \"{fetch}.then(r => r.text()).then(console.log)\"");
    assert_eq!(chat.ask(&node).await, "welcome");
    let ports = ListPortsRequest { session_id: "a".into(), ..Default::default() };
    assert_eq!(chat.workspace().list_ports(ports).await.unwrap().into_inner().ports, []);
    let misdirected = chat.ask(&format!("$ {CURL} -H 'Host: other.test' {url}")).await;
    assert!(misdirected.contains("names another host"), "{misdirected}");
}

#[tokio::test]
async fn streams_large_uploads_kept_connections_and_websockets_pass() {
    let (host, _stack, chat) = start().await;
    let site = format!("https://{}", host.name());
    // The host sends its second event only once the first has arrived.
    let events = format!(
        "{CURL} -N {site}/events | {{ read -N 11 a; {CURL} {site}/release; echo $a $(cat); }}"
    );
    assert_eq!(chat.ask(&format!("$ {events}")).await, "data: first data: second");

    let upload = format!("head -c 64M /dev/urandom | tee /tmp/big | {CURL} -T - {site}/upload");
    let sums =
        format!("{upload}; echo; {CURL} -T /tmp/big {site}/upload; echo; sha256sum </tmp/big");
    assert_eq!(
        chat.ask(&format!("$ {{ {sums}; }} | cut -c-64 | uniq -c | cut -c7; rm /tmp/big")).await,
        "3"
    );

    let peers = format!("$ {CURL} {site}/peer {site}/peer {site}/peer | uniq -c | cut -c7");
    assert_eq!(chat.ask(&peers).await, "3");
    chat.upload("socket_test.py", WEBSOCKET.as_bytes()).await.unwrap();
    assert_eq!(chat.ask(&format!("$ python3 socket_test.py {}", host.name())).await, "True\nTrue");
    recorded(&chat, r#"GET /socket ["TOKEN"] 101"#).await;
}

#[tokio::test]
async fn a_change_or_deletion_holds_from_the_next_request_on_any_replica() {
    let (host, postgres) = tokio::join!(Host::start(), Postgres::start());
    let flags =
        |launch: Launch| launch.flag("database", postgres.url()).flag("vault-key", super::key(1));
    let stack = host.stack(flags).await;
    let other = flags(Launch::orchestrator_alone()).start().await;
    let (chat, admin) =
        (session(&stack, "a", NetworkMode::Open, &[]).await, Chat::new(&other, "a"));
    // One connection makes all three requests, and waits between them.
    let (name, port) = ("api.test", host.tls_port.number());
    let script = format!(
        "import http.client, os\nkept = http.client.HTTPSConnection('{name}', {port})\n\
         def get():\n    kept.request('GET', '/whoami', headers={{'x-api-key': os.environ['TOKEN']}})\n    \
         return kept.getresponse().read().decode()"
    );
    chat.upload("kept.py", script.as_bytes()).await.unwrap();
    let get = async || chat.ask(">>> print(__import__('kept').get())").await;
    assert_eq!(get().await, "welcome");
    fs::write(host.path().join("token"), "the-next-value").unwrap();
    bind(&admin, "the-next-value", &[host.name()]).await.unwrap();
    assert_eq!(get().await, "welcome");
    let request = DeleteSecretRequest { vault_id: "v".into(), name: "TOKEN".into() };
    VaultServiceClient::new(admin.channel()).delete_secret(request).await.unwrap();
    assert_eq!(get().await, "denied");
    recorded(&admin, "GET /whoami [] 401").await;
    let rows = postgres.query("SELECT s::text, encode(sealed, 'escape') FROM given_secrets s UNION ALL SELECT '', encode(body, 'escape') FROM network_requests UNION ALL SELECT '', encode(body, 'escape') FROM events");
    assert!(rows.contains("/whoami") && !rows.contains(VALUE) && !rows.contains("the-next-value"));
    chat.delete().await;
    assert_eq!(postgres.query("SELECT COUNT(*) FROM network_requests"), "0");
}

#[tokio::test]
async fn a_command_goes_on_through_a_crash_of_both_services() {
    let host = Host::start().await;
    let mut stack = host.stack(|launch| launch.flag("lease", "2s")).await;
    let chat = session(&stack, "a", NetworkMode::Open, &[]).await;
    let get = format!("{CURL} https://{}", host.name());
    chat.send(&format!("$ {get}/whoami; {GATE}; {get}/public/whoami")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    stack.berth.kill();
    stack.sandbox.restart().await;
    // The request now waits for the orchestrator.
    gate.open();
    stack.berth.restart().await;
    assert_eq!(chat.turn(1).await.output, "welcomethrough\nwelcome");
    recorded(&chat, r#"GET /whoami ["TOKEN"]"#).await;
    recorded(&chat, r#"GET /public/whoami ["TOKEN"] 200"#).await;
}

#[tokio::test]
async fn a_session_whose_record_is_full_gets_no_more_secrets() {
    let (host, stack, chat) = start().await;
    let fill = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 60).executescript(\
        \"INSERT INTO network_requests SELECT id, 999999, 'earlier', x'' FROM sessions\")";
    run(isolated(tool("python3")).args(["-c", fill]).arg(stack.berth.data_dir().join("berth.db")));
    let get = format!("$ {CURL} https://{}/whoami", host.name());
    assert_eq!(chat.ask(&get).await, "welcome");
    recorded(&chat, r#"GET /whoami ["TOKEN"] 200"#).await;
    assert!(chat.ask(&get).await.contains("limit of 1000000 recorded requests"));
}

#[tokio::test]
async fn a_binding_that_cannot_work_is_refused() {
    let berth = Launch::orchestrator_alone().start().await;
    let chat = Chat::new(&berth, "a");
    let refused = async |value, host: &str| {
        let status = bind(&chat, value, &[host.into()]).await.unwrap_err();
        assert!(!status.message().contains(VALUE));
        field(&status).unwrap()
    };
    assert_eq!(refused(VALUE, "api.test/v1").await, "hosts[0]");
    assert_eq!(refused(VALUE, &format!("https://{VALUE}@api.test")).await, "hosts[0]");
    assert_eq!(refused("line one\nline two", "api.test").await, "value");
    for (name, variable, blamed) in [("A", true, "variable"), ("provider:openai", false, "hosts")] {
        let (vault_id, value, hosts) = ("v".into(), VALUE.into(), vec!["api.test".into()]);
        let request = SetSecretRequest {
            vault_id,
            name: name.into(),
            value,
            hosts,
            variable,
            ..Default::default()
        };
        let status = VaultServiceClient::new(chat.channel()).set_secret(request).await.unwrap_err();
        assert_eq!(field(&status).unwrap(), blamed);
    }
}
