//! Tests the Kubernetes manifests against a real API server and the real binaries.

use std::path::Path;

use berth_shared::client::Credentials;
use berth_tests::{Launch, Postgres, S3, isolated, repository, run, tool};
use serde_json::json;

use super::{
    cluster::Cluster,
    engine,
    pod::{Pod, items, text},
    vault::run_with_a_vault,
};
use crate::one_task::OneTask;

/// Applies an overlay and its secrets, as docs/operations/kubernetes.md does.
fn apply(cluster: &Cluster, overlay: &str, secrets: &[&str]) {
    let apply = format!("apply --validate=strict --server-side -k {overlay}");
    run(&mut cluster.kubectl(&apply, ""));
    let mut make_secrets = isolated(repository().join("deploy/kubernetes/make-secrets"));
    let path = format!("{}:/usr/bin:/bin", tool("kubectl").parent().unwrap().display());
    let secrets = run(make_secrets.args(secrets).env("PATH", path));
    run(&mut cluster.kubectl("create --validate=strict -f -", &secrets));
}

/// Pod Security checks pods, not their templates, so each template is submitted as a pod.
fn admit(cluster: &Cluster, namespace: &str, pod: &Pod) -> Result<(), String> {
    let mut spec = pod.spec.clone();
    let volumes = spec["volumes"].as_array().cloned().unwrap_or_default();
    let claim = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
    spec["volumes"] = volumes.into_iter().chain([claim]).collect();
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec});
    let create = format!("create --dry-run=server -n {namespace} -f -");
    let output = cluster.kubectl(&create, &pod.to_string()).output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8(output.stderr).unwrap())
}

fn check_probes_and_grace(pod: &Pod) {
    let container = pod.container();
    let port = |flag: &str| pod.flags[flag].rsplit_once(':').unwrap().1.parse::<u64>().unwrap();
    let named = |name: &str| items(&container["ports"]).find(|port| port["name"] == name).unwrap();
    assert_eq!(named("grpc")["containerPort"], port("listen"));
    assert_eq!(named("monitor")["containerPort"], port("monitor-listen"));
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
        assert_eq!(container[probe]["grpc"]["port"], port("monitor-listen"), "{probe}");
    }
    let pause = container["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64().unwrap_or(0);
    let shutdown: u64 = pod.flags["shutdown-timeout"].trim_end_matches('s').parse().unwrap();
    assert!(pod.spec["terminationGracePeriodSeconds"].as_u64().unwrap() > pause + shutdown + 1);
}

/// The hosts are replaced before the binaries run, so their certificates are checked here.
fn check_certificate(certificate: &Path, url: &str) {
    let host = url.split_once("//").unwrap().1.split(':').next().unwrap();
    let mut openssl = isolated(tool("openssl"));
    let verdict = run(openssl.args(["x509", "-noout", "-checkhost", host, "-in"]).arg(certificate));
    assert!(verdict.contains("does match"), "{verdict}");
}

