//! Tests a sandbox's privileges, container runtime and resource limits.

use berth_api::sandbox::v1::{self as pb, Limit};
use berth_tests::{Launch, docker, eventually, reason};
use serde_json::{Value, json};

use super::{node, sweeping};

fn with_resources(resources: pb::Resources) -> pb::CreateSandboxRequest {
    pb::CreateSandboxRequest { resources: Some(resources), ..Default::default() }
}

#[tokio::test]
async fn user_code_has_no_privileges_and_the_engine_enforces_its_limits() {
    let service = Launch::sandbox().flag("runtime", "runc").start().await;
    let resources =
        pb::Resources { memory_bytes: 256 << 20, cpus: 0.5, processes: 64, disk_bytes: 0 };
    let sandbox = service.sandbox("a").create_with(with_resources(resources)).await;
    let status = sandbox
        .sh("grep -E '^(Uid|CapPrm|CapEff|CapAmb|NoNewPrivs|Seccomp):' /proc/self/status")
        .await;
    assert_eq!(
        status.split_whitespace().collect::<Vec<_>>().join(" "),
        "Uid: 1000 1000 1000 1000 CapPrm: 0000000000000000 CapEff: 0000000000000000 \
         CapAmb: 0000000000000000 NoNewPrivs: 1 Seccomp: 2"
    );
    for forbidden in [
        "kill -0 1",
        "ls /proc/1/fd",
        "test -w /.berth",
        "test -w /.berth/guest",
        "test -w /etc/passwd",
    ] {
        assert_ne!(sandbox.exec(forbidden).await.exit_code, 0, "{forbidden}");
    }

    let inspected: Value =
        serde_json::from_str(&docker(&["inspect", &service.containers()[0]])).unwrap();
    let settings =
        ["Memory", "MemorySwap", "CpuQuota", "CpuPeriod", "PidsLimit", "Privileged", "NetworkMode"];
    let host = &inspected[0]["HostConfig"];
    assert_eq!(
        json!(settings.map(|name| &host[name])),
        json!([256 << 20, 256 << 20, 50_000, 100_000, 64, false, "none"])
    );
    assert_eq!(host["LogConfig"]["Type"], "none");
    let mounts = inspected[0]["Mounts"].as_array().unwrap();
    assert_eq!(mounts.iter().map(|mount| &mount["Type"]).collect::<Vec<_>>(), ["volume", "volume"]);
}

#[tokio::test]
async fn a_runtime_that_the_engine_lacks_is_never_replaced_by_another() {
    let service = Launch::sandbox().flag("runtime", "no-such-runtime").start().await;
    let refusal = service.sandbox("a").try_create(Default::default()).await.unwrap_err();
    assert!(refusal.message().contains("no-such-runtime"), "{refusal}");
}

#[tokio::test]
async fn a_command_that_overruns_the_disk_limit_is_stopped_wherever_it_writes() {
    let service = sweeping().start().await;
    let small = || with_resources(pb::Resources { disk_bytes: 8 << 20, ..Default::default() });
    let overrun = async |id, prelude: &str| {
        let sandbox = service.sandbox(id).create_with(small()).await;
        let fill = format!(
            "({prelude}; for i in $(seq 200); do head -c 1M /dev/zero >&3; sleep 0.2; done)"
        );
        assert_eq!(sandbox.exec(&fill).await.exceeded(), Limit::Disk, "{id}");
        assert_eq!(sandbox.sh("rm -f big /tmp/big; echo usable").await, "usable");
    };
    let root = async {
        let request = pb::CreateSandboxRequest { user: "root".into(), ..small() };
        let sandbox = service.sandbox("root").create_with(request).await;
        let fill = "for i in $(seq 200); do head -c 1M /dev/zero >>/usr/bin/yes; sleep 0.2; done";
        assert_eq!(sandbox.exec(fill).await.exceeded(), Limit::Disk);
    };
    tokio::join!(
        root,
        overrun("workspace", "exec 3> big"),
        overrun("scratch", "exec 3> /tmp/big"),
        overrun("nameless", "exec 3> big; rm big"),
        overrun(
            "deep",
            "n=$(printf %0200d 0); for _ in {1..30}; do mkdir $n; cd $n; done; exec 3> big"
        ),
    );
}

#[tokio::test]
async fn below_the_minimum_free_space_creates_are_refused_and_writers_stopped() {
    let mut service = sweeping().start().await;
    service.sandbox("a").create().await;
    service.set_flag("min-free-space", "1000PB");
    service.restart().await;
    eventually("the disk to be measured", async || node(&service).await.disk_low.then_some(()))
        .await;
    assert_eq!(reason(service.sandbox("b").try_create(Default::default()).await), "DISK_LOW");

    let sandbox = service.sandbox("a");
    let fill = "for i in $(seq 200); do head -c 1M /dev/zero >> big; sleep 0.2; done";
    assert_eq!(sandbox.exec(fill).await.exceeded(), Limit::Disk);
    sandbox.delete().await;
    assert_eq!(reason(service.sandbox("b").try_create(Default::default()).await), "DISK_LOW");
    assert_eq!(service.volumes(), [""; 0]);
}

#[tokio::test]
async fn the_operators_maximums_refuse_a_larger_sandbox_and_lower_the_defaults() {
    let launch =
        Launch::sandbox().flag("max-sandbox-memory", "128MiB").flag("max-sandbox-cpus", 0.5);
    let service =
        launch.flag("max-sandbox-processes", 64).flag("max-sandbox-disk", "1GiB").start().await;
    let most =
        pb::Resources { memory_bytes: 128 << 20, cpus: 0.5, processes: 64, disk_bytes: 1 << 30 };
    for (flag, resources) in [
        ("--max-sandbox-memory", pb::Resources { memory_bytes: 129 << 20, ..most }),
        ("--max-sandbox-cpus", pb::Resources { cpus: 0.6, ..most }),
        ("--max-sandbox-processes", pb::Resources { processes: 65, ..most }),
        ("--max-sandbox-disk", pb::Resources { disk_bytes: 2 << 30, ..most }),
    ] {
        let refusal = service.sandbox("a").try_create(with_resources(resources)).await.unwrap_err();
        assert!(refusal.message().contains(flag), "{refusal}");
    }
    service.sandbox("a").create_with(with_resources(most)).await;
    assert_eq!(service.sandbox("b").create().await.get().await.resources, Some(most));

    let unusable = Launch::sandbox().flag("max-sandbox-memory", "1MiB").refusal().await;
    assert!(unusable.contains("--max-sandbox-memory"), "{unusable}");
}
