//! Tests creating, parking, waking and deleting sandboxes, and a node's capacity and draining.

use std::time::Duration;

use berth_api::sandbox::v1::{self as pb, BootCause, SandboxState};
use berth_shared::duration::to_proto;
use berth_tests::{Launch, command, reason};
use tonic::Code;

use super::{node, nothing_is_left, sweeping};

#[tokio::test]
async fn sandboxes_are_created_once_listed_and_deleted_within_their_tenant() {
    let service = Launch::sandbox().start().await;
    let labelled = pb::CreateSandboxRequest {
        labels: [("team".into(), "x".into())].into(),
        ..Default::default()
    };
    let (a, b) = (service.sandbox("a"), service.sandbox("b").create_with(labelled).await);
    let (first, second) =
        tokio::join!(a.try_create(Default::default()), a.try_create(Default::default()));
    assert_eq!(first.unwrap(), second.unwrap());
    assert_eq!(service.containers().len(), 2);

    let list =
        async |request| service.sandboxes().list_sandboxes(request).await.unwrap().into_inner();
    let page = list(pb::ListSandboxesRequest { page_size: 1, ..Default::default() }).await;
    assert_eq!(page.sandboxes, [a.get().await]);
    let rest = list(pb::ListSandboxesRequest {
        page_size: 1,
        page_token: page.next_page_token,
        ..Default::default()
    })
    .await;
    assert_eq!((rest.sandboxes, rest.next_page_token), (vec![b.get().await], String::new()));
    let team =
        list(pb::ListSandboxesRequest { labels: b.get().await.labels, ..Default::default() }).await;
    assert_eq!(team.sandboxes, [b.get().await]);

    let namesake = service.sandbox("a").of_tenant("other");
    assert_eq!(reason(namesake.try_delete().await), "SANDBOX_NOT_FOUND");
    a.sh("touch mine").await;
    let namesake = namesake.create().await;
    assert_eq!(namesake.sh("ls -A").await, "");
    assert_eq!(list(Default::default()).await.sandboxes.len(), 2);
    assert_eq!(node(&service).await.tenants, ["default", "other"]);

    tokio::join!(a.delete(), b.delete(), namesake.delete());
    assert_eq!((service.containers(), service.volumes()), (vec![], vec![]));
    assert_eq!(reason(a.try_get().await), "SANDBOX_NOT_FOUND");
}

#[tokio::test]
async fn a_parked_sandbox_has_no_container_and_the_next_call_wakes_it() {
    let mut service = Launch::sandbox().start().await;
    let variables = [("COLOUR".into(), "dark red".into())].into();
    let sandbox = service
        .sandbox("a")
        .create_with(pb::CreateSandboxRequest { variables, ..Default::default() })
        .await;
    sandbox.sh("echo w > w; echo h > ~/h; COLOUR=blue").await;
    let boot_id = sandbox.get().await.boot_id;
    assert_eq!(sandbox.park().await.state(), SandboxState::Parked);
    service.restart().await;

    let sandbox = service.sandbox("a");
    let for_old_boot = pb::ExecRequest { command: "true".into(), boot_id, ..Default::default() };
    assert_eq!(reason(sandbox.try_exec(for_old_boot).await), "BOOT_MISMATCH");
    assert_eq!(service.containers(), [""; 0]);

    let woken = sandbox.exec("cat w ~/h; echo $COLOUR").await;
    assert_eq!((&*woken.stdout, woken.shell_restarted), ("w\nh\ndark red\n", true));
    assert_eq!(sandbox.get().await.boot_cause(), BootCause::Woken);
}

#[tokio::test]
async fn a_stale_lease_is_refused_even_after_a_restart() {
    let mut service = Launch::sandbox().start().await;
    let lease = |holder: &str, epoch| Some(pb::Lease { holder: holder.into(), epoch });
    let append =
        |lease| pb::ExecRequest { command: "echo x >> f".into(), lease, ..Default::default() };
    service.sandbox("a").create().await.try_exec(append(lease("session", 2))).await.unwrap();
    service.restart().await;

    let sandbox = service.sandbox("a");
    assert_eq!(reason(sandbox.try_exec(append(lease("session", 1))).await), "STALE_LEASE");
    let park = pb::ParkSandboxRequest { lease: lease("session", 1), ..Default::default() };
    assert_eq!(reason(sandbox.try_park(park).await), "STALE_LEASE");
    sandbox.try_exec(append(lease("session", 2))).await.unwrap();
    sandbox.try_exec(append(lease("another", 1))).await.unwrap();
    assert_eq!(sandbox.sh("wc -l < f").await, "3");
}

#[tokio::test]
async fn capacity_is_limited_by_count_and_by_memory_and_parking_frees_it() {
    let service =
        Launch::sandbox().flag("max-sandboxes", 2).flag("max-memory", "1280MiB").start().await;
    let small = || pb::CreateSandboxRequest {
        resources: Some(pb::Resources { memory_bytes: 128 << 20, ..Default::default() }),
        ..Default::default()
    };
    let a = service.sandbox("a").create().await;
    let too_large = service.sandbox("b").try_create(Default::default()).await.unwrap_err();
    assert_eq!(too_large.code(), Code::ResourceExhausted);
    assert!(too_large.message().contains("--max-memory"), "{too_large}");
    service.sandbox("b").create_with(small()).await;
    let too_many = service.sandbox("c").try_create(small()).await.unwrap_err();
    assert!(too_many.message().contains("--max-sandboxes"), "{too_many}");

    a.park().await;
    service.sandbox("c").create_with(small()).await;
    assert_eq!(reason(a.try_create(Default::default()).await), "AT_CAPACITY");
    let node = node(&service).await;
    assert_eq!(
        (node.running_sandboxes, node.parked_sandboxes, node.reserved_memory_bytes),
        (2, 1, 256 << 20)
    );
}

