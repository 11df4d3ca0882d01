//! Tests building images from setups, pulling images, and which tenants may use them.

use std::collections::HashMap;
use std::process::Command;

use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::sandbox::v1 as pb;
use berth_api::sandbox::v1::prepare_image_response::Update;
use berth_tests::{Launch, Service, docker, eventually, reason};
use futures::TryStreamExt;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{MAKE_WHEEL, metric, sweeping};

const BUSYBOX: &str = "berth-test-busybox";

/// Gives an image package sources of its own, so that building on it needs no network.
const MAKE_REPOSITORY: &str = r#"
mkdir -p /repository/hello/DEBIAN /repository/hello/usr/share; cd /repository
echo 'from apt' > hello/usr/share/hello
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: test\n' |
    tee Packages > hello/DEBIAN/control
dpkg-deb --build hello hello.deb
printf 'Filename: ./hello.deb\nSize: %s\nSHA256: %s\n' $(stat -c %s hello.deb) $(sha256sum < hello.deb | cut -c-64) >> Packages
rm -f /etc/apt/sources.list.d/*
echo 'deb [trusted=yes] file:/repository ./' > /etc/apt/sources.list
printf '[global]\nno-index = true\nfind-links = /repository\n' > /etc/pip.conf
"#;

fn script(script: &str) -> Option<pb::Setup> {
    Some(pb::Setup { script: script.into(), ..Default::default() })
}

fn on(image: &str, setup: Option<pb::Setup>) -> pb::CreateSandboxRequest {
    pb::CreateSandboxRequest { image: image.into(), setup, ..Default::default() }
}

/// The steps, the log and the image's id.
pub async fn prepare(
    service: &Service,
    image: &str,
    setup: Option<pb::Setup>,
) -> (Vec<String>, String, String) {
    let request = pb::PrepareImageRequest { image: image.into(), setup };
    let mut updates = service.sandboxes().prepare_image(request).await.unwrap().into_inner();
    let (mut steps, mut log, mut id) = <(Vec<_>, String, String)>::default();
    while let Some(response) = updates.try_next().await.unwrap() {
        match response.update.unwrap() {
            Update::Step(step) => steps.push(step),
            Update::Log(more) => log += &more,
            Update::Image(image) => id = image.image_id,
        }
    }
    (steps, log, id)
}

#[tokio::test]
async fn packages_and_a_script_are_added_in_order_with_progress() {
    let service =
        sweeping().flag("build-network", "none").flag("build-env", "MIRROR=near").start().await;
    let (_, _, base) =
        prepare(&service, "", script(&format!("{MAKE_REPOSITORY}{MAKE_WHEEL}"))).await;
    let setup = Some(pb::Setup {
        apt: vec!["hello".into()],
        pip: vec!["greeting>=1; python_version > '3'".into()],
        script: "cp /usr/share/hello /opt/copy\r\necho \"$(id -un) by $MIRROR\"\r\n".into(),
        ..Default::default()
    });
    let (steps, log, _) = prepare(&service, &base, setup.clone()).await;
    assert_eq!(steps, ["apt", "pip", "script", "commit"]);
    assert!(log.ends_with("root by near\n"), "{log}");

    let sandbox = service.sandbox("a").create_with(on(&base, setup)).await;
    let check =
        "cat /opt/copy; python3 -c 'import greeting; print(greeting.WORD)'; echo \"[$MIRROR]\"";
    assert_eq!(sandbox.sh(check).await, "from apt\nhello\n[]");
    assert_eq!(metric(&service, "berth_sandbox_builds_total").await, 2.0);
}

#[tokio::test]
async fn each_package_manager_is_run_and_one_that_cannot_be_installed_is_named() {
    let service = sweeping().flag("build-network", "none").start().await;
    let managers = r#"for name in npm cargo gem go; do
        printf '#!/bin/sh\necho %s "$@" >> /calls\n' $name > /bin/$name
        chmod +x /bin/$name; done"#;
    let (_, _, base) = prepare(&service, BUSYBOX, script(managers)).await;
    let setup = Some(pb::Setup {
        npm: vec!["a@1".into()],
        cargo: vec!["b@2".into()],
        gem: vec!["c:3".into()],
        go: vec!["d".into(), "e@v4".into()],
        ..Default::default()
    });
    let sandbox = service.sandbox("a").create_with(on(&base, setup.clone())).await;
    assert_eq!(
        Vec::from_iter(sandbox.sh("cat /calls").await.lines()),
        [
            "npm install --global --cache /tmp/npm-cache -- a@1",
            "cargo install --root /usr/local -- b@2",
            "gem install --no-document c:3",
            "go install d@latest",
            "go install e@v4",
        ]
    );
    let refusal = service.sandbox("b").try_create(on(BUSYBOX, setup)).await.unwrap_err();
    assert!(refusal.message().contains("the image has no npm"), "{refusal}");
}

#[tokio::test]
async fn a_setup_is_built_once_for_each_tenant_and_removed_when_unused() {
    let mut service = sweeping().flag("build-network", "none").start().await;
    let setup = || script("cat /proc/sys/kernel/random/uuid > /build");
    let build_of = async |sandbox: berth_tests::Sandbox| {
        let build = sandbox.clone().create_with(on(BUSYBOX, setup())).await.sh("cat /build").await;
        sandbox.delete().await;
        build
    };
    let (first, second) =
        tokio::join!(build_of(service.sandbox("a")), build_of(service.sandbox("b")));
    assert_eq!(first, second);
    service.restart().await;
    assert_eq!(build_of(service.sandbox("c")).await, first);

    let stranger = service.sandbox("a").of_tenant("other");
    assert_ne!(build_of(stranger.clone()).await, first);
    let (steps, _, id) = prepare(&service, BUSYBOX, setup()).await;
    assert_eq!(steps, [""; 0]);
    assert_eq!(reason(stranger.try_create(on(&id, None)).await), "IMAGE_UNAVAILABLE");

    service.sandbox("parked").create_with(on(BUSYBOX, setup())).await.park().await;
    service.set_flag("quarantine", "0s");
    service.restart().await;
    let filter = format!("--filter=label=berth.built-by={}", service.instance());
    let only_the_used =
        async || (docker(&["images", "--quiet", "--no-trunc", &filter]) == id).then_some(());
    eventually("the unused image to go", only_the_used).await;
}

#[tokio::test]
async fn a_failing_step_is_named_with_the_end_of_its_log() {
    let mut service = Launch::sandbox().flag("build-network", "none").start().await;
    let failing = on(BUSYBOX, script("seq 5000; echo the cause; (exit 3); echo unreached"));
    let refusal = service.sandbox("a").try_create(failing).await.unwrap_err();
    assert!(refusal.message().contains("script step exited with status 3"), "{refusal}");
    assert!(refusal.message().ends_with("5000\nthe cause\n"), "{refusal}");

    service.set_flag("build-timeout", "1s");
    service.restart().await;
    let endless = service.sandbox("a").try_create(on(BUSYBOX, script("sleep 600"))).await;
    assert!(endless.unwrap_err().message().contains("--build-timeout"));
    assert_eq!((service.containers(), service.volumes()), (vec![], vec![]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_image_is_pulled_with_the_credentials_for_its_registry() {
    let auth_file = tempfile::NamedTempFile::new().unwrap();
    let launch = Launch::sandbox().flag("pull", "missing");
    let service = launch.flag("registry-auth-file", auth_file.path().display()).start().await;
    let registry = start_registry(&service, Some("me:right")).await;
    let log_in = |login: &str| {
        let config = json!({"auths": {&registry: {"auth": BASE64_STANDARD.encode(login)}}});
        std::fs::write(&auth_file, config.to_string()).unwrap();
    };
    let image = format!("{registry}/private");

    log_in("me:wrong");
    let refusal = service.sandbox("a").try_create(on(&image, None)).await.unwrap_err();
    assert!(refusal.message().contains("--registry-auth-file"), "{refusal}");
    log_in("me:right");
    let (steps, log, _) = prepare(&service, &image, None).await;
    assert_eq!(steps, ["pull"]);
    assert!(log.contains("Downloaded newer image"), "{log}");
    assert_eq!(
        service.sandbox("a").create_with(on(&image, None)).await.sh("echo $ORIGIN").await,
        "registry"
    );
}

/// A service with the operator's credentials for a registry, and that registry's address.
async fn logged_in(auth_file: &tempfile::NamedTempFile) -> (Service, String) {
    let launch = Launch::sandbox().flag("pull", "missing").flag("build-network", "none");
    let service = launch.flag("registry-auth-file", auth_file.path().display()).start().await;
    let registry = start_registry(&service, Some("me:right")).await;
    let config = json!({"auths": {&registry: {"auth": BASE64_STANDARD.encode("me:right")}}});
    std::fs::write(auth_file, config.to_string()).unwrap();
    (service, registry)
}

/// Whether the tenant can create the sandbox. A refusal must be about the image.
async fn runs(service: &Service, tenant: &str, request: pb::CreateSandboxRequest) -> bool {
    let sandbox = service.sandbox("probe").of_tenant(tenant);
    let created = sandbox.try_create(request).await;
    if created.is_err() {
        assert_eq!(reason(created), "IMAGE_UNAVAILABLE");
        return false;
    }
    sandbox.delete().await;
    true
}

#[tokio::test(flavor = "multi_thread")]
async fn a_private_image_is_only_for_the_tenants_that_it_is_granted_to() {
    let auth_file = tempfile::NamedTempFile::new().unwrap();
    let (mut service, registry) = logged_in(&auth_file).await;
    let image = format!("{registry}/acme/private");
    let refusal = service.sandbox("a").of_tenant("acme").try_create(on(&image, None)).await;
    assert!(refusal.unwrap_err().message().contains("--grant-image acme="));

    // From here on the engine has the image.
    let (_, _, id) = prepare(&service, &image, None).await;
    let digest = docker(&["image", "inspect", "--format={{index .RepoDigests 0}}", &image]);
    let names = [&image, &digest, &id, &id["sha256:".len()..][..12]];
    let assert_only_for = async |service: &Service, owner: &str, stranger: &str| {
        for name in names {
            assert!(runs(service, owner, on(name, None)).await, "{owner} {name}");
            assert!(!runs(service, stranger, on(name, None)).await, "{stranger} {name}");
            assert!(!runs(service, stranger, on(name, script("true"))).await, "{stranger} {name}");
        }
    };
    assert_only_for(&service, "default", "acme").await;

    // It stays private when the service no longer has the credentials that it was pulled with.
    let login = std::fs::read(&auth_file).unwrap();
    std::fs::write(&auth_file, r#"{"auths": {}}"#).unwrap();
    assert!(!runs(&service, "acme", on(&image, None)).await);
    std::fs::write(&auth_file, login).unwrap();

    docker(&["rmi", &image]);
    service.set_flag("grant-image", format!("acme={registry}/acme"));
    service.restart().await;
    assert!(!runs(&service, "default", on(&image, None)).await);
    assert_only_for(&service, "acme", "default").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn public_and_locally_built_images_need_no_grant() {
    let mut service = Launch::sandbox().flag("pull", "missing").start().await;
    let public = format!("{}/public", start_registry(&service, None).await);
    assert!(runs(&service, "acme", on(&public, None)).await);
    service.restart().await;
    assert!(runs(&service, "other", on(&public, None)).await);
    assert!(runs(&service, "other", on(BUSYBOX, None)).await);

    service.set_flag("grant-image", format!("acme={BUSYBOX}"));
    service.restart().await;
    assert!(runs(&service, "acme", on(BUSYBOX, None)).await);
    assert!(!runs(&service, "other", on(BUSYBOX, None)).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_private_image_cannot_be_obtained_by_claiming_its_id_in_another_registry() {
    let launch = Launch::sandbox().flag("pull", "missing");
    let auth_file = tempfile::NamedTempFile::new().unwrap();
    let service = launch.flag("registry-auth-file", auth_file.path().display()).start().await;
    let blobs = busybox_blobs(&service);
    let (private, own) = (serve(blobs.clone(), Some("me:right")).await, serve(blobs, None).await);
    let config = json!({"auths": {&private: {"auth": BASE64_STANDARD.encode("me:right")}}});
    std::fs::write(&auth_file, config.to_string()).unwrap();
    assert!(runs(&service, "default", on(&format!("{private}/tool"), None)).await);
    assert!(!runs(&service, "other", on(&format!("{own}/tool"), None)).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pulled_image_stays_private_on_an_engine_that_does_not_say_what_it_pulled() {
    let auth_file = tempfile::NamedTempFile::new().unwrap();
    let (operator, registry) = logged_in(&auth_file).await;
    let image = format!("{registry}/private");
    let (_, _, id) = prepare(&operator, &image, None).await;

    // The containerd image store behaves like this. This service has never had the credentials.
    let descriptor = json!({"mediaType": MANIFEST_TYPE});
    let engine = super::discarded_limits::engine_saying("/json", "/Descriptor", descriptor).await;
    let service = Launch::sandbox().env("DOCKER_HOST", engine).start().await;
    let stranger = service.sandbox("a").of_tenant("other");
    let try_prepare = async |image: &str| {
        let request =
            stranger.request(pb::PrepareImageRequest { image: image.into(), setup: None });
        stranger.client().prepare_image(request).await?.into_inner().try_collect::<Vec<_>>().await
    };
    assert_eq!(reason(try_prepare(&image).await), "IMAGE_UNAVAILABLE");
    assert_eq!(reason(try_prepare(&id).await), "IMAGE_UNAVAILABLE");
    try_prepare(BUSYBOX).await.unwrap();
}

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// Serves busybox under every name on loopback, and returns the address.
async fn start_registry(service: &Service, login: Option<&str>) -> String {
    serve(busybox_blobs(service), login).await
}

fn busybox_blobs(service: &Service) -> HashMap<String, Vec<u8>> {
    let owner = format!("--label=berth.instance={}", service.instance());
    let container = docker(&["create", &owner, "--memory=32m", "--pids-limit=16", BUSYBOX]);
    let layer = Command::new("docker").args(["export", &container]).output().unwrap().stdout;
    let digest = |blob: &[u8]| format!("sha256:{}", hex::encode(Sha256::digest(blob)));
    let config = json!({
        "os": "linux",
        "architecture": docker(&["image", "inspect", "--format={{.Architecture}}", BUSYBOX]),
        // The label makes the harness remove the image.
        "config": {"Env": ["PATH=/bin", "ORIGIN=registry"], "Labels": {"berth.built-by": service.instance()}},
        "rootfs": {"type": "layers", "diff_ids": [digest(&layer)]},
    });
    let config = config.to_string().into_bytes();
    let describe = |kind, blob: &[u8]| json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "size": blob.len(), "digest": digest(blob)});
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": describe("config.v1+json", &config),
        "layers": [describe("layer.v1.tar", &layer)],
    });
    let manifest = manifest.to_string().into_bytes();
    let mut blobs =
        HashMap::from([(String::new(), Vec::new()), ("latest".into(), manifest.clone())]);
    blobs.extend([manifest, config, layer].map(|blob| (digest(&blob), blob)));
    blobs
}

async fn serve(blobs: HashMap<String, Vec<u8>>, login: Option<&str>) -> String {
    let expected = login.map(|login| format!("Basic {}", BASE64_STANDARD.encode(login)));
    let answer = move |uri: Uri, headers: HeaderMap| {
        let allowed = expected.as_ref().is_none_or(|expected| {
            headers.get(AUTHORIZATION).is_some_and(|given| given == expected)
        });
        std::future::ready(match blobs.get(uri.path().rsplit('/').next().unwrap()) {
            _ if !allowed => {
                (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Basic realm=\"test\"")])
                    .into_response()
            }
            Some(blob) => ([(CONTENT_TYPE, MANIFEST_TYPE)], blob.clone()).into_response(),
            None => StatusCode::NOT_FOUND.into_response(),
        })
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    address
}
