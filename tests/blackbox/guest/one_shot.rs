//! Tests commands that run in a process of their own.

use futures::future::join_all;

use super::*;

fn argv(words: &[&str]) -> ExecRequest {
    request!(ExecRequest { argv: Vec::from_iter(words.iter().map(ToString::to_string)) })
}

#[tokio::test]
async fn a_one_shot_command_has_exact_arguments_and_no_shells_state() {
    let it = Fixture::start().await;
    it.sh("mkdir sub; cd /tmp; export LEFT=over").await;
    let printed = it.exec(argv(&["printf", "[%s]", "a b", "$HOME", "", "'\n"])).await;
    assert_eq!(printed.stdout, "[a b][$HOME][]['\n]");

    let show = "echo $PWD $(id -un) $HOME [$LEFT] [$GIVEN] >/dev/stdout; cat /dev/stdin; exit 3";
    let result = it.exec(argv(&["sh", "-c", show])).await;
    assert_eq!((&*result.stdout, result.exit_code), ("/workspace user /home/user [] []\n", 3));
    let options = request!(ExecRequest {
        cwd: "sub",
        user: "root",
        env: [("GIVEN".into(), "a=b".into())],
        stdin: "input",
    });
    for request in [
        ExecRequest { argv: argv(&["sh", "-c", show]).argv, ..options.clone() },
        ExecRequest { command: show.into(), ..options },
    ] {
        assert_eq!(it.exec(request).await.stdout, "/workspace/sub root /root [] [a=b]\ninput");
    }
    assert_eq!(it.sh("echo $PWD $LEFT $GIVEN").await, "/tmp over\n");

    // Each waits for all of the others, so they pass only if they run at once.
    let meet = "touch sub/$$; until [ $(ls sub | wc -l) = 20 ]; do sleep 0.05; done";
    let results = join_all((0..20).map(|_| it.exec(argv(&["sh", "-c", meet])))).await;
    assert!(results.iter().all(|result| result.exit_code == 0), "{results:?}");
}

#[tokio::test]
async fn a_one_shot_command_runs_once_and_is_killed_whole_whoever_its_user_is() {
    let it = Fixture::start().await;
    let once = ExecRequest { execution_id: "once".into(), ..argv(&["sh", "-c", "echo >>runs"]) };
    it.exec(once.clone()).await;
    it.exec(once).await;
    assert_eq!(it.sh("wc -l <runs").await, "1\n");

    let daemon = "(setsid sleep 1000 &); touch /tmp/started; exec sleep 1000";
    let request = ExecRequest {
        user: "nobody".into(),
        execution_id: "x".into(),
        ..argv(&["sh", "-c", daemon])
    };
    let cancel = async {
        it.until("test -e /tmp/started").await;
        it.api().cancel_execution(request!(CancelExecutionRequest { execution_id: "x" })).await
    };
    let (result, cancelled) = tokio::join!(it.exec(request), cancel);
    assert!(cancelled.is_ok() && result.cancelled, "{result:?}");
    assert_eq!(it.run("pgrep sleep").await.stdout, "");
}

#[tokio::test]
async fn a_one_shot_command_that_cannot_run_says_why() {
    let it = Fixture::start().await;
    it.sh("mkdir -m 700 private").await;
    for (program, code, cause) in [("missing", 127, "No such file"), ("/etc/passwd", 126, "denied")]
    {
        let result = it.exec(argv(&[program])).await;
        assert_eq!(result.exit_code, code);
        assert!(result.stderr.starts_with(program) && result.stderr.contains(cause), "{result:?}");
    }
    let base = argv(&["true"]);
    for (field, request) in [
        ("argv", ExecRequest { command: "true".into(), ..base.clone() }),
        ("argv[0]", argv(&[""])),
        ("argv[1]", argv(&["echo", "a\0"])),
        ("argv[1]", argv(&["echo", &"a".repeat(128 << 10)])),
        ("shell", ExecRequest { shell: "a".into(), ..base.clone() }),
        ("user", ExecRequest { user: "stranger".into(), ..base.clone() }),
        ("cwd", ExecRequest { cwd: "private".into(), user: "nobody".into(), ..base.clone() }),
        ("env[\"A=\"]", ExecRequest { env: [("A=".into(), "".into())].into(), ..base.clone() }),
    ] {
        let refusal = it.api().exec(request).await.unwrap_err();
        assert_eq!(status::field(&refusal).as_deref(), Some(field), "{refusal}");
    }
    assert_eq!(it.exec(argv(&["true", &"a".repeat((128 << 10) - 1)])).await.exit_code, 0);
}
