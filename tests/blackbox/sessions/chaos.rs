//! The short form of the chaos command.

#[tokio::test]
async fn a_few_random_faults_lose_no_turn_repeat_no_command_and_leak_no_container() {
    let mut chaos = tokio::process::Command::new(env!("CARGO_BIN_EXE_chaos"));
    let output =
        chaos.args(["faults", "--count=14", "--sessions=3", "--seed=1"]).output().await.unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{stdout}{stderr}");
}
