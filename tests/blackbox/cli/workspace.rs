use std::{fs, os::unix::fs::PermissionsExt};

use berth_tests::{eventually, model::Model};

use super::{User, obedient};

#[tokio::test]
async fn cp_places_things_as_cp_does_in_both_directions() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.ok("run -s s hello").await;
    let mut random = fastrand::Rng::with_seed(1);
    let big: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(5 << 20).collect();
    user.write("big", &big);
    user.write("src/a b/é.sh", "#!/bin/sh\necho ran\n");
    fs::set_permissions(user.path("src/a b/é.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    for line in
        ["big s:", "big s:new/renamed", "src s:code", "src s:/workspace/code", "src/. s:flat/"]
    {
        user.ok(&format!("cp {line}")).await;
    }
    let found = user.ok("exec s 'find . -type f -user user | sort; code/a?b/*.sh'").await;
    let expected =
        "./big\n./code/a b/é.sh\n./code/src/a b/é.sh\n./flat/a b/é.sh\n./new/renamed\nran\n";
    assert_eq!(found, expected);

    for line in ["s:new/renamed back", "s:code out", "s:flat out", "s:flat/. .", "s: all"] {
        user.ok(&format!("cp {line}")).await;
    }
    assert!(fs::read(user.path("back")).unwrap() == big);
    for path in ["out/src/a b/é.sh", "out/flat/a b/é.sh", "a b/é.sh", "all/flat/a b/é.sh"] {
        assert_eq!(user.path(path).metadata().unwrap().permissions().mode() & 0o777, 0o755);
    }

    user.ok("exec s 'mkdir links; cd links; touch file; ln -s file in; ln -s ../.. out'").await;
    user.berth("cp s:links .").await.exited(0).said("left out out");
    assert!(user.path("links/in").is_symlink() && !user.path("links/out").is_symlink());
    for (line, expected) in [
        ("s:missing back", "missing"),
        ("s:code back", "in the way of a folder"),
        ("big s:/etc/", "denied"),
        ("big nobody:", "nobody"),
        ("big back", "SESSION:PATH"),
    ] {
        user.berth(&format!("cp {line}")).await.exited(1).said(expected);
    }

    user.ok("exec s truncate -s 1G /workspace/large").await;
    let copy = user.start("cp s:large back");
    let has_scratch = || {
        let mut entries = fs::read_dir(user.path(".")).unwrap();
        entries.any(|it| it.unwrap().file_name().to_string_lossy().starts_with(".berth-"))
    };
    eventually("the download to begin", async || has_scratch().then_some(())).await;
    copy.ctrl_c();
    copy.finish().await.exited(130);
    assert!(!has_scratch());
    assert!(fs::read(user.path("back")).unwrap() == big);
}

#[tokio::test]
async fn exec_passes_on_arguments_input_output_and_the_exit_code() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.ok("run -s s '$ cd /tmp; echo kept >/workspace/note'").await;
    let outcome = user.berth(r#"exec s 'cat note; printf "\033\r"; echo oops >&2; exit 7'"#).await;
    assert_eq!(outcome.exited(7).said("oops\n").stdout, "kept\n\x1b\r");
    assert_eq!(user.ok("exec s printf '%s|' -l 'a  b' '$HOME; *'").await, "-l|a  b|$HOME; *|");
    let mut upper = user.start("exec -i s tr a-z A-Z");
    upper.types("quiet");
    assert_eq!(upper.finish().await.exited(0).stdout, "QUIET");
    user.berth("exec --timeout 100ms s sleep 600").await.exited(124).said("--timeout");
    user.berth("exec nobody true").await.exited(125).said("nobody");

    let mut sleeper = user.start("exec s 'echo asleep >&2; sleep 601'");
    sleeper.shows("asleep").await;
    sleeper.ctrl_c();
    sleeper.finish().await.exited(130);
    eventually("the command to be killed", async || {
        (user.berth("exec s pgrep -x sleep").await.code == 1).then_some(())
    })
    .await;
}
