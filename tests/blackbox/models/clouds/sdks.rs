//! Compares Berth's requests to each cloud with those of the vendor's official SDK.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use berth_tests::{Launch, Service, isolated, repository, tool};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::stand_in::{AWS_SECRET, CREDENTIAL_HEADERS, Call, HOUR, KEY, StandIn};
use super::{MODELS, ask, output};

struct Sdk {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Sdk {
    fn start(variables: Vec<(&str, String)>) -> Self {
        let mut command = Command::from(isolated(tool("python")));
        command.arg(repository().join("tests/blackbox/models/clouds/sdk.py")).envs(variables);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { process, answers }
    }

    async fn ask(&mut self, order: Value) -> String {
        let input = self.process.stdin.as_mut().unwrap();
        input.write_all(format!("{order}\n").as_bytes()).await.unwrap();
        let answer = self.answers.next_line().await.unwrap();
        answer.expect("sdk.py failed; tests/tools/install installs its packages")
    }

    /// Checks a Signature Version 4, if the call has one.
    async fn verify(&mut self, call: &Call) {
        let header = |name: &str| call.headers.get(name).map_or("", |it| it.to_str().unwrap());
        let Some((_, rest)) = header("authorization").split_once("SignedHeaders=") else { return };
        let (names, signature) = rest.split_once(", Signature=").unwrap();
        let headers = BTreeMap::from_iter(names.split(';').map(|name| (name, header(name))));
        assert!(headers.contains_key("host") && headers.contains_key("x-amz-security-token"));
        let url = format!("http://{}{}", header("host"), call.uri);
        let body = str::from_utf8(&call.body).unwrap();
        let order = json!({ "url": url, "headers": headers, "body": body, "secret": AWS_SECRET });
        assert_eq!(self.ask(order).await, signature);
    }
}

/// The address, credentials and body. Of a signature, which covers the time, only the key's id and
/// its scope.
fn essentials(call: &Call) -> Value {
    let credentials = CREDENTIAL_HEADERS.map(|name| {
        let value = call.headers.get(name)?.to_str().unwrap();
        let scope = value.split(", ").next().unwrap().split('/');
        let is_date = |part: &&str| part.len() == 8 && part.bytes().all(|b| b.is_ascii_digit());
        Some(Vec::from_iter(scope.filter(|part| !is_date(part))).join("/"))
    });
    json!({
        // The SDK's Azure client insists on naming the version that the path already has.
        "uri": call.uri.trim_end_matches("?api-version=v1"),
        "credentials": credentials,
        "body": serde_json::from_slice::<Value>(&call.body).unwrap(),
    })
}

/// Has both call `model`, and returns what they agree on.
async fn compare(stand_in: &StandIn, berth: &Service, sdk: &mut Sdk, model: &str) -> Value {
    assert_eq!(output(&ask(berth, model).await), "Here");
    let ours = stand_in.clouds().accepted.pop().unwrap();

    // The SDK gets the conversation alone, and decides where the rest goes.
    let mut fields: BTreeMap<String, Value> = serde_json::from_slice(&ours.body).unwrap();
    fields.retain(|name, _| !["model", "stream", "anthropic_version"].contains(&name.as_str()));
    let (provider, name) = model.split_once('/').unwrap();
    let order = json!({ "provider": provider, "model": name, "fields": fields });
    assert_eq!(sdk.ask(order).await, "Here");
    let theirs = stand_in.clouds().accepted.pop().unwrap();

    assert_eq!(essentials(&ours), essentials(&theirs), "{model}");
    sdk.verify(&theirs).await;
    sdk.verify(&ours).await;
    essentials(&ours)
}

#[tokio::test]
async fn berth_and_the_sdks_send_the_same_requests_before_and_after_a_token_expires() {
    let stand_in = StandIn::start(Duration::from_secs(6)).await;
    let mut sdk = Sdk::start(stand_in.env());
    let berth = Launch::orchestrator_alone().envs(stand_in.env()).start().await;
    let mut first = Vec::new();
    for model in MODELS {
        first.push(compare(&stand_in, &berth, &mut sdk, model).await);
    }

    let expiry = {
        let mut clouds = stand_in.clouds();
        clouds.generation += 1;
        clouds.token_life = HOUR;
        *clouds.expiries.values().max().unwrap() + Duration::from_secs(1)
    };
    tokio::time::sleep(expiry.duration_since(SystemTime::now()).unwrap_or_default()).await;
    for (model, first) in MODELS.into_iter().zip(first) {
        let second = compare(&stand_in, &berth, &mut sdk, model).await;
        assert_ne!(first["credentials"], second["credentials"], "{model}");
    }
    assert_eq!(stand_in.clouds().refusals, 0, "an expired token was sent");
}

#[tokio::test]
async fn berth_and_the_sdks_send_a_key_in_the_same_way() {
    let stand_in = StandIn::start(HOUR).await;
    let mut variables = stand_in.env();
    let keys = ["AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_FOUNDRY_API_KEY", "AZURE_OPENAI_API_KEY"];
    variables.extend(keys.map(|name| (name, KEY.to_owned())));
    let mut sdk = Sdk::start(variables.clone());
    let berth = Launch::orchestrator_alone().envs(variables).start().await;
    for model in MODELS.into_iter().filter(|model| !model.starts_with("vertex")) {
        compare(&stand_in, &berth, &mut sdk, model).await;
    }
    assert_eq!(stand_in.clouds().token_requests, 0);
}