/// Starts both binaries as their pods would, creates a key as the manual does, and runs a task.
async fn check_workloads(cluster: &Cluster, task: &OneTask, database: (&str, String)) {
    let berth = Pod::of(cluster, "berth", "deployment/berth");
    let sandbox = Pod::of(cluster, "berth", "statefulset/berth-sandbox");
    let engine = Pod::of(cluster, "berth-engine", "statefulset/berth-engine");
    for pod in [&berth, &sandbox] {
        admit(cluster, "berth", pod).unwrap();
        check_probes_and_grace(pod);
    }
    admit(cluster, "berth-engine", &engine).unwrap();
    assert!(admit(cluster, "berth", &engine).unwrap_err().contains("violates PodSecurity"));
    let replicas = |what| cluster.get(what)["spec"]["replicas"].take();
    assert_eq!(
        replicas("sts/berth-sandbox -n berth"),
        replicas("sts/berth-engine -n berth-engine")
    );
    check_certificate(&engine.path(&engine.flags["tlscert"]), &sandbox.variables["DOCKER_HOST"]);
    check_certificate(&sandbox.path(&sandbox.flags["tls-cert"]), &berth.variables["BERTH_SANDBOX"]);

    let local_engine = format!("localhost:{}", engine::serve(&engine).await);
    let hosts = [
        ("berth-engine-0.berth-engine.berth-engine.svc:2376", local_engine),
        ("python:3.13-slim", "berth-base".to_owned()),
    ];
    let sandbox_service = sandbox.configure(Launch::sandbox(), &hosts).start().await;
    let local_sandbox = format!("localhost:{}", sandbox_service.address().port());
    let hosts = [("berth-sandbox.berth.svc:7421", local_sandbox), database];
    let berth_service = berth.configure(Launch::orchestrator_alone(), &hosts).start().await;

    for (pod, service) in [(&berth, &berth_service), (&sandbox, &sandbox_service)] {
        for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
            let asked = text(&pod.container()[probe]["grpc"]["service"]);
            assert_eq!(service.health(asked).await.unwrap().as_str_name(), "SERVING");
        }
    }
    let key = run(berth_service.sibling().args(["keys", "create", "--role", "admin"]));
    let ca = Some(berth.path("/etc/berth/tls/ca.crt"));
    let credentials = Credentials { token: Some(key), ca, ..Default::default() };
    run_with_a_vault(task, berth_service.channel_as(&credentials)).await;
}

fn create_secret(cluster: &Cluster, name: &str, data: impl IntoIterator<Item = (String, String)>) {
    let data = serde_json::Value::from_iter(data);
    let metadata = json!({"name": name, "namespace": "berth"});
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
    run(&mut cluster.kubectl("create -f -", &secret.to_string()));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_base_with_a_bucket_is_admitted_and_its_settings_complete_a_task() {
    let (cluster, postgres, s3, task) =
        tokio::join!(Cluster::start(), Postgres::start(), S3::start(), OneTask::new());
    let base = run(&mut cluster.kubectl("kustomize deploy/kubernetes/base", ""));
    assert!(!base.contains("s3://"), "anyone may own a bucket that the manifests name");
    let overlay = tempfile::tempdir().unwrap();
    let settings = json!({
        "name": "berth-sandbox", "namespace": "berth", "behavior": "merge",
        "literals": ["BERTH_SNAPSHOT_STORE=s3://berth/snapshots"],
    });
    let kustomization = json!({"resources": ["base"], "configMapGenerator": [settings]});
    std::fs::write(overlay.path().join("kustomization.yaml"), kustomization.to_string()).unwrap();
    run(isolated("cp")
        .arg("-r")
        .arg(repository().join("deploy/kubernetes/base"))
        .arg(overlay.path()));
    apply(&cluster, overlay.path().to_str().unwrap(), &[]);
    create_secret(&cluster, "berth-model", task.variables());
    create_secret(&cluster, "berth-s3", s3.variables());
    create_secret(&cluster, "berth-database", [("url".into(), "postgres://yours".into())]);
    check_workloads(&cluster, &task, ("postgres://yours", postgres.url())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_trial_overlay_is_admitted_and_its_settings_complete_a_task() {
    let (cluster, postgres, task) =
        tokio::join!(Cluster::start(), Postgres::start(), OneTask::new());
    apply(&cluster, "deploy/kubernetes/trial", &["--trial"]);
    create_secret(&cluster, "berth-model", task.variables());
    create_secret(&cluster, "berth-s3", []);
    admit(&cluster, "berth", &Pod::of(&cluster, "berth", "statefulset/berth-postgres")).unwrap();

    postgres.query("CREATE DATABASE berth");
    let database = ("berth-postgres.berth.svc:5432", postgres.address().to_string());
    check_workloads(&cluster, &task, database).await;
}
