//! Tests the persistent shell: its state, and its recovery from whatever a command does to it.

use super::*;

#[tokio::test]
async fn commands_run_as_a_named_user_who_cannot_touch_the_guest() {
    let variables = [("GREETING".to_owned(), "a 'b'\n$c".to_owned())];
    let create = request!(CreateSandboxRequest { variables: variables });
    let sandbox = Fixture::with(Launch::sandbox(), create).await;
    let identity =
        sandbox.sh("id -un; id -G; echo $PWD $HOME $LANG; ls -A; echo \"$GREETING\"").await;
    assert_eq!(identity, "user\n1000\n/workspace /home/user C.UTF-8\na 'b'\n$c\n");
    let powers =
        sandbox.sh("grep -E '^(CapPrm|CapEff|NoNewPrivs)' /proc/self/status | cut -f2").await;
    assert_eq!(powers, "0000000000000000\n0000000000000000\n1\n");
    assert_eq!(sandbox.sh("ls /proc/self/fd").await, "0\n1\n2\n3\n");
    assert_eq!(sandbox.sh("stat -c %a /; ls -d /us*").await, "705\n/usr\n");
    for forbidden in ["kill -0 1", "ls /proc/1/fd", "touch /dev/.berth/driver.bash"] {
        assert_ne!(sandbox.run(forbidden).await.exit_code, 0, "{forbidden}");
    }
}

#[tokio::test]
async fn no_command_breaks_the_next() {
    let sandbox = Fixture::start().await;
    sandbox.sh("mkdir kept; cd kept; export KEPT='a\nb'").await;
    let spoilers = [
        "exec >/dev/null 2>&1",
        "exec >&- 2>&- <&-",
        "exec 3>a 4>a 5>a 6>a 7>a 8>a 9>a 10>a 11>a 12>a 255>a",
        "exec true",
        "exec < /dev/zero",
        "cat <<NEVER_ENDS\ntext",
        "echo trailing \\",
        "if true; then",
        "echo $(",
        "break; break 2; continue",
        "break 100",
        "return 3",
        "logout",
        "kill 0",
        "kill -9 -1",
        "kill -RTMIN $$",
        "trap 'echo bye' EXIT; trap '' TERM INT; exit",
        "set -C; IFS=0123456789; TMOUT=1; umask 777; umask 022",
        "read() { return 1; }; printf() { exit; }; eval() { :; }; export() { :; }; :() { exit; }",
        "alias read=exit printf=exit eval=exit done=exit",
        "set -o posix",
        "set -a",
        "shopt -s nullglob failglob extglob nocasematch",
        "ulimit -n 20",
        "f() { f; }; FUNCNEST=50; f",
        "rm -rf /tmp/* /dev/.berth /dev/shm/* 2>/dev/null",
        "yes spam & yes spam >&2 & trap 'kill $(jobs -p)' EXIT",
        "exit",
    ];
    for spoiler in spoilers {
        assert!(!sandbox.run(spoiler).await.timed_out, "{spoiler}");
        let next = sandbox.run("echo \"$PWD $KEPT\"; env | grep -c berth; (exit 5)").await;
        let got = (next.stdout.as_str(), next.stderr.as_str(), next.exit_code);
        assert_eq!(got, ("/workspace/kept a\nb\n0\n", "", 5), "after {spoiler}");
    }
}

#[tokio::test]
async fn a_shell_that_hangs_itself_is_replaced_at_the_timeout() {
    let sandbox = Fixture::start().await;
    sandbox.sh("export KEPT=1").await;
    for hang in ["kill -STOP $$; trap '' URG; while :; do :; done", "set -n", "exec sleep 1000"] {
        let result =
            sandbox.exec(request!(ExecRequest { command: hang, timeout: seconds(0.5) })).await;
        assert!(result.timed_out || result.shell_restarted, "{hang}: {result:?}");
        assert_eq!(sandbox.sh("echo $KEPT").await, "1\n");
    }
}

