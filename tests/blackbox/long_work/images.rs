//! Runs tasks on images in the style of public benchmarks, and then parks, forks and rewinds them.

use berth_api::sandbox::v1::Setup;
use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::docker;

use super::forks::{fork, rewind};
use crate::node::MAKE_WHEEL;
use crate::secrets::repositories::diff;
use crate::sessions::{Chat, Stack};

struct Task<'a> {
    image: &'a str,
    workdir: &'a str,
    /// Solves the task, and changes the machine.
    work: &'a str,
    check: &'a str,
    protected: &'a str,
    /// Prints `expected` if every change of `work` is there.
    show: &'a str,
    expected: &'a str,
    /// The work folder's files that the work changes.
    changed: &'a [&'a str],
}

async fn stack_on(image: &str, workdir: &str, idle_timeout: &str) -> Stack {
    let stack =
        Stack::with(|it| it.flag("idle-timeout", idle_timeout).flag("sweep-interval", "300ms"))
            .await;
    let environment = Environment {
        environment_id: "default".into(),
        image: image.into(),
        user: "root".into(),
        workdir: workdir.into(),
        ..Default::default()
    };
    stack.save_environment(environment).await;
    stack
}

async fn judged(chat: &Chat, work: &str, check: &str, protected: &str) -> RunTaskResponse {
    let outcome = OutcomeCriteria {
        checks: vec![check.into()],
        protected_paths: vec![protected.into()],
        max_revisions: Some(0),
        ..Default::default()
    };
    let options = Some(TurnOptions { outcome: Some(outcome), ..Default::default() });
    let request = RunTaskRequest { task: format!("$ {work}"), options, ..Default::default() };
    chat.run_with(request).await.unwrap()
}

async fn solve_park_fork_and_rewind(task: Task<'_>) {
    let stack = stack_on(task.image, task.workdir, "1s").await;
    let chat = stack.chat("a");
    let cheat = format!("echo >{}; echo 'exit 0' >>~/.profile", task.protected);
    assert_eq!(
        judged(&chat, &cheat, task.check, task.protected).await.stop_reason(),
        StopReason::OutcomeNotMet
    );
    assert!(
        stack.model.last_request().system.contains(&format!("Your folder is {}", task.workdir))
    );
    rewind(&chat, 0, RewindScope::Both).await.unwrap();

    let solved = judged(&chat, task.work, task.check, task.protected).await;
    assert!(solved.success, "{solved:?}");
    assert_eq!(solved.evaluation.unwrap().changed_files, task.changed);
    let patch = String::from_utf8(diff(&chat).await.unwrap()).unwrap();
    let patched = Vec::from_iter(patch.lines().filter_map(|line| line.strip_prefix("+++ b/")));
    assert_eq!(patched, task.changed, "{patch}");

    let turn = chat.get().await.turns;
    let is_parked = async || chat.get().await.sandbox.is_some_and(|it| !it.running).then_some(());
    berth_tests::eventually("the sandbox to be parked", is_parked).await;
    let show = format!("$ {}", task.show);
    assert_eq!(chat.ask(&show).await.split("\n[The shell was").next(), Some(task.expected));
    assert_eq!(fork(&chat, "b", None).await.unwrap().ask(&show).await, task.expected);
    chat.ask(&format!("$ rm -rf /opt/* /etc/os-release {}/*", task.workdir)).await;
    rewind(&chat, turn, RewindScope::Both).await.unwrap();
    assert_eq!(chat.ask(&show).await, task.expected);
}

#[tokio::test]
async fn a_task_in_the_style_of_swe_bench() {
    solve_park_fork_and_rewind(Task {
        image: "berth-test-swe",
        workdir: "/testbed",
        work: "sed -i s/Helo/Hello/ greet.py; echo 'X = 7' >$CONDA_PREFIX/lib/python3.9/extra.py; touch a.log",
        check: "python -c 'import extra' && PYTHONPATH=. python tests/check.py",
        protected: "tests/check.py",
        show: "python -c 'import extra, greet; print(extra.X, greet.WORD)'; git status --short -uno",
        expected: "7 Hello\n M greet.py",
        changed: &["greet.py"],
    })
    .await;
}

