//! Tests what both servers have in common: health checks, reflection, limits and shutdown.

use std::process::Command;

use berth_api::{sandbox::v1::GetSandboxRequest, v1::GetSessionRequest};
use berth_shared::{MAX_MESSAGE_BYTES, status};
use berth_tests::{Launch, Service, Signal, eventually, run, tool};
use tonic::{Code, Request, Streaming};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
    health_client::HealthClient,
};

#[tokio::test]
async fn each_server_lists_its_own_services_and_no_others() {
    for (launch, own, foreign) in [
        (Launch::sandbox(), "berth.sandbox.v1.SandboxService", "berth.v1."),
        (Launch::orchestrator_alone(), "berth.v1.SessionService", "berth.sandbox."),
    ] {
        let service = launch.start().await;
        let grpcurl = |arguments: &[&str]| {
            let target = ["-plaintext", &service.address().to_string()].map(String::from);
            run(Command::new(tool("grpcurl")).args(target).args(arguments))
        };
        let listed = grpcurl(&["list"]);
        for name in [own, "grpc.reflection.v1.", "grpc.reflection.v1alpha."] {
            assert!(listed.contains(name), "{name} is not in {listed}");
        }
        assert!(!listed.contains(foreign), "{listed}");
        assert!(grpcurl(&["grpc.health.v1.Health/Check"]).contains("\"SERVING\""));
        assert_eq!(service.health(own).await, Some(ServingStatus::Serving));
    }
}

#[tokio::test]
async fn an_oversized_request_is_refused_with_the_limit() {
    let huge = "x".repeat(MAX_MESSAGE_BYTES);
    let (sandbox, berth) =
        tokio::join!(Launch::sandbox().start(), Launch::orchestrator_alone().start());
    let to_sandbox = GetSandboxRequest { sandbox_id: huge.clone() };
    for refusal in [
        sandbox.sandboxes().get_sandbox(to_sandbox).await.unwrap_err(),
        berth
            .sessions()
            .get_session(GetSessionRequest { session_id: huge, ..Default::default() })
            .await
            .unwrap_err(),
    ] {
        assert_eq!(refusal.code(), Code::ResourceExhausted);
        assert_eq!(status::reason(&refusal).as_deref(), Some("REQUEST_TOO_LARGE"));
        assert!(refusal.message().contains("16 MiB"), "{refusal}");
    }
}

#[tokio::test]
async fn a_call_past_the_limit_is_refused_until_a_stream_ends_and_probes_still_answer() {
    let berth = Launch::orchestrator_alone().flag("max-calls", 1).start().await;
    let get = async || {
        let request = GetSessionRequest { session_id: "absent".into(), ..Default::default() };
        berth.sessions().get_session(request).await.unwrap_err()
    };
    let stream = berth.sessions().stream_turns(Request::new(Default::default())).await.unwrap();

    assert_eq!(status::reason(&get().await).as_deref(), Some("TOO_MANY_CALLS"));
    assert_eq!(watch_health(&berth).await.1, ServingStatus::Serving);

    drop(stream);
    eventually("room", async || (get().await.code() == Code::NotFound).then_some(())).await;
}

#[tokio::test]
async fn a_port_in_use_stops_startup_and_the_port_chosen_for_zero_is_reported() {
    let first = Launch::orchestrator_alone().flag("listen", "127.0.0.1:0").start().await;
    first.wait_for_log("listening address=127.0.0.1:").await;
    let logs = first.logs();
    let bound = logs.split_once("listening address=").unwrap().1.split(' ').next().unwrap();

    let said = Launch::orchestrator_alone().flag("listen", bound).refusal().await;
    assert!(said.contains(&format!("cannot listen on {bound}; choose another")), "{said}");
}

/// An open stream, which a server waits for when it stops.
async fn watch_health(service: &Service) -> (Streaming<HealthCheckResponse>, ServingStatus) {
    let watch = HealthClient::new(service.channel()).watch(HealthCheckRequest::default()).await;
    let mut stream = watch.unwrap().into_inner();
    let first = stream.message().await.unwrap().unwrap().status();
    (stream, first)
}

#[tokio::test]
async fn a_signal_turns_health_off_and_a_second_one_exits_at_once() {
    for launch in [Launch::sandbox(), Launch::orchestrator_alone()] {
        let mut service = launch.flag("shutdown-timeout", "1h").start().await;
        let (mut watch, _) = watch_health(&service).await;

        service.signal(Signal::SIGTERM);
        assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
        assert_eq!(service.health("").await, Some(ServingStatus::NotServing));
        assert_eq!(service.health("liveness").await, Some(ServingStatus::Serving));

        service.signal(Signal::SIGINT);
        assert_eq!(service.wait().await.code(), Some(130));
    }
}

#[tokio::test]
async fn a_call_that_never_ends_is_cut_off_at_the_deadline() {
    for launch in [Launch::sandbox(), Launch::orchestrator_alone()] {
        let mut service = launch.flag("shutdown-timeout", "200ms").start().await;
        let _open = watch_health(&service).await;
        assert!(service.terminate().await.success());
        assert!(service.logs().contains("cutting off the calls"));
    }
}
