//! Tests when the clouds' chains of credentials are asked, and what happens when they fail.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use axum::http::StatusCode;
use berth_api::v1::ModelFailure;
use berth_api::v1::event::Kind;
use berth_tests::{Launch, Port, Service, command, eventually, unique_name};
use futures::future::join_all;
use serde_json::json;

use super::stand_in::{AWS_SECRET, HOUR, KEY, StandIn, TOKEN};
use super::{MODELS, ask, output};
use crate::models::{events, named, run};
use crate::sessions::Chat;

const ADVICE: [&str; 4] = ["aws sso login", "gcloud auth", "az login", "az login"];

fn launch(stand_in: &StandIn) -> Launch {
    Launch::orchestrator_alone().envs(stand_in.env())
}

async fn failures(berth: &Service, session: &str) -> Vec<ModelFailure> {
    let failure = |event| match event {
        Kind::ModelCallFailed(failed) => Some(failed.failure()),
        _ => None,
    };
    events(berth, session).await.into_iter().filter_map(failure).collect()
}

async fn assert_each_fails_at_once(berth: &Service) {
    for (model, advice) in MODELS.into_iter().zip(ADVICE) {
        let session = unique_name();
        let error = run(berth, &session, named(model), "Go").await.error;
        assert!(error.contains("cannot get credentials") && error.contains(advice), "{error}");
        let failures = failures(berth, &session).await;
        assert!(
            matches!(failures[..], [ModelFailure::Permanent | ModelFailure::Unreachable]),
            "{error}"
        );
    }
}

async fn assert_each_answers(berth: &Service) {
    for model in MODELS {
        assert_eq!(output(&ask(berth, model).await), "Here");
    }
}

#[tokio::test]
async fn a_chain_is_asked_once_and_only_when_its_provider_is_called() {
    let stand_in = StandIn::start(HOUR).await;
    let berth = launch(&stand_in).start().await;
    let mut doctor = command("berth");
    let database = format!("sqlite://{}/doctor.db", stand_in.home.path().display());
    doctor.args(["doctor", "--database", &database, "--sandbox"]);
    let closed = Port::reserve();
    doctor.arg(format!("http://{}", closed.address())).envs(stand_in.env());
    let said = String::from_utf8(doctor.output().await.unwrap().stdout).unwrap();
    assert!(said.contains("/anthropic/v1/messages, with AWS's credential chain"), "{said}");
    assert_eq!(stand_in.clouds().token_requests, 0);

    for (count, model) in (1..).zip(MODELS) {
        let burst = join_all([(); 4].map(|()| ask(&berth, model))).await;
        assert!(burst.iter().all(|response| output(response) == "Here"));
        assert_eq!(stand_in.clouds().token_requests, count, "{model}");
    }
}

#[tokio::test]
async fn a_revoked_token_is_replaced_and_a_refused_one_is_masked() {
    let stand_in = StandIn::start(HOUR).await;
    let berth = launch(&stand_in).flag("log-level", "trace").start().await;
    assert_each_answers(&berth).await;
    stand_in.clouds().expiries.clear();
    stand_in.clouds().generation += 1;
    assert_each_answers(&berth).await;

    stand_in.clouds().is_forbidden = true;
    for model in MODELS {
        let error = ask(&berth, model).await.error;
        assert!(error.contains("[hidden] is not welcome. Check that the identity"), "{error}");
    }
    let logs = berth.logs();
    let leak = logs.lines().find(|line| line.contains(TOKEN) || line.contains(AWS_SECRET));
    assert_eq!(leak, None);
}

#[tokio::test]
async fn an_outage_of_a_token_service_is_retried() {
    let stand_in = StandIn::start(HOUR).await;
    let berth = launch(&stand_in).start().await;
    for model in MODELS {
        stand_in.clouds().token_status = Some(StatusCode::SERVICE_UNAVAILABLE);
        let id = Chat::new(&berth, &unique_name()).create().await.id;
        let recover = async {
            let failure = eventually("a failure", async || failures(&berth, &id).await.pop()).await;
            stand_in.clouds().token_status = None;
            failure
        };
        let (response, failure) = tokio::join!(run(&berth, &id, named(model), "Go"), recover);
        assert_eq!((output(&response), failure), ("Here", ModelFailure::Transient));
    }
}

#[tokio::test]
async fn refused_credentials_fail_at_once_and_work_once_they_are_fixed() {
    let stand_in = StandIn::start(HOUR).await;
    let berth = launch(&stand_in).start().await;
    stand_in.clouds().token_status = Some(StatusCode::FORBIDDEN);
    assert_each_fails_at_once(&berth).await;
    stand_in.clouds().token_status = None;
    assert_each_answers(&berth).await;
}

