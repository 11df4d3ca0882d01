//! Tests that executions are kept by id, and that their output can be streamed.

use super::*;

#[tokio::test]
async fn a_repeated_id_runs_once_and_is_never_forgotten() {
    let sandbox = Fixture::start().await;
    let once =
        request!(ExecRequest { command: "echo x >> runs; echo $RANDOM", execution_id: "once" });
    let (first, second) = tokio::join!(sandbox.exec(once.clone()), sandbox.exec(once.clone()));
    assert_eq!((&first, &first), (&second, &sandbox.exec(once.clone()).await));
    let as_cell =
        sandbox.api().run_python(request!(RunPythonRequest { execution_id: "once" })).await;
    assert_refused(as_cell, Code::InvalidArgument, "another kind");

    // More output than the guest keeps.
    for _ in 0..16 {
        sandbox.run("yes | head -c 3000000").await;
    }
    assert_reason(&sandbox.api().exec(once).await.unwrap_err(), "OUTCOME_UNKNOWN");
    assert_eq!(sandbox.sh("cat runs").await, "x\n");
}

#[tokio::test]
async fn a_cancel_takes_effect_before_the_start_and_while_queued() {
    let sandbox = Fixture::start().await;
    let touch = |id: &str| request!(ExecRequest { command: "touch ran", execution_id: id });
    sandbox.cancel("early").await;
    assert!(sandbox.exec(touch("early")).await.cancelled);
    let write = request!(WriteFileRequest { path: "ran", execution_id: "early" });
    assert_refused(sandbox.api().write_file(write).await, Code::Cancelled, "before it started");

    let hold = request!(ExecRequest { command: "echo held; sleep 1000", execution_id: "hold" });
    sandbox.stream(Execution::Exec(hold), 0).await.next().await;
    let queued = sandbox.stream(Execution::Exec(touch("queued")), 0).await;
    sandbox.cancel("queued").await;
    assert!(queued.rest().await.1.cancelled);
    sandbox.cancel("hold").await;
    assert_eq!(sandbox.sh("ls").await, "");
}

#[tokio::test]
async fn an_execution_outlives_its_caller_and_resumes_from_an_offset() {
    let sandbox = Fixture::start().await;
    let command =
        r"printf 'a\0\377'; until [ -e go ]; do sleep 0.05; done; printf '\303b'; (exit 3)";
    let exec = request!(ExecRequest { command: command, execution_id: "long" });
    let first = sandbox.stream(Execution::Exec(exec), 0).await.next_stdout().await;
    assert_eq!(first, Output { offset: 0, data: b"a\0\xFF"[..].into() });

    let mut resumed = sandbox.attach("long", 2).await;
    assert_eq!(resumed.next_stdout().await, Output { offset: 2, data: b"\xFF"[..].into() });
    sandbox.until("touch go").await;
    let (rest, result) = resumed.rest().await;
    assert_eq!((&rest[..], result.exit_code), (&b"\xC3b"[..], 3));
    assert_eq!(result.stdout, "a\0\u{FFFD}\u{FFFD}b");

    let unknown = sandbox.attach("unknown", 0).await.0.message().await.unwrap_err();
    assert_eq!(unknown.code(), Code::NotFound);
}

#[tokio::test]
async fn a_watcher_gets_every_byte_and_a_late_watcher_sees_the_gap() {
    let sandbox = Fixture::start().await;
    let exec = request!(ExecRequest { command: "seq 3000000", execution_id: "seq" });
    let (streamed, result) = sandbox.stream(Execution::Exec(exec), 0).await.rest().await;
    let expected: String = (1..=3_000_000).map(|n| format!("{n}\n")).collect();
    assert!(streamed == expected.as_bytes());
    assert!(result.truncated && result.stdout.len() <= 1 << 20);

    let late = sandbox.attach("seq", 1 << 20).await.next_stdout().await;
    assert_eq!(late.offset as usize, expected.len() - (2 << 20));
    assert!(expected.as_bytes()[late.offset as usize..].starts_with(&late.data));
}

