use berth_tests::model::{Model, Reply};
use serde_json::{Value, json};

use crate::cli::{User, obedient};

#[tokio::test]
async fn each_turn_brings_only_its_own_files_and_names_what_stays_behind() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.sh("mkdir p; cd p; echo 1 | tee edited same gone; echo dist >.gitignore");
    let script = "echo 2 >edited; rm gone; mkdir a dist __pycache__; printf '\\0\\351' >a/new; \
        chmod +x a/new; ln -s ../edited a/in; touch dist/report.pdf __pycache__/a.pyc; git init -q";
    user.turn("-s s -f p/. --output out", script, 0)
        .await
        .said("[wrote out/a/new]")
        .said("[updated out/edited]")
        .said("deleted gone")
        .said("own files: .git/, __pycache__/]")
        .said("`berth cp s:dist/report.pdf .`");
    let listing = "find . -mindepth 1 | LC_ALL=C sort | xargs";
    assert_eq!(user.sh(&format!("cd out; {listing}")), "./a ./a/in ./a/new ./edited");
    assert_eq!(user.sh("test -x out/a/new; cat out/a/in; od -An -tx1 out/a/new"), "2\n 00 e9");

    let script = "echo 3 >edited; rm a/new; touch dist/more";
    let second = user.turn("-s s --output out --json", script, 0).await;
    let result: Value = serde_json::from_str(&second.stdout).unwrap();
    let file = |path: &str, change: &str, local: Option<&str>| json!({"path": path, "change": change, "local_path": local, "conflict": false, "error": null});
    let files = [file("a/new", "deleted", None), file("edited", "modified", Some("out/edited"))];
    assert_eq!(result["files"], json!(files));
    assert_eq!(result["left_out"], json!([{"path": "dist/more", "reason": "ignored"}]));
    assert_eq!(user.sh("test -e out/a/new; cat out/edited"), "3");

    user.turn("-s s --output third --no-ignore", "touch dist/last", 0).await;
    assert_eq!(user.sh(&format!("cd third; {listing}")), "./dist ./dist/last");
    user.berth("run -s s --output out hello").await.exited(0).said("changed no file");
    user.turn("-s s --output out", "ln -s ../.. up", 7).await.said("did not write up");
    assert!(!user.path("out/up").is_symlink());
    user.berth("run -s new --output p/same hello").await.exited(1).said("cannot write in p/same");
    user.berth("sessions show new").await.exited(1);
}

#[tokio::test]
async fn the_uploaded_folder_is_updated_in_place_however_it_is_named() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    for (flags, inside) in
        [("-f . -o .", "p/"), ("-f p -o .", "p/"), ("-f p -o p", "p/"), ("-f p/. -o p", "")]
    {
        user.sh("rm -rf p; mkdir p; echo 1 >p/a");
        user.turn(flags, &format!("echo 2 | tee {inside}a {inside}b"), 0).await;
        assert_eq!(
            user.sh("find . -type f | sort | xargs grep -H ."),
            "./p/a:2\n./p/b:2",
            "{flags}"
        );
    }
}

#[tokio::test]
async fn a_local_file_that_differs_is_kept_and_so_is_the_agents() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.sh("echo sent | tee edited untouched");
    user.turn("-s s -f .", "echo earlier >untouched", 0).await;
    user.sh("echo mine | tee edited never_sent blocked");
    let script = "mkdir blocked; echo agents | tee edited untouched never_sent blocked/f";
    user.turn("-s s --output .", script, 7).await.said("kept your edited").said("never_sent");
    assert_eq!(user.sh("cat edited never_sent blocked untouched | xargs"), "mine mine mine agents");
    let saved = user.sh("cd berth-conflicts; cat edited never_sent blocked/f | xargs");
    assert_eq!(saved, "agents agents agents");
}

#[tokio::test]
async fn a_turn_that_fails_still_brings_its_files() {
    let model = Model::replies([Reply::bash("echo half >f"), Reply::error(400, "No more")]).await;
    let user = User::with_sandbox(&model).await;
    user.berth("run --output out Go").await.exited(3).said("[wrote out/f]");
    assert_eq!(user.sh("cat out/f"), "half");
}

#[tokio::test]
async fn a_turn_that_waits_brings_all_its_files_once_it_is_answered() {
    let model = Model::replies([
        Reply::bash("echo 1 >before"),
        Reply::call("ask_user", json!({"question": "Go on?"})),
        Reply::bash("echo 1 >after"),
        Reply::text("Done"),
    ])
    .await;
    let user = User::with_sandbox(&model).await;
    let agent = "agent_id: asker\ntoolset: {overrides: [{name: ask_user, enabled: true}]}";
    user.write("asker.yaml", agent);
    user.ok("apply asker.yaml").await;
    let waiting = user.berth("run -s s -a asker --output out --json Go").await.exited(4);
    let result: Value = serde_json::from_str(&waiting.said("`berth answer` too").stdout).unwrap();
    let call = result["pending_actions"][0]["tool_call"]["call_id"].as_str().unwrap();
    user.ok(&format!("answer s {call} yes --output out")).await;
    assert_eq!(user.sh("ls out | xargs"), "after before");
}
