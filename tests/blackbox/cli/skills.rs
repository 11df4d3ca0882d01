//! Tests the CLI's commands for skills and packs.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
};

use berth_tests::{
    isolated,
    model::{Model, Reply},
    run, tool,
};
use serde_json::json;

use super::User;

#[tokio::test]
async fn a_folder_or_a_zip_becomes_a_skill_whose_scripts_run() {
    let model = Model::start(|request| match request.step() {
        0 => Reply::call("load_skill", json!({"name": "greet"})),
        1 => Reply::bash("cd ~/.berth/skills/greet; ls -A; bin/hé"),
        _ => Reply::text(request.last_result().unwrap()),
    })
    .await;
    let user = User::with_sandbox(&model).await;
    user.write("greet/SKILL.md", "---\ndescription: Says hello.\n---\nRun it.\n");
    user.write("greet/.git/config", "private");
    user.write("greet/bin/hé", "#!/bin/sh\necho hello\n");
    fs::set_permissions(user.path("greet/bin/hé"), Permissions::from_mode(0o755)).unwrap();
    assert_eq!(
        user.ok("skills add greet greet/.").await,
        "skill greet is at version 1\n".repeat(2)
    );

    user.write("greet/SKILL.md", "---\ndescription: Greets.\n---\nRun it.\n");
    let zip = ["-m", "zipfile", "--create", "greet.zip", "greet"];
    run(isolated(tool("python")).args(zip).current_dir(&user.home));
    assert_eq!(user.ok("skills add greet.zip").await, "skill greet is at version 2\n");
    let list = user.ok("skills list").await;
    assert!(list.lines().any(|row| row.split_whitespace().eq(["greet", "2", "Greets."])), "{list}");

    user.write("greet/SKILL.md", "---\ndescription: Waves.\n---\nRun it.\n");
    user.ok("skills add greet").await;
    user.write("agent.yaml", "agent_id: default\ntoolset: {}\nskills: [{skill_id: greet}]");
    user.ok("apply agent.yaml").await;
    let output = user.ok("run hi").await;
    assert!(output.ends_with("hello\n") && !output.contains(".git"), "{output}");

    symlink("../agent.yaml", user.path("greet/link")).unwrap();
    user.berth("skills add greet").await.exited(1).said("greet/link is a link");
    user.berth("skills add greet/bin").await.exited(1).said("SKILL.md");
    user.berth("skills add agent.yaml").await.exited(1).said("zip");
}

#[tokio::test]
async fn a_pack_is_applied_and_a_surprising_agent_definition_gets_a_note() {
    let model = Model::replies([Reply::text("Hello.")]).await;
    let user = User::without_sandbox(&model).await;
    user.write("all.yaml", "pack_id: shop\nknowledge: We close at six.\n---\nagent_id: default\npack_ids: [shop]\npolicies: {defualt: {}}");
    let applied = user.berth("apply all.yaml").await.exited(0).said("no policy named `default`");
    assert!(applied.stdout.starts_with("pack shop created (version 1)"), "{applied:?}");
    user.berth("run hi").await.exited(1).said(r#"name one of ["defualt"]"#);
    user.ok("run --policy defualt hi").await;
    assert!(model.last_request().system.contains("We close at six."));
}
