//! Tests streaming one session's events, and streaming the ends of all turns.

use berth_api::v1::delta::Content;
use berth_api::v1::stream_events_response::Update;
use berth_api::v1::*;
use tonic::Streaming;

use super::inbox::waiting;
use super::{GATE, Gate, Stack};

#[tokio::test]
async fn a_watcher_that_resumes_sees_no_gap_and_no_duplicate() {
    let (mut stack, chat, barrier) = waiting(|launch| launch).await;
    let mut seen: Vec<Event> = Vec::new();
    while !matches!(seen.last(), Some(Event { kind: Some(event::Kind::TurnEnded(_)), .. })) {
        if seen.len() == 4 {
            stack.berth.restart().await;
            barrier.release();
        }
        let mut watcher = chat.watch(seen.len() as i64).await;
        if let Update::Event(event) = watcher.next().await.unwrap() {
            seen.push(event);
        }
    }
    assert_eq!(seen, chat.events().await);
}

#[tokio::test]
async fn a_commands_output_is_live_and_comes_once_though_its_service_restarts() {
    let mut stack = Stack::start().await;
    let chat = stack.chat("a").create().await;
    let mut watcher = chat.watch(0).await;
    chat.send(&format!("$ printf early; {GATE} >&2; {GATE}")).await;
    assert_eq!(watcher.delta().await, Content::Stdout("early".into()));
    let gate = Gate::reached(&stack.sandbox).await;
    stack.sandbox.restart().await;
    gate.open();
    assert_eq!(watcher.delta().await, Content::Stderr("through\n".into()));
    Gate::reached(&stack.sandbox).await.open();
    assert_eq!(watcher.delta().await, Content::Stdout("through\n".into()));
    assert!(matches!(watcher.delta().await, Content::Text(text) if text.starts_with('e')));
    assert_eq!(gate.runs(), 2);
}

fn resident_mebibytes(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[tokio::test]
async fn a_watcher_that_never_reads_blocks_nothing_and_loses_no_event() {
    let stack = Stack::start().await;
    stack.model.stop_recording();
    let (toolset, limits) = (Toolset::default(), Limits::default());
    let limits = Limits { max_tool_result_characters: Some(100), ..limits };
    let agent = Agent { agent_id: "default".into(), toolset: Some(toolset), ..Default::default() };
    stack.save_agent(Agent { limits: Some(limits), ..agent }).await;
    let chat = stack.chat("a").create().await;
    let flood = |calls| "$ head -c 1000000 /dev/zero | tr '\\0' x\n".repeat(calls);
    chat.ask(&flood(5)).await;
    let start = chat.get().await.last_sequence;
    let (mut stalled, mut reading) = (chat.watch(start).await, chat.watch(start).await);
    let before = resident_mebibytes(stack.berth.pid());

    chat.send(&flood(60)).await;
    let events = reading.rest_of_turn().await;
    let grown = resident_mebibytes(stack.berth.pid()).saturating_sub(before);
    assert!(grown < 40, "60 MB of unread output took {grown} MiB");
    assert_eq!(stalled.rest_of_turn().await, events);
}

#[tokio::test]
async fn turns_that_complete_or_fail_are_reported_from_a_cursor() {
    let (mut stack, chat, _barrier) = waiting(|launch| launch).await;
    let follow = async |cursor: &str, from_now| {
        let request = StreamTurnsRequest { cursor: cursor.into(), from_now };
        chat.client().stream_turns(request).await.unwrap().into_inner()
    };
    let next = async |turns: &mut Streaming<StreamTurnsResponse>| {
        let turn = turns.message().await.unwrap().unwrap();
        (turn.cursor, turn.session_id, turn.result.map(|result| result.stop_reason()))
    };
    stack.chat("b").ask("Hi").await;
    let mut live = follow("", true).await;
    let (start, _, nothing) = next(&mut live).await;
    assert_eq!(nothing, None);
    chat.interrupt().await;
    let interrupted = next(&mut live).await;
    assert_eq!((&*interrupted.1, interrupted.2), ("a", Some(StopReason::Interrupted)));

    stack.berth.restart().await;
    stack.chat("c").ask("Hi").await;
    assert_eq!(next(&mut follow("", false).await).await.1, "b");
    assert_eq!(next(&mut follow(&start, false).await).await, interrupted);
    let (_, session, stop_reason) = next(&mut follow(&interrupted.0, true).await).await;
    assert_eq!((&*session, stop_reason), ("c", Some(StopReason::Completed)));
}
