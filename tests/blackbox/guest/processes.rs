//! Tests background processes.

use super::*;

async fn start(sandbox: &Fixture, request: StartProcessRequest) -> Process {
    sandbox.api().start_process(request).await.unwrap().into_inner().process.unwrap()
}

#[tokio::test]
async fn a_process_starts_in_its_shells_directory_and_supports_input_streaming_and_signals() {
    let sandbox = Fixture::start().await;
    sandbox.sh("cd /tmp; export K=v").await;
    let command = "trap 'echo stopping; exit 9' TERM; echo $PWD $K; cat; echo eof; while :; do sleep 0.1; done";
    let request =
        request!(StartProcessRequest { command: command, execution_id: "p", open_stdin: true });
    let process = start(&sandbox, request.clone()).await;
    assert_eq!((process.command.as_str(), process.exit_code), (command, None));
    assert_eq!(start(&sandbox, request).await, process);

    let mut updates = sandbox.attach("p", 0).await;
    assert_eq!(updates.next_stdout().await.data, "/tmp v\n");
    for (data, close, echoed) in [("ping\n", false, "ping\n"), ("", true, "eof\n")] {
        let input =
            request!(WriteProcessInputRequest { execution_id: "p", data: data, close: close });
        sandbox.api().write_process_input(input).await.unwrap();
        assert_eq!(updates.next_stdout().await.data, echoed);
    }
    let late = sandbox
        .api()
        .write_process_input(request!(WriteProcessInputRequest { execution_id: "p" }))
        .await;
    assert_refused(late, Code::FailedPrecondition, "closed");

    let signal = async |name: &str| {
        sandbox
            .api()
            .signal_process(request!(SignalProcessRequest { execution_id: "p", signal: name }))
            .await
    };
    assert_refused(signal("NOPE").await, Code::InvalidArgument, "signal");
    signal("").await.unwrap();
    let (rest, result) = updates.rest().await;
    assert_eq!((&rest[..], result.exit_code), (&b"stopping\n"[..], 9));
    assert_refused(signal("sigkill").await, Code::FailedPrecondition, "not running");
}

#[tokio::test]
async fn processes_are_listed_and_outlive_their_shell_until_cancelled_or_timed_out() {
    let sandbox = Fixture::start().await;
    let daemon = "(setsid sleep 1001 &); sleep 1002";
    start(&sandbox, request!(StartProcessRequest { command: daemon, execution_id: "a" })).await;
    start(&sandbox, request!(StartProcessRequest { command: "exit 3", execution_id: "b" })).await;
    let brief = request!(StartProcessRequest {
        command: "sleep 1003",
        execution_id: "c",
        timeout: seconds(0.2)
    });
    start(&sandbox, brief).await;
    sandbox.attach("b", 0).await.rest().await;
    assert!(sandbox.attach("c", 0).await.rest().await.1.timed_out);
    sandbox.exec(request!(ExecRequest { restart: true })).await;

    let (mut listed, mut page_token) = (Vec::new(), String::new());
    for _ in 0..2 {
        let list = request!(ListProcessesRequest { page_size: 2, page_token: page_token });
        let page = sandbox.api().list_processes(list).await.unwrap().into_inner();
        listed.extend(page.processes.into_iter().map(|each| (each.execution_id, each.exit_code)));
        page_token = page.next_page_token;
    }
    assert_eq!(listed, [("a".into(), None), ("b".into(), Some(3)), ("c".into(), Some(137))]);
    assert_eq!(page_token, "");

    sandbox.until("[ $(pgrep -c sleep) = 2 ]").await;
    sandbox.cancel("a").await;
    assert_eq!(sandbox.run("pgrep -a sleep").await.stdout, "");
}

#[tokio::test]
async fn a_write_with_an_id_happens_once_and_never_waits_for_the_process() {
    let sandbox = Fixture::start().await;
    let command = "until [ -e go ]; do sleep 0.05; done; wc -c";
    let request =
        request!(StartProcessRequest { command: command, execution_id: "p", open_stdin: true });
    start(&sandbox, request).await;
    let write = async |id: &str, boot_id: &str| {
        let input = request!(WriteProcessInputRequest {
            execution_id: "p",
            write_id: id,
            boot_id: boot_id,
            data: vec![b'x'; 2 << 20],
            close: true
        });
        sandbox.api().write_process_input(input).await
    };
    assert_refused(write("w", "earlier").await, Code::FailedPrecondition, "boot");
    write("w", "").await.unwrap();
    write("w", "").await.unwrap();
    assert_refused(write("more", "").await, Code::FailedPrecondition, "earlier input");
    sandbox.sh("touch go").await;
    assert_eq!(sandbox.attach("p", 0).await.rest().await.1.stdout, "2097152\n");
}

#[tokio::test]
async fn cancelling_a_process_that_has_ended_kills_what_it_left() {
    let sandbox = Fixture::start().await;
    let daemon = request!(StartProcessRequest { command: "sleep 1001 &", execution_id: "p" });
    start(&sandbox, daemon).await;
    assert_eq!(sandbox.attach("p", 0).await.rest().await.1.exit_code, 0);
    sandbox.sh("sleep 1002 &").await;
    sandbox.until("[ $(pgrep -c sleep) = 2 ]").await;
    sandbox.cancel("p").await;
    assert_eq!(sandbox.sh("ps -C sleep -o args=").await, "sleep 1002\n");
}
