//! Tests an engine that ignores a container's limits. A proxy alters the real engine's responses,
//! so no container really runs without limits.

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, Uri};
use berth_api::sandbox::v1 as pb;
use berth_tests::model::Model;
use berth_tests::{Launch, command, docker_socket, reason};
use serde_json::{Value, json};

use crate::sessions::obey;

/// Returns a `DOCKER_HOST` whose responses have `value` at `pointer`, for paths that end in `path`.
pub async fn engine_saying(path: &'static str, pointer: &'static str, value: Value) -> String {
    berth_shared::install_crypto_provider();
    let client = reqwest::Client::builder().unix_socket(docker_socket()).build().unwrap();
    let forward = move |method: Method, uri: Uri, body: Bytes| {
        let request = client.request(method, format!("http://engine{uri}"));
        let request = request.header(CONTENT_TYPE, "application/json").body(body);
        let value = value.clone();
        async move {
            let response = request.send().await.unwrap();
            let (status, mut body) = (response.status(), response.bytes().await.unwrap());
            if uri.path().ends_with(path)
                && let Ok(mut answer) = serde_json::from_slice::<Value>(&body)
                && let Some((parent, field)) = pointer.rsplit_once('/')
                && let Some(Value::Object(parent)) = answer.pointer_mut(parent)
            {
                parent.insert(field.into(), value);
                body = answer.to_string().into();
            }
            (status, [(CONTENT_TYPE, "application/json")], body)
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let host = format!("tcp://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(forward)).into_future());
    host
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sandbox_or_setup_without_its_limits_is_refused_and_the_doctor_says_why() {
    let model = Model::start(obey).await;
    let warning = "Your kernel does not support PIDs limit capabilities or the cgroup is not mounted. PIDs limit discarded.";
    for (path, pointer, value, why) in [
        ("/containers/create", "/Warnings", json!([warning]), "PIDs limit discarded"),
        ("/json", "/HostConfig/Memory", json!(0), "did not keep the limit on memory"),
        ("/json", "/HostConfig/PidsLimit", json!(null), "did not keep the limit on processes"),
        ("/json", "/HostConfig/CpuQuota", json!(0), "did not keep the limit on CPU"),
        ("/info", "/MemoryLimit", json!(false), "no support for a limit on memory"),
        ("/info", "/CgroupDriver", json!("none"), "without control groups"),
    ] {
        let host = engine_saying(path, pointer, value).await;
        let service = Launch::sandbox().env("DOCKER_HOST", host).start().await;
        for script in ["", "true"] {
            let setup = Some(pb::Setup { script: script.into(), ..Default::default() });
            let request = pb::CreateSandboxRequest { setup, ..Default::default() };
            assert_eq!(reason(service.sandbox("a").try_create(request).await), "LIMITS_DISCARDED");
        }
        assert_eq!((service.containers(), service.volumes()), (vec![], vec![]));

        let database = format!("--database=sqlite://{}/berth.db", service.data_dir().display());
        let mut doctor = command("berth");
        doctor.args([
            "doctor",
            "--model=anthropic/scripted",
            &database,
            "--sandbox",
            &service.url(),
        ]);
        let output = doctor.envs(model.env()).output().await.unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        let explains = |line: &str| line.starts_with("FAIL") && line.contains(why);
        assert!(!output.status.success() && said.lines().any(explains), "{said}");
    }
}
