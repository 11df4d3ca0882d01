//! Tests `berth apply`, and the commands that show, list and delete definitions.

use std::fs;

use berth_tests::{Launch, model::Model, repository};

use super::{User, obedient};

#[tokio::test]
async fn the_examples_and_the_docs_apply_and_take_effect() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    let page = fs::read_to_string(repository().join("docs/guides/agents.md")).unwrap();
    let snippets = page.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    user.write("docs.yaml", snippets.collect::<Vec<_>>().join("---\n"));
    user.ok("apply docs.yaml").await;
    for example in fs::read_dir(repository().join("examples/definitions")).unwrap() {
        user.ok(&format!("apply '{}'", example.unwrap().path().display())).await;
    }

    user.ok("run --agent reviewer hello").await;
    let mut tools = model.last_request().tools.clone();
    tools.sort();
    assert_eq!(tools, ["glob", "grep", "read"]);
    let answer = user.ok("run --agent analyst --environment roomy '$ echo $TZ'").await;
    assert_eq!(answer, "Result: UTC\n");
    assert!(model.last_request().system.contains("Compute every figure"));
    let roomy = user.json("environments show roomy").await;
    assert_eq!(roomy["resources"]["memory_bytes"], 2_i64 << 30);
}

#[tokio::test]
async fn definitions_are_versioned_shown_listed_and_deleted() {
    let user = User::of(Launch::orchestrator_alone()).await;
    let file = |prompt| format!("agent_id: a\nsystem_prompt: {prompt}\n---\nenvironment_id: e\n");
    for (prompt, expected) in [
        ("one", "agent a created (version 1)\nenvironment e created (version 1)\n"),
        ("two", "agent a updated (version 2)\nenvironment e unchanged (version 1)\n"),
    ] {
        user.write("file.yaml", file(prompt));
        assert_eq!(user.ok("apply file.yaml").await, expected);
    }
    assert_eq!(user.json("agents show a 1").await["system_prompt"], "one");
    let mut again = user.start("apply -");
    again.types(&user.ok("agents show a").await);
    assert_eq!(again.finish().await.exited(0).stdout, "agent a unchanged (version 2)\n");

    for (kind, id) in [("agents", "a"), ("environments", "e")] {
        let row = format!("\n{id} ");
        assert!(user.ok(&format!("{kind} list")).await.contains(&row));
        user.ok(&format!("{kind} delete {id}")).await;
        assert!(!user.ok(&format!("{kind} list")).await.contains(&row));
    }
}

#[tokio::test]
async fn an_invalid_definition_is_reported_at_its_line_by_the_cli_or_the_server() {
    let user = User::of(Launch::orchestrator_alone()).await;
    user.write("good.yaml", "agent_id: good");
    for (content, expected) in [
        ("agent_id: a\nlimts: {}", "bad.yaml:2: limts: unknown field; did you mean `limits`?"),
        ("\nagent_id: good", "bad.yaml:2: the agent good is also defined at good.yaml:1"),
        ("a\0g\0", "cannot read bad.yaml: it is not UTF-8 text"),
    ] {
        user.write("bad.yaml", content);
        user.berth("apply good.yaml bad.yaml").await.exited(1).said(expected);
    }
    assert_eq!(user.json("apply --dry-run good.yaml").await[0]["agent_id"], "good");
    user.berth("agents show good").await.exited(1);

    for (content, line, field) in [
        ("agent_id: a\nmodel:\n  top_p: 1\n  temperature: 9", 4, "temperature"),
        ("agent_id: a\ntoolset:\n  overrides:\n  - name: bash\n  - name: bsh", 5, "bsh"),
        ("description: x\nagent_id: a b", 2, "agent_id"),
    ] {
        user.write("bad.yaml", content);
        let refusal = user.berth("apply bad.yaml").await.exited(1);
        refusal.said(&format!("bad.yaml:{line}: ")).said(field);
    }
}
