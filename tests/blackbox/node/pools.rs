//! Tests the warm pools of containers that are started ahead of time.

use berth_api::sandbox::v1 as pb;
use berth_tests::{Launch, Service, docker, eventually};

use super::{metric, node, sweeping};

pub async fn warm_containers(service: &Service, count: i32) {
    let is_full = async || (node(service).await.warm_containers == count).then_some(());
    eventually("the pool to have its size", is_full).await;
}

pub async fn creates(service: &Service) -> [f64; 2] {
    let count = |source| format!("berth_sandbox_create_seconds_count{{source=\"{source}\"}}");
    [metric(service, &count("warm")).await, metric(service, &count("cold")).await]
}

#[tokio::test]
async fn each_tenant_and_environment_has_a_pool_and_no_container_is_used_twice() {
    let mut service = sweeping().flag("warm", 1).start().await;
    warm_containers(&service, 1).await;
    let waiting = service.containers();
    let first = service.sandbox("first").create().await;
    first.sh("touch /tmp/used used").await;
    first.delete().await;
    assert!(!service.containers().contains(&waiting[0]));
    warm_containers(&service, 1).await;
    assert_eq!(
        service.sandbox("second").create().await.sh("ls -A /tmp . | grep -c used || true").await,
        "0"
    );
    assert_eq!(creates(&service).await, [2.0, 0.0]);

    warm_containers(&service, 1).await;
    service.sandbox("first").of_tenant("other").create().await;
    let special = || pb::CreateSandboxRequest {
        variables: [("A".into(), "1".into())].into(),
        resources: Some(pb::Resources { processes: 100, ..Default::default() }),
        ..Default::default()
    };
    service.sandbox("special").create_with(special()).await;
    assert_eq!(creates(&service).await, [2.0, 2.0]);
    warm_containers(&service, 3).await;
    assert_eq!(service.sandbox("again").create_with(special()).await.sh("echo $A").await, "1");
    assert_eq!(creates(&service).await, [3.0, 2.0]);

    warm_containers(&service, 3).await;
    service.set_flag("shutdown-timeout", "1m");
    service.restart().await;
    eventually("the last run's spares to go", async || {
        (service.containers().len() == 5).then_some(())
    })
    .await;
    warm_containers(&service, 1).await;
    super::wait_for_sweep(&service).await;
    assert!(service.terminate().await.success());
    assert_eq!((service.containers().len(), service.volumes().len()), (4, 8));
}

#[tokio::test]
async fn a_warm_container_that_died_is_not_handed_out() {
    let service = Launch::sandbox().flag("warm", 1).start().await;
    warm_containers(&service, 1).await;
    docker(&["kill", &service.containers()[0]]);
    warm_containers(&service, 0).await;
    assert_eq!(service.sandbox("a").create().await.sh("echo alive").await, "alive");
    warm_containers(&service, 1).await;
    assert_eq!((service.containers().len(), service.volumes().len()), (2, 4));
}

#[tokio::test]
async fn the_pool_of_an_environment_that_is_no_longer_used_is_emptied() {
    let service = sweeping().flag("warm", 1).flag("warm-timeout", "1ms").start().await;
    let sandbox = service.sandbox("a").of_tenant("other").create().await;
    sandbox.delete().await;
    super::wait_for_sweep(&service).await;
    let only_the_default = async || {
        let pools = metric(&service, "berth_sandbox_warm_pools").await;
        (pools == 1.0 && service.volumes().len() == 2).then_some(())
    };
    eventually("the unused pool to go", only_the_default).await;
}

#[tokio::test]
async fn a_slow_build_delays_only_its_own_pool() {
    let service = sweeping().flag("warm", 1).flag("build-network", "none").start().await;
    let image = berth_tests::unique_name();
    docker(&["tag", "berth-test-busybox", &image]);
    let script = "if command -v python3; then sleep 600; fi".into();
    let setup = Some(pb::Setup { script, ..Default::default() });
    let built = pb::CreateSandboxRequest { image: image.clone(), setup, ..Default::default() };
    service.sandbox("built").create_with(built).await;
    warm_containers(&service, 2).await;

    docker(&["tag", "berth-base", &image]);
    eventually("the pool's build", async || (service.containers().len() == 4).then_some(())).await;
    docker(&["rmi", &image]);
    service.sandbox("plain").create().await;
    warm_containers(&service, 2).await;
    assert_eq!(creates(&service).await, [1.0, 1.0]);
}
