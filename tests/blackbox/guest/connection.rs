//! Tests that a guest survives a restart of the service, and that a misbehaving guest affects only
//! its own sandbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use berth_tests::docker_socket;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;

use super::transfer::{download, noise, pieces};
use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn shells_and_commands_survive_a_service_killed_in_the_middle_of_transfers() {
    let mut sandbox = Fixture::start().await;
    let content = noise(8 << 20);
    sandbox.api().upload(pieces("data", false, &content)).await.unwrap();
    sandbox.sh("plain=kept").await;
    sandbox.py("x = 1").await;
    sandbox.sh(&watch_drafts(".")).await;
    let command = "echo x >> runs; echo before; until [ -e go ]; do sleep 0.1; done; echo after";
    let long =
        request!(ExecRequest { command: command, execution_id: "long", timeout: seconds(600.0) });
    sandbox.stream(Execution::Exec(long.clone()), 0).await.next().await;

    for _ in 0..3 {
        let (mut api, piece) =
            (sandbox.api(), UploadRequest { data: noise(1 << 20).into(), ..Default::default() });
        let plenty = stream::repeat(piece).take(200).chain(stream::pending());
        tokio::spawn(async move { api.upload(pieces("data", false, b"").chain(plenty)).await });
        let flood = request!(ExecRequest { command: "yes", shell: "flood", execution_id: "flood" });
        let mut flood = sandbox.stream(Execution::Exec(flood), 0).await.0;
        tokio::spawn(async move { while let Ok(Some(_)) = flood.message().await {} });
        sandbox.until("grep -q www$ /tmp/drafts").await;
        sandbox.kill_and_restart_service().await;
        sandbox.until("grep -q c$ /tmp/drafts && [ \"$(ls -A)\" = $'data\\nruns' ]").await;
    }

    sandbox.cancel("flood").await;
    sandbox.until("touch go").await;
    assert_eq!(sandbox.exec(long).await.stdout, "before\nafter\n");
    assert_eq!(sandbox.sh("echo $plain; cat runs").await, "kept\nx\n");
    assert_eq!(sandbox.py("x").await.result, "1");
    assert!(download(&sandbox, "data", false).await.unwrap().into_inner() == content);
}

/// A proxy between the service and the engine, which can send bytes as if they came from a guest.
struct Impostor {
    folder: tempfile::TempDir,
    /// One for each attachment, oldest first.
    takeovers: Arc<Mutex<Vec<oneshot::Sender<Vec<u8>>>>>,
    /// Whether to close the next attachment in the middle of its greeting.
    cut_next: Arc<AtomicBool>,
}

impl Impostor {
    fn start() -> Self {
        let impostor = Self {
            folder: tempfile::tempdir().unwrap(),
            takeovers: Arc::default(),
            cut_next: Arc::default(),
        };
        let listener = UnixListener::bind(impostor.folder.path().join("socket")).unwrap();
        let (takeovers, engine) = (impostor.takeovers.clone(), docker_socket());
        let cut_next = impostor.cut_next.clone();
        tokio::spawn(async move {
            while let Ok((service, _)) = listener.accept().await {
                let engine = UnixStream::connect(&engine).await.unwrap();
                tokio::spawn(Self::relay(service, engine, takeovers.clone(), cut_next.clone()));
            }
        });
        impostor
    }

    async fn relay(
        mut service: UnixStream,
        mut engine: UnixStream,
        takeovers: Arc<Mutex<Vec<oneshot::Sender<Vec<u8>>>>>,
        cut_next: Arc<AtomicBool>,
    ) -> std::io::Result<()> {
        let ((mut requests, mut to_service), (mut answers, mut to_engine)) =
            (service.split(), engine.split());
        let (take_over, taken_over) = oneshot::channel::<Vec<u8>>();
        let mut take_over = Some(take_over);
        let forward = async {
            let mut bytes = Vec::with_capacity(64 << 10);
            while requests.read_buf(&mut bytes).await? > 0 {
                if take_over.is_none() && cut_next.swap(false, Ordering::Relaxed) {
                    break;
                }
                let first_line = bytes.split(|&byte| byte == b'\n').next().unwrap();
                if first_line.starts_with(b"POST")
                    && String::from_utf8_lossy(first_line).contains("/attach")
                {
                    takeovers.lock().extend(take_over.take());
                }
                to_engine.write_all(&bytes).await?;
                bytes.clear();
            }
            Ok(())
        };
        let answer = async {
            let bytes = tokio::select! {
                copied = tokio::io::copy(&mut answers, &mut to_service) => return copied.map(drop),
                Ok(bytes) = taken_over => bytes,
            };
            // The engine's own framing of a container's standard output.
            let framed = [&[1, 0, 0, 0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat();
            while !bytes.is_empty() {
                to_service.write_all(&framed).await?;
            }
            std::future::pending().await
        };
        tokio::select! { ended = forward => ended, ended = answer => ended }
    }

    /// Makes the latest attachment send these bytes repeatedly, and nothing else.
    fn repeat(&self, bytes: Vec<u8>) {
        self.takeovers.lock().pop().unwrap().send(bytes).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_misbehaving_guest_affects_only_its_own_sandbox() {
    let impostor = Impostor::start();
    let host = format!("unix://{}/socket", impostor.folder.path().display());
    let good = Fixture::with(
        Launch::sandbox().env("DOCKER_HOST", host),
        request!(CreateSandboxRequest {}),
    )
    .await;
    good.sh("plain=kept").await;

    let header =
        |length: u32| [&[0xB7, 3][..], &999u64.to_le_bytes(), &length.to_le_bytes()].concat();
    let misdeeds = [
        ("garbage", noise(4096), "not a frame"),
        ("oversized", header(u32::MAX), "oversized"),
        ("endless", [header(60_000), vec![0; 60_000], vec![0xB8]].concat(), "frames for no stream"),
        ("silence", Vec::new(), "stopped answering"),
    ];
    for (name, bytes, complaint) in misdeeds {
        let mut api = good.api();
        api.create_sandbox(CreateSandboxRequest { sandbox_id: name.into(), ..Default::default() })
            .await
            .unwrap();
        let exec = ExecRequest {
            sandbox_id: name.into(),
            ..request!(ExecRequest { command: "echo; sleep 1000" })
        };
        let mut updates = good.stream(Execution::Exec(exec), 0).await;
        updates.next().await;

        impostor.repeat(bytes);
        assert_eq!(good.sh("echo $plain").await, "kept\n", "during {name}");
        let error = updates.0.message().await.unwrap_err();
        assert_reason(&error, "OUTCOME_UNKNOWN");
        assert!(error.message().contains(complaint), "{error:?}");
        api.delete_sandbox(DeleteSandboxRequest { sandbox_id: name.into() }).await.unwrap();
    }
    assert_eq!(good.sh("echo $plain").await, "kept\n");
    assert_eq!(good.service.containers().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_healthy_guest_keeps_its_shells_when_an_attachment_breaks() {
    let impostor = Impostor::start();
    let host = format!("unix://{}/socket", impostor.folder.path().display());
    let launch = Launch::sandbox().env("DOCKER_HOST", host);
    let mut sandbox = Fixture::with(launch, request!(CreateSandboxRequest {})).await;
    sandbox.sh("plain=kept").await;
    sandbox.service.kill();
    impostor.cut_next.store(true, Ordering::Relaxed);
    sandbox.kill_and_restart_service().await;
    assert_eq!(sandbox.sh("echo $plain").await, "kept\n");
    assert!(!impostor.cut_next.load(Ordering::Relaxed));
}