#[tokio::test]
async fn a_sandbox_is_deleted_when_its_lifetime_or_its_quarantine_ends() {
    let mut service = sweeping().start().await;
    let quarantine = || pb::ParkSandboxRequest { quarantine: true, ..Default::default() };
    let reprieved = service.sandbox("reprieved").create().await;
    assert_eq!(reprieved.try_park(quarantine()).await.unwrap().state(), SandboxState::Quarantined);
    reprieved.sh("true").await;
    assert_eq!(reprieved.get().await.expire_time, None);

    service.set_flag("quarantine", "1s");
    service.restart().await;
    service.sandbox("reprieved").try_park(quarantine()).await.unwrap();
    let lifetime = Some(to_proto(Duration::from_secs(1)));
    let brief = service
        .sandbox("brief")
        .create_with(pb::CreateSandboxRequest { lifetime, ..Default::default() })
        .await;
    nothing_is_left(&service).await;
    assert_eq!(reason(brief.try_get().await), "SANDBOX_NOT_FOUND");
}

#[tokio::test]
async fn a_draining_service_keeps_its_sandboxes_and_accepts_no_new_ones() {
    let mut service = Launch::sandbox().start().await;
    let url = service.url();
    let drain = async |flag| {
        command("berth-sandbox").args(["drain", "--address", &url, flag]).output().await.unwrap()
    };
    service.sandbox("a").create().await;
    let impatient = drain("--wait=1ms").await;
    assert!(!impatient.status.success());
    assert!(String::from_utf8_lossy(&impatient.stderr).contains("still running"), "{impatient:?}");

    service.restart().await;
    assert_eq!(reason(service.sandbox("b").try_create(Default::default()).await), "DRAINING");
    let a = service.sandbox("a");
    a.sh("true").await;
    assert!(tokio::join!(drain("--wait=2m"), a.park()).0.status.success());
    assert!(drain("--undo").await.status.success());
    service.sandbox("b").create().await;
}

#[tokio::test]
async fn without_its_engine_the_service_says_so_and_loses_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("engine.sock");
    let real = std::env::var("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
    let mut service = sweeping().start().await;
    service.sandbox("a").create().await.sh("KEPT=yes").await;
    service.set_env("DOCKER_HOST", format!("unix://{}", socket.display()));
    service.restart().await;

    let a = service.sandbox("a");
    assert_eq!(
        reason(service.sandbox("b").try_create(Default::default()).await),
        "ENGINE_UNAVAILABLE"
    );
    assert_eq!(reason(a.try_delete().await), "ENGINE_UNAVAILABLE");
    assert!(node(&service).await.engine_error.contains("DOCKER_HOST"));
    service.wait_for_log("a sweep failed").await;

    std::os::unix::fs::symlink(real.trim_start_matches("unix://"), socket).unwrap();
    assert_eq!(a.sh("echo $KEPT").await, "yes");
    assert_eq!(node(&service).await.engine_error, "");
}

#[tokio::test]
async fn a_create_that_fails_leaves_nothing() {
    // The engine creates this container, but cannot start it.
    let service = Launch::sandbox().flag("open-network", berth_tests::unique_name()).start().await;
    let network = Some(pb::Network { mode: pb::NetworkMode::Open.into(), ..Default::default() });
    let sandbox = service.sandbox("a");
    let unstartable = pb::CreateSandboxRequest { network, ..Default::default() };
    assert_eq!(reason(sandbox.try_create(unstartable).await), "ENGINE_REFUSED");
    let missing =
        pb::CreateSandboxRequest { image: "berth-test-missing".into(), ..Default::default() };
    assert_eq!(reason(sandbox.try_create(missing).await), "IMAGE_UNAVAILABLE");
    assert_eq!((service.containers(), service.volumes()), (vec![], vec![]));
    assert_eq!(node(&service).await.running_sandboxes, 0);
}

#[tokio::test]
async fn a_data_directory_has_one_service_and_keeps_its_name() {
    let mut service = Launch::sandbox().without("instance").start().await;
    let name = node(&service).await.instance;
    let second = Launch::sandbox().flag("data-dir", service.data_dir().display()).refusal().await;
    assert!(second.contains("another berth-sandbox is using"), "{second}");
    service.restart().await;
    assert_eq!(node(&service).await.instance, name);

    // Named, so that the harness knows what to clean up.
    service.set_flag("instance", &name);
    service.sandbox("a").create().await;
    service.kill();
    let renamed = Launch::sandbox().flag("data-dir", service.data_dir().display()).refusal().await;
    assert!(renamed.contains(&format!("--instance {name}")), "{renamed}");
}

#[tokio::test]
async fn an_environment_that_no_sandbox_could_have_is_refused_when_it_is_saved() {
    use berth_api::v1::environment_service_client::EnvironmentServiceClient;
    use berth_api::v1::{CreateEnvironmentRequest, Environment};

    let berth = Launch::orchestrator_alone().start().await;
    let save = async |host: &str| {
        let network = pb::Network {
            mode: pb::NetworkMode::Limited.into(),
            allowed_hosts: vec![host.into()],
            ..Default::default()
        };
        let environment = Environment {
            environment_id: "web".into(),
            network: Some(network),
            ..Default::default()
        };
        let request = CreateEnvironmentRequest { environment: Some(environment) };
        EnvironmentServiceClient::new(berth.channel()).create_environment(request).await
    };
    let refusal = save("https://example.test").await.unwrap_err();
    assert_eq!(
        berth_shared::status::field(&refusal).unwrap(),
        "environment.network.allowed_hosts[0]"
    );
    save("example.test").await.unwrap();
}
