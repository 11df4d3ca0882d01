//! Files that the model was promised, such as the whole of a truncated result, reach the sandbox
//! just before its next use.

use super::{Delivery, Work, WorkResult};
use crate::testing::*;

fn agent() -> Agent {
    let limits = Some(Limits { max_tool_result_characters: Some(4), ..Default::default() });
    Agent { limits, client_tools: vec![client_tool("fetch")], ..agent_with(&["bash"]) }
}

fn after_long_result(agent: Agent) -> Scenario {
    let mut session = Scenario::new(agent);
    session.send("Read").call("fetch", json!({})).submit("0123456789");
    session
}

fn path_of_last_result(session: &Scenario) -> String {
    format!("/home/user/.berth/results/{}.txt", session.tool_result().call_id)
}

fn paths_in_flight(session: &Scenario) -> Vec<String> {
    let Work { files, .. } = session.work(Kind::FilesDelivering);
    let paths = files.into_iter().filter_map(|file| match file {
        Delivery::Result { path, .. } => Some(path),
        Delivery::Skill { .. } => None,
    });
    paths.collect()
}

fn deliver(session: &mut Scenario, error: Option<&str>) {
    session.finish(Kind::FilesDelivering, WorkResult { error: error.map(Into::into) });
}

#[test]
fn a_truncated_result_names_the_file_with_the_whole_and_starts_no_sandbox() {
    let session = after_long_result(agent());
    let path = path_of_last_result(&session);
    assert_eq!(
        session.tool_result().text,
        format!(
            "[This result is cut; the whole is in {path}]\n01\n[... 6 characters left out ...]\n89"
        )
    );
    assert_eq!(session.last(Kind::ToolCallFinished).whole_text, "0123456789");
    assert_eq!(session.count(Kind::SandboxRequested), 0);
}

#[test]
fn an_agent_without_sandbox_tools_is_promised_no_file() {
    let session = after_long_result(Agent { toolset: None, ..agent() });
    assert_eq!(session.tool_result().text, "01\n[... 6 characters left out ...]\n89");
}

#[test]
fn files_are_delivered_once_before_the_next_command_even_across_a_crash() {
    let mut session = after_long_result(agent());
    session.call_bash("cat").assert_resumes_after_crash(Kind::FilesDelivering);
    assert_eq!(paths_in_flight(&session), [path_of_last_result(&session)]);
    assert!(session.running_tools().is_empty());
    deliver(&mut session, None);
    assert_eq!(session.tool_returns("ok").call_bash("ls").running_tools(), ["bash"]);
}

#[test]
fn after_a_failed_delivery_the_command_runs_and_the_model_is_told_once() {
    let mut session = after_long_result(agent());
    deliver(session.call_bash("cat"), Some("the disk is full"));
    session.tool_returns("ok").call_bash("ls").tool_returns("ok");
    assert_eq!(
        session.notices("delivery"),
        ["[Some files could not be put in /home/user/.berth: the disk is full. For a skill's \
          files, load it again.]"]
    );
}

#[test]
fn a_promised_file_is_still_delivered_after_a_fork_or_rewind() {
    let mut session = after_long_result(agent());
    let path = path_of_last_result(session.reply("Read."));
    assert_eq!(paths_in_flight(session.fork().send("Look").call_bash("cat")), [path.as_str()]);
    session.turn("Thanks", "Welcome.").rewind(1);
    assert_eq!(paths_in_flight(session.send("Look").call_bash("cat")), [path]);
}

#[test]
fn a_delivery_that_fails_after_its_turn_has_ended_is_reported_in_the_next() {
    let mut session = after_long_result(agent());
    deliver(session.call_bash("cat").interrupt(), Some("the disk is full"));
    assert_eq!(session.send("Go on").notices("delivery").len(), 1);
}
