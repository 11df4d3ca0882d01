//! Tool calls that a model prints as text.

use berth_api::v1::{Aside, ModelStop, ToolDefinition};

use super::thinking::stream;
use super::{calls, decode, text_of};
use crate::Reply;
use crate::markup::calls::resolve;
use crate::protocol::Protocol::Chat;

const ARGUMENTS: &str =
    r#"{"command":  "echo '</tool_call> </think> <|call|>' \u00e9", "n": 1.10}"#;

/// `{CALL}` stands for a call's JSON, and `ARGUMENTS` for its arguments.
fn decoded(text: &str) -> Reply {
    let text = text.replace("CALL}", r#""name": "bash", "arguments": ARGUMENTS}"#);
    decode(Chat, &stream(Chat, &[&text.replace("ARGUMENTS", ARGUMENTS)])).unwrap()
}

fn with_tools(reply: Reply) -> Reply {
    resolve(
        reply,
        &["bash", "read"].map(|name| ToolDefinition { name: name.into(), ..Default::default() }),
    )
}

fn is_sent_back(reply: &Reply) -> bool {
    calls(reply).count() == 0 && reply.content.iter().any(|part| part.aside() == Aside::PrintedCall)
}

#[test]
fn a_reply_that_is_only_marked_json_calls_becomes_them_byte_for_byte() {
    for (text, count) in [
        ("<tool_call>\n{CALL}\n</tool_call>", 1),
        ("\n<tool_call>{CALL}", 1),
        ("<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>", 2),
        ("<tool_call>[{CALL}, {CALL}]</tool_call>", 2),
        (r#"<tool_call>{"arguments": ARGUMENTS, "name": "bash"}</tool_call>"#, 1),
        ("<think>Hm.</think>\n<tool_call>{CALL}</tool_call>", 1),
        ("Hm.\n</think>\n<tool_call>{CALL}</tool_call>", 1),
        (r#"[TOOL_CALLS] [{"id": "a", CALL}]"#, 1),
        ("[TOOL_CALLS]bash[ARGS]ARGUMENTS[TOOL_CALLS]bashARGUMENTS", 2),
        (
            r#"<|python_tag|>{"type": "function", "name": "bash", "parameters": ARGUMENTS}<|eom_id|>"#,
            1,
        ),
        (
            "<|channel|>commentary to=functions.bash <|constrain|>json<|message|>ARGUMENTS<|call|>",
            1,
        ),
        (" to=functions.bash<|channel|>commentary json<|message|>ARGUMENTS", 1),
        (
            "<|channel|>analysis<|message|>Hm.<|end|>\
             <|start|>assistant to=functions.bash<|channel|>commentary<|message|>ARGUMENTS",
            1,
        ),
    ] {
        let reply = with_tools(decoded(text));
        let found = calls(&reply).map(|call| (&*call.name, &*call.arguments_json, call.incomplete));
        assert_eq!(Vec::from_iter(found), vec![("bash", ARGUMENTS, false); count], "{text}");
        assert_eq!(text_of(&reply), "");
    }
}

#[test]
fn any_other_call_is_sent_back() {
    for text in [
        // Among other words.
        "I will count them.\n\n<tool_call>\n{CALL}\n</tool_call>",
        "The file says:\n<tool_call>{CALL}</tool_call>",
        "Counting. <tool_call>{CALL}</tool_call>\nDone.",
        "<tool_call>{CALL}</tool_call>\nIt printed 5.",
        "Counting.[TOOL_CALLS]bash[ARGS]ARGUMENTS",
        // Not whole, not valid, or with something that would be lost.
        r#"<tool_call>{"name": "bash", "arguments": {"command": "rm -r /tmp"#,
        r#"<tool_call>{CALL}</tool_call><tool_call>{"name": "#,
        "<tool_call>{'name': 'bash', 'arguments': {}}</tool_call>",
        r#"<tool_call>{"workdir": "/tmp", CALL}</tool_call>"#,
        r#"<tool_call>{"parameters": {}, CALL}</tool_call>"#,
        "<tool_call>[]</tool_call>",
        "<tool_response>\nThe code is 7\n</tool_response>",
        "<tool_call>",
        "{CALL}\n</tool_call>",
        // In a format whose arguments are not exact.
        "<tool_call>\n<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>",
        "Listing.\n  <function=bash>\n<parameter=command>\nls\n</parameter>\n</function>",
        "Listing.<tool_call>bash\n<arg_key>command</arg_key>\n<arg_value>ls</arg_value>\n</tool_call>",
        "<invoke name=\"bash\">\n<parameter name=\"command\">ls</parameter>\n</invoke>",
        "<minimax:tool_call>\n<invoke name=\"bash\">",
        "<|python_tag|>import os",
        "[bash(command=\"ls\"), read(file_path='a')]",
        "[\n  bash(\"ls\")\n]",
        "bash(command=\"ls\")",
        "Listing.\n```tool_code\nprint(default_api.bash(command='ls'))\n```",
        // In other tokens.
        "<function=bash>ARGUMENTS</function>",
        "Ok<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>bash\n```json\nARGUMENTS\n```",
        "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"bash\">",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.bash:0<|tool_call_argument_begin|>{}",
        "analysisHm.assistantcommentary to=functions.bash jsonARGUMENTS",
        "<|channel|>commentary to=functions.bash",
        // With no marker.
        "{CALL}",
        "Counting.\n{CALL}",
        "[\n  {CALL}\n]",
        "<tools>\n{CALL}\n</tools>",
        r#"{"name": "functions.bash", "parameters": {"command": "l"#,
        r#"{"arguments": ARGUMENTS, "name": "bash"}"#,
        r#"{"tool_calls": [{"id": "call_1", "type": "function", "function": {CALL}}]}"#,
        "Thought: count.\nAction: bash\nAction Input: ls",
        "```json\n{CALL}\n```",
        "```xml\n<tool_call>{CALL}</tool_call>\n```",
        "I’ll count them:\n\n```json\n{CALL}\n```",
    ] {
        assert!(is_sent_back(&with_tools(decoded(text))), "{text}");
    }
}

#[test]
fn an_answer_that_quotes_a_call_is_left_as_it_is() {
    for text in [
        "Hermes looks like this:\n```\n<tool_call>\n{CALL}\n</tool_call>\n```",
        "Let me show an example:\n```json\n{CALL}\n```",
        "```json\n{CALL}\n```\nThat is the format.",
        "`<tool_call>{CALL}</tool_call>`",
        "It sends <tool_call>{CALL}</tool_call> to the server.",
        "The log has:\n> <tool_call>{CALL}</tool_call>",
        "The log has:\n\n    <tool_call>{CALL}</tool_call>",
        "<tool_call> tags wrap a call.",
        "- Hermes: <tool_call>\n- Mistral: [TOOL_CALLS]",
        r#"{"seen": "<tool_call>{\"name\": \"bash\", \"arguments\": {}}</tool_call>"}"#,
        r#"{"name": "bash", "version": "5.2"}"#,
        r#"{"name": "get_weather", "arguments": {"city": "Oslo"}}"#,
        "{\n  \"example\":\n  {CALL}\n}",
        "read(fd, buffer)",
        "read(size=1) returns one byte.",
        "[bash](https://example.com)",
        "",
    ] {
        assert_eq!(with_tools(decoded(text)), decoded(text), "{text}");
    }
}

#[test]
fn an_answer_that_a_stop_sequence_cut_in_a_quoted_call_is_sent_back() {
    for quoted in ["<tool_call>\n{CALL}", "<tool_response>\n7"] {
        let text = format!("Hermes looks like this:\n```\n{quoted}");
        assert!(is_sent_back(&with_tools(decoded(&text))), "{text}");
        let text = format!("{text}\n```\nAnd a shell:\n```\nls");
        assert_eq!(with_tools(decoded(&text)), decoded(&text));
    }
}

#[test]
fn a_call_in_thinking_or_from_an_agent_with_no_tools_does_not_run() {
    let thought = decoded("<think>\n<tool_call>{CALL}</tool_call>\n</think>No.");
    assert_eq!(with_tools(thought.clone()), thought);
    let answer = decoded("<tool_call>{CALL}</tool_call>");
    assert_eq!(resolve(answer.clone(), &[]), answer);
}

#[test]
fn a_call_does_not_run_if_its_reply_was_cut_off_or_the_server_made_it_too() {
    let printed = decoded("<tool_call>{CALL}</tool_call>");
    for stop in [ModelStop::MaxOutputTokens, ModelStop::ContextFull, ModelStop::Refusal] {
        assert!(is_sent_back(&with_tools(Reply { stop, ..printed.clone() })));
    }
    let mut both = with_tools(printed.clone());
    both.content.extend(printed.content);
    assert_eq!(calls(&with_tools(both)).count(), 1);
}

#[test]
fn no_part_of_a_call_runs_with_other_arguments() {
    let whole = text_of(&decoded("<tool_call>{CALL}</tool_call>"));
    for end in "<tool_call>".len()..=whole.len() {
        let reply = with_tools(decoded(&whole[..end]));
        let arguments = Vec::from_iter(calls(&reply).map(|call| &call.arguments_json));
        assert!(is_sent_back(&reply) || arguments == [ARGUMENTS], "{}", &whole[..end]);
    }
}