#[tokio::test]
async fn a_machine_with_no_credentials_fails_at_once_and_a_login_needs_no_restart() {
    let (stand_in, closed) = (StandIn::start(HOUR).await, Port::reserve());
    let home = stand_in.home.path();
    let mut variables = stand_in.env();
    variables.retain(|(name, _)| *name != "AWS_CONTAINER_CREDENTIALS_FULL_URI");
    let launch = Launch::orchestrator_alone().envs(variables);
    let launch = launch.env("GCE_METADATA_HOST", closed.address()).env("PATH", home.display());
    let berth = launch.env("AZURE_TOKEN_CREDENTIALS", "dev").start().await;
    assert_each_fails_at_once(&berth).await;

    let write = |name, text: String| {
        let path = home.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o700)).unwrap();
    };
    write(".aws/credentials", profile("default", "ID"));
    let login = json!({
        "type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c",
        "token_uri": format!("http://{}/google/token", stand_in.address),
    });
    write(".config/gcloud/application_default_credentials.json", login.to_string());
    let expiry = SystemTime::UNIX_EPOCH.elapsed().unwrap() + HOUR;
    let token =
        json!({ "accessToken": KEY, "expires_on": expiry.as_secs(), "tokenType": "Bearer" });
    write("az", format!("#!/bin/sh\necho '{token}'"));
    assert_each_answers(&berth).await;
}

fn profile(name: &str, id: &str) -> String {
    format!(
        "[{name}]\naws_access_key_id = {id}\naws_secret_access_key = {AWS_SECRET}\n\
         aws_session_token = {KEY}\n"
    )
}

#[tokio::test]
async fn a_table_signs_with_its_own_profile_and_region_and_not_the_variables() {
    let stand_in = StandIn::start(HOUR).await;
    let [profiles, config] = ["profiles", "berth.toml"].map(|it| stand_in.home.path().join(it));
    fs::write(&profiles, profile("models", "PROFILE")).unwrap();
    let table = format!(
        "[providers.far]\ncloud = 'bedrock'\nregion = 'ap-south-1'\nprofile = 'models'\n\
         base_url = 'http://{}/anthropic'",
        stand_in.address
    );
    fs::write(&config, table).unwrap();
    let launch = launch(&stand_in).flag("config", config.display());
    let launch = launch.env("AWS_SHARED_CREDENTIALS_FILE", profiles.display()).envs([
        ("AWS_ACCESS_KEY_ID", "VARIABLE"),
        ("AWS_SECRET_ACCESS_KEY", AWS_SECRET),
        ("AWS_SESSION_TOKEN", KEY),
    ]);
    let berth = launch.start().await;
    for (model, id, region) in [("far/m", "PROFILE", "ap-south-1"), ("bedrock/m", "VARIABLE", "eu")]
    {
        assert_eq!(output(&ask(&berth, model).await), "Here");
        let call = stand_in.clouds().accepted.pop().unwrap();
        let signature = call.headers["authorization"].to_str().unwrap();
        assert!(signature.contains(id) && signature.contains(region), "{signature}");
    }
}

#[tokio::test]
async fn a_containers_credentials_do_not_go_through_a_proxy() {
    let (stand_in, proxy) = (StandIn::start(HOUR).await, Port::reserve());
    let mut variables = stand_in.env();
    variables.retain(|(name, _)| !name.ends_with("_PROXY"));
    let launch = Launch::orchestrator_alone().envs(variables);
    let berth = launch.env("ALL_PROXY", format!("http://{}", proxy.address())).start().await;
    // The model's own call does use the proxy, which is not listening.
    let error = ask(&berth, MODELS[0]).await.error;
    assert!(error.contains("cannot reach"), "{error}");
    assert_eq!(stand_in.clouds().token_requests, 1);
}

#[tokio::test]
async fn a_session_that_has_had_replies_waits_for_credentials_after_a_restart() {
    let stand_in = StandIn::start(HOUR).await;
    let profiles = stand_in.home.path().join("profiles");
    fs::write(&profiles, profile("default", "ID")).unwrap();
    let mut variables = stand_in.env();
    variables.retain(|(name, _)| *name != "AWS_CONTAINER_CREDENTIALS_FULL_URI");
    let launch = Launch::orchestrator_alone().envs(variables);
    let mut berth = launch.env("AWS_SHARED_CREDENTIALS_FILE", profiles.display()).start().await;
    output(&run(&berth, "s", named(MODELS[0]), "One").await);

    fs::remove_file(&profiles).unwrap();
    berth.restart().await;
    let recover = async {
        eventually("a failure", async || failures(&berth, "s").await.pop()).await;
        fs::write(&profiles, profile("default", "ID")).unwrap();
    };
    let (response, ()) = tokio::join!(run(&berth, "s", named(MODELS[0]), "Two"), recover);
    assert_eq!(output(&response), "Here");
}
