//! What the transcript shows for a sequence of events and deltas.

use berth_api::v1::{ContentBlock, Event, ModelCallFailed, ToolCallStarted, ToolResult};

use super::*;

fn event(sequence: i64, kind: Kind) -> Update {
    Update::Event(Event { sequence, kind: Some(kind), ..Default::default() })
}

fn called(sequence: i64) -> Update {
    event(sequence, Kind::ModelCallStarted(Default::default()))
}

fn text(start_sequence: i64, offset: i64, text: &str) -> Update {
    Update::Delta(Delta { start_sequence, offset, content: Some(Content::Text(text.into())) })
}

fn replied(block: Block) -> Update {
    let content = vec![ContentBlock { block: Some(block), ..Default::default() }];
    event(0, Kind::ModelCallFinished(ModelCallFinished { content, ..Default::default() }))
}

fn shown(updates: impl IntoIterator<Item = Update>) -> String {
    let mut transcript = Transcript::default();
    updates.into_iter().for_each(|update| transcript.render(&update));
    transcript.unwritten
}

fn tool_shows(live: &[(i64, &str)], result: &str) -> String {
    let arguments_json = r#"{"command":"make"}"#.into();
    let call = ToolCall { name: "bash".into(), arguments_json, ..Default::default() };
    let live = live.iter().map(|&(offset, output)| {
        let content = Some(Content::Stdout(output.to_owned().into()));
        Update::Delta(Delta { start_sequence: 3, offset, content })
    });
    let result = Some(ToolResult { text: result.into(), ..Default::default() });
    let finished = ToolCallFinished { start_sequence: 3, result, ..Default::default() };
    let start = event(3, Kind::ToolCallStarted(ToolCallStarted::default()));
    let start = [replied(Block::ToolCall(call)), start].into_iter();
    shown(start.chain(live).chain([event(4, Kind::ToolCallFinished(finished))]))
}

#[test]
fn text_that_was_missed_or_repeated_is_shown_once_and_in_order() {
    let whole = replied(Block::Text("one two three".into()));
    let updates = [called(1), text(1, 0, "one"), text(1, 0, "one"), text(1, 7, " three"), whole];
    assert_eq!(shown(updates), "one two three\n");
}

#[test]
fn the_text_of_a_failed_attempt_is_marked_void() {
    let failed = ModelCallFailed { error: "cut".into(), ..Default::default() };
    let updates = [
        called(1),
        text(1, 0, "It is 4"),
        event(2, Kind::ModelCallFailed(failed)),
        called(3),
        text(1, 0, "late"),
        replied(Block::Text("It is 5".into())),
    ];
    let expected = "It is 4\n[the model call failed, so the text above is void: cut]\nIt is 5\n";
    assert_eq!(shown(updates), expected);
}

#[test]
fn a_result_adds_only_the_lines_that_were_not_shown_live() {
    let shown = tool_shows(&[(0, "a\na"), (3, "\nb"), (9, "d\n")], "a\na\nb\na\nd\nexit code 2");
    assert_eq!(shown, "→ bash make\n  │ a\n  │ a\n  │ b\n  │ a\n  │ d\n  │ exit code 2\n");
}

#[test]
fn a_line_with_a_secret_is_shown_once() {
    let output = |secret: &str| {
        format!("one\n{secret}\na={secret} b={secret}\n{secret}{}\n", "-".repeat(LINE_CHARACTERS))
    };
    let live = output("********");
    let placeholder = "[masked-secret:KEY:3fa91c07be52]";
    let shown = tool_shows(&[(0, &live)], &format!("{}late {placeholder}", output(placeholder)));
    assert_eq!(shown, format!("{}  │ late {placeholder}\n", tool_shows(&[(0, &live)], &live)));
}

#[test]
fn long_output_keeps_its_head_and_tail() {
    let output: String = (1..=100).map(|number| format!("{number}\n")).collect();
    let shown = tool_shows(&[(0, &output)], &output);
    assert!(shown.contains("  │ 40\n  │ … 40 more lines\n  │ 81\n"), "{shown}");
    assert_eq!(shown.lines().count(), 62);
}

#[test]
fn a_cell_shows_its_first_calls_and_none_of_their_results() {
    let updates = (1..=100).flat_map(|index| {
        let arguments_json = format!(r#"{{"file_path":"{index}"}}"#);
        let call = Some(ToolCall { name: "read".into(), arguments_json, ..Default::default() });
        let result = Some(ToolResult { text: "content".into(), ..Default::default() });
        let end = ToolCallFinished { result, parent_call_id: "cell".into(), ..Default::default() };
        let start = CellCalledTool { call, index, ..Default::default() };
        [event(0, Kind::CellCalledTool(start)), event(0, Kind::ToolCallFinished(end))]
    });
    let calls: String = (1..=40).map(|index| format!("  → read {index}\n")).collect();
    assert_eq!(shown(updates), calls + "  → …\n");
}

#[test]
fn a_commands_description_is_shown_before_it() {
    let arguments_json = r#"{"command": "make", "description": "Build\nit"}"#.into();
    let call = ToolCall { name: "bash".into(), arguments_json, ..Default::default() };
    assert_eq!(tool_call(&call), "→ bash (Build it) make");
}
