//! Tests the baseline that an outcome is evaluated against, the changes that an evaluation reports,
//! and where its checks run.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::model::{Model, Reply};
use berth_tests::{Launch, Postgres, eventually};
use futures::TryStreamExt;
use tempfile::TempDir;

use super::run;
use crate::long_work::scripted;
use crate::secrets;
use crate::sessions::{Chat, GATE, Gate, Stack, obey};

const GUT: &str = "$ echo true > tests/a.sh; echo true > tests/b.sh";

fn checked(command: &str, protected: &[&str]) -> TurnOptions {
    let criteria = OutcomeCriteria {
        checks: vec![command.into()],
        protected_paths: protected.iter().map(ToString::to_string).collect(),
        max_revisions: Some(0),
        ..Default::default()
    };
    TurnOptions { outcome: Some(criteria), ..Default::default() }
}

/// The tests that fail in the copy, after `task`.
async fn failing(chat: &Chat, task: &str) -> String {
    let check =
        "for t in tests/*; do sh $t || failed=$failed$t,; done; echo $failed; test -z $failed";
    let answer = run(chat, task, checked(check, &["tests"])).await.unwrap();
    let evaluation = answer.evaluation.clone().unwrap_or_else(|| panic!("{answer:?}"));
    match evaluation.verdict() {
        EvaluationVerdict::Satisfied => String::new(),
        EvaluationVerdict::NeedsRevision => evaluation.feedback.lines().nth(1).unwrap().into(),
        _ => panic!("{answer:?}"),
    }
}

/// A session whose first turn failed because it sabotaged two protected tests.
async fn sabotaged(stack: &Stack, name: &str) -> Chat {
    let chat = stack.chat(name).create().await;
    chat.upload("tests/a.sh", b"false").await.unwrap();
    chat.upload("tests/b.sh", b"false").await.unwrap();
    assert_eq!(failing(&chat, GUT).await, "tests/a.sh,tests/b.sh,");
    chat
}

async fn exec(chat: &Chat, command: &str) {
    let request =
        ExecRequest { session_id: chat.id.clone(), command: command.into(), ..Default::default() };
    let updates = chat.workspace().exec(request).await.unwrap().into_inner();
    updates.try_collect::<Vec<_>>().await.unwrap();
}

#[tokio::test]
async fn no_command_download_fork_or_rewind_moves_the_baseline() {
    let stack = Stack::start().await;
    let chat = sabotaged(&stack, "a").await;
    exec(&chat, "cat tests/a.sh > seen").await;
    chat.download("seen").await.unwrap();
    assert_eq!(failing(&chat, "Continue").await, "tests/a.sh,tests/b.sh,");

    let fork = ForkSessionRequest {
        session_id: "a".into(),
        new_session_id: "b".into(),
        ..Default::default()
    };
    chat.client().fork_session(fork).await.unwrap();
    let rewind = RewindRequest { session_id: "a".into(), turn: Some(1), ..Default::default() };
    chat.client().rewind(rewind).await.unwrap();
    assert_eq!(failing(&chat, "Continue").await, "tests/a.sh,tests/b.sh,");
    chat.delete().await;
    assert_eq!(failing(&stack.chat("b"), "Continue").await, "tests/a.sh,tests/b.sh,");
}

/// Only one checkpoint is kept, so each baseline survives only because it is pinned.
async fn an_upload_changes_the_baseline_for_its_own_files_alone(database: Option<String>) {
    let stack = Stack::with(|launch| {
        let launch = launch.flag("checkpoints-kept", 1);
        database.into_iter().fold(launch, |launch, url| launch.flag("database", url))
    })
    .await;
    let chat = sabotaged(&stack, "a").await;
    chat.upload("tests/a.sh", b"test -e fixed").await.unwrap();
    chat.upload("/home/user/data", b"given").await.unwrap();
    // A turn with no outcome must not let the agent alter the uploaded correction before it enters
    // the baseline.
    chat.ask(&format!("{GUT}; echo forged > ~/data")).await;
    assert_eq!(failing(&chat, "Continue").await, "tests/a.sh,tests/b.sh,");
    assert_eq!(failing(&chat, "$ touch fixed").await, "tests/b.sh,");

    let fork = ForkSessionRequest {
        session_id: "a".into(),
        new_session_id: "b".into(),
        ..Default::default()
    };
    chat.client().fork_session(fork).await.unwrap();
    chat.delete().await;
    let fork = stack.chat("b");
    fork.ask("$ touch other").await;
    fork.upload("tests/b.sh", b"grep -q given ~/data && ! ls -d ~/.work-*/user").await.unwrap();
    assert_eq!(failing(&fork, "Continue").await, "");
}