#[tokio::test]
async fn a_caller_that_never_reads_does_not_block_the_one_that_replaces_it() {
    let sandbox = Fixture::start().await;
    let exec =
        request!(ExecRequest { command: "head -c 100000000 /dev/zero", execution_id: "big" });
    let request = StreamExecutionRequest {
        execution: Some(Execution::Exec(exec.clone())),
        ..Default::default()
    };
    let _unread = sandbox.service.sandboxes().stream_execution(request).await.unwrap();
    let result = sandbox.exec(exec).await;
    assert_eq!((result.exit_code, result.timed_out), (0, false));
}

#[tokio::test]
async fn a_command_that_prints_without_end_still_times_out() {
    let sandbox = Fixture::start().await;
    let exec = request!(ExecRequest { command: "yes", timeout: seconds(0.3) });
    assert!(sandbox.stream(Execution::Exec(exec), 0).await.rest().await.1.timed_out);
}

#[tokio::test]
async fn a_shell_blocked_on_its_reader_is_replaced_by_a_persistent_copy_with_the_same_name() {
    let sandbox = Fixture::start().await;
    sandbox.sh("cd /tmp; export shared=1; private=2").await;
    let exec = request!(ExecRequest { command: "yes", execution_id: "held" });
    let mut unread = sandbox.stream(Execution::Exec(exec), 0).await;
    unread.next().await;
    let first = sandbox.run("echo $PWD $shared $private; cd /usr; private=3").await;
    assert_eq!((first.stdout.as_str(), first.shell_restarted), ("/tmp 1\n", true));
    assert_eq!(sandbox.sh("echo $PWD $shared $private").await, "/usr 1 3\n");
    sandbox.cancel("held").await;
    assert!(unread.rest().await.1.cancelled);
    assert_eq!(sandbox.sh("echo $PWD $shared $private").await, "/usr 1 3\n");
}

#[tokio::test]
async fn a_command_whose_reader_has_caught_up_is_waited_for() {
    let sandbox = Fixture::start().await;
    // The reader starts only after the command has been blocked for longer than other commands
    // would wait.
    let command = "timeout 4 yes; touch held; echo end; until [ -e go ]; do sleep 0.02; done; x=1";
    let exec = request!(ExecRequest { command: command });
    let mut slow = sandbox.stream(Execution::Exec(exec), 0).await;
    sandbox.until("[ -e held ]").await;
    while !slow.next_stdout().await.data.ends_with(b"end\n") {}
    let next =
        sandbox.stream(Execution::Exec(request!(ExecRequest { command: "echo $x" })), 0).await;
    sandbox.until("touch go").await;
    assert_eq!(next.rest().await.0, b"1\n");
}

#[tokio::test]
async fn a_lost_guest_leaves_the_result_unknown_and_the_next_guest_runs_nothing_again() {
    let sandbox = Fixture::start().await;
    let described = sandbox.api().get_sandbox(request!(GetSandboxRequest {})).await.unwrap();
    let boot_id = described.into_inner().sandbox.unwrap().boot_id;
    let command = "echo x >> runs; echo started; sleep 1000";
    let exec = request!(ExecRequest { command: command, execution_id: "cut", boot_id: boot_id });
    let mut updates = sandbox.stream(Execution::Exec(exec.clone()), 0).await;
    updates.next().await;

    berth_tests::docker(&["restart", &sandbox.service.containers()[0]]);
    assert_reason(&updates.0.message().await.unwrap_err(), "OUTCOME_UNKNOWN");
    assert_reason(&sandbox.api().exec(exec).await.unwrap_err(), "BOOT_MISMATCH");
    let next = sandbox.run("cat runs").await;
    assert_eq!((next.stdout.as_str(), next.shell_restarted), ("x\n", true));
}