#[tokio::test]
async fn a_dead_shell_is_reported_once_and_keeps_its_directory_and_exports() {
    let sandbox = Fixture::start().await;
    let died = sandbox.run("cd /tmp; export K=v; L=lost; unset LANG; exit 4").await;
    assert_eq!(died, ExecResponse { exit_code: 4, shell_restarted: true, ..Default::default() });
    assert_eq!(sandbox.sh("echo $PWD $K ${L-} ${LANG-}").await, "/tmp v\n");

    let pid = sandbox.sh("echo $$").await;
    sandbox.until(&format!("kill -9 {0}; ! test -e /proc/{0}", pid.trim())).await;
    let next = sandbox.run("echo $K").await;
    assert_eq!((next.stdout.as_str(), next.shell_restarted), ("v\n", true));

    let fresh =
        sandbox.exec(request!(ExecRequest { command: "echo $PWD ${K-}", restart: true })).await;
    assert_eq!(fresh.stdout, "/workspace\n");
}

#[tokio::test]
async fn a_cancel_kills_the_whole_tree_and_nothing_else() {
    let sandbox = Fixture::start().await;
    sandbox.sh("plain=kept; sleep 1001 & (setsid sleep 1002 &)").await;
    // An earlier job that starts a daemon while the command to be cancelled is running.
    sandbox.sh("(until [ -e go ]; do sleep 0.05; done; (setsid sleep 1003 &); touch made) &").await;
    let command = "
        sleep 2001 &
        (setsid env -i nohup sleep 2002 >/dev/null 2>&1 &)
        (trap '' TERM INT HUP; ulimit -m 500000; sleep 2003; :) &
        inner() { echo ready; while :; do sleep 2004; touch went-on; done; }
        outer() { for i in 1 2; do inner; touch went-on; done; }
        touch go; until [ -e made ]; do sleep 0.05; done
        outer; touch went-on";
    let expected = ExecResponse {
        exit_code: 137,
        stdout: "ready\n".into(),
        cancelled: true,
        ..Default::default()
    };
    assert_eq!(sandbox.cancel_when_it_prints(command).await, expected);
    sandbox.until("pgrep -xf 'sleep 1003'").await;
    let left = sandbox.sh("echo $plain; ls; ps -o args= -C sleep | sort").await;
    assert_eq!(left, "kept\ngo\nmade\nsleep 1001\nsleep 1002\nsleep 1003\n");

    let busy = [
        "while :; do :; done",
        "read < <(sleep 1000)",
        "sleep 2001 & wait",
        "ulimit -m 900000; sleep 2001",
        "sleep 2001",
    ];
    for busy in busy {
        let command = format!("echo ready; {busy}; touch went-on");
        assert_eq!(sandbox.cancel_when_it_prints(&command).await, expected, "{busy}");
    }
    assert_eq!(sandbox.sh("echo $plain; ls; ps -o args= -C sleep | sort").await, left);
}

#[tokio::test]
async fn a_cancel_that_arrives_as_its_command_ends_does_not_affect_the_next() {
    let sandbox = Fixture::start().await;
    // A real cancel cannot be timed this precisely, so the shell sends itself the guest's signal,
    // before each of the first commands of its driver script.
    for moment in 1..=8 {
        let aim = "[[ $FUNCNAME == __berth_next ]] && ((--left == 0)) && kill -URG $$; :";
        let command = format!("set -T; left={moment}; trap '{aim}' DEBUG");
        sandbox.exec(request!(ExecRequest { command: command, restart: true })).await;
        assert_eq!(sandbox.sh("echo $((left <= 0))").await, "1\n", "at {moment}");
    }
}

#[tokio::test]
async fn a_cancel_keeps_the_shells_options_and_a_late_one_does_not_kill_a_posix_shell() {
    let sandbox = Fixture::start().await;
    let options = sandbox.sh("set -ETu; echo $-").await;
    sandbox.cancel_when_it_prints("echo ready; sleep 1000").await;
    assert_eq!(sandbox.sh("echo $-").await, options);

    let shell = sandbox.sh("set -o posix; echo $$").await;
    let shell = shell.trim();
    sandbox
        .until(&format!("grep -q 'S (sleeping)' /proc/{shell}/status && kill -URG {shell}"))
        .await;
    assert_eq!(sandbox.sh("echo $$").await.trim(), shell);
}

