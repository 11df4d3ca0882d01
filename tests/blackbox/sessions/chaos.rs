//! Runs short versions of the `chaos` program's scenarios.

async fn chaos(arguments: &[&str]) -> String {
    let mut chaos = tokio::process::Command::new(env!("CARGO_BIN_EXE_chaos"));
    let output = chaos.args(arguments).output().await.unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout.into()
}

#[tokio::test]
async fn a_few_random_faults_lose_no_turn_repeat_no_command_and_leak_no_container() {
    let report = chaos(&["faults", "--count=14", "--sessions=3", "--seed=2"]).await;
    for fault in ["outages", "rate limits", "dropped model streams", "rejected histories"] {
        assert!(report.contains(fault), "{report}");
    }
}

#[tokio::test]
async fn a_rolling_restart_of_every_service_fails_no_turn() {
    chaos(&["rolling", "--rounds=1", "--sessions=3"]).await;
}

#[tokio::test]
async fn under_faults_200_due_times_give_200_sessions_and_every_webhook_arrives() {
    let report = chaos(&["schedules", "--seed=1"]).await;
    for count in [" 200 sessions\n", " 800 webhooks\n", "kills of an orchestrator"] {
        assert!(report.contains(count), "{report}");
    }
}
