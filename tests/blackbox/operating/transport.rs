//! Tests TLS, and how the orchestrator authenticates to a sandbox service.

use berth_api::{
    sandbox::v1::{GetNodeRequest, sandbox_service_client::SandboxServiceClient},
    v1::{ListSessionsRequest, session_service_client::SessionServiceClient},
};
use berth_shared::client::Credentials;
use berth_tests::{Certificates, Launch, Service};
use tonic::Code;

use crate::one_task::OneTask;

async fn ask(sandbox: &Service, credentials: Credentials) -> Result<(), Code> {
    let mut client = SandboxServiceClient::new(sandbox.channel_as(&credentials));
    client.get_node(GetNodeRequest {}).await.map(drop).map_err(|status| status.code())
}

fn token(token: &str) -> Credentials {
    Credentials { token: Some(token.into()), ..Credentials::default() }
}

/// The refusal comes before the address is bound, so nothing is ever exposed.
#[tokio::test]
async fn both_servers_refuse_to_listen_on_the_network_without_authentication() {
    for launch in [Launch::sandbox(), Launch::orchestrator_alone()] {
        let said = launch.flag("listen", "0.0.0.0:0").refusal().await;
        assert!(said.contains("refusing to listen on 0.0.0.0:0") && said.contains("--insecure"));
    }
}

#[tokio::test]
async fn the_sandbox_service_accepts_each_of_its_tokens_and_no_other() {
    let sandbox = Launch::sandbox().env("BERTH_TOKEN", "old,new").start().await;
    assert_eq!(ask(&sandbox, token("old")).await, Ok(()));
    assert_eq!(ask(&sandbox, token("new")).await, Ok(()));
    assert_eq!(ask(&sandbox, token("other")).await, Err(Code::Unauthenticated));
    assert_eq!(ask(&sandbox, Credentials::default()).await, Err(Code::Unauthenticated));
}

#[tokio::test]
async fn a_task_runs_over_tls_and_mutual_tls_and_untrusted_clients_are_refused() {
    let (ours, theirs, task) = (Certificates::new(), Certificates::new(), OneTask::new().await);
    let sandbox =
        Launch::sandbox().tls(&ours).flag("tls-client-ca", ours.ca.display()).start().await;
    let berth = Launch::orchestrator(&sandbox)
        .envs(task.variables())
        .tls(&ours)
        .flag("sandbox-ca", ours.ca.display())
        .flag("sandbox-cert", ours.client_cert.display())
        .flag("sandbox-key", ours.client_key.display())
        .start()
        .await;
    task.run(berth.channel()).await;

    assert_eq!(ask(&sandbox, ours.mutual()).await, Ok(()));
    assert!(ask(&sandbox, ours.trust()).await.is_err(), "no certificate was admitted");
    let stranger = Credentials { ca: Some(ours.ca.clone()), ..theirs.mutual() };
    assert!(ask(&sandbox, stranger).await.is_err(), "another authority's client was admitted");

    let mut distrustful = SessionServiceClient::new(berth.channel_as(&theirs.trust()));
    let refusal = distrustful.list_sessions(ListSessionsRequest::default()).await.unwrap_err();
    assert!(refusal.message().contains("certificate"), "{refusal}");
}

#[tokio::test]
async fn a_bad_certificate_file_is_named_at_startup() {
    let certificates = Certificates::new();
    let Certificates { ca, server_key, client_key, .. } = &certificates;
    let serving = || Launch::orchestrator_alone().tls(&certificates);
    for (launch, expected) in [
        (serving().without("tls-key"), "needs its key too"),
        (serving().flag("tls-key", "absent.pem"), "cannot read the unencrypted private key absent"),
        (serving().flag("tls-key", ca.display()), "ca.crt holds no unencrypted private key"),
        (serving().flag("tls-cert", server_key.display()), "server.key holds no certificate"),
        (serving().flag("tls-key", client_key.display()), "cannot use --tls-cert and --tls-key"),
    ] {
        let said = launch.refusal().await;
        assert!(said.contains(expected), "{said}");
    }
}
