//! Makes seeded random changes across the whole file system, and checks that every way of copying a
//! sandbox keeps them all. `BERTH_LAYER_SEEDS` sets how many seeds are tried.

use std::collections::BTreeSet;

use super::*;

async fn script(sandbox: &Sandbox, argument: &str) -> String {
    let argv = ["python3", "-I", "-c", include_str!("change_files.py"), argument];
    let request = pb::ExecRequest { argv: argv.map(String::from).into(), ..Default::default() };
    let result = sandbox.try_exec(request).await.unwrap();
    assert!(result.exit_code == 0 && !result.truncated, "{}", result.stderr);
    result.stdout
}

async fn assert_has(sandbox: &Sandbox, expected: &str, when: &str) {
    let found = script(sandbox, "describe").await;
    let [found, expected] = [&found, expected].map(|text| BTreeSet::from_iter(text.lines()));
    let missing = Vec::from_iter(expected.difference(&found));
    let extra = Vec::from_iter(found.difference(&expected));
    assert!(
        missing.is_empty() && extra.is_empty(),
        "{when}: missing {missing:#?}, extra {extra:#?}"
    );
}

#[tokio::test]
async fn a_fork_a_wake_and_a_rewind_are_identical_to_their_source() {
    let seeds = std::env::var("BERTH_LAYER_SEEDS").map_or(2, |count| count.parse().unwrap());
    let service = Launch::sandbox().start().await;
    let request = pb::CreateSandboxRequest {
        image: "berth-test-terminal".into(),
        user: "root".into(),
        ..Default::default()
    };
    for seed in 0..seeds {
        let source = service.sandbox("source").create_with(request.clone()).await;
        let pristine = script(&source, "describe").await;
        script(&source, &format!("{seed}-first")).await;
        let first = script(&source, "describe").await;
        assert_ne!(first, pristine);
        let saved = snapshot(&source, &format!("first-{seed}")).await.unwrap();

        let fork =
            pb::ForkSandboxRequest { sandbox_id: source.id.clone(), new_sandbox_id: "fork".into() };
        service.sandboxes().fork_sandbox(fork).await.unwrap();
        let fork = service.sandbox("fork");
        assert_has(&fork, &first, &format!("seed {seed}, forked")).await;

        script(&fork, &format!("{seed}-second")).await;
        let second = script(&fork, "describe").await;
        fork.park().await;
        assert_has(&fork, &second, &format!("seed {seed}, woken")).await;
        restore(&fork, &saved.snapshot_id).await.unwrap();
        assert_has(&fork, &first, &format!("seed {seed}, rewound")).await;
        tokio::join!(source.delete(), fork.delete());
    }
}