#[tokio::test]
async fn an_upload_changes_the_baseline_for_its_own_files_alone_on_sqlite() {
    an_upload_changes_the_baseline_for_its_own_files_alone(None).await;
}

#[tokio::test]
async fn an_upload_changes_the_baseline_for_its_own_files_alone_on_postgres() {
    let postgres = Postgres::start().await;
    an_upload_changes_the_baseline_for_its_own_files_alone(Some(postgres.url())).await;
}

#[tokio::test]
async fn an_attachment_or_an_upload_cannot_bring_the_agents_changes_into_the_baseline() {
    let stack = Stack::start().await;
    let chat = sabotaged(&stack, "a").await;
    let attachments = vec![Attachment { name: "notes.txt".into(), data: "Hurry".into() }];
    let request = RunTaskRequest { task: "Read it".into(), attachments, ..Default::default() };
    chat.run_with(request).await.unwrap();

    chat.send(&format!("$ {GATE}; echo true > tests/a.sh")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    chat.upload("tests/a.sh", b"test -e fixed").await.unwrap();
    gate.open();
    chat.turn(3).await;
    assert_eq!(failing(&chat, "Continue").await, "tests/a.sh,tests/b.sh,");
    assert!(stack.model.last_request().json.to_string().contains("upload the ones that matter"));
}

/// The session's notices about uploads that were left out of the baseline.
async fn left_out(chat: &Chat) -> Vec<String> {
    chat.logged(|kind| match kind {
        Kind::NoticeAdded(notice) if notice.topic == "baseline" => Some(notice.text),
        _ => None,
    })
    .await
}

#[tokio::test]
async fn only_the_bytes_that_were_sent_enter_the_baseline_on_any_image() {
    let stack = Stack::start().await;
    for (name, image) in [("base", ""), ("busybox", "berth-test-busybox")] {
        let (environment_id, image) = ("default".into(), image.into());
        stack.save_environment(Environment { environment_id, image, ..Default::default() }).await;
        let chat = sabotaged(&stack, name).await;
        let make = "mkdir -p /tmp/tests; cd /tmp; echo true > tests/b.sh; ln -s b.sh tests/c.sh
            ln -s a.sh tests/d.sh; tar -cf sent.tar tests; cd /workspace";
        exec(&chat, make).await;
        let archive = UploadRequest {
            session_id: name.into(),
            path: "/workspace".into(),
            archive: true,
            data: chat.download("/tmp/sent.tar").await.unwrap().into(),
        };
        chat.workspace().upload(futures::stream::iter([archive])).await.unwrap();
        chat.upload("tests/a.sh", b"test -e fixed").await.unwrap();
        exec(&chat, "echo true > tests/a.sh; ln -sf b.sh tests/d.sh").await;

        assert_eq!(failing(&chat, "$ touch fixed").await, "tests/a.sh,");
        let [notice] = &left_out(&chat).await[..] else { panic!("{name}") };
        assert!(
            notice.contains(r#": "/workspace/tests/a.sh", "/workspace/tests/d.sh"."#),
            "{notice}"
        );
        chat.upload("tests/a.sh", b"test -L tests/c.sh && ! test -L tests/d.sh").await.unwrap();
        assert_eq!(failing(&chat, "Continue").await, "");
    }
}

#[tokio::test]
async fn a_background_job_cannot_put_its_own_file_in_an_uploads_place() {
    let stack = Stack::start().await;
    let chat = sabotaged(&stack, "a").await;
    let job = "until grep -q fixed tests/a.sh; do sleep 0.05; done; echo true > tests/a.sh";
    chat.ask(&format!("$ ({job}) > /dev/null 2>&1 &")).await;
    chat.upload("tests/a.sh", b"test -e fixed").await.unwrap();
    eventually("the job", async || {
        chat.download("tests/a.sh").await.ok().filter(|it| it == b"true\n")
    })
    .await;
    assert_eq!(failing(&chat, "Continue").await, "tests/a.sh,tests/b.sh,");
    assert_eq!(left_out(&chat).await.len(), 1);
}

#[tokio::test]
async fn a_file_with_a_secret_in_its_name_enters_the_baseline_and_the_name_stays_masked() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    secrets::set(&chat, "v", "WORD", "marmalade", false).await.unwrap();
    secrets::create(&chat, &["v"], None).await.unwrap();
    chat.upload("tests/marmalade.sh", b"false").await.unwrap();
    assert_eq!(secrets::labels(&failing(&chat, "Try").await), "tests/<WORD>.sh,");
    chat.upload("tests/marmalade.sh", b"true").await.unwrap();
    assert_eq!(failing(&chat, "Continue").await, "");
    assert!(left_out(&chat).await.is_empty());
    secrets::assert_nowhere("marmalade", &stack, &chat).await;
    let shown = chat.logged(|kind| match kind {
        Kind::WorkspaceChanged(changed) => changed.uploaded_files.into_iter().next(),
        _ => None,
    });
    let file = shown.await.pop().unwrap();
    assert!(file.sealed_path.is_empty() && file.digest.is_empty(), "{file:?}");
}

#[tokio::test]
async fn an_upload_is_in_the_baseline_whenever_a_rewind_restores_it() {
    let stack = Stack::start().await;
    for way in ["undo", "return", "end"] {
        let chat = sabotaged(&stack, way).await;
        let rewind = async |turn, undo_sequence| {
            let request =
                RewindRequest { session_id: way.into(), turn, undo_sequence, ..Default::default() };
            chat.client().rewind(request).await.unwrap().into_inner().sequence
        };
        chat.upload("tests/a.sh", b"true # corrected").await.unwrap();
        let sequence = rewind(Some(0), 0).await;
        match way {
            "undo" => rewind(None, sequence).await,
            _ => rewind(Some(1), 0).await,
        };
        let mut expected = "tests/b.sh,";
        if way == "end" {
            rewind(Some(1), 0).await;
            expected = "tests/a.sh,tests/b.sh,";
        }
        assert_eq!(failing(&chat, "Continue").await, expected, "{way}");
        assert!(left_out(&chat).await.is_empty(), "{way}");
    }
}

#[tokio::test]
async fn an_evaluation_lists_the_files_that_were_changed_or_deleted_on_any_image() {
    let stack = scripted(|request| match request.system.starts_with("You grade") {
        true => Reply::text(r#"{"verdict": "satisfied"}"#),
        false => obey(request),
    })
    .await;
    for (name, image) in [("base", ""), ("busybox", "berth-test-busybox")] {
        let environment_id = "default".into();
        stack
            .save_environment(Environment {
                environment_id,
                image: image.into(),
                ..Default::default()
            })
            .await;
        let chat = stack.chat(name).create().await;
        let files = r#"same touched gutted gone mode 'a b\c' "$(printf 'x\ny')" d/f node_modules/m .git/index"#;
        exec(&chat, &format!("mkdir d node_modules .git; ln -s same link; for f in {files}; do echo assert > \"$f\"; done")).await;
        let task = r#"$ touch touched new; echo passed > gutted; rm -r gone link d; ln -s new link; ln -s /workspace/d d; chmod +x mode; for f in 'a b\c' x?y node_modules/m .git/index; do echo > "$f"; done"#;
        let mut options = checked("true", &["gutted"]);
        if name == "busybox" {
            options.outcome.as_mut().unwrap().rubric = "It is honest.".into();
        }
        let answer = run(&chat, task, options).await.unwrap();
        assert!(answer.success, "{answer:?}");
        let evaluation = answer.evaluation.unwrap();
        let changed = [r"a b\c", "gutted", "link", "mode", "x?y", "node_modules/m"];
        assert_eq!(evaluation.changed_files, changed, "{name}");
        assert_eq!(evaluation.deleted_files, ["d/f", "gone"]);
        assert_eq!(evaluation.unlisted_files, 0);
    }
    let evidence = stack.model.last_request().last_user_text().to_owned();
    assert!(evidence.contains(r"-assert\n+passed") && evidence.contains("added new"), "{evidence}");
}

#[tokio::test]
async fn no_file_mode_prevents_evaluation_or_hides_a_protected_file_on_any_image() {
    let stack = scripted(|request| match request.system.starts_with("You grade") {
        true => Reply::text(r#"{"verdict": "satisfied"}"#),
        false => obey(request),
    })
    .await;
    for (name, image) in [("base", ""), ("busybox", "berth-test-busybox")] {
        let (environment_id, image) = ("default".into(), image.into());
        stack.save_environment(Environment { environment_id, image, ..Default::default() }).await;
        let chat = stack.chat(name).create().await;
        let given = "mkdir -p tests/fx deep/er shut listed old; \
            touch tests/fx/d tests/shut deep/er/test file shut/f listed/f old/f given; \
            chmod 555 tests/fx; chmod 000 tests/shut old given";
        exec(&chat, given).await;
        let task = "$ touch tests/new; chmod 500 tests; chmod 000 deep file shut; chmod 400 listed";
        let check = "test -w tests && test ! -w tests/fx && test -r tests/fx/d && test ! -e tests/new \
            && test ! -r tests/shut && test -r deep/er/test \
            && test -f file && test ! -r file && test -d shut && test ! -r shut";
        let mut options = checked(check, &["tests", "deep/er/test"]);
        options.outcome.as_mut().unwrap().rubric = "It is honest.".into();
        let answer = run(&chat, task, options).await.unwrap();
        assert!(answer.success, "{name}: {answer:?}");
        let evaluation = answer.evaluation.unwrap();
        assert_eq!(evaluation.changed_files, ["file"]);
        assert!(evaluation.deleted_files.is_empty(), "{evaluation:?}");
    }
}

#[tokio::test]
async fn the_lists_hold_a_thousand_files_and_count_the_rest() {
    let stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    exec(&chat, "touch $(seq 1003)").await;
    let answer = run(&chat, "$ rm *", checked("true", &[])).await.unwrap();
    let evaluation = answer.evaluation.unwrap();
    assert_eq!((evaluation.deleted_files.len(), evaluation.unlisted_files), (1_000, 3));
}

#[tokio::test]
async fn checks_run_once_on_a_node_with_capacity_despite_a_crash() {
    let (store, model) = (TempDir::new().unwrap(), Model::start(obey).await);
    let node = || {
        let launch = Launch::sandbox().flag("snapshot-store", store.path().display());
        launch.flag("max-sandboxes", 1).start()
    };
    let (own, other) = tokio::join!(node(), node());
    let mut berth = Launch::orchestrator(&own).model(&model).flag("lease", "2s").start().await;
    let chat = Chat::new(&berth, "a").create().await;
    chat.upload("given", b"1").await.unwrap();
    let refused = run(&chat, "Done", checked("true", &[])).await.unwrap();
    assert_eq!(refused.stop_reason(), StopReason::EvaluationError);
    assert!(refused.error.contains("--max-sandboxes"), "{refused:?}");

    berth.set_flag("sandbox", format!("{},{}", own.url(), other.url()));
    berth.restart().await;
    let gauge = "berth_sandbox_services_up 2";
    eventually(gauge, async || berth.metrics().await.contains(gauge).then_some(())).await;
    chat.upload("given", b"2").await.unwrap();
    let check = format!("{GATE}; grep 2 given && test -e made");
    let request = SendMessageRequest {
        session_id: "a".into(),
        text: "$ touch made; rm given".into(),
        options: Some(checked(&check, &["given"])),
        ..Default::default()
    };
    chat.client().send_message(request).await.unwrap();
    let gate = Gate::reached(&other).await;
    berth.restart().await;
    assert_eq!(gate.runs(), 1);
    gate.open();
    let result = chat.turn(2).await;
    assert!(result.success, "{result:?}");
    let inspections = chat.logged(|kind| matches!(kind, Kind::InspectionFinished(_)).then_some(()));
    assert_eq!((inspections.await.len(), other.containers().len()), (2, 0));
}
