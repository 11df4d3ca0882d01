//! What the model is told when a call cannot work.

use berth_api::v1::{Agent, Policy, PolicyAction, PolicyRule, Toolset};
use serde_json::json;

use super::{Project, assert_has};
use crate::sessions::Stack;

#[tokio::test]
async fn every_tool_points_to_a_look_alike_name() {
    let (actual, given) = ("cafe\u{301}/9\u{202f}AM.txt", "café/9 AM.txt");
    let project = Project::with(&[(actual, b"text\n")]).await;
    for (tool, arguments) in [
        ("read", json!({ "file_path": given })),
        ("edit", json!({ "file_path": given, "old_string": "text", "new_string": "" })),
        ("grep", json!({ "pattern": "text", "path": format!("/workspace/{given}") })),
    ] {
        let error = project.call(tool, arguments).await.unwrap_err();
        assert_has(&error, &[&format!("Did you mean \"{actual}\""), "normal form", "U+202F"]);
    }
    let error = project.call("glob", json!({ "pattern": "*", "path": "café/" })).await;
    assert_has(&error.unwrap_err(), &["\"cafe\u{301}/\"", "normal form"]);
    let found = project.call("glob", json!({ "pattern": "**/*9 AM*" })).await.unwrap();
    assert_has(&found, &["[No matches.]", actual, "U+202F"]);
    let report = project.call("write", json!({ "file_path": given, "content": "" })).await;
    assert_has(&report.unwrap(), &["There is also \"cafe\u{301}\"", "normal form"]);
}

#[tokio::test]
async fn each_error_says_what_to_do_next() {
    let files: [(_, &[u8]); 2] =
        [("src/main.py", "x = ‘a’\nx = 2\n".as_bytes()), ("data", b"\0\x01\x02\0\x03")];
    let project = Project::with(&files).await;
    project.chat.ask(r"$ ln -s gone link; mkfifo pipe; touch $'caf\xe9'").await;
    let read = |path: &str| ("read", json!({ "file_path": path }));
    let write = |path: &str| ("write", json!({ "file_path": path, "content": "" }));
    let edit = |old: &str| {
        ("edit", json!({ "file_path": "src/main.py", "old_string": old, "new_string": "" }))
    };
    for ((tool, arguments), words) in [
        (read("src/mian.py"), "Did you mean \"src/main.py\"?"),
        (read("lib/util.py"), "nor does lib. Find it with glob."),
        (read("caf\u{fffd}"), "not valid UTF-8"),
        (read("link"), "is a link to gone"),
        (read("src"), "List it with glob"),
        (read("pipe"), "Use bash"),
        (read("data"), "Inspect it with bash or python"),
        (read(""), "file_path: it is required"),
        (("read", json!({ "file_path": "src/main.py", "offset": 9 })), "it has 2 lines"),
        (write("src"), "Add a file's name"),
        (write("data/a"), "each part of the path is a folder"),
        (write("/etc/a"), "use a path in your folder"),
        (edit("x = "), "on lines 1, 2. Add the lines around"),
        (edit("x = 'a'"), "(U+0027). Copy it from here:\n     1\tx = ‘a’\n"),
        (("grep", json!({ "pattern": "f(" })), "Put a backslash"),
        (("grep", json!({ "pattern": "x", "type": "snake" })), "Use glob instead"),
        (("grep", json!({ "pattern": "x", "path": "data" })), "grep -a"),
    ] {
        assert_has(&project.call(tool, arguments).await.unwrap_err(), &[words]);
    }
}

#[tokio::test]
async fn a_policy_on_new_string_covers_each_of_several_edits() {
    let rule = PolicyRule {
        tool: "edit".into(),
        argument: "new_string".into(),
        pattern: "eval".into(),
        action: PolicyAction::Deny.into(),
        ..Default::default()
    };
    let agent = Agent {
        agent_id: "default".into(),
        toolset: Some(Toolset::default()),
        policies: [("default".into(), Policy { rules: vec![rule], ..Default::default() })].into(),
        ..Default::default()
    };
    let stack = Stack::start().await;
    stack.save_agent(agent).await;
    let edits = json!([{ "old_string": "a", "new_string": "eval" }]);
    let call = format!("!edit {}", json!({ "file_path": "f", "edits": edits }));
    assert_has(&stack.chat("a").ask(&call).await, &["POLICY_VIOLATION"]);
}