#[tokio::test]
async fn a_cancel_that_ends_a_shell_under_errexit_says_so_and_keeps_its_exports() {
    let sandbox = Fixture::start().await;
    sandbox.sh("set -e; export KEPT=1").await;
    let result = sandbox.cancel_when_it_prints("sh -c 'echo ready; exec sleep 1000'").await;
    assert_eq!((result.exit_code, result.cancelled, result.shell_restarted), (137, true, true));
    assert_eq!(sandbox.sh("echo $KEPT").await, "1\n");
}

#[tokio::test]
async fn a_shell_behaves_like_an_interactive_one_from_one_command_to_the_next() {
    let sandbox = Fixture::start().await;
    sandbox.run("alias hi='echo hello'; exec 9>lock; (exit 6)").await;
    assert_eq!(sandbox.sh("echo $?; hi; echo held >&9; cat lock").await, "6\nhello\nheld\n");
    assert_eq!(sandbox.run("echo a >/dev/stdout; echo b >/dev/stderr").await.stderr, "b\n");
    sandbox.sh("sleep 1000 &").await;
    assert_eq!(sandbox.run("kill %1; wait $!").await.exit_code, 143);

    sandbox.sh("set -e").await;
    let tested = sandbox.run("[ -e nothing ] && echo found").await;
    assert_eq!(tested, ExecResponse { exit_code: 1, ..Default::default() });
    let failed = sandbox.run("false; echo went on").await;
    assert_eq!(failed, ExecResponse { exit_code: 1, shell_restarted: true, ..Default::default() });
}

#[tokio::test]
async fn input_and_long_commands_arrive_exactly() {
    let sandbox = Fixture::start().await;
    let bytes: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
    let with_input =
        |command: &str| request!(ExecRequest { command: command, stdin: bytes.clone() });
    assert_eq!(sandbox.exec(with_input("cat > copy")).await, ExecResponse::default());
    let copy = sandbox.api().read_file(request!(ReadFileRequest { path: "copy" })).await.unwrap();
    assert!(copy.into_inner().data == bytes);
    assert_eq!(sandbox.exec(with_input("echo unread")).await.stdout, "unread\n");
    assert_eq!(sandbox.sh("wc -c").await, "0\n");

    let long = format!("wc -c <<'END'\n{}END", "a line\n".repeat(300_000));
    assert_eq!(sandbox.sh(&long).await, "2100000\n");
}

#[tokio::test]
async fn named_shells_run_concurrently_with_their_own_state() {
    let sandbox = Fixture::start().await;
    sandbox.sh("mkfifo pipe").await;
    let run = |shell: &str, command: &str| {
        sandbox.exec(request!(ExecRequest { shell: shell, command: command }))
    };
    let (read, _) = tokio::join!(run("one", "v=1; cat pipe"), run("two", "v=2; echo met > pipe"));
    assert_eq!(read.stdout, "met\n");
    assert_eq!(run("one", "echo $v").await.stdout + &run("two", "echo $v").await.stdout, "1\n2\n");

    // With the default shell, these make 64.
    for number in 3..64 {
        run(&number.to_string(), "").await;
    }
    let extra = request!(ExecRequest { shell: "extra" });
    assert_refused(sandbox.api().exec(extra.clone()).await, Code::ResourceExhausted, "exit");
    run("one", "exit").await;
    assert_eq!(sandbox.exec(extra).await, ExecResponse::default());
}

#[tokio::test]
async fn a_bad_request_names_its_field() {
    let sandbox = Fixture::start().await;
    let bad = [
        ("command", request!(ExecRequest { command: "echo a\0b" })),
        ("command", request!(ExecRequest { command: " ".repeat((4 << 20) + 1) })),
        ("shell", request!(ExecRequest { shell: "../x" })),
        ("execution_id", request!(ExecRequest { execution_id: "a b" })),
        (
            "timeout",
            request!(ExecRequest { timeout: prost_types::Duration { seconds: -1, nanos: 0 } }),
        ),
    ];
    for (field, request) in bad {
        let error = sandbox.api().exec(request).await.unwrap_err();
        assert_eq!(status::field(&error).as_deref(), Some(field), "{error:?}");
    }
}