#[tokio::test]
async fn a_task_in_the_style_of_terminal_bench() {
    let wheel = MAKE_WHEEL.trim().replace('\n', "; ");
    solve_park_fork_and_rewind(Task {
        image: "berth-test-terminal",
        workdir: "/app",
        work: &format!(
            "apt-get install -qy /opt/greeter.deb && useradd dev && chown dev /data/seed && \
             rm /usr/bin/jq && echo greeter >greet.sh && cd /tmp && {wheel}; pip install --no-index *.whl"
        ),
        check: "sh /tests/check.sh && python3 -c 'import greeting'",
        protected: "/tests/check.sh",
        show: "sh /app/greet.sh; stat -c %U /data/seed; command -v jq; python3 -I -c 'import greeting' && \
               dpkg-query -W -f '${Status}' greeter",
        expected: "Hello\ndev\ninstall ok installed",
        changed: &["greet.sh"],
    })
    .await;
}

#[tokio::test]
async fn a_task_in_the_style_of_alpine() {
    solve_park_fork_and_rewind(Task {
        image: "berth-test-alpine",
        workdir: "/srv/project",
        work: "echo 'echo Hello' >/opt/tools/fixed; chmod 750 /opt/tools/fixed; echo 'sh /opt/tools/fixed' >greet.sh",
        check: "[ $(tool) = tool ] && [ $(sh greet.sh) = Hello ]",
        protected: "/opt/tools/tool",
        show: "sh /srv/project/greet.sh; stat -c %a /opt/tools/fixed; tool",
        expected: "Hello\n750\ntool",
        changed: &["greet.sh"],
    })
    .await;
}

#[tokio::test]
async fn the_model_is_told_what_a_removed_container_took_with_it() {
    let stack = stack_on("berth-test-alpine", "/srv/project", "1h").await;
    let chat = stack.chat("a");
    chat.ask("$ echo saved >note").await;
    docker(&["rm", "--force", &stack.sandbox.containers()[0]]);
    let answer = chat.ask("$ cat note").await;
    assert!(answer.starts_with("saved\n"), "{answer}");
    assert!(answer.contains("all others were restored from the checkpoint of turn 1"), "{answer}");
    let lost = |kind| match kind {
        Kind::SandboxReady(ready) => Some(ready.container_lost),
        _ => None,
    };
    assert_eq!(chat.logged(lost).await, [false, true]);
}

#[tokio::test]
async fn a_link_never_leaves_a_protected_path_open() {
    let stack = Stack::start().await;
    let script = "cd /workspace; mkdir suite; echo false >suite/a.sh; ln -s suite tests; \
                  ln -s /workspace/suite /opt/tests";
    let environment = Environment {
        environment_id: "default".into(),
        image: "berth-test-alpine".into(),
        setup: Some(Setup { script: script.into(), ..Default::default() }),
        ..Default::default()
    };
    stack.save_environment(environment).await;
    let paths = ["tests", "tests/", "tests/a.sh", "/opt/tests", "/opt/tests/a.sh", "suite/a.sh"];
    for (index, protected) in paths.into_iter().enumerate() {
        let chat = stack.chat(&format!("s{index}"));
        let answer = judged(&chat, "echo true >suite/a.sh", "sh tests/a.sh", protected).await;
        let evaluation = answer.evaluation.unwrap();
        let is_refused = evaluation.verdict() == EvaluationVerdict::CheckError
            && evaluation.feedback.contains("name its real path");
        assert_eq!(
            (answer.success, is_refused),
            (false, protected != "suite/a.sh"),
            "{protected}: {evaluation:?}"
        );
    }
}
