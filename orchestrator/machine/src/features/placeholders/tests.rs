//! Secret placeholders: the log and the model have one in place of each secret, a call that holds
//! one is refused, and a call that held the real value still runs with it.

use prost::bytes::Bytes;

use crate::Cipher;
use crate::testing::*;

const PLACEHOLDER: &str = "[masked-secret:TOKEN:0123456789ab]";
const EXPLANATION: &str = "Secrets are shown as stand-ins, [masked-secret:NAME:TAG], in your own \
    earlier calls too; the real files and commands are intact. To keep a secret when you write or \
    edit the file that holds it, copy its stand-in exactly. Any other call with a stand-in is \
    refused.";

/// Seals a text by putting the key before it.
struct Key(&'static str);

impl Cipher for Key {
    fn seal(&self, text: &str) -> Bytes {
        format!("{}{text}", self.0).into()
    }

    fn open(&self, sealed: &[u8]) -> Option<String> {
        Some(std::str::from_utf8(sealed).ok()?.strip_prefix(self.0)?.into())
    }
}

fn working() -> Scenario {
    let mut session = Scenario::new(agent_with(&["bash", "write", "ask_user"]));
    session.send("Work");
    session
}

/// A call to `bash` in which the model wrote a secret's value, as masking leaves it.
fn masked_login() -> ToolCall {
    ToolCall {
        name: "bash".into(),
        arguments_json: json!({ "command": format!("login {PLACEHOLDER}") }).to_string(),
        sealed_arguments: Key("a").seal(r#"{"command":"login hunter2"}"#),
        ..Default::default()
    }
}

#[test]
fn an_agent_with_tools_has_the_explanation_in_its_system_prompt() {
    assert!(working().system_prompt().ends_with(&format!("\n\n{EXPLANATION}")));
}

#[test]
fn an_agent_without_tools_is_told_once_when_it_meets_one_and_again_after_a_rewind() {
    let mut session = Scenario::new(Agent::default());
    assert!(session.turn("Hi", "Hello.").notices("masking").is_empty());
    session.turn(PLACEHOLDER, "A secret.").turn(PLACEHOLDER, "The same.");
    assert_eq!(session.notices("masking"), [format!("[{EXPLANATION}]")]);
    assert_eq!(session.rewind(1).send(PLACEHOLDER).notices("masking").len(), 2);
}

#[test]
fn a_command_that_holds_a_placeholder_is_refused_even_if_it_was_copied_badly() {
    for copied in [PLACEHOLDER, "masked-secret:TOKEN:0123456789ab", "[masked-secret:TOKEN]"] {
        let refusal = format!(
            "Not run: {copied} is a stand-in for a secret, not its value. Use the secret's \
             environment variable if it has one, or have a command read it from where it is. In \
             the name of a file or folder, a glob such as * can take its place."
        );
        working()
            .call_bash(&format!("login {copied}"))
            .assert_tool_result(CallStatus::NotRun, &refusal);
    }
}

#[test]
fn a_files_content_may_hold_a_placeholder_but_its_path_may_not() {
    let mut session = working();
    session
        .call("write", json!({ "file_path": ".env", "content": PLACEHOLDER }))
        .tool_returns("ok");
    session.call("write", json!({ "file_path": PLACEHOLDER, "content": "" }));
    let refusal = format!(
        "Not run: this path has a secret's value in it, and {PLACEHOLDER} is only a stand-in for \
         that. Reach the file with bash: in its place put a glob such as *, or the secret's \
         environment variable if it has one."
    );
    session.assert_tool_result(CallStatus::NotRun, &refusal);
}

#[test]
fn a_question_for_the_user_may_hold_a_placeholder() {
    assert_eq!(
        working().call("ask_user", json!({ "question": PLACEHOLDER })).client_calls().len(),
        1
    );
}

#[test]
fn a_masked_call_runs_as_it_was_written_even_across_a_crash_and_nobody_is_shown_the_secret() {
    let mut session = working();
    session.restart_with_cipher(Key("a")).call_exactly(masked_login()).crash();
    assert_eq!(session.tool_run().invocation, bash_invocation("login hunter2"));
    assert!(!format!("{:?}", session.tool_returns("ok").prompt()).contains("hunter2"));
    assert!(!session.can_clients_read("hunter2"));
}

#[test]
fn a_call_that_was_sealed_under_another_key_is_not_run() {
    working().restart_with_cipher(Key("b")).call_exactly(masked_login()).assert_tool_result(
        CallStatus::NotRun,
        "Not run: its arguments are encrypted under a key that this server lacks. Make the call again.",
    );
}

#[test]
fn a_running_call_whose_key_is_lost_has_an_unknown_result() {
    let mut session = working();
    session
        .restart_with_cipher(Key("a"))
        .call_exactly(masked_login())
        .restart_with_cipher(Key("b"));
    session.assert_tool_result(CallStatus::Unknown, UNKNOWN_RESULT);
}
