//! Tests the CLI's commands for vaults, repositories and diffs.

use berth_tests::{
    Launch,
    model::{Model, Reply},
};

use super::{Finished, User, obedient};
use crate::secrets::{
    VALUE, labels,
    pushes::git_host,
    repositories::{origin, sh},
};

async fn set(user: &User, arguments: &str) -> Finished {
    let mut set = user.start(&format!("vaults set {arguments}"));
    set.types(&format!("{VALUE}\n"));
    set.finish().await
}

#[tokio::test]
async fn secrets_are_set_from_standard_input_listed_by_name_and_removed() {
    let user = User::of(Launch::orchestrator_alone()).await;
    set(&user, "work A").await.exited(1).said("no vault");
    user.ok("vaults create work").await;
    set(&user, "work A").await.exited(0);
    set(&user, "work B --variable").await.exited(0);
    let refusal = user.berth(&format!("vaults set work C={VALUE}")).await.exited(1);
    assert!(!refusal.said("standard input").stderr.contains(VALUE));

    user.ok("vaults unset work A").await;
    let shown = user.ok("vaults show work").await;
    let rows = shown.lines().map(|line| Vec::from_iter(line.split_whitespace().take(2)));
    assert_eq!(Vec::from_iter(rows), [["SECRET", "VARIABLE"], ["B", "yes"]]);
    assert_eq!(user.json("vaults list --json").await[0]["secrets"][0]["name"], "B");
    user.ok("vaults delete work").await;
    user.berth("vaults show work").await.exited(1).said("no vault");
}

#[tokio::test]
async fn a_run_starts_from_a_repository_and_its_diff_applies() {
    let ((origin, repository), model) = tokio::join!(origin(), Model::start(obedient));
    let sandbox = Launch::sandbox().flag("allow-private-range", "127.0.0.1/32");
    let user = User::with(sandbox, &model).await;
    user.ok("vaults create work").await;
    set(&user, "work GIT_TOKEN --repository-host 127.0.0.1").await.exited(0);
    set(&user, "work KEY --variable").await.exited(0);

    let from = format!("--repo {} --repo-ref side --repo-token-secret GIT_TOKEN", repository.url);
    let run = format!("run -s fix --vault work {from} '$ echo fixed >>kept; echo $KEY'");
    assert_eq!(labels(&user.ok(&run).await), "Result: <GIT_TOKEN>\n");
    std::fs::write(origin.path().join("fix.patch"), user.ok("diff fix").await).unwrap();
    let applied = sh(origin.path(), "git checkout -q side; git apply fix.patch; cat kept");
    assert_eq!(applied, "side\nfixed");

    user.ok("run -s plain hello").await;
    assert_eq!(user.ok("diff plain").await, "");
    user.berth("run --repo-ref main hello").await.exited(1).said("needs --repo URL");
}

#[tokio::test]
async fn a_diff_leaves_an_outcomes_baseline_alone() {
    let ((_origin, repository), model) = tokio::join!(origin(), Model::start(obedient));
    let sandbox = Launch::sandbox().flag("allow-private-range", "127.0.0.1/32");
    let user = User::with(sandbox, &model).await;
    user.ok("vaults create work").await;
    set(&user, "work GIT_TOKEN --repository-host 127.0.0.1").await.exited(0);
    let from = format!("--vault work --repo {} --repo-token-secret GIT_TOKEN", repository.url);
    let run = "run -s fix --check 'grep gutted kept' --protect kept --max-revisions 0";
    user.berth(&format!("{run} {from} '$ echo gutted > kept'")).await.exited(5);
    assert!(user.ok("diff fix").await.contains("+gutted"));
    user.berth(&format!("{run} again")).await.exited(5).said("[changed kept]");
}

#[tokio::test]
async fn the_guide_goes_from_a_token_to_a_pushed_branch() {
    let push = "git switch -qc fix-rounding; git commit -q --allow-empty -m Fix; git push -q";
    let model = Model::start(move |request| match request.last_result() {
        Some(_) => Reply::text("Pushed."),
        None => Reply::bash(push),
    });
    let (host, model) = tokio::join!(git_host(), model);
    let user = User::with(host.sandbox_service(), &model).await;
    let mut printed = String::new();
    for line in User::lines_of("docs/guides/push-a-branch.md") {
        let line =
            line.replace("github.com/acme", "github.com/git").replace("github.com", &host.name());
        printed = match line.strip_prefix("vaults set ") {
            Some(arguments) => set(&user, arguments).await.exited(0).stdout,
            None => user.ok(&line).await,
        };
    }
    let pushed = sh(host.path(), "git -C git/shop.git log -1 --format='%s by %an' fix-rounding");
    assert_eq!(pushed, "Fix by Ada Lovelace");
    let is_push =
        |line: &str| line.contains("/git/shop.git/git-receive-pack") && line.ends_with("200");
    assert!(printed.lines().any(is_push), "{printed}");
    assert!(user.ok("vaults show work").await.contains(&host.name()));
    assert!(set(&user, "work GIT_TOKEN").await.exited(0).stdout.contains(&host.name()));
    sh(host.path(), "printf another >token");
    user.berth("exec fix git fetch").await.exited(128).said("host rejects the secret GIT_TOKEN");
    user.ok("vaults unset work GIT_TOKEN").await;
    user.berth("exec fix git fetch").await.exited(128).said("GIT_TOKEN is no longer set");
    let other_rules = format!("--repo https://{}/git/shop.git --repo-read-only", host.name());
    user.berth(&format!("run -s fix {other_rules} again")).await.exited(1).said("keeps the");
}
