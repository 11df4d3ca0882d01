//! Tests that running out of memory or processes kills the command responsible, reports the cause,
//! and leaves other processes running.

use super::*;

async fn small_sandbox_with_a_bystander() -> Fixture {
    let resources = Resources { memory_bytes: 256 << 20, processes: 100, ..Default::default() };
    let sandbox =
        Fixture::with(Launch::sandbox(), request!(CreateSandboxRequest { resources: resources }))
            .await;
    sandbox.sh("plain=kept; sleep 5000 & bystander=$!").await;
    sandbox
}

async fn assert_unharmed(sandbox: &Fixture) {
    assert_eq!(sandbox.sh("kill -0 $bystander && echo $plain").await, "kept\n");
}

#[tokio::test]
async fn running_out_of_memory_kills_only_the_command_responsible() {
    let sandbox = small_sandbox_with_a_bystander().await;
    let command = sandbox.run("tail /dev/zero").await;
    assert_eq!((command.exit_code, command.exceeded()), (137, Limit::Memory));
    assert_unharmed(&sandbox).await;

    let cell = sandbox.py("b'x' * (1 << 30)").await;
    assert_eq!((cell.exceeded(), cell.interpreter_restarted), (Limit::Memory, true));
    assert_eq!(cell.error.unwrap().name, "InterpreterExit");
    assert_eq!(sandbox.py("1").await.result, "1");
    assert_unharmed(&sandbox).await;
}

#[tokio::test]
async fn running_out_of_processes_kills_only_the_command_responsible() {
    let sandbox = small_sandbox_with_a_bystander().await;
    let command = sandbox.run("while :; do sleep 1000 & done").await;
    assert_eq!((command.exceeded(), command.timed_out), (Limit::Processes, false));
    assert_unharmed(&sandbox).await;
    assert_eq!(sandbox.sh("pgrep -c sleep").await, "1\n");

    let threads = "import threading, time\nwhile True: threading.Thread(target=time.sleep, args=[1000]).start()";
    assert_eq!(sandbox.py(threads).await.exceeded(), Limit::Processes);
    sandbox.until("! pgrep python3").await;
    assert_unharmed(&sandbox).await;
}

#[tokio::test]
async fn a_job_that_fills_the_sandbox_after_its_command_has_returned_is_killed_too() {
    let sandbox = small_sandbox_with_a_bystander().await;
    let job = "(until [ -e go ]; do sleep 0.05; done; while :; do sleep 1000 & done) & echo $!";
    let pid = sandbox.sh(job).await;
    sandbox.api().write_file(request!(WriteFileRequest { path: "go" })).await.unwrap();
    // A file request needs no new process, so it still works.
    let stat = request!(StatFileRequest { path: format!("/proc/{}", pid.trim()) });
    let gone = async || sandbox.api().stat_file(stat.clone()).await.err();
    assert_eq!(eventually("the job to be ended", gone).await.code(), Code::NotFound);
    assert_eq!(sandbox.run("kill -0 $bystander && echo $plain").await.stdout, "kept\n");
}

#[tokio::test]
async fn children_that_are_never_reaped_count_against_their_own_command() {
    let sandbox = small_sandbox_with_a_bystander().await;
    sandbox.sh("for _ in 1 2 3 4 5; do sleep 5000 & done").await;
    let hoard = "import os, time
while True:
    try: os.fork() or os._exit(0)
    except OSError: time.sleep(1000)";
    let command = sandbox.run(&format!("python3 -c '{hoard}'")).await;
    assert_eq!((command.exceeded(), command.timed_out), (Limit::Processes, false));
    assert_eq!(sandbox.sh("pgrep -c sleep").await, "6\n");
}

#[tokio::test]
async fn no_signal_from_the_user_ends_the_guest() {
    let sandbox = small_sandbox_with_a_bystander().await;
    // The guest is exposed to signals for a moment at the start of each command.
    let job =
        "while :; do for s in TERM INT HUP TERM KILL STOP; do kill -$s 1; done; done &>/dev/null &";
    sandbox.sh(job).await;
    for _ in 0..500 {
        assert_unharmed(&sandbox).await;
    }
}