#[tokio::test]
async fn busybox_has_a_shell_and_files_and_a_clear_error_for_python() {
    let create = request!(CreateSandboxRequest { image: "berth-test-busybox" });
    let sandbox = Fixture::with(Launch::sandbox(), create).await;
    sandbox.sh("mkdir d; cd d; plain=1; export K=v").await;
    assert_eq!(sandbox.run("echo 'open").await.exit_code, 2);
    assert_eq!(sandbox.sh("id -un; echo $PWD $plain").await, "user\n/workspace/d 1\n");
    assert_eq!(
        sandbox.exec(request!(ExecRequest { command: "cat", stdin: "in" })).await.stdout,
        "in"
    );

    let cancelled = sandbox
        .cancel_when_it_prints("(setsid sleep 1000 &); echo ready; sleep 1000; touch late")
        .await;
    assert!(cancelled.cancelled && cancelled.shell_restarted, "{cancelled:?}");
    assert_eq!(
        sandbox.sh("echo $PWD $K; ls; ps | grep 'slee[p]' | wc -l").await,
        "/workspace/d v\n0\n"
    );

    let mut api = sandbox.api();
    api.write_file(request!(WriteFileRequest { path: "d/a.txt", data: "one\n" })).await.unwrap();
    let edit = request!(EditFileRequest { path: "d/a.txt", old_text: "one", new_text: "two" });
    api.edit_file(edit).await.unwrap();
    let found = api.grep(request!(GrepRequest { pattern: "t.o" })).await.unwrap().into_inner();
    assert_eq!(found.matches[0].path, "/workspace/d/a.txt");
    api.start_process(request!(StartProcessRequest { command: "cat a.txt", execution_id: "p" }))
        .await
        .unwrap();
    assert_eq!(sandbox.attach("p", 0).await.rest().await.0, b"two\n");

    let cell = api.run_python(request!(RunPythonRequest { code: "1" })).await;
    assert_refused(cell, Code::FailedPrecondition, "the image has no python3");
}

#[tokio::test]
async fn a_file_named_bash_on_the_users_path_is_not_mistaken_for_the_shell() {
    let sandbox = Fixture::start().await;
    sandbox
        .sh("mkdir -p ~/.local/bin; echo broken > ~/.local/bin/bash; chmod +x ~/.local/bin/*")
        .await;
    let fresh = request!(ExecRequest { command: "echo ${BASH_VERSION:+bash}", shell: "fresh" });
    assert_eq!(sandbox.exec(fresh).await.stdout, "bash\n");
}

#[tokio::test]
async fn a_shell_returns_from_a_commands_own_directory_however_the_command_ends() {
    let busybox = request!(CreateSandboxRequest { image: "berth-test-busybox" });
    for sandbox in [Fixture::start().await, Fixture::with(Launch::sandbox(), busybox).await] {
        sandbox.sh("mkdir home 'o d\nd'; cd home; set -u").await;
        for ending in ["", "cd /", "false", "exit 3"] {
            let command = format!("pwd; export K='{ending}'; {ending}");
            let ran = sandbox.exec(request!(ExecRequest { command: command, cwd: "o d\nd" })).await;
            assert_eq!((&*ran.stdout, &*ran.stderr), ("/workspace/o d\nd\n", ""));
            let after = sandbox.run("pwd; echo $OLDPWD; echo \"$K\"").await.stdout;
            assert_eq!(after, format!("/workspace/home\n/workspace\n{ending}\n"));
        }
        let lost =
            sandbox.api().exec(request!(ExecRequest { command: "true", cwd: "absent" })).await;
        assert_refused(lost, Code::InvalidArgument, "/workspace/absent");
    }
}
